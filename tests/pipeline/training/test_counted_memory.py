"""The memory that `baton plan` prints, against the tensors of real DeepSpeed and the real KV cache on one rank."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.config.stage import Lora
from pipeline.models.spec import ModelSpec
from tests.support.fake_gpu import Step, count
from tests.support.grids import exhaustive
from tests.support.shapes import (
    GEMMA2_9B,
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_70B,
    MIXTRAL,
    QWEN3_8B,
    QWEN3_30B,
    SCORER,
    Planner,
    chat,
    pair,
    prompt,
)

pytestmark = pytest.mark.slow

SHAPES = {"Llama-8B": LLAMA_8B, "Qwen3-8B": QWEN3_8B, "Gemma-2-9B": GEMMA2_9B, "Qwen3-30B-A3B": QWEN3_30B}
EIGHT_B = ["Llama-8B", "Qwen3-8B"]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.models.trainability.check_trainable", lambda _: None)  # It is slow at this width.
    return Planner(tmp_path)


@pytest.fixture
def spec(plan):
    def of(config, product="chat", **options):
        folder = Path(plan.folder({}, "tokenizer"))
        return ModelSpec(folder, product, config, new_head=product == "reward", **options)

    return of


def micro_batch(stage, length, most_rows):
    return [length] * min(stage["layout"]["micro_batch"], most_rows, max(2**16 // length, 1))


def assert_as_planned(stage, step):
    printed = stage["memory_bytes"][str(stage["zero"])]
    counted = count(step)
    assert not [warning for warning in stage["warnings"] if "fit" in warning]
    assert counted.peak < 80e9
    assert printed == pytest.approx(counted.peak, rel=0.15)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("shape", "resources"), [("Llama-8B", {"zero": 3}), *((shape, {}) for shape in SHAPES)])
def test_sft_at_32k(plan, spec, shape, resources):
    stage = plan("sft", SHAPES[shape], [chat(33_000)], resources, max_length=32_768)
    assert_as_planned(stage, Step([spec(SHAPES[shape])], stage["layout"], micro_batch(stage, 32_768, 4)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", EIGHT_B)
def test_pretraining_at_128k(plan, spec, shape):
    stage = plan("pretrain", SHAPES[shape], [{"text": "Some text."}])
    assert_as_planned(stage, Step([spec(SHAPES[shape])], stage["layout"], micro_batch(stage, 131_072, 4), "muon"))


@pytest.mark.parametrize(
    ("shape", "groups", "resources"),
    [("Llama-8B", 2, {}), *exhaustive(("Llama-8B", 1, {}), ("Llama-8B", 8, {"zero": 3}), ("Qwen3-8B", 1, {}))],
)
def test_grpo_with_completions_of_8k(plan, spec, shape, groups, resources):
    keys = {"reward": "builtin:exact", "max_new_tokens": 8192, "batch_size": 8 * groups, "group_size": 8}
    stage = plan("grpo", SHAPES[shape], [prompt(500)], resources, **keys)
    policy = spec(SHAPES[shape])
    prompts = [(group,) * 500 for group in range(groups) for _ in range(8)]
    rows = micro_batch(stage, 8692, 8 * groups)
    assert_as_planned(stage, Step([policy], stage["layout"], rows, frozen=[policy], prompts=prompts, new_tokens=8192))


@pytest.mark.exhaustive
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_each_zero_stage_with_short_rows(plan, spec, zero):
    """The state is then most of the memory, so that the activations cannot hide an error in it."""
    shape = LLAMA_8B | {"num_hidden_layers": 20}
    stage = plan("sft", shape, [chat(600)], {"zero": zero, "micro_batch": 1}, max_length=512)
    assert_as_planned(stage, Step([spec(shape)], stage["layout"], [512]))


@pytest.mark.parametrize("zero", [3, *exhaustive(1, 2)])
def test_a_mixture_holds_no_second_copy_of_its_experts_or_their_gradients(plan, spec, zero):
    shape = MIXTRAL | {"num_hidden_layers": 4}
    stage = plan("sft", shape, [chat(600)], {"zero": zero, "micro_batch": 1}, max_length=512)
    assert_as_planned(stage, Step([spec(shape)], stage["layout"], [512]))


@pytest.mark.exhaustive
def test_offloading_moves_to_the_hosts_what_it_takes_from_the_gpu(plan, spec):
    """Without a GPU, the count cannot tell which side a tensor is on, and has their sum."""
    shape = LLAMA_8B | {"num_hidden_layers": 12}
    stage = plan("sft", shape, [chat(600)], {"zero": 3, "micro_batch": 1, "offload_optimizer": True}, max_length=512)
    hosts = 1e9 * int(re.search(r"hosts must have about (\d+) GB", stage["layout_reason"])[1])
    stage["memory_bytes"]["3"] += hosts / 8
    assert_as_planned(stage, Step([spec(shape)], stage["layout"], [512]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("shape", "rank"), [("Llama-8B", 16), ("Llama-8B", 256), ("Qwen3-30B-A3B", 16)])
def test_lora(plan, spec, shape, rank):
    stage = plan("sft", SHAPES[shape], [chat(9000)], max_length=8192, lora={"rank": rank})
    policy = spec(SHAPES[shape], lora=Lora(rank=rank))
    assert_as_planned(stage, Step([policy], stage["layout"], micro_batch(stage, 8192, 4)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dpo", "reward"])
def test_pairs(plan, spec, kind):
    stage = plan(kind, LLAMA_8B, [pair(4096)], max_length=4096)
    rows = [4096, 4096] * len(micro_batch(stage, 8192, 4))
    step = Step([spec(LLAMA_8B, "reward")], stage["layout"], rows)
    if kind == "dpo":
        step = replace(step, learners=[spec(LLAMA_8B)], frozen=[spec(LLAMA_8B)])
    assert_as_planned(stage, step)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("policy", "reward"), [(LLAMA_8B, LLAMA_1B), (LLAMA_1B, LLAMA_8B)], ids=["small", "large"])
def test_ppo_with_a_reward_model_of_another_size(plan, spec, policy, reward):
    stage = plan("ppo", policy, [prompt(1500)], reward=plan.folder(reward | SCORER, "reward"))
    learners = [spec(policy), spec(reward, "reward")]
    prompts = [(row,) * 1500 for row in range(8)]
    rows = micro_batch(stage, 2012, 4)
    assert_as_planned(stage, Step(learners, stage["layout"], rows, frozen=learners, prompts=prompts, new_tokens=512))


@pytest.mark.exhaustive
def test_distilling_a_70b_teacher(plan, spec):
    stage = plan("distill", LLAMA_8B, [prompt(200)], teacher=plan.folder(LLAMA_70B, "teacher"))
    prompts = [(row,) * 200 for row in range(8)]
    step = Step([spec(LLAMA_8B)], stage["layout"], micro_batch(stage, 712, 8), prompts=prompts, new_tokens=512)
    assert_as_planned(stage, replace(step, frozen=[spec(LLAMA_70B)]))
