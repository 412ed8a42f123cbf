"""A store with every kind of stage, as release 0.1.0 left it. Never make `format-1-full` anew, or edit a file in it.

The data and the Python files are part of the fingerprints, so even reformatting one would make its stages run again.
"""

import json
import shutil
from pathlib import Path

import pytest

from pipeline.config.parser import load_recipe
from pipeline.store import Store
from stages import KINDS
from tests.support.command import here, here_json
from tests.support.small import history, run_here

FIXTURE = Path(__file__).with_name("format-1-full")
BEFORE_LABELLING = ("tokenize", "pretrain", "sft", "reward", "sample", "rank", "dpo", "grpo", "own", "lora")
FINISHED = (*BEFORE_LABELLING, "judged")


@pytest.fixture
def old(tmp_path):
    """Two runs. `first` went as far as `lora`. Two raters then ranked, and `second` stopped at PPO's step 1 of 12."""
    return Store(shutil.copytree(FIXTURE, tmp_path / "old") / "store")


def recipe_file(store):
    return store.root.parent / "full.yaml"


def results(root):
    paths = (path for path in root.glob("results/*/*.json") if not path.stem.endswith("-baseline"))
    return {path.relative_to(root): path.read_bytes() for path in paths}


def test_it_is_whole_and_its_last_run_is_read(old):
    verified = here_json("verify", store=old)
    assert verified["damaged"] == []
    assert verified["checked"] >= len(FINISHED) + len(list(old.root.glob("work/*/checkpoints/*.json")))
    status = here_json("status", "full", store=old)
    assert status["state"] == "stopped"
    states = {name: stage["state"] for name, stage in status["stages"].items()}
    assert states == dict.fromkeys(BEFORE_LABELLING, "cached") | {"judged": "done", "ppo": "stopped"}


def test_every_finished_stage_is_cached_with_its_evaluations_but_for_the_answers(old):
    """Their grader was faulty, and it kept no completions to grade again."""
    planned = here_json("plan", recipe_file(old), store=old)["stages"]
    assert {name: (stage["action"], stage["artifact"]) for name, stage in planned.items()} == {
        **{name: ("skip", f"full/{name}:v1") for name in FINISHED},
        "sft": ("evaluate", "full/sft:v1"),
        "ppo": ("run", None),
    }
    assert planned["sft"]["reason"] == "needs answers"


@pytest.mark.parametrize(
    ("name", "metric", "value"),
    [
        ("pretrain", "choices.accuracy_norm", 0.5),
        ("sft", "answers.wrong", 1),
        ("reward", "rankings.accuracy", 10 / 12),
        ("grpo", "prompts.win_rate", 0.75),
        ("judged", "rankings.accuracy", 5 / 12),
    ],
)
def test_its_evaluations_are_read(old, name, metric, value):
    assert here_json("show", f"full/{name}", store=old)["metrics"][metric] == pytest.approx(value)


def test_its_tags_are_read(old):
    tags = {each["artifact"]: sorted(each["tags"]) for each in here_json("ls", store=old)}
    assert tags.pop("full/judged:v1") == ["second"]
    assert tags == {f"full/{name}:v1": ["first", "second"] for name in BEFORE_LABELLING}
    assert here_json("show", "full/own:first", store=old)["name"] == "full/own:v1"


def test_its_judgements_are_read_with_one_skipped_and_one_undone(old, tmp_path):
    tally = here_json("label", "full/sample", "--status", store=old)
    assert (tally["items"], tally["ranked"], tally["pairs"], tally["agreement"]) == (4, 3, 6, 1)
    raters = [(each["rater"], each["ranked"], each["skipped"]) for each in tally["raters"]]
    assert raters == [("rater-1", 3, 1), ("rater-2", 2, 0)]
    here("export", "full/sample", tmp_path / "ranked", store=old)
    rows = map(json.loads, (tmp_path / "ranked/rankings.jsonl").read_text().splitlines())
    assert sorted(row["rater"] for row in rows) == [*["rater-1"] * 3, *["rater-2"] * 2]


def test_its_unfinished_ppo_resumes_and_only_the_answers_are_measured_again(old):
    measured = results(old.root)
    stages = run_here(load_recipe(recipe_file(old), KINDS, []), old).stages
    assert {name: stage.state for name, stage in stages.items()} == dict.fromkeys(FINISHED, "cached") | {"ppo": "done"}
    assert stages["ppo"].resumed_from == 1
    assert [step["step"] for step in history(old, "full/ppo")] == list(range(1, 13))
    # Results are kept in a folder named for the model.
    ppo = here_json("show", "full/ppo", store=old)["digest"]
    others = {path: body for path, body in results(old.root).items() if not ppo.startswith(path.parent.name)}
    assert measured.items() <= others.items()
    assert [path.name.partition("-")[0] for path in others.keys() - measured.keys()] == ["answers"]
