"""Sampling ahead of training: which weights a batch is from, the corrections for that, and checkpoints in between."""

import copy
import json
from collections import deque

import pytest
import torch

from baton.report.summary import _role_balance
from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Stopped, UsageError
from pipeline.rl import controllers
from pipeline.rl.controllers import KLController, LengthController
from pipeline.rl.sampler import TrainerSampler
from pipeline.rl.task import RLTask
from pipeline.store.progress import Progress
from pipeline.training import loop
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.rl import rl_recipes
from tests.support.slow_episodes import talkative_model, write_tasks
from tests.support.small import checksums, history, run_here, snapshot
from tests.support.spying import record_argument

IN_FLIGHT = "rollouts/in-flight.json"
WIDE = pytest.mark.exhaustive


@pytest.fixture
def recipe(tmp_path):
    write_tasks(tmp_path, 15)
    defaults = {"environment": "slow.py:Slow", "reward": "slow.py:long", "lag": 2, "lr": 0.002, "warmup_steps": 0}
    return rl_recipes(tmp_path, steps=5, batch_size=3, max_new_tokens=4, **defaults)


@pytest.fixture
def requests(monkeypatch):
    return record_argument(monkeypatch, TrainerSampler, "start", 1)


def versions(rollouts):
    return [{episode.trajectory.version for episode in rollout.episodes} for rollout in rollouts]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("grpo", {}),
        pytest.param("grpo", {"reward": "slow.py:rarely", "resample_tied": True, "lora": {"rank": 2}}, marks=WIDE),
        pytest.param("ppo", {"critic_warmup": 1}, marks=WIDE),
    ],
)
def test_every_turn_of_a_slow_episode_has_its_versions_log_probabilities_in_transformers(
    kind, keys, recipe, store, rollouts, monkeypatch, tmp_path
):
    model = talkative_model(tmp_path / "model", monkeypatch)
    weights, tasks, copies, sample = {}, [], [], RLTask.sample

    def keep_weights_and_sample(task, step):
        state = task.policy.engine.model.hf_model.state_dict()
        weights[step - 1] = copy.deepcopy(state)
        monkeypatch.setenv("HOLD", str(step) if step in (2, 3) else "")
        sampled = sample(task, step)
        torch.testing.assert_close(state, weights[step - 1], atol=0, rtol=0)  # Training goes on from the latest.
        copies.append(len(task.source.sampler._copies))
        tasks.append(task)
        return sampled

    monkeypatch.setattr(RLTask, "sample", keep_weights_and_sample)
    run_here(recipe(kind, **{"from": model, "environment": "slow.py:Patient", "lag": 1, "steps": 4}, **keys), store)
    assert versions(rollouts) == [{0}, {0}, {1}, {2}]
    assert max(copies) == 1

    spec = tasks[0].policy.engine.spec
    stock = spec.from_pretrained()
    spec.choose_trained_parameters(stock)
    for version, rollout in zip((0, 0, 1, 2), rollouts, strict=True):
        stock.load_state_dict(weights[version])
        for trajectory in (episode.trajectory for episode in rollout.episodes):
            assert trajectory.turns == 2
            assert trajectory.logprobs == pytest.approx(stock_logprobs(stock, trajectory), abs=1e-4)
    assert (rollouts[-1].logprobs - rollouts[-1].layout.sampler_logprobs).abs().max() > 0.01


@torch.no_grad()
def stock_logprobs(stock, trajectory):
    logprobs = []
    for row in trajectory.rows:
        ids = torch.tensor(row.ids)
        of_next = stock(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        logprobs += of_next[torch.tensor(row.loss_mask[1:]), 0].tolist()
    return logprobs


def test_each_prompt_is_sampled_once_and_no_weights_are_copied_for_batches_that_end(
    recipe, store, requests, monkeypatch
):
    monkeypatch.setattr(TrainerSampler, "_copy_published", lambda _: pytest.fail("copied"))
    run_until_step(ProcessGroup(), recipe(environment=None), store, "rl", 1)
    run_here(recipe(environment=None), store)
    numbers = [
        prompt.row.columns["number"] for request in requests if request.needs_scores for prompt in request.prompts
    ]
    assert sorted(numbers) == list(range(15))
    assert IN_FLIGHT not in snapshot(store, "rl@5").manifest.files
    has_decoded = ["decode_batch" in step for step in history(store, "rl", padding=True)]
    assert has_decoded == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("grpo", {"reward": "slow.py:rarely", "resample_tied": True, "lora": {"rank": 2}}),
        pytest.param("ppo", {"reward": "small/reward", "critic_warmup": 0}, marks=WIDE),
        pytest.param("distill", {"held_out": 0.2}, marks=WIDE),
    ],
)
def test_it_resumes_to_the_same_bits_however_slow_the_episodes(kind, keys, recipe, new_store, monkeypatch):
    run_here(recipe(kind, **keys), unbroken := new_store())
    monkeypatch.setenv("SLOW_SECONDS", "0.05")
    run_until_step(ProcessGroup(), recipe(kind, **keys), store := new_store(), "rl", 2)
    assert run_here(recipe(kind, **keys), store).stages["rl"].resumed_from == 2
    assert json.loads(snapshot(store, "rl@2").path(IN_FLIGHT).read_text()).keys() == {"3", "4"}
    assert_same_bits(store, unbroken, ["rl"])


def test_the_gradient_and_the_kl_are_weighted_by_the_samplers_probabilities(recipe, store, rollouts, monkeypatch):
    seen = record_argument(monkeypatch, RLTask, "policy_term", 2)
    run_here(recipe(steps=2, kl_coef=0.5), store)
    rollout, advantages, step = rollouts[1], seen[1], history(store, "rl")[1]
    weights = (rollout.logprobs - rollout.layout.sampler_logprobs).exp().clamp(max=3)
    k3 = (-rollout.kl).exp() + rollout.kl - 1
    assert step["ratio_gap"] > 0.01
    assert step["loss"] == pytest.approx(float((weights * (0.5 * k3 - advantages)).mean()), abs=1e-4)
    assert step["kl"] == pytest.approx(float((weights * rollout.kl).sum()) / 6)


def test_the_teachers_kl_is_weighted_as_its_loss_is(recipe, store):
    run_here(recipe("distill", steps=2, environment=None), store)
    step = history(store, "rl")[1]
    assert step["ratio_gap"] > 0.01
    assert step["teacher_kl"] == pytest.approx(step["loss"])


@pytest.mark.parametrize(
    "branches",
    [
        {"same": ({}, [{0}, {1}, {2}]), "rescored": ({"reward": "slow.py:rarely"}, [{2}, {2}, {2}])},
        pytest.param(
            {
                "longer": ({"steps": 6, "lr": 0.003}, [{0}, {1}, {2}, {3}]),
                "shorter": ({"steps": 3}, [{0}]),
                "hotter": ({"temperature": 1.5}, [{2}, {2}, {2}]),
            },
            marks=WIDE,
        ),
    ],
)
def test_a_branch_keeps_the_batches_in_flight_unless_it_would_sample_others(branches, recipe, store, rollouts):
    run_here(recipe(checkpoint_every=2, keep_checkpoints=9), store)
    for name, (keys, expected) in branches.items():
        rollouts.clear()
        run_here(recipe("grpo", f"name={name}", branch="small/rl@2", **keys), store)
        assert versions(rollouts) == expected, name
        if not keys:
            assert checksums(store, f"{name}/rl") == checksums(store, "rl")


def test_a_stop_does_not_hang_on_an_episode_in_flight(recipe, store, requests, monkeypatch):
    monkeypatch.setattr(loop, "_IN_FLIGHT_SECONDS", 0)
    monkeypatch.setattr("pipeline.rl.source._POLL_SECONDS", 0.01)
    sample = RLTask.sample

    def sample_slowly_after_the_first_step(task, step):
        monkeypatch.setenv("SLOW_SECONDS", "600" if step > 1 else "0")
        return sample(task, step)

    monkeypatch.setattr(RLTask, "sample", sample_slowly_after_the_first_step)
    monkeypatch.setattr(Progress, "stop_requested", lambda _: len(requests) > 4)
    with pytest.raises(Stopped, match="step 2, which is not saved"):
        run_here(recipe(batch_size=15), store)


def test_batches_that_a_reward_failed_on_are_not_checkpointed(recipe, new_store, requests, monkeypatch):
    flaky = recipe(reward="slow.py:down", checkpoint_every=1)
    run_here(flaky, unbroken := new_store())
    last = [str(prompt.row.columns["number"]) for prompt in requests[-2].prompts]
    monkeypatch.setenv("UNSCORED", " ".join(last))
    requests.clear()
    monkeypatch.setattr(Progress, "stop_requested", lambda _: len(requests) > 5)
    with pytest.raises(Stopped, match="step 3, which will be taken again"):
        run_here(flaky, store := new_store())
    monkeypatch.undo()
    assert run_here(flaky, store).stages["rl"].resumed_from == 2
    assert_same_bits(store, unbroken, ["rl"])


def test_only_a_lag_above_0_is_in_the_fingerprint_and_it_needs_importance_weights(recipe, trained):
    assert "lag" not in recipe(lag=0).stages["rl"].config.fingerprinted_settings()
    assert recipe().stages["rl"].config.fingerprinted_settings()["lag"] == 2
    with pytest.raises(UsageError, match="`lag` needs importance weights"):
        make_plan(recipe(importance_cap=0), trained)


def kl_swing(lag):
    """The KL moves fast towards that of the optimal policy, which is inverse to the coefficient's square."""
    controller, kls = KLController(0.2, target=5), deque([0.0] * (lag + 1), maxlen=lag + 1)
    seen = []
    for _ in range(1000):
        controller.update(kls[0], lag)
        kls.append(kls[-1] + 0.7 * (1 / controller.coef**2 - kls[-1]))
        seen.append(kls[-1] / 5)
    return max(abs(kl - 1) for kl in seen[-100:])


def length_swing(lag):
    """The length drifts up, and each step moves it by the bonus's slope."""
    controller, lengths = LengthController(), deque([100.0] * (lag + 1), maxlen=lag + 1)
    seen = []
    for _ in range(1000):
        shorter, longer = controller.bonus(lengths[0] + torch.tensor([-10.0, 10.0]), lag).tolist()
        lengths.append(lengths[-1] + 1 + 10 * (longer - shorter) / 0.2)
        seen.append(lengths[-1] / 100)
    return max(abs(length - 1) for length in seen[-100:])


@pytest.mark.parametrize("swing", [kl_swing, length_swing])
def test_the_controllers_settle_under_a_lag_that_their_full_gains_would_not_bear(swing, monkeypatch):
    assert max(map(swing, (0, 1, 2, 4, 8, 16))) < 0.08
    monkeypatch.setattr(controllers, "_slowdown", lambda _: 1)
    assert swing(16) > 0.2


@pytest.mark.parametrize(
    ("trainers", "workers", "tools", "advice"),
    [
        (6, 0, 0, "add `resources.rollout_workers`"),
        (0, 6, 0, "add `resources.workers`"),
        (5, 5, 0, "raise `lag`"),
        (6, 0, 7, "70% for tools"),
        (1, 1, 0, "in balance"),
    ],
)
def test_the_report_says_which_role_to_add(trainers, workers, tools, advice):
    step = {"trainer_wait_seconds": trainers, "rollout_wait_seconds": workers, "tool_wait_seconds": tools}
    [line] = _role_balance([{}, step | {"generation_seconds": trainers, "other_seconds": 10 - trainers}])
    assert advice in line
