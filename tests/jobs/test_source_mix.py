"""Each source's rows and epochs in fine-tuning and RL."""

import pytest

from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.store import Store
from tests.support.small import run_here, small_recipe, write_rows


def source(path, short, long=0, weight=None, prompt="the fox " * 200):
    rows = [{"prompt": f"Why {number}?", "completion": "Yes."} for number in range(short)]
    rows += [{"prompt": f"{prompt}{number}", "completion": "Yes."} for number in range(long)]
    return f"{{source: {write_rows(path, rows)}, weight: {weight or 'null'}}}"


def with_data(data, stage, *sources, overrides=()):
    mixture = f"stages.{stage}.data=[{', '.join(sources)}]"
    return small_recipe(data, mixture, f"stages.{stage}.steps=null", *overrides).until(stage)


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_the_plan_counts_the_rows_that_are_too_long(data, trained, tmp_path, stage):
    sources = source(tmp_path / "rare.jsonl", 15, 5, weight=3), source(tmp_path / "bulk.jsonl", 45)
    for store in (trained, Store(tmp_path / "empty")):
        estimate = estimates(make_plan(with_data(data, stage, *sources), store))[stage]
        assert estimate.rows == {"rare": 15, "bulk": 45}
        assert estimate.epochs == pytest.approx({"rare": 3, "bulk": 1 / 3})
        assert estimate.sources[0].endswith("15 of 20 rows, for 3 epochs")


def test_a_prompt_must_leave_room_for_its_completion(data, trained, tmp_path):
    prompts = source(tmp_path / "asks.jsonl", 15, 5, prompt="the fox " * 14)
    rows = []
    for new_tokens in (2, 40):
        recipe = with_data(data, "ppo", prompts, overrides=[f"stages.ppo.max_new_tokens={new_tokens}"])
        rows.append(estimates(make_plan(recipe, trained))["ppo"].rows["asks"])
    assert rows == [20, 15]


def test_the_plan_refuses_a_weight_that_repeats_the_last_row_absurdly(data, trained, tmp_path):
    sources = source(tmp_path / "rare.jsonl", 1, 99, weight=9), source(tmp_path / "bulk.jsonl", 200)
    recipe = with_data(data, "sft", *sources, overrides=["stages.sft.max_bad_rows=1"])
    for store in (trained, Store(tmp_path / "empty")):
        with pytest.raises(UsageError, match=r"`rare` has 1 of the 201 usable rows.*90%.*181 times"):
            make_plan(recipe, store)


def test_a_few_rows_may_be_repeated_to_fill_a_small_share(data, trained, tmp_path):
    sources = source(tmp_path / "name.jsonl", 1, weight=1), source(tmp_path / "bulk.jsonl", 999, weight=9)
    recipe = with_data(data, "sft", *sources)
    assert estimates(make_plan(recipe, trained))["sft"].epochs["name"] == pytest.approx(100, rel=0.01)


def test_the_stage_refuses_what_the_plan_could_not_foresee(data, store, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.planning.data_checks.check_repeats", lambda config, rows: None)
    sources = source(tmp_path / "rare.jsonl", 1, weight=9), source(tmp_path / "bulk.jsonl", 200)
    with pytest.raises(UsageError, match="181 times"):
        run_here(with_data(data, "sft", *sources), store)


def test_many_epochs_of_all_the_data_are_allowed(data, trained, tmp_path):
    sources = source(tmp_path / "rare.jsonl", 5, weight=2), source(tmp_path / "bulk.jsonl", 10)
    recipe = with_data(data, "sft", *sources, overrides=["stages.sft.epochs=100"])
    assert estimates(make_plan(recipe, trained))["sft"].epochs["rare"] == pytest.approx(200)
