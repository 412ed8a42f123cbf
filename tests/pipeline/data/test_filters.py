"""Conditions on a column, and what a user's filter may return."""

import pytest

from pipeline.config.conditions import Condition
from pipeline.core.errors import UsageError
from pipeline.data.filters import FilterChain
from pipeline.data.rows import Document
from pipeline.data.stats import RowOutcome
from pipeline.store import Store
from pipeline.store.inputs import find_input

ID = 2**62 + 5


def keeps(chain, value=None):
    return chain(RowOutcome(Document("A page.", {"x": value}), 1, [], ())).kept


def chain_of(folder, source):
    (folder / "rules.py").write_text(source)
    return FilterChain(["keep"], {"keep": find_input(f"{folder}/rules.py:keep", Store(folder / "store"))})


@pytest.mark.parametrize(
    ("condition", "kept", "dropped"),
    [
        ("x not in {sv, no}", ["n", "de"], ["sv", "no"]),
        ("x in (sv,)", ["sv"], ["de"]),
        ("x in [WA, OR, CA]", ["or"], ["NY"]),
        ("x not in ['Paris, Texas', Rome]", ["Paris", "Texas"], ["Paris, Texas", "Rome"]),
        ("x in [C (language), O'Reilly]", ["C (language)", "O'Reilly"], ["C"]),
        ("x != '[deleted]'", ["deleted"], ["[deleted]"]),
        ("x != \N{LEFT DOUBLE QUOTATION MARK}sv\N{RIGHT DOUBLE QUOTATION MARK}", ["de"], ["sv"]),
        (f"x != {ID}", [ID - 1, ID + 1, str(ID + 1)], [ID, str(ID)]),
        (f"x > {ID}", [ID + 1, str(ID + 1)], [ID, ID - 1]),
        ('x == "2.10"', ["2.10"], ["2.1", 2.1]),
        ("x == '007'", ["007"], ["7"]),
        ("x == '2020'", ["2020", 2020, 2020.0], [2021]),
        ("x == 'no'", ["no"], ["false", 0]),
        ("x == 2.10", ["2.1", 2.1], [2.11]),
    ],
)
def test_a_condition_keeps_what_it_says(condition, kept, dropped):
    chain = FilterChain([condition], {})
    assert [value for value in kept + dropped if keeps(chain, value)] == kept


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("x != [sv]", "is a list"),
        ("x == {sv, no}", "is a list"),
        ("x not in [sv, no", "cannot read the values"),
        ("x not in sv, no]", "cannot read the values"),
        ("x not in []", "cannot read the values"),
        ("x not in ['sv' 'no']", "cannot read the values"),
        ("x != 'sv", "cannot read the values"),
        ("x != sv OR no", "several conditions"),
        ("x != 'sv' and y != 'no'", "several conditions"),
    ],
)
def test_a_condition_that_could_be_misread_is_refused(condition, message):
    with pytest.raises(ValueError, match=message):
        Condition.parse(condition)


@pytest.mark.parametrize(
    "result", ["np.array([True, False])", "np.array([0.2])", "np.array(0.2)", "{'keep': False}", "iter([False])"]
)
def test_a_filter_that_returns_no_verdict_is_refused(tmp_path, result):
    with pytest.raises(UsageError, match=r"rules\.py:keep must return true"):
        keeps(chain_of(tmp_path, f"import numpy as np\ndef keep(text): return {result}"))


@pytest.mark.parametrize(
    ("result", "kept"), [("np.array([False])", False), ("[False]", False), ("np.True_", True), ("['match']", True)]
)
def test_a_verdict_may_be_a_prediction_or_a_list_of_matches(tmp_path, result, kept):
    assert keeps(chain_of(tmp_path, f"import numpy as np\ndef keep(text): return {result}")) == kept
