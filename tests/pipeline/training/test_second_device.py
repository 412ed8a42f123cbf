"""Every stage, evaluation and generation on a device other than the host, which refuses mixed devices as CUDA does."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pipeline.core.distributed import ProcessGroup
from pipeline.generation.generator import Request
from pipeline.generation.local import local_generator
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.text import GenerationParams, TextGenerator, encode_text
from pipeline.models import packed_recurrence
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from pipeline.training.learner import Learner
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import TRAINING, history, recipe_of, run_stages, small_recipe, snapshot
from tests.support.stock import PACKABLE, stock_model

EVALUATIONS = (
    *("evaluate.text=valid-text.jsonl", "evaluate.rankings=valid-rankings.jsonl"),
    *("evaluate.answers=valid-answers.jsonl", "evaluate.max_new_tokens=4", "evaluate.limit=8"),
)
OWN_STAGE = Path(__file__).parents[1] / "store/format-1-full/hinge.py"


def _with_second_device(pg, function, *arguments):
    from tests.support.second_device import DEVICE

    return function(replace(pg, device=DEVICE), *arguments)


def on_second_device(function, *arguments):
    return on_ranks(1, _with_second_device, function, *arguments)[0]


def mistakes_caught(pg):
    values, caught = torch.ones(3, device=pg.device), 0
    for mistake in (lambda: values + torch.ones(3), values.numpy, lambda: torch.ones(3)[values.long()]):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
        caught += 1
    return caught, (values * torch.tensor(2)).tolist()


def test_the_device_refuses_what_cuda_refuses():
    assert on_second_device(mistakes_caught) == (3, [2, 2, 2])


def run_counting_waits_in_updates(pg, recipe, store):
    from tests.support.second_device import host_waits

    update, waits = Learner.update, []

    def counted(*arguments, **options):
        before = len(host_waits)
        metrics = update(*arguments, **options)
        waits.extend(map(str, host_waits[before:]))
        return metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "update", counted)
        return run_stages(pg, recipe, store), waits


@pytest.mark.slow
def test_the_five_stages_and_their_evaluations_follow_the_cpu_and_no_update_waits_for_the_device(data, trained, fresh):
    status, waits = on_second_device(run_counting_waits_in_updates, small_recipe(data, *EVALUATIONS), store := fresh())
    assert not waits
    assert any(key.startswith("answers.") for key in status.stages["ppo"].metrics)
    for name in TRAINING:
        details = snapshot(store, name).manifest.details
        assert (details.setup.device, details.fallbacks) == ("simulated", {})
        ours, theirs = ([step["loss"] for step in history(each, name)] for each in (store, trained))
        assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{"rank": 2}, *exhaustive(None)])
def test_the_other_stages_run_and_no_update_waits_for_the_device(data, store, lora):
    short = {"from": "small/sft", "steps": 2, "batch_size": 2, "lora": lora}
    rollouts = {"data": "prompts.jsonl", "reward": "small/reward", "max_new_tokens": 6}
    stages = {
        "own": short | {"kind": f"{OWN_STAGE}:Hinge", "data": "rankings.jsonl"},
        "sample": {"from": "small/sft", "data": "prompts.jsonl", "max_new_tokens": 6},
        "rank": {"reward": "small/reward"},
        "dpo": short | {"data": "rank"},
        "grpo": short | rollouts,
    }
    _, waits = on_second_device(run_counting_waits_in_updates, recipe_of(data, **stages), store)
    assert not waits
    assert history(store, "dpo")[0]["loss"] == pytest.approx(0.693, abs=1e-3)
    assert history(store, "grpo")[0]["kl"] == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
def test_a_resume_in_bf16_is_exact(data, fresh):
    recipe, unbroken, resumed = small_recipe(data, "resources.precision=bf16").until("pretrain"), fresh(), fresh()
    on_second_device(run_stages, recipe, unbroken)
    on_second_device(run_until_step, recipe, resumed, "pretrain", 3)
    on_second_device(run_stages, recipe, resumed)
    assert_same_bits(resumed, unbroken, ["pretrain"])


def generate_counting_waits(pg, folder, requests):
    from tests.support.second_device import host_waits

    # Loading checks a backward pass, and recomputing in one aborts torch on a device that is written in Python.
    packed_recurrence.checkpoint = lambda function, *inputs, **_: function(*inputs)
    model = FrozenModel(ModelSpec(folder, "chat"), device=pg.device).model
    generator = local_generator(model, [3, 4])
    host_waits.clear()
    return generator.generate(requests), len(host_waits)


@pytest.mark.parametrize("model_type", ["qwen3", *exhaustive("gemma2", "gpt2", "qwen3_5_text")])
def test_generation_gives_the_cpus_tokens_and_waits_for_the_device_once_in_16(tmp_path, model_type):
    stock_model(tmp_path, model_type, **PACKABLE[model_type])
    requests = [Request((5 + row,) * (1 + row), (row,), SamplingParams(0.9, 50, 0.95), 64) for row in range(6)]
    completions, waits = on_second_device(generate_counting_waits, tmp_path, requests)
    expected = local_generator(FrozenModel(ModelSpec(tmp_path, "chat")).model, [3, 4]).generate(requests)
    assert [completion.ids for completion in completions] == [completion.ids for completion in expected]
    assert max(len(completion.ids) for completion in completions) == 64
    assert 0 < waits <= 64 / 16


def streamed_text(pg, folder):
    spec = ModelSpec(folder, "chat")
    generator = TextGenerator(spec, FrozenModel(spec, device=pg.device).model)
    params = GenerationParams(SamplingParams(0.8, repetition_penalty=1.3), 10, seed=0, samples=2, top_logprobs=2)
    return generator.generate(generator.requests([encode_text(spec, "Hello", raw=False)], params))


@pytest.mark.parametrize("model_type", ["llama", "bloom", "openai-gpt"])
def test_every_kind_of_kv_cache_streams_the_cpus_text(tmp_path, model_type):
    stock_model(tmp_path, model_type)
    assert on_second_device(streamed_text, tmp_path) == streamed_text(ProcessGroup(), tmp_path)
