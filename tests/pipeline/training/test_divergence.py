import random

import pytest

from pipeline.core.errors import Diverged
from pipeline.store.gc import find_garbage, remove_garbage
from pipeline.training.divergence import DivergenceMonitor
from stages.pretrain.task import Pretraining
from tests.support.small import run_here, small_recipe

HEALTHY = [2 + 5 * 0.97**step for step in range(300)]


def monitored(losses, chance_loss=7.0):
    monitor = DivergenceMonitor(chance_loss)
    for loss in losses:
        monitor.update(loss)
    return monitor


@pytest.mark.parametrize(
    "losses",
    [
        [*HEALTHY, 30, 12, 6, 4, 3, 2.5, 2.2],
        [loss * (8 if step % 20 == 19 else 1) for step, loss in enumerate(HEALTHY)],
        [*HEALTHY, *[3.0] * 200],
        [random.Random(step).expovariate(1) for step in range(5000)],
        [*[7.0] * 20, *HEALTHY],
    ],
    ids=["a spike", "a spike every 20 steps", "harder data", "batches of one row", "a slow warm-up"],
)
def test_a_healthy_runs_spikes_and_noise_raise_no_alarm(losses):
    assert monitored(losses).last_divergence is None


@pytest.mark.parametrize(
    ("losses", "first_step"),
    [
        ([6.9, *[87] * 100], 2),
        ([6.5, *[7.0] * 101], 3),
        ([*HEALTHY, *[6.5] * 100], 301),
        ([*HEALTHY, *[40, 40, 2] * 50], 301),
    ],
    ids=["from the start", "a uniform output", "back to guessing", "on and off"],
)
def test_a_loss_that_stays_high_has_diverged(losses, first_step):
    monitor = monitored(losses)
    assert (monitor.is_lasting(at_end=False), monitor.last_divergence.first_step) == (True, first_step)


def test_a_long_spike_that_recovers_is_only_warned_of():
    monitor = monitored([*HEALTHY, *[20] * 30, *[2.5] * 10])
    assert (monitor.is_lasting(at_end=True), monitor.last_divergence.last_step) == (False, 330)


def test_divergence_stops_what_follows_unless_the_recipe_says_otherwise(data, fresh):
    store, blown_up = fresh(), ("stages.pretrain.lr=10", "stages.pretrain.steps=16")
    with pytest.raises(Diverged, match=r"diverged at step \d"):
        run_here(small_recipe(data, *blown_up), store)
    stages = store.latest_run().status().stages
    assert (stages["pretrain"].artifact, stages["sft"].state) == (None, "pending")
    assert any("diverging" in notice for notice in stages["pretrain"].notices)

    for _ in ("trained", "cached"):
        recipe = small_recipe(data, *blown_up, "stages.pretrain.stop_on_divergence=false").until("pretrain")
        assert "Warning: The loss diverged" in run_here(recipe, store).stages["pretrain"].notices[-1]
    with pytest.raises(Diverged):
        run_here(small_recipe(data, *blown_up), store)


def test_the_last_good_checkpoint_is_named_and_outlives_pruning_and_gc(data, fresh, monkeypatch):
    step = Pretraining.step
    monkeypatch.setattr(Pretraining, "step", lambda task, n: step(task, n) | ({"loss": 50.0} if n >= 6 else {}))
    recipe, store = small_recipe(data, "stages.pretrain.steps=20", "stages.pretrain.keep_checkpoints=1"), fresh()
    with pytest.raises(Diverged, match=r"diverged at step 6.*last good checkpoint is at step 4"):
        run_here(recipe, store)
    remove_garbage(store, list(find_garbage(store)))
    assert 4 in store.work(store.latest_run().stage("pretrain").fingerprint).checkpoint_steps()
