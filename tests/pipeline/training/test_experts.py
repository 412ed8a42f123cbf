"""A mixture of experts trains with its load-balancing loss."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.config.resources import Resources
from pipeline.core.distributed import ProcessGroup
from pipeline.data.sequences import TokenSequence
from pipeline.models.spec import ModelSpec
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from pipeline.training.optimizer import OptimizerConfig, parameter_groups
from pipeline.training.setup import DataProfile
from stages.sft.config import SFTConfig
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import (
    cross_entropy_of,
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    tensors,
)
from tests.support.stock import EXPERTS, stock_model

FROM_SCRATCH = (
    "stages.pretrain.model.config={model_type: qwen3_moe, num_experts: 4, num_experts_per_tok: 2, head_dim: 8, "
    "moe_intermediate_size: 16, num_key_value_heads: 1, router_aux_loss_coef: 0.1}"
)


def sft_of(data, folder, *overrides, **settings):
    sft = {"from": str(folder), "data": "sft.jsonl", "steps": 4, "batch_size": 5, "lr": 3e-3, "checkpoint_every": 1}
    return recipe_of(data, *overrides, sft=sft | settings)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("micro_batch", [1, 3])
def test_the_loss_and_its_gradient_are_transformers_on_the_whole_batch(tmp_path, model_type, micro_batch):
    stock = stock_model(tmp_path, model_type, router_aux_loss_coef=0.5, **(EXPERTS if "qwen" in model_type else {}))
    rows = [np.append([5, 6, 7], np.random.default_rng(n).integers(3, 250, n)) for n in (9, 2, 5)]
    config = SFTConfig.model_construct(lr=0.01, max_grad_norm=1e9)
    resources = Resources(engine="torch", precision="fp32", micro_batch=micro_batch, activation_checkpointing=True)
    learner = build_learner(
        StageContext(config, 0, {}, [], resources, ProcessGroup()), ModelSpec(tmp_path, "chat"), DataProfile(20, 30, 1)
    )
    metrics = learner.update(cross_entropy_of(learner, [TokenSequence.for_lm(ids) for ids in rows]))

    def padded(parts, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(part) for part in parts], True, value)

    inputs, targets = padded([ids[:-1] for ids in rows], 0), padded([ids[1:] for ids in rows], -100)
    output = stock(inputs, attention_mask=(targets >= 0).long(), output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    (loss + 0.5 * output.aux_loss).backward()
    torch.testing.assert_close((metrics["loss"], metrics["router_loss"]), (loss, output.aux_loss))
    for shard, views in learner.engine.optimizer.shards():  # Adam's first moment is a tenth of the first gradient.
        expected = stock.get_parameter(shard.name).grad.flatten()
        torch.testing.assert_close(10 * views["exp_avg"], expected, atol=1e-5, rtol=1e-3)


def test_it_evens_out_the_experts_load(data, fresh, tmp_path):
    busiest = {}
    for coefficient in (0.0, 1.0):
        settings = EXPERTS | {"num_experts": 8, "num_hidden_layers": 1, "router_aux_loss_coef": coefficient}
        stock_model(folder := tmp_path / str(coefficient), "qwen3_moe", **settings)
        run_here(sft_of(data, folder, steps=40, checkpoint_every=40, lr=0.01), store := fresh())
        last = history(store, "sft")[-10:]
        assert all(0 <= step["expert_load_min"] <= 1 <= step["expert_load_max"] for step in last)
        busiest[coefficient] = np.mean([step["expert_load_max"] for step in last])
    assert busiest[1.0] - 1 < (busiest[0.0] - 1) / 2


def test_every_stage_logs_it_and_resumes_exactly(data, fresh):
    recipe, unbroken, resumed = small_recipe(data, FROM_SCRATCH), fresh(), fresh()
    run_here(recipe, unbroken)
    for stage in ("pretrain", "sft", "reward", "ppo"):
        run_until_step(ProcessGroup(), recipe, resumed, stage, 3)
        assert all(step["router_loss"] > 1.9 for step in history(unbroken, stage))
    run_here(recipe, resumed)
    assert_same_bits(resumed, unbroken)


def test_a_router_that_is_random_in_training_resumes_exactly(data, fresh, tmp_path):
    stock_model(tmp_path, "mixtral", router_jitter_noise=0.1)
    recipe, unbroken, resumed = sft_of(data, tmp_path), fresh(), fresh()
    run_here(recipe, unbroken)
    run_until_step(ProcessGroup(), recipe, resumed, "sft", 2)
    run_here(recipe, resumed)
    assert_same_bits(resumed, unbroken, ["sft"])


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "lora"), [(3, None), *exhaustive((2, None), (3, {"rank": 2}))])
def test_sharded_it_trains_as_on_one_worker_and_resumes_exactly(data, fresh, tmp_path, zero, lora):
    """The last micro-batch of the second rank is empty."""
    stock_model(tmp_path, "qwen3_moe", router_aux_loss_coef=0.5, **EXPERTS)
    recipe = sft_of(data, tmp_path, *on_deepspeed(zero), "resources.micro_batch=2", lora=lora)
    alone, unbroken, resumed = fresh(), fresh(), fresh()
    run_here(sft_of(data, tmp_path, lora=lora), alone)
    on_ranks(2, run_stages, recipe, unbroken)
    assert distance(tensors(alone, "sft"), tensors(unbroken, "sft")) < 1e-5
    on_ranks(2, run_until_step, recipe, resumed, "sft", 2)
    on_ranks(2, run_stages, recipe, resumed)
    assert_same_bits(resumed, unbroken, ["sft"])
    assert not any(
        AutoModelForCausalLM.from_pretrained(snapshot(resumed, "sft").folder, output_loading_info=True)[1].values()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "lora"),
    [("qwen3_moe", None), *exhaustive(("gpt_oss", None), ("mixtral", None), ("qwen3_moe", {"targets": ["q_proj"]}))],
)
def test_experts_that_zero_3_has_freed_give_the_same_gradients(data, fresh, tmp_path, model_type, lora):
    """By default, DeepSpeed would keep parameters as small as these gathered."""
    stock_model(tmp_path, model_type, **EXPERTS)
    freeing = "{stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0, stage3_prefetch_bucket_size: 0}"
    sharded = (*on_deepspeed(3), f"resources.deepspeed.zero_optimization={freeing}")
    alone, freed = fresh(), fresh()
    run_here(sft_of(data, tmp_path, lora=lora), alone)
    on_ranks(2, run_stages, sft_of(data, tmp_path, *sharded, lora=lora), freed)
    assert distance(tensors(alone, "sft"), tensors(freed, "sft")) < 1e-5


def test_the_experts_have_weight_decay(tmp_path):
    model = stock_model(tmp_path, "qwen3_moe", **EXPERTS)
    groups = parameter_groups(model, OptimizerConfig("muon", 0.1, 1))
    decays = {id(parameter): group["decay"] for group in groups for parameter in group["params"]}
    assert {decays[id(each)] for name, each in model.named_parameters() if "experts" in name} == {0.1}
