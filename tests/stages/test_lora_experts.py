"""LoRA on a mixture's experts."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from jobs.plan.reproduction import recipe_text
from pipeline.config.parser import parse_recipe
from pipeline.config.stage import Lora
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.models import lora
from stages import KINDS
from stages.upgrades.models import reuse_warnings
from tests.support.command import here
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import distance, history, on_deepspeed, recipe_of, run_here, run_stages, snapshot, tensors
from tests.support.stock import EXPERTS, stock_model

IDS = torch.arange(20, 60)[None]
FAMILIES = {
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},  # PEFT doubles the fused stack's rank.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # Its stacks are transposed, and have biases.
}


def sft(data, source, *overrides, targets=(), **stages):
    adapter = {"rank": 2, "alpha": 5, "targets": list(targets)}
    step = {"lora": adapter, "steps": 3, "batch_size": 4, "lr": 0.01, "checkpoint_every": 1}
    stages = {name: step | stage for name, stage in stages.items()}
    return recipe_of(data, *overrides, sft=step | {"from": str(source), "data": "sft.jsonl"}, **stages)


def changed_stacks(source, store):
    """Check the adapter in plain PEFT against the merged model, and return the stacks that training has changed."""
    folder = snapshot(store, "sft").folder
    base = AutoModelForCausalLM.from_pretrained(source)
    merged = AutoModelForCausalLM.from_pretrained(folder)
    changed = {
        name.rpartition(".")[2]
        for name, parameter in base.named_parameters()
        if ".experts." in name and not torch.equal(parameter, merged.get_parameter(name))
    }
    adapted = PeftModel.from_pretrained(base, folder / "adapter")
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)
    return changed


@pytest.fixture
def as_released(monkeypatch):
    """Within it, LoRA names no experts to PEFT, and neither merges nor records those that PEFT adapts anyway."""

    def save_config(model, folder, save=lora.save_config):
        save(model, folder)
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(dict(list(json.loads(path.read_text()).items())[:6])))

    def adapter_of(model, name, find=lora._adapter_of):
        return find(model, name) if name.endswith(".weight") else None

    monkeypatch.setattr(lora, "_expert_stacks", lambda decoder: {})
    monkeypatch.setattr(lora, "save_config", save_config)
    monkeypatch.setattr(lora, "_adapter_of", adapter_of)
    return monkeypatch


@pytest.mark.parametrize("family", FAMILIES)
def test_the_experts_train_and_resume_exactly_and_peft_loads_their_adapter(data, fresh, tmp_path, family):
    stock_model(tmp_path, family, **FAMILIES[family])
    unbroken, resumed = fresh(), fresh()
    run_here(sft(data, tmp_path), unbroken)
    assert changed_stacks(tmp_path, unbroken) == {"gate_up_proj", "down_proj"}
    run_until_step(ProcessGroup(), sft(data, tmp_path), resumed, "sft", 1)
    run_here(sft(data, tmp_path), resumed)
    assert_same_bits(resumed, unbroken, ["sft"])


@pytest.mark.parametrize(
    ("targets", "stacks"),
    [
        (["q_proj"], set()),
        (["experts"], {"gate_up_proj", "down_proj"}),
        (["q_proj", "gate_proj", "up_proj"], {"gate_up_proj"}),
    ],
)
def test_targets_choose_the_stacks(data, fresh, tmp_path, targets, stacks):
    stock_model(tmp_path, "qwen3_moe", **EXPERTS)
    store = fresh()
    run_here(sft(data, tmp_path, targets=targets), store)
    assert changed_stacks(tmp_path, store) == stacks


def test_the_backward_pass_keeps_no_copy_of_the_experts(tmp_path):
    model = stock_model(tmp_path, "qwen3_moe", **EXPERTS | {"num_experts": 64, "moe_intermediate_size": 64})
    stack_bytes = model.model.layers[0].mlp.experts.down_proj.nbytes
    lora.adapt(model, Lora(rank=2))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.untyped_storage()), print):
        model(IDS)
    assert max(storage.nbytes() for storage in saved if storage.data_ptr() not in weights) < stack_bytes


@pytest.mark.slow
@pytest.mark.parametrize("zero", [3, *exhaustive(1, 2)])
def test_under_zero_it_trains_and_samples_as_on_one_worker(data, fresh, tmp_path, zero):
    stock_model(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"])
    rule = tmp_path / "rule.py"
    rule.write_text("def score(prompt, completion):\n    return sum(map(ord, completion)) % 7\n")
    grpo = {"data": "prompts.jsonl", "reward": f"{rule}:score", "steps": 2, "max_new_tokens": 3, "kl_coef": 0.1}
    # The first KL is the mean of decoding's rounding errors, which are about 1e-6 each. Many episodes average them out.
    grpo |= {"batch_size": 24, "group_size": 2, "unfinished": "last"}
    alone, sharded = fresh(), fresh()
    run_here(sft(data, tmp_path, grpo=grpo), alone)
    on_ranks(2, run_stages, sft(data, tmp_path, *on_deepspeed(zero), grpo=grpo), sharded)
    for name in ("sft", "grpo"):
        assert distance(tensors(sharded, name), tensors(alone, name)) < 2e-5
    first, second = history(sharded, "grpo")
    assert abs(first["kl"]) < 1e-6 < abs(second["kl"])


@pytest.mark.parametrize(("family", "stacks"), [("qwen3_moe", set()), ("qwen2_moe", {"gate_up_proj", "down_proj"})])
def test_a_released_checkpoint_resumes_with_the_factors_that_it_has(data, fresh, tmp_path, as_released, family, stacks):
    stock_model(tmp_path, family, **FAMILIES[family])
    store = fresh()
    run_until_step(ProcessGroup(), sft(data, tmp_path), store, "sft", 1)
    as_released.undo()
    assert run_here(sft(data, tmp_path), store).stages["sft"].resumed_from == 1
    assert changed_stacks(tmp_path, store) == stacks


def test_the_printed_recipe_of_a_released_artifact_keeps_its_experts_frozen(data, fresh, tmp_path, as_released):
    stock_model(tmp_path, "qwen3_moe", **EXPERTS)
    released, repeated = fresh(), fresh()
    run_here(sft(data, tmp_path), released)
    as_released.undo()
    text = recipe_text("small/sft:v1", snapshot(released, "sft"), released)
    run_here(parse_recipe(parse_yaml(text, ""), KINDS), repeated)
    assert distance(tensors(repeated, "sft"), tensors(released, "sft")) == 0
    artifact = snapshot(released, "sft")
    artifact.manifest.details.whole_model = False
    assert "experts frozen" in reuse_warnings(artifact)[0]
    shutil.rmtree(artifact.directory)
    assert recipe_text("small/sft:v1", artifact, released)


def test_a_released_artifact_stays_cached_unless_its_experts_were_not_merged(data, fresh, tmp_path, as_released):
    stores = {family: fresh() for family in ("qwen3_moe", "qwen2_moe")}
    for family, store in stores.items():
        stock_model(tmp_path / family, family, **FAMILIES[family])
        run_here(sft(data, tmp_path / family), store)
    as_released.undo()
    child = {"from": "small/sft@1", "data": "sft.jsonl", "steps": 1, "batch_size": 2}
    run_here(recipe_of(data, "name=child", sft=child), stores["qwen2_moe"])
    with pytest.raises(UsageError, match="small/sft@1, which child/sft descends from, wrongly"):
        run_here(recipe_of(data, "name=grandchild", sft=child | {"from": "child/sft"}), stores["qwen2_moe"])
    assert run_here(sft(data, tmp_path / "qwen3_moe"), stores["qwen3_moe"]).stages["sft"].state == "cached"
    recipe = sft(data, tmp_path / "qwen2_moe")
    with pytest.raises(UsageError, match=r"left out of the merged model.*--upgrade"):
        run_here(recipe, stores["qwen2_moe"])
    run_here(recipe, stores["qwen2_moe"], upgrade=True)
    assert changed_stacks(tmp_path / "qwen2_moe", stores["qwen2_moe"]) == {"gate_up_proj", "down_proj"}
    here("rm", "small/sft:v1", "--yes", store=stores["qwen2_moe"])
    assert run_here(recipe, stores["qwen2_moe"]).stages["sft"].state == "cached"
