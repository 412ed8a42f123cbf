"""Sampling on a vLLM server: what it is asked, which weights it has, and what happens when it misbehaves."""

import asyncio
import json
import threading
from itertools import count

import pytest

from jobs.plan.plan import make_plan
from pipeline.config.generator import GeneratorConfig
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, Outage, UsageError
from pipeline.generation import vllm_server
from pipeline.generation.generator import Request
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.vllm import VLLMGenerator
from pipeline.rl.source import RolloutSource
from pipeline.training.learner import Learner
from tests.support.ranks import on_ranks
from tests.support.resuming import run_until_step
from tests.support.rl import rl_recipes
from tests.support.slow_episodes import write_tasks
from tests.support.small import checksums, history, on_deepspeed, run_here, run_stages, snapshot
from tests.support.spying import record_results
from tests.support.vllm_models import vllm_models
from tests.support.vllm_server import Rejected, serving_vllm

KEY = "k3y-of-the-5erver-0123456789"


@pytest.fixture
def server(trained, monkeypatch):
    """It starts on other weights than the policy's."""
    monkeypatch.setattr(vllm_server, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(vllm_server, "PATIENCE_SECONDS", 30)
    with serving_vllm(snapshot(trained, "ppo").folder) as server:
        yield server


@pytest.fixture
def recipe(tmp_path, server):
    write_tasks(tmp_path, 12)
    generator = {"vllm": server.url, "folder": str(tmp_path / "weights")}
    defaults = {"reward": "slow.py:long", "lr": 0.002, "warmup_steps": 0, "temperature": 0.7}
    return rl_recipes(tmp_path, steps=3, batch_size=2, max_new_tokens=3, generator=generator, **defaults)


@pytest.fixture
def generator(server):
    server.label = "run.0"
    generator = VLLMGenerator(vllm_server.VLLMServer(GeneratorConfig(vllm=server.url), 0, "run"), stop_ids=[])
    yield generator
    generator.close()


def requests(number, max_tokens=2):
    return [Request((5, 6), ("key", index), SamplingParams(), max_tokens) for index in range(number)]


def is_sample(path, body, version=None):
    return path == "v1/completions" and "seed" in body and version in (None, version_of(body))


def version_of(body):
    return int(body["cache_salt"].rpartition(".")[2])


def once(server, version, action):
    """Act before the first completion of that version is sampled."""
    calls = count()

    def before(path, body):
        if is_sample(path, body, version) and next(calls) == 0:
            action()

    server.before = before


def assert_on_policy(store, steps=3):
    assert [step["ratio_gap"] < 1e-4 for step in history(store, "rl")] == [True] * steps


@pytest.mark.parametrize("kind", ["grpo", "ppo", "distill"])
def test_each_step_trains_on_what_the_server_sampled_from_its_weights(recipe, server, new_store, tmp_path, kind):
    store = new_store()
    run_here(recipe(kind, **{"held_out": 0.2} if kind == "distill" else {}), store)

    assert_on_policy(store)
    samples = [body for path, body in server.requests if is_sample(path, body) and version_of(body) >= 0]
    assert sorted(set(map(version_of, samples))) == [0, 1, 2]
    assert len({body["seed"] for body in samples}) == len(samples)
    assert all(step["entropy"] > 0 and "decode_batch" not in step for step in history(store, "rl", padding=True))
    assert not list((tmp_path / "weights").iterdir())


def test_a_servers_rounding_is_not_taken_for_a_change_of_an_fp32_policy(recipe, server, new_store):
    sample = server._sample

    def sample_with_rounding(model, body):
        choice = sample(model, body)
        choice["logprobs"]["token_logprobs"] = [logprob - 0.01 for logprob in choice["logprobs"]["token_logprobs"]]
        return choice

    server._sample = sample_with_rounding
    store = new_store()
    run_here(recipe(loss="gspo", steps=1), store)

    [step] = history(store, "rl")
    assert step["ratio_gap"] == pytest.approx(0.01, abs=1e-3)
    assert step["clip_fraction"] == 0
    assert step["kl"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("max_rank", "by_adapter"), [(8, True), (4, False)])
def test_only_the_adapter_moves_if_the_server_takes_it(recipe, server, new_store, max_rank, by_adapter):
    server.max_lora_rank = max_rank
    once(server, 1, server.restart)
    store = new_store()
    run_here(recipe(lora={"rank": 8}), store)

    assert_on_policy(store)
    assert len(server.bodies("collective_rpc")) == (2 if by_adapter else 6)
    assert len(server.adapters) == by_adapter


@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_an_ignored_update_stops_the_run_however_small_the_step(recipe, server, new_store, lora):
    server.max_lora_rank = 8
    server.config["dtype"] = "torch.bfloat16"  # Whose rounding is far more than a step's change.
    once(server, 0, lambda: setattr(server, "ignores_updates", True))
    with pytest.raises(BatonError, match="has ignored an update"):
        run_here(recipe(lora=lora), new_store())
    assert not any(is_sample(*request, version=1) for request in server.requests)


def test_a_server_with_another_model_samples_nothing(recipe, server, new_store):
    server.model.model.norm.variance_epsilon = 1.0
    with pytest.raises(BatonError, match="does not have the policy's weights"):
        run_here(recipe(), new_store())
    assert not any(is_sample(*request) for request in server.requests)


def test_a_folder_that_the_server_cannot_read_is_named(recipe, server, new_store):
    server.before = lambda path, body: path == "collective_rpc" and body["kwargs"].update(weights_path="/nowhere")
    with pytest.raises(UsageError, match=r"(?s)Cannot find any model weights.*`generator\.folder`"):
        run_here(recipe(), new_store())


def test_restarts_outages_and_a_resume_change_no_episode(recipe, server, new_store):
    quiet = new_store()
    run_here(recipe(lag=1, steps=4), quiet)
    restarts = {3: 0, 9: 503, 14: None, 22: None, 30: 0, 31: 0}  # With None, a sample is from the server's own model.
    calls = count()

    def before(path, body):
        number = next(calls) if path in ("v1/completions", "collective_rpc") else -1
        if number in restarts:
            server.restart()
            if restarts[number] is not None or not is_sample(path, body):
                raise Rejected(restarts[number] or 0, "restarting")

    server.before = before
    store = new_store()
    run_until_step(ProcessGroup(), recipe(lag=1, steps=4), store, "rl", 2)
    run_here(recipe(lag=1, steps=4), store)
    assert next(calls) > max(restarts)
    assert checksums(store, "rl") == checksums(quiet, "rl")


@pytest.mark.parametrize("lag", [1, 2])
def test_a_lag_takes_each_batch_from_its_version_with_tied_groups_resampled(
    recipe, server, new_store, monkeypatch, lag
):
    batches = record_results(monkeypatch, RolloutSource, "batch")
    run_here(recipe(lag=lag, steps=4, reward="slow.py:rarely", resample_tied=True), new_store())

    versions = [{episode.trajectory.version for group in batch.groups for episode in group} for batch in batches]
    assert versions == [{max(step - 1 - lag, 0)} for step in range(1, 5)]
    sampled = [version_of(body) for path, body in server.requests if is_sample(path, body) and version_of(body) >= 0]
    assert sampled == sorted(sampled)
    assert len(sampled) > 4 * 4


def test_with_a_lag_the_server_samples_while_the_policy_trains(recipe, server, new_store, monkeypatch):
    is_training, has_sampled = threading.Event(), threading.Event()
    once(server, 1, lambda: is_training.wait(30) and has_sampled.set())
    update = Learner.update

    def second_update_waits(learner, *terms):
        if learner.engine.optimizer.updates == 1:
            is_training.set()
            assert has_sampled.wait(30)
        return update(learner, *terms)

    monkeypatch.setattr(Learner, "update", second_update_waits)
    run_here(recipe(lag=1), new_store())
    assert has_sampled.is_set()


def run_without_a_replica(pg, recipe, store):
    from pipeline.training.zero import ZeroEngine

    ZeroEngine.unsharded = None
    run_stages(pg, recipe, store)


@pytest.mark.slow
def test_two_ranks_under_zero_3_share_the_server_and_gather_no_replica(recipe, server, new_store):
    store = new_store()
    on_ranks(2, run_without_a_replica, recipe("grpo", *on_deepspeed(3), "resources.workers=2"), store)

    assert_on_policy(store)
    assert len(server.bodies("collective_rpc")) == 5  # A step each, and the examples before and after.


def test_a_server_that_another_run_has_taken_is_left_to_it(recipe, server, new_store):
    once(server, 1, lambda: setattr(server, "label", "baton-other.7"))
    with pytest.raises(BatonError, match="Each run needs a server of its own"):
        run_here(recipe(), new_store())
    assert server.label == "baton-other.7"


def test_the_key_is_sent_and_is_neither_stored_nor_shown(recipe, server, new_store, monkeypatch):
    server.key = KEY
    store = new_store()
    with pytest.raises(UsageError, match="Set VLLM_API_KEY"):
        make_plan(recipe(), store)

    def echo():
        raise Rejected(400, f"bad request from {KEY}")

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    once(server, 1, echo)
    with pytest.raises(UsageError, match=r"bad request from \*\*\*"):
        run_here(recipe(), store)
    assert not any(KEY.encode() in path.read_bytes() for path in store.root.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("config", "message"),
    [({"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"), ({"max_model_len": 32}, "32 tokens")],
)
def test_plan_refuses_a_server_that_was_started_wrongly(recipe, server, trained, config, message):
    server.config |= config
    with pytest.raises(UsageError, match=message):
        make_plan(recipe(max_length=64), trained)


def test_plan_names_development_mode_and_only_warns_of_a_server_that_is_away(recipe, server, trained):
    def reject(status):
        def before(path, body):
            if not path.startswith("v1"):
                raise Rejected(status, "no")

        server.before = before

    reject(404)
    with pytest.raises(UsageError, match="VLLM_SERVER_DEV_MODE=1"):
        make_plan(recipe(), trained)
    reject(0)
    assert "will wait for it" in json.dumps(make_plan(recipe(), trained).warnings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("resources.rollout_workers=1", "the server does the sampling"),
        ("stages.rl.temperature=0.001", "from 0.01 to 2"),
        ("stages.rl.generator.folder=weights", "absolute path"),
        ("stages.rl.generator.vllm=http://me:secret@127.0.0.1", "no credentials"),
    ],
)
def test_what_cannot_work_is_refused(recipe, trained, override, message):
    with pytest.raises(UsageError, match=message):
        make_plan(recipe("grpo", override), trained)


def test_the_fingerprint_says_that_vllm_sampled_and_not_where(recipe):
    def settings(generator):
        return recipe(generator=generator).stages["rl"].config.fingerprinted_settings()

    here, there = settings({"vllm": "http://127.0.0.1:1"}), settings({"vllm": "http://127.0.0.1:2", "folder": "/w"})
    assert here == there == settings(None) | {"generator": "vllm"}


def test_a_completion_ends_with_its_stop_token_and_repeats_with_its_key(server, generator):
    [free] = generator.generate(requests(1, max_tokens=3))
    generator._stop_ids = [free.ids[1]]
    [stopped] = generator.generate(requests(1, max_tokens=3))
    assert (len(free.ids), free.finished) == (3, False)
    assert (stopped.ids, stopped.logprobs, stopped.finished) == (free.ids[:2], free.logprobs[:2], True)


def test_a_limit_of_the_servers_own_is_not_taken_for_the_policys_end(server, generator):
    server.config["max_new_tokens"] = 1
    with pytest.raises(UsageError, match="--generation-config vllm"):
        generator.generate(requests(1))


def test_requests_are_bounded_and_an_aborted_one_is_never_sent(server, generator):
    generator._slots = asyncio.Semaphore(2)
    both_open, may_answer = threading.Barrier(3), threading.Event()
    server.before = lambda *_: may_answer.is_set() or (both_open.wait(30), may_answer.wait(30))
    completions = generator.submit(requests(5))
    both_open.wait(30)
    completions[4].active = False
    generator.step()
    generator._wait_for(asyncio.sleep(0))
    may_answer.set()
    while generator.is_busy:
        generator.step()
    assert [len(completion.ids) for completion in completions] == [2, 2, 2, 2, 0]
    assert len(server.requests) == 4


def test_a_server_that_stays_away_ends_the_run_as_an_outage(server, generator, monkeypatch):
    monkeypatch.setattr(vllm_server, "PATIENCE_SECONDS", 0.1)
    server.is_paused = True
    with pytest.raises(Outage, match="run the same command to resume"):
        generator.generate(requests(2))


@pytest.mark.skipif(not vllm_models(), reason="`make models` downloads vLLM's request models")
def test_the_server_validates_with_vllms_own_models(server, generator):
    with pytest.raises(UsageError, match="greater than or equal"):
        generator.generate([Request((-1,), ("key",), SamplingParams(), 1)])
    server.label = "run/.0"
    generator._server.run = "run/"
    with pytest.raises(UsageError, match="cache_salt"):
        generator.generate(requests(1))
