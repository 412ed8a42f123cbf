"""Only like is compared with like, and each number names its data."""

import re

import pytest

import baton
from baton.report.curves import curves
from baton.report.runs import view_of
from baton.report.sections import metrics_table
from tests.support.command import here, here_json
from tests.support.small import run_here, small_recipe, write_rows


@pytest.fixture
def evaluated(store, tmp_path):
    """Two models, each evaluated on a file of its own. One needs its `columns` to be read."""
    rows = [{"body": "the fox " * n, "text": "no"} for n in range(1, 9)]
    foxes = {"source": write_rows(tmp_path / "foxes.jsonl", rows), "columns": {"text": "body"}}
    owls = write_rows(tmp_path / "owls.jsonl", [{"text": "an owl " * n} for n in range(1, 9)])
    baton.evaluate("small/pretrain", text=foxes, store=store.root)
    baton.evaluate("small/sft", text=owls, store=store.root)
    return lambda: baton.evaluate("small/sft", text=foxes, store=store.root)


def test_diff_measures_each_model_on_the_others_data(evaluated, store):
    listed = here_json("ls", store=store)
    foxes, owls = here_json("diff", "small/pretrain", "small/sft", store=store)["evaluations"]
    assert here_json("ls", store=store) == listed
    assert (foxes["measured_on"][:11], owls["measured_on"][:10]) == ("foxes.jsonl", "owls.jsonl")
    line = foxes["metrics"]["text.bits_per_byte"]
    assert line["low"] < line["b"] - line["a"] < line["high"]
    assert line["b"] == evaluated()["text.bits_per_byte"]


def test_diff_compares_nothing_that_it_cannot_measure_on_both(evaluated, store, tmp_path):
    for name in ("foxes.jsonl", "owls.jsonl"):
        (tmp_path / name).unlink()
    compared = here_json("diff", "small/pretrain", "small/sft", store=store)
    assert not {"text.bits_per_byte", "loss"} & compared["metrics"].keys()
    assert "foxes.jsonl" in "".join(compared["not_compared"])


def test_a_reports_sample_replies_are_no_evaluation(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = here_json("show", "small/ppo", store=store)
    assert "answering" in here("report", "small/ppo", store=store).output
    assert here_json("show", "small/ppo", store=store) == shown
    assert here_json("diff", "small/pretrain", "small/ppo", store=store)["evaluations"] == []


def test_ls_and_show_name_the_data_of_every_result(evaluated, store):
    evaluated()
    for command in (["ls", "small/sft"], ["show", "small/sft"]):
        assert {"foxes.jsonl", "owls.jsonl"} <= set(re.findall(r"\w+\.jsonl", here(*command, store=store).stdout))


def test_scores_under_different_rewards_are_not_compared(data, store):
    evaluate = "evaluate={prompts: prompts.jsonl, limit: 4, max_new_tokens: 3}"
    run_here(small_recipe(data, evaluate), store)
    run_here(small_recipe(data, evaluate, "stages.reward.lr=0.003"), store)
    compared = here_json("diff", "small/ppo:v1", "small/ppo:v2", store=store)
    assert "score" not in compared["metrics"]
    judges = [re.search(r"judge (\S+),", entry["measured_on"])[1] for entry in compared["evaluations"]]
    assert judges == ["small/reward:v1", "small/reward:v2"]

    runs = [view_of(store, run, run.id) for run in store.runs()[:2]]
    rows = [row for row in metrics_table(runs).rows if row[0] in ("score", "prompts.reward")]
    assert [sum(map(bool, row[1:-1])) for row in rows] == [1, 1, 1, 1]
    [ppo] = [stage for stage in curves(runs) if stage.name == "ppo"]
    assert sum(chart.title.startswith("score") for chart in ppo.charts) == 2
