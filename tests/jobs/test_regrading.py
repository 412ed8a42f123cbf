"""Stored work that the first grader scored, or whose rewards did not get their columns."""

from contextlib import contextmanager

import pytest

from jobs.plan import fingerprints
from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.data.layouts.fields import Fields
from pipeline.grading import grader
from pipeline.planning.fingerprints import BEST_BY, grading_settings
from pipeline.store.inputs import BUILTIN_REWARDS
from stages.upgrades import lookup
from tests.support.small import recipe_of, run_here, write_rows

ROWS = [{"prompt": f"Where does the {who} live?", "answer": "987", "key": "654"} for who in ("fox", "owl")]
TRAINING = {"from": "small/sft", "data": "rows.jsonl", "steps": 1, "batch_size": 2}
GRPO = TRAINING | {"kind": "grpo", "group_size": 2, "max_new_tokens": 3}
SAMPLE = {"from": "small/sft", "data": "rows.jsonl", "replies": 3, "max_new_tokens": 3}
MAPPED = {"source": "rows.jsonl", "columns": {"answer": "key"}}
BEST = {"evaluate": {"answers": "rows.jsonl", "max_new_tokens": 2}, "best": "answers.right"}


@pytest.fixture
def recipe(tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "rules.py").write_text("def long(prompt, completion):\n    return len(completion)\n")
    return lambda name="old", **stages: recipe_of(tmp_path, f"name={name}", **stages)


def settings_before_the_corrections(*arguments):
    return {key: value for key, value in grading_settings(*arguments).items() if key == BEST_BY}


@contextmanager
def before_the_corrections(**checks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BUILTIN_REWARDS, "number", 1)
        patch.setitem(BUILTIN_REWARDS, "math", 1)
        patch.setattr(fingerprints, "grading_settings", settings_before_the_corrections)
        patch.setattr(lookup, "stage_fault", lambda *_: None)
        patch.setattr(Fields, "with_mapped_columns", lambda fields: fields.record)
        patch.setattr("pipeline.data.stats._READER_REVISION", None)
        for name, check in checks.items():
            patch.setattr(grader, name, check)
        yield


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        (GRPO | {"reward": {"builtin:math": 1, "rules.py:long": 1}}, "`builtin:math` misread"),
        (GRPO | {"reward": ["builtin:exact", "rules.py:long"], "data": MAPPED}, "did not get the columns"),
        (TRAINING | BEST | {"kind": "sft"}, "best step was chosen"),
    ],
)
def test_a_misgraded_stage_stops_the_run_until_it_is_upgraded(recipe, store, stage, fault):
    with before_the_corrections():
        run_here(recipe(tuned=stage), store)
    with pytest.raises(UsageError, match=f"{fault}.*--upgrade.*`old/tuned:v1`"):
        run_here(recipe(tuned=stage), store)
    assert run_here(recipe(tuned=stage), store, upgrade=True).stages["tuned"].state == "done"
    assert make_plan(recipe(tuned=stage), store).stages[0].action == "skip"


def test_another_recipe_builds_on_a_misgraded_model_only_by_its_version(recipe, store):
    with before_the_corrections():
        run_here(recipe(tuned=GRPO | {"reward": ["builtin:number", "rules.py:long"]}), store)
    with pytest.raises(UsageError, match=r"misread.*`old/tuned:v1`"):
        make_plan(recipe("new", sft=TRAINING | {"from": "old/tuned"}), store)
    assert make_plan(recipe("new", sft=TRAINING | {"from": "old/tuned:v1"}), store).stages[0].action == "run"


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": ["builtin:exact", "rules.py:long"]},
        {"reward": {"builtin:number": 0, "rules.py:long": 1}},
        {"reward": "rules.py:long", "data": MAPPED},
    ],
)
def test_a_stage_that_the_faults_did_not_touch_stays_cached(recipe, store, changes):
    with before_the_corrections():
        run_here(recipe(tuned=GRPO | changes), store)
    assert make_plan(recipe(tuned=GRPO | changes), store).stages[0].action == "skip"


@pytest.mark.parametrize(("verdict", "reason"), [(False, "in the store"), (True, "was trained wrongly")])
def test_rankings_stay_cached_only_if_the_corrected_checker_gives_the_same_scores(recipe, store, verdict, reason):
    ranking = recipe(sample=SAMPLE, rank={"reward": "builtin:number"})
    with before_the_corrections(is_same_number=lambda *_: verdict):
        run_here(ranking, store)
    assert make_plan(ranking, store).stages[1].reason == reason


def test_samples_without_their_mapped_answer_are_not_ranked_by_it(recipe, store):
    sampling = recipe(sample=SAMPLE | {"data": MAPPED})
    ranking = recipe(sample=SAMPLE | {"data": MAPPED}, rank={"reward": "builtin:number"})
    with before_the_corrections():
        run_here(sampling, store)
    assert make_plan(sampling, store).stages[0].action == "skip"
    with pytest.raises(UsageError, match="stored without the `answer`"):
        run_here(ranking, store)
    run_here(ranking, store, upgrade=True)
    assert [planned.action for planned in make_plan(ranking, store).stages] == ["skip", "skip"]
