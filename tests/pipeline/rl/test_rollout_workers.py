"""Sampling on rollout workers: neither their number nor a loss changes a bit, and their weights are checked."""

import json
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from jobs.run.scheduling import run_unfinished
from pipeline.config.resources import Resources
from pipeline.config.stage import Lora
from pipeline.core.devices import CPU
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, UsageError
from pipeline.models import lora
from pipeline.models.spec import ModelSpec
from pipeline.rl import weights
from pipeline.rl.inbox import EpisodeJob, Inbox
from pipeline.rl.shares import EpisodeRequest
from pipeline.rl.weights import ReceivedWeights, WeightShard, changing_tensors
from pipeline.rl.worker import RolloutWorker
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from pipeline.training.setup import DataProfile
from stages.sft.config import SFTConfig
from tests.support.ranks import ForkedLauncher
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.rl import rl_recipes
from tests.support.slow_episodes import talkative_model, write_tasks
from tests.support.small import begin_job, history, on_deepspeed, run_here, snapshot
from tests.support.stock import stock_model


@pytest.fixture
def recipe(tmp_path):
    write_tasks(tmp_path, 30)
    defaults = {"environment": "slow.py:Slow", "reward": "small/reward", "lag": 2, "lr": 0.001}
    rl_recipe = rl_recipes(tmp_path, steps=5, batch_size=10, max_new_tokens=4, **defaults)

    def make(rollout_workers, *overrides, kind="ppo", **keys):
        resources = f"resources.rollout_workers={rollout_workers}", "resources.cpus_per_worker=1"
        return rl_recipe(kind, *resources, *overrides, **keys)

    return make


@pytest.fixture
def one_thread():
    """As many as a forked worker has, since they decide the rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run(recipe, store, **environment):
    job = begin_job(recipe, store)
    run_unfinished([job], ForkedLauncher(cpus=8, environment={"SLOW_SECONDS": "0.05"} | environment))
    return job.run.stage("rl")


@pytest.mark.slow
@pytest.mark.usefixtures("one_thread")
def test_a_run_that_resumes_on_two_workers_and_loses_one_has_the_trainers_own_bits(recipe, new_store, tmp_path):
    small = partial(recipe, steps=3, lag=1)
    run_here(small(0), alone := new_store())
    run_until_step(ProcessGroup(), small(0), store := new_store(), "rl", 1)
    assert run(small(2), store, FATAL="any", DEATHS=str(tmp_path)).resumed_from == 1
    assert (tmp_path / "any").exists()
    assert_same_bits(store, alone, ["rl"])
    step = json.loads(snapshot(store, "rl").path("metrics.jsonl").read_text().splitlines()[-1])
    assert step["trainer_wait_seconds"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model_type", "lag"), [("qwen3", 0), ("qwen3", 2), ("qwen3_moe", 2)])
def test_any_number_of_workers_gives_the_same_bits_in_episodes_of_several_turns(
    model_type, lag, recipe, new_store, tmp_path, monkeypatch
):
    keys = {"from": talkative_model(tmp_path / "model", monkeypatch, model_type), "environment": "slow.py:Patient"}
    keys |= {"kind": "grpo", "reward": "slow.py:rarely", "resample_tied": True, "batch_size": 3}
    run(recipe(0, lag=lag, steps=4, **keys), alone := new_store())
    for workers in (1, 2):
        run(recipe(workers, lag=lag, steps=4, **keys), store := new_store(), SLOW_SECONDS="0.2")
        assert_same_bits(store, alone, ["rl"])


@pytest.mark.exhaustive
def test_without_a_lag_or_tools_workers_give_the_same_episodes_up_to_rounding(recipe, new_store):
    steps = []
    for workers in (0, 1):
        run(recipe(workers, lag=0, steps=2, environment=None), store := new_store())
        steps.append([step[key] for step in history(store, "rl") for key in ("length", "entropy", "score")])
    assert steps[1] == pytest.approx(steps[0], abs=1e-3)


def test_a_worker_that_hears_of_an_earlier_stage_last_stays_with_the_later():
    worker = RolloutWorker(CPU)
    for id in (2, 1):
        worker.open(SimpleNamespace(id=id))
    assert worker._current_inbox().assignment.id == 2
    with pytest.raises(BatonError, match="The stage has ended"):
        worker.probe(1, 0, [])


def test_a_worker_keeps_a_version_for_resampling_until_a_new_one_comes(monkeypatch):
    monkeypatch.setattr(Future, "result", lambda _: None)
    inbox = Inbox(SimpleNamespace(tensor_types={}))
    jobs = [EpisodeJob(EpisodeRequest([], (version,), version), []) for version in range(3)]
    inbox.run(jobs[0])
    inbox.run(jobs[1])
    inbox.finish(jobs[0], None)
    assert inbox.versions.keys() == {0, 1}
    inbox.run(jobs[2])
    assert inbox.versions.keys() == {1, 2}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("adapter", [None, {"rank": 2}])
def test_the_only_workers_replacement_gets_old_versions_from_sharded_trainers(adapter, recipe, new_store, tmp_path):
    sharded = (*on_deepspeed(3), "resources.workers=2", "resources.max_restarts=9")
    keys = {"kind": "grpo", "batch_size": 5, "steps": 6, "lora": adapter}
    run(recipe(0, *sharded, **keys), quiet := new_store())
    deaths = tmp_path / "deaths"
    deaths.mkdir()
    status = run(recipe(1, *sharded, **keys), store := new_store(), FATAL="3 12 21", DEATHS=str(deaths))
    assert len(list(deaths.iterdir())) == 3
    assert not status.resumed_from
    assert_same_bits(store, quiet, ["rl"])


def test_an_error_in_a_reward_reads_as_it_does_on_a_trainer(recipe, store):
    with pytest.raises(UsageError, match="ZeroDivisionError") as on_trainer:
        run_here(recipe(0, reward="slow.py:broken", lag=0), store)
    with pytest.raises(UsageError) as on_worker:
        run(recipe(1, reward="slow.py:broken", lag=0), store)
    assert str(on_worker.value) == str(on_trainer.value)


def engine_of(folder, **keys):
    stock_model(folder)
    config = SFTConfig.model_construct(lr=0.01, **keys)
    context = StageContext(config, 0, {}, [], Resources(precision="bf16", engine="torch"), ProcessGroup())
    return build_learner(context, ModelSpec(folder, "chat"), DataProfile(20, 20, 1)).engine


def test_weights_and_buffers_arrive_in_bounded_buckets_and_any_stale_tensor_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", 1001)
    engine = engine_of(tmp_path)
    bias = "router_bias"
    engine.model.hf_model.register_buffer(bias, torch.rand(7))
    state = engine.model.hf_model.state_dict()
    shard = WeightShard.of(engine)
    received = ReceivedWeights(changing_tensors(engine))
    for bucket in shard.buckets():
        assert sum(piece.content.nbytes for piece in bucket) <= 1001
        received.write(bucket)
    received.checksums[0] = shard.checksums
    assert all(torch.equal(received.tensors[name], state[name]) for name in (bias, "model.embed_tokens.weight"))
    assert not received.mismatches(received.tensors)
    assert received.mismatches(received.tensors | {bias: state[bias].flip(0)}) == [bias]


def test_with_lora_only_the_adapter_moves_but_the_frozen_weights_are_checked_too(tmp_path):
    shard = WeightShard.of(engine_of(tmp_path, lora=Lora(rank=2)))
    assert shard.pieces
    assert all(lora.is_factor(piece.name) for piece in shard.pieces)
    assert "model.embed_tokens.weight" in [checksum.name for checksum in shard.checksums]
