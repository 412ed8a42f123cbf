"""The unscored share is a metric of RL, `rank` and evaluations, and too much of it fails them."""

import math
from itertools import count

import pytest
import torch

from jobs.plan.plan import make_plan
from pipeline.config.gates import direction
from pipeline.config.unscored import unscored_fault, unscored_shares
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Stopped, UsageError
from pipeline.data import writer
from pipeline.data.rows import Prompt
from pipeline.rewards import monitor
from pipeline.rewards.weighted import WeightedRewards
from pipeline.rl.task import RLTask
from pipeline.store.manifest import Manifest
from pipeline.store.progress import Progress
from tests.support.judging import judging, saying
from tests.support.small import history, recipe_of, run_here, write_rows
from tests.support.stock import turns

RULES = """
def sums(prompt, completion, task):
    return len(completion) if task == "sums" else None

def poems(prompt, completion, task):
    return -len(completion) if task == "poems" else None

def never(prompt, completion):
    return None

def nan(prompt, completion):
    return float("nan")
"""
RL = {"from": "small/sft", "data": "prompts.jsonl", "reward": "judge:j", "max_new_tokens": 4, "steps": 2}
STAGES = {
    "grpo": {"grpo": RL | {"batch_size": 2, "group_size": 4, "checkpoint_every": 1}},
    "ppo": {"ppo": RL | {"batch_size": 8, "checkpoint_every": 1}},
    "rank": {
        "sample": {"from": "small/sft", "data": "prompts.jsonl", "replies": 3, "max_new_tokens": 4},
        "rank": {"reward": "judge:j"},
    },
}


def scoring_one_in(period):
    numbers = count(1)
    return lambda request: saying("No idea.") if next(numbers) % period else None


def refusing_one_in(period):
    numbers = count(1)
    return lambda request: None if next(numbers) % period else 400


@pytest.fixture
def judge():
    with judging() as server:
        yield server


@pytest.fixture
def recipe(judge, tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    rows = [{"prompt": f"Where is {n}?", "task": "sums" if n % 4 else "poems"} for n in range(8)]
    write_rows(tmp_path / "prompts.jsonl", rows)
    judges = f"judges.j={{url: '{judge.url}', model: m}}"
    return lambda stages, *overrides: recipe_of(tmp_path, judges, *overrides, **stages)


@pytest.mark.parametrize("kind", STAGES)
def test_a_judge_that_seldom_scores_fails_the_stage_and_none_of_that_work_is_reused(kind, recipe, judge, store):
    judge.answer = scoring_one_in(10)
    with pytest.raises(UsageError, match=r"`j` gave no score to 9\d% of the completions.*No idea"):
        run_here(recipe(STAGES[kind]), store)
    assert store.work(store.latest_run().stage(kind).fingerprint).slots() == []

    judge.answer = refusing_one_in(8)
    stage = run_here(recipe(STAGES[kind], f"stages.{kind}.require=unscored_share.j < 0.2"), store).stages[kind]
    assert stage.state == "done"
    assert stage.metrics["unscored_share.j"] == pytest.approx(1 / 8, abs=0.04)


def test_a_judge_that_breaks_midway_fails_soon_and_its_steps_are_taken_again(recipe, judge, store, monkeypatch):
    monkeypatch.setattr(monitor, "MIN_PROMPTS", 6)
    judge.answer = lambda request: 400 if len(judge.requests) > 16 else None
    long = recipe(STAGES["grpo"], "stages.grpo.steps=5", "stages.grpo.keep_checkpoints=1")
    with pytest.raises(UsageError, match=r"67% of the completions of steps 2 to 4.*HTTP 400"):
        run_here(long, store)
    judge.answer = lambda request: None
    assert run_here(long, store).stages["grpo"].resumed_from == 2
    assert [step["unscored_share"] for step in history(store, "grpo")] == [0] * 5


def test_a_stop_does_not_save_a_step_that_went_unscored(recipe, judge, store, monkeypatch):
    judge.answer = lambda request: 400
    monkeypatch.setattr(Progress, "stop_requested", lambda _: bool(judge.requests))
    with pytest.raises(Stopped, match="step 1, which will be taken again"):
        run_here(recipe(STAGES["grpo"]), store)
    status = store.latest_run().stage("grpo")
    assert store.work(status.fingerprint).slots() == []
    assert "score" not in status.metrics
    assert any("100% of the completions of step 1 got no score" in notice for notice in status.notices)


def test_rank_asks_a_failing_judge_about_one_part_only(recipe, judge, store, monkeypatch):
    monkeypatch.setattr(writer, "ROWS_PER_PART", 2)
    monkeypatch.setattr("stages.rank.task.MIN_PROMPTS", 2)
    judge.answer = lambda request: 400
    with pytest.raises(UsageError, match="of prompts 1 to 2"):
        run_here(recipe(STAGES["rank"]), store)
    assert len(judge.requests) <= 6


def test_rewards_that_each_apply_to_their_own_task_leave_nothing_unscored(recipe, store):
    overrides = "stages.grpo.reward=[rules.py:sums, rules.py:poems]", "stages.grpo.batch_size=8", "stages.grpo.steps=1"
    stage = run_here(recipe(STAGES["grpo"], *overrides), store).stages["grpo"]
    shares = {name: value for name, value in stage.metrics.items() if name.startswith("unscored_share")}
    assert shares == {"unscored_share": 0, "unscored_share.sums": 0.25, "unscored_share.poems": 0.75}
    assert not any("no score" in notice for notice in stage.notices)


@pytest.mark.parametrize(
    ("kind", "reward", "message"),
    [
        ("grpo", "rules.py:never", "the rewards gave no score to 100%.*does not apply"),
        ("rank", "rules.py:never", "the rewards gave no score to 100%"),
        ("grpo", "rules.py:nan", "must return a finite number"),
    ],
)
def test_a_function_that_gives_no_scores_fails_the_stage(kind, reward, message, recipe, store):
    with pytest.raises(UsageError, match=message):
        run_here(recipe(STAGES[kind], f"stages.{kind}.reward={reward}"), store)


def test_another_reward_does_not_cover_for_a_judge():
    completions = [{"judge": None, "format": 1.0}] * 3 + [{"judge": 0.5, "format": None}]
    shares = unscored_shares(completions, ["judge"])
    assert shares == {"unscored_share": 0.75, "unscored_share.judge": 0.75, "unscored_share.format": 0.25}
    assert "`judge` gave no score to 75%" in unscored_fault(shares, ["judge"])
    assert unscored_fault(unscored_shares(completions, []), []) is None


def test_a_reward_model_that_overflows_gives_no_score(recipe, store):
    plan = make_plan(recipe(STAGES["grpo"], "stages.grpo.reward=small/reward"), store)
    config, inputs = plan.stages[0].stage.config, {"reward": plan.external_inputs["small/reward"]}
    rewards = WeightedRewards.load(config, inputs, torch.float32, torch.device("cpu"))
    rewards.reward_model._model.hf_model.score.weight.data.fill_(math.nan)
    [parts] = rewards.by_name([(Prompt(turns("Hi")), "Hello")], ProcessGroup(), 1)
    assert not rewards.is_scored(parts)


def evaluated(*overrides):
    keys = "prompts=prompts.jsonl", "judge=judge:j", "max_new_tokens=4", *overrides
    sft = {"from": "small/sft", "data": "chats.jsonl", "steps": 2, "require": "prompts.reward >= 0"}
    return {"sft": sft}, *(f"stages.sft.evaluate.{key}" for key in keys)


@pytest.fixture
def chats(tmp_path):
    write_rows(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "Hello"}])


@pytest.mark.usefixtures("chats")
@pytest.mark.parametrize("overrides", [(), ("every=1",)], ids=["final", "periodic"])
def test_a_gate_does_not_pass_on_the_few_completions_that_were_scored(overrides, recipe, judge, store):
    judge.answer = scoring_one_in(8)
    with pytest.raises(UsageError, match=r"88% of the completions behind `prompts\.reward`"):
        run_here(recipe(*evaluated(*overrides)), store)
    judge.answer = refusing_one_in(8)
    stage = run_here(recipe(*evaluated(*overrides)), store).stages["sft"]
    assert stage.metrics["prompts.unscored_share"] == 1 / 8
    assert any("no score to 1 of the 8 completions" in notice for notice in stage.notices)


@pytest.mark.usefixtures("chats")
def test_a_win_rate_needs_the_opponents_scores_too(recipe, judge, store):
    judge.answer = lambda request: 400 if len(judge.requests) > 8 else None
    with pytest.raises(UsageError, match=r"100% of the completions that `prompts\.win_rate` compares"):
        run_here(recipe(*evaluated("versus=small/ppo")), store)


def test_a_lower_share_is_better():
    assert {direction(name) for name in ("unscored_share", "unscored_share.score", "prompts.unscored_share")} == {-1}


@pytest.mark.parametrize("is_touched", [True, False])
def test_a_stored_stage_that_never_measured_its_share_is_judged_by_its_rollouts(is_touched, recipe, judge, store):
    judge.answer = scoring_one_in(4) if is_touched else refusing_one_in(4)
    grpo = recipe(STAGES["grpo"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RLTask, "check", lambda *_, **__: None)
        status = run_here(grpo, store).stages["grpo"]
    path = store.work(status.fingerprint).location("artifact")
    manifest = Manifest.read(path)
    metrics = {name: value for name, value in manifest.metrics.items() if "unscored" not in name}
    manifest.model_copy(update={"metrics": metrics}).replace(path)

    if not is_touched:
        assert make_plan(grpo, store).stages[0].action == "skip"
        return
    with pytest.raises(UsageError, match=r"wrongly: `j` gave no score to 75%.*--upgrade"):
        run_here(grpo, store)
    judge.answer = lambda request: None
    assert run_here(grpo, store, upgrade=True).stages["grpo"].artifact == "small/grpo:v2"
