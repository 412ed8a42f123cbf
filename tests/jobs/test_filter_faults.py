"""A corpus that an earlier Baton filtered wrongly is not built on in silence."""

import pytest

from jobs.plan.plan import make_plan
from pipeline.store import Store
from tests.support.small import recipe_of, run_here, snapshot, write_rows

RULES = {
    "seen.py": "seen = set()\ndef keep(text, v):\n    return not (v in seen or seen.add(v))",
    "pure.py": "def keep(text, v):\n    words = []\n    words.append(v)\n    return words != ['1']",
}


@pytest.mark.parametrize(
    ("name", "is_faulty"),
    [
        ("seen.py:keep", True),
        ("pure.py:keep", False),
        ("v not in {1, 2}", True),
        ("v != '1.0'", True),
        ("v not in [1, 'de']", False),
    ],
)
def test_only_a_corpus_that_the_fault_touched_needs_an_upgrade(tmp_path, name, is_faulty):
    for file, source in RULES.items():
        (tmp_path / file).write_text(source)
    write_rows(tmp_path / "pages.jsonl", [{"text": f"Page {n} of many.", "v": str(n // 2)} for n in range(40)])
    recipe, store = recipe_of(tmp_path, tokenize={"data": "pages.jsonl", "filter": name}), Store(tmp_path / "store")
    run_here(recipe, store)
    assert make_plan(recipe, store).stages[0].action == "skip"

    corpus = snapshot(store, "tokenize")
    corpus.manifest.details.account.revision = None
    corpus.manifest.replace(corpus.location)
    [planned] = make_plan(recipe, store).stages
    assert ("the filter" in (planned.blocker or ""), planned.action == "run") == (is_faulty, is_faulty)
