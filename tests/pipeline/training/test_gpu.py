"""These skip where there is no GPU."""

import pytest
import torch

from pipeline.core import fallbacks
from pipeline.generation.engine import Request, generate
from pipeline.generation.sampling import SamplingParams
from pipeline.models.cuda_graph import CUDA_GRAPHS
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from tests.support.ranks import on_ranks
from tests.support.small import TRAINING, history, on_deepspeed, recipe_of, run_stages, small_recipe
from tests.support.stock import PACKABLE, stock_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SAVING = ("resources.offload_optimizer=true", "resources.activation_checkpointing=true", "resources.deterministic=true")


@pytest.mark.parametrize("more", [(), SAVING])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_gpus_follow_the_cpu(data, trained, fresh, zero, precision, tolerance, more):
    store, recipe = fresh(), small_recipe(data, *on_deepspeed(zero, precision), "evaluate.text=valid-text.jsonl", *more)
    on_ranks(min(2, torch.cuda.device_count()), run_stages, recipe, store, device="cuda")
    for name in TRAINING[:3]:
        ours, theirs = ([step["loss"] for step in history(each, name)] for each in (store, trained))
        assert ours == pytest.approx(theirs, abs=tolerance)
    assert history(store, "ppo")[0]["ratio_gap"] < tolerance


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("zero", [2, 3])
def test_the_other_stages_run_on_gpus(data, store, zero, lora):
    short = {"from": "small/sft", "steps": 2, "batch_size": 2, "lora": lora}
    rollouts = {"data": "prompts.jsonl", "reward": "small/reward", "max_new_tokens": 6}
    stages = {
        "sample": {"from": "small/sft", "data": "prompts.jsonl", "max_new_tokens": 6},
        "rank": {"reward": "small/reward"},
        "dpo": short | {"data": "rank"},
        "grpo": short | rollouts,
        "ppo": short | rollouts,
    }
    recipe = recipe_of(data, *on_deepspeed(zero), **stages)
    on_ranks(min(2, torch.cuda.device_count()), run_stages, recipe, store, device="cuda")
    assert history(store, "dpo")[0]["loss"] == pytest.approx(0.693, abs=1e-2)
    assert [history(store, name)[0]["kl"] for name in ("grpo", "ppo")] == pytest.approx([0, 0], abs=1e-2)


@pytest.mark.parametrize("model_type", PACKABLE)
def test_every_fast_path_passes_its_check_and_cuda_graphs_give_the_eager_tokens(tmp_path, model_type):
    stock_model(tmp_path, model_type, **PACKABLE[model_type])
    spec, device = ModelSpec(tmp_path, "chat"), torch.device("cuda")
    assert not spec.fast_paths(torch.bfloat16, device).fallbacks
    requests = [Request((5 + row,) * (1 + row), (row,), SamplingParams(), 64) for row in range(4)]
    with fallbacks.reported_to(print):
        ours = generate(FrozenModel(spec, device=device).model, requests, [])
        assert "moe" in model_type or CUDA_GRAPHS in fallbacks.details()["fast_paths"]
    assert [each.ids for each in ours] == [each.ids for each in generate(FrozenModel(spec).model, requests, [])]
