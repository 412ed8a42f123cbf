"""A user's own stage: the one in the manual."""

import pickle
import re
import shutil
from pathlib import Path

import pytest

from jobs.plan.plan import make_plan
from jobs.plan.recipes import plan_document
from jobs.submit.portable import portable
from pipeline.core.errors import UsageError
from tests.support.ranks import on_ranks
from tests.support.small import distance, history, on_deepspeed, recipe_of, run_here, run_stages, tensors

PAGE = (Path(__file__).parents[3] / "docs/python.md").read_text()
EXAMPLE = re.search(r"## Your own stage\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
STAGE = {
    "kind": "simpo.py:SimPO",
    "from": "small/sft",
    "data": "rankings.jsonl",
    "steps": 8,
    "batch_size": 1,
    "lr": 3e-3,
}


@pytest.fixture
def folder(data, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "simpo.py").write_text(EXAMPLE)
    (mine / "rankings.jsonl").write_text((data / "rankings.jsonl").read_text().splitlines()[0])
    return mine


def test_it_learns_and_its_source_but_not_its_place_is_in_the_fingerprint(folder, store, tmp_path):
    stage = STAGE | {"margin": 0.4, "require": "accuracy >= 1"}
    run_here(recipe := recipe_of(folder, simpo=stage), store)
    assert history(store, "simpo")[-1]["loss"] < history(store, "simpo")[0]["loss"] / 2

    moved = shutil.move(folder, tmp_path / "moved")
    assert pickle.loads(pickle.dumps(recipe)).stages["simpo"].config.margin == 0.4
    assert make_plan(recipe_of(moved, simpo=stage), store).stages[0].action == "skip"
    (moved / "simpo.py").write_text(EXAMPLE + "# Changed.")
    assert "code: " in make_plan(recipe_of(moved, simpo=stage), store).stages[0].reason


def test_a_submission_ships_it_and_a_reward_function(folder, data, store):
    (folder / "rule.py").write_text("def score(prompt, reply):\n    return len(reply)\n")
    ppo = {"from": "simpo", "data": str(data / "prompts.jsonl"), "steps": 1, "batch_size": 2, "max_new_tokens": 2}
    recipe = recipe_of(folder, simpo=STAGE, ppo=ppo | {"reward": {"rule.py:score": 2, "small/reward": 1}})
    run_here(recipe, store)
    document = portable(make_plan(recipe, store), store, print)
    shutil.rmtree(folder)
    assert [each.action for each in plan_document(document, None, store).stages] == ["skip", "skip"]


def test_a_submission_that_stops_before_it_ships_it_too(folder, data, store):
    recipe = recipe_of(folder, sft={"from": "small/pretrain", "data": str(data / "sft.jsonl")}, simpo=STAGE)
    document = portable(make_plan(recipe.until("sft"), store), store, print)
    shutil.rmtree(folder)
    assert len(plan_document(document, "sft", store).stages) == 1


@pytest.mark.slow
def test_a_rank_with_no_rows_keeps_in_step_and_a_reference_starts_equal(folder, store):
    changed = EXAMPLE.replace("    reports =", "    uses_reference = True\n    reports =")
    (folder / "simpo.py").write_text(
        changed.replace("tokens.mean() for tokens in logprobs", "(a - b).mean() for a, b in zip(logprobs, reference)")
    )
    other = type(store)(shutil.copytree(store.root, folder / "other"))
    run_here(recipe_of(folder, simpo=STAGE | {"margin": 0}), other)
    on_ranks(2, run_stages, recipe_of(folder, *on_deepspeed(3), simpo=STAGE | {"margin": 0}), store)
    assert history(store, "simpo")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert distance(tensors(store, "simpo"), tensors(other, "simpo")) < 1e-4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class SimPO", "class Simpo", "Did you mean `Simpo`"),
        ("(Stage)", "", "subclass of `baton.Stage`"),
        ("def loss", "def cost", "must define loss"),
        ('"ranked"', '"rankings"', "Choose from: chat, prompts, ranked"),
        ('("accuracy",)', '"accuracy"', "a tuple of names"),
        ("beta: float", 'beta: "Tensor"', "In `SimPO`.*Tensor"),
        ("from baton", "from nowhere", "ModuleNotFoundError"),
        ("self.margin", "self.margni", r"`loss` of .*simpo.py:SimPO, line \d+: AttributeError"),
        ('"accuracy": ', '"other": ', "must return loss, accuracy"),
    ],
)
def test_a_mistake_in_it_is_named(old, new, message, folder, store):
    (folder / "simpo.py").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(UsageError, match=message):
        run_here(recipe_of(folder, simpo=STAGE), store)
