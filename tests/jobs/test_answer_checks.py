"""What `plan` makes of reference answers, and how they reach the rewards."""

import pytest
from openpyxl import Workbook

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.data.layouts import read_rows
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.rewards.functions import PythonReward
from pipeline.store.inputs import Builtin
from tests.support.command import here
from tests.support.small import recipe_of, write_rows


def grpo(folder, source, reward="builtin:number", **settings):
    return recipe_of(folder, grpo={"from": "small/sft", "data": source, "reward": reward, "steps": 1, **settings})


def sheet(folder, answers, delimiter=";", encoding="utf-8-sig"):
    rows = [("question", "answer"), *((f"Sum {n}?", f'"{answer}"') for n, answer in enumerate(answers, 1))]
    (folder / "sums.csv").write_text("".join(delimiter.join(row) + "\r\n" for row in rows), encoding, newline="")
    return "sums.csv"


def rewards(recipe, completions):
    rows = read_rows(files_of(recipe.stages["grpo"].config.sources()), "prompts", DataStats())
    return PythonReward(Builtin("number"))(list(zip(rows, completions, strict=True)))


@pytest.mark.parametrize(
    ("delimiter", "encoding", "values"),
    [
        (";", "utf-8-sig", {"0,625": "0.625", "1.250,75 €": "1250.75", "-3,5": "-3.5", "1,5E+03": "1500"}),
        (";", "utf-8", {"1\xa0250,75": "1250.75", "12,5\xa0%": "0.125", "\N{MINUS SIGN}4": "-4"}),
        (";", "utf-8", {"1'250.75": "1250.75", "1.125": "1.125"}),
        ("\t", "utf-16", {"0.5": "0.5", "4,125": "4125"}),
        (",", "utf-8", {"4,125": "4125", "12,34,567": "1234567", "٣٫٥": "3.5"}),  # noqa: RUF001
    ],
)
def test_a_spreadsheets_numbers_are_read_in_its_own_locale(trained, tmp_path, delimiter, encoding, values):
    recipe = grpo(tmp_path, sheet(tmp_path, values, delimiter, encoding))
    make_plan(recipe, trained)
    assert rewards(recipe, values.values()) == [1] * len(values)


def test_a_workbooks_numbers_are_read_as_it_shows_them(trained, tmp_path):
    book = Workbook()
    for row in (("question", "answer"), ("A?", 0.1 + 0.2), ("B?", 1e-7), ("C?", 0)):
        book.active.append(row)
    book.save(tmp_path / "sums.xlsx")
    assert rewards(grpo(tmp_path, "sums.xlsx"), ["0.3", "0.0000001", "0"]) == [1, 1, 1]


@pytest.mark.parametrize("reward", ["builtin:number", "builtin:math"])
@pytest.mark.parametrize(
    ("delimiter", "answers", "cause"),
    [
        (";", ["3", "4,125"], "4125 or 4.125, since spreadsheets that delimit with semicolons"),
        (";", ["3", "1.500"], "1500 or 1.500"),
        (",", ["2,5", "4,125"], "the answer '2,5' has a decimal comma"),
        ("\t", ["3", "4,125"], "no other answer shows"),
        (",", ["3", "(8)"], "as in accounts, -8"),
        (";", ["3", "#WERT!"], "a spreadsheet's error"),
        (";", ["3", "02. Jan"], "is a date"),
    ],
)
def test_a_plan_names_an_answer_that_is_ambiguous_or_lost(trained, tmp_path, reward, delimiter, answers, cause):
    with pytest.raises(UsageError, match=rf"sums.csv, row 2 \('Sum 2\?'\): .*{cause}"):
        make_plan(grpo(tmp_path, sheet(tmp_path, answers, delimiter), reward), trained)


def test_an_evaluation_names_every_such_answer_before_it_loads_a_model(trained, tmp_path):
    path = tmp_path / sheet(tmp_path, ["Oslo", "#N/A", "4,125", "?"])
    with pytest.raises(UsageError, match=r"(?s)3 of the answers.*row 2.*row 3.*row 4.*even against itself"):
        here("eval", "small/sft", "--answers", path, store=trained)


def test_a_few_answers_that_cannot_be_parsed_are_a_warning_and_more_are_refused(trained, tmp_path):
    def plan(sound):
        rows = [{"prompt": "What?", "answer": answer} for answer in [r"\frac{1}{2} +* \sqrt", *range(sound)]]
        return make_plan(grpo(tmp_path, str(write_rows(tmp_path / "a.jsonl", rows)), "builtin:math"), trained)

    assert "row 1 ('What?')" in plan(100).warnings[0]
    with pytest.raises(UsageError, match="cannot be parsed"):
        plan(10)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [({"answer": "key.truth"}, "7"), ({"answer": "solution"}, "8"), ({"completion": "solution"}, "9")],
)
def test_a_reward_gets_the_answer_that_columns_names(trained, tmp_path, columns, expected):
    row = {"prompt": "How many?", "key": {"truth": "7"}, "solution": r"Twice 4 is $\boxed{8}$.", "answer": "9"}
    recipe = grpo(tmp_path, {"source": str(write_rows(tmp_path / "a.jsonl", [row] * 3)), "columns": columns})
    make_plan(recipe, trained)
    assert rewards(recipe, "789") == [completion == expected for completion in "789"]
