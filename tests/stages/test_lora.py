import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from tests.support.command import here
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import (
    SMALL,
    copy_of,
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    snapshot,
    tensors,
)
from tests.support.stock import stock_model

STAGES = {name: SMALL["stages"][name] | {"lora": {"rank": 2}, "steps": 3} for name in ("sft", "reward", "ppo")}
STAGES["sft"]["from"] = "small/pretrain"
STAGES["dpo"] = STAGES["reward"]
IDS = torch.arange(20, 40)[None]


@pytest.fixture(scope="module")
def adapted(data, trained, tmp_path_factory):
    store = copy_of(trained, tmp_path_factory.mktemp("adapted"))
    run_here(recipe_of(data, **STAGES), store)
    return store


def assert_peft_agrees(base, folder, family=AutoModelForCausalLM, **options):
    first = family.from_pretrained(base, **options)
    before, merged = first(IDS).logits, family.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(
        PeftModel.from_pretrained(first, folder / "adapter")(IDS).logits, merged, atol=1e-4, rtol=0
    )
    assert not torch.allclose(before, merged, atol=1e-3)


def test_the_artifact_is_the_merged_model_and_peft_loads_its_adapter(adapted, tmp_path):
    here("export", "small/ppo", tmp_path, store=adapted)
    assert_peft_agrees(start := snapshot(adapted, "sft").folder, tmp_path)
    assert_peft_agrees(start, snapshot(adapted, "reward").folder, AutoModelForSequenceClassification, num_labels=1)
    before, after = tensors(adapted, "sft"), tensors(adapted, "ppo")
    assert all(torch.equal(before[name], after[name]) != ("_proj" in name) for name in after)


def test_gpt2s_transposed_matrices_merge_and_a_wrong_target_is_named(data, store, tmp_path):
    stock_model(tmp_path, "gpt2")
    stage = STAGES["sft"] | {"from": str(tmp_path), "lora": {"rank": 2, "alpha": 5, "targets": ["c_attn", "c_proj"]}}
    run_here(recipe_of(data, sft=stage), store)
    assert_peft_agrees(tmp_path, snapshot(store, "sft").folder)
    with pytest.raises(UsageError, match="Did you mean `c_attn`"):
        run_here(recipe_of(data, "stages.sft.lora.targets=attn", sft=stage), store)


def test_the_reference_is_the_policy_with_its_adapter_off(adapted):
    first, second, _ = history(adapted, "ppo")
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])


def test_every_stage_resumes_to_the_same_bits(data, store, adapted):
    for name in STAGES:
        run_until_step(ProcessGroup(), recipe_of(data, **STAGES), store, name, 1)
    run_here(recipe_of(data, **STAGES), store)
    assert_same_bits(store, adapted, STAGES)


@pytest.mark.slow
@pytest.mark.parametrize("zero", [3, *exhaustive(2)])
def test_two_workers_go_on_from_one_workers_adapter(zero, data, store, adapted):
    run_until_step(ProcessGroup(), recipe_of(data, **STAGES), store, "sft", 1)
    on_ranks(2, run_stages, recipe_of(data, *on_deepspeed(zero), **STAGES), store)
    for name in STAGES:
        assert distance(tensors(store, name), tensors(adapted, name)) < 2e-5
