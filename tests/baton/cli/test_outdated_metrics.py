"""A metric that an earlier grader measured is shown, but marked."""

import shutil
from pathlib import Path

import baton
from pipeline.evaluation import results
from pipeline.store import Store
from tests.support.command import here, here_json
from tests.support.small import write_rows

RELEASED_STORE = Path(__file__).parents[2] / "pipeline/store/format-1-full/store"


def test_the_first_graders_metrics_are_marked_wherever_they_are_shown(tmp_path):
    store = Store(shutil.copytree(RELEASED_STORE, tmp_path / "store"))
    outdated = {entry["artifact"]: entry["outdated_metrics"] for entry in here_json("ls", store=store)}
    assert "answers.right" in outdated["full/sft:v1"]
    assert "text.perplexity" not in outdated["full/sft:v1"]
    assert outdated["full/pretrain:v1"] == []
    assert here_json("show", "full/dpo", store=store)["inputs"]["from"]["outdated_metrics"] == outdated["full/sft:v1"]
    assert list(baton.open_artifact("full/sft", store=store.root).outdated_metrics) == outdated["full/sft:v1"]
    for command in (["ls"], ["show", "full/sft"], ["diff", "full/sft", "full/sft"]):
        assert "(outdated)" in here(*command, store=store).stdout
    assert "(outdated)" not in here("show", "full/pretrain", store=store).stdout


def test_a_metric_is_current_once_it_is_measured_again(store, tmp_path, monkeypatch):
    questions = write_rows(tmp_path / "questions.jsonl", [{"question": "How many?", "answer": "7"}])
    evaluate = ("eval", "small/sft", "--answers", questions, "--prompts", questions, "--judge", "builtin:number")
    with monkeypatch.context() as patch:
        patch.setattr(results, "GRADER_REVISION", results.GRADER_REVISION - 1)
        here(*evaluate, "--max-tokens", 2, store=store)
    outdated = here_json("show", "small/sft", store=store)["outdated_metrics"]
    assert {"answers.right", "prompts.reward"} <= set(outdated)
    assert "prompts.length" not in outdated
    here(*evaluate, "--max-tokens", 2, store=store)
    assert here_json("show", "small/sft", store=store)["outdated_metrics"] == []
