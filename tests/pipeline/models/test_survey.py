"""A published model of any architecture comes out of a stage as it went in, or `plan` refuses it."""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import distance, on_deepspeed, recipe_of, run_here, run_stages, tensors
from tests.support.stock import stock_model
from tests.support.survey import REFUSED, RIGHT, UNBUILDABLE, WRONG, survey, verdict
from tests.support.survey_models import FAMILIES

# Each has something that the others lack, and the stages that `plan` refuses for it.
UNLIKE = {
    "gpt2": (),  # Transposed linear layers, and tied embeddings.
    "gpt_neox": (),  # Its LM head is renamed as it loads.
    "mixtral": (),  # Its experts are stacked as they load.
    "deepseek_v3": (),  # Its routers have buffers.
    "gpt_oss": (),  # Attention sinks.
    "gemma4_text": ("reward",),  # Buffers in each block, and settings that differ among the layers.
    "gemma3": (),  # A vision tower, and renamed tensors.
    "qwen3_5": (),  # A vision tower, and linear attention.
    "mistral3": ("reward",),  # It has no class for text alone.
    "mamba": ("lora", "reward"),  # No attention.
    "youtu": ("sft", "lora", "reward"),  # transformers zeroes the pad token's embedding as it loads it.
    "camembert": ("reward",),  # Its LM head comes before the embeddings that it is tied to.
    "blip-2": ("sft", "lora", "reward"),  # It needs an image.
}


@pytest.mark.parametrize(("family", "refused"), UNLIKE.items(), ids=UNLIKE)
def test_a_model_comes_out_as_it_went_in(family, refused, tmp_path):
    outcomes = survey(family, tmp_path)
    kinds = {stage: kind for stage, (kind, _) in outcomes.items()}
    assert kinds == {stage: REFUSED if stage in refused else RIGHT for stage in outcomes}, outcomes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", *exhaustive("molmo3", "sarvam_moe")])
def test_tensors_that_are_transposed_or_split_to_fit_the_model_load_under_zero_3(family, tmp_path):
    outcomes = survey(family, tmp_path, *on_deepspeed(3), run=partial(on_ranks, 2, run_stages))
    assert verdict(outcomes) == RIGHT, outcomes


@pytest.mark.exhaustive
def test_a_model_whose_blocks_hold_other_blocks_trains_under_zero_3(data, fresh, tmp_path):
    layers = {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "num_key_value_heads": 4}
    stock_model(tmp_path, "zamba2", use_mamba_kernels=False, mamba_d_state=4, chunk_size=8, adapter_rank=4, **layers)
    sft = {"from": str(tmp_path), "data": "sft.jsonl", "steps": 2, "batch_size": 4}
    alone, sharded = fresh(), fresh()
    run_here(recipe_of(data, sft=sft), alone)
    on_ranks(2, run_stages, recipe_of(data, *on_deepspeed(3), sft=sft), sharded)
    assert distance(tensors(alone, "sft"), tensors(sharded, "sft")) < 1e-4


@pytest.mark.exhaustive
def test_no_architecture_is_wrong_and_nine_in_ten_are_right(tmp_path):
    outcomes = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            outcomes[family] = survey(family, Path(folder))
    verdicts = {family: verdict(outcomes[family]) for family in FAMILIES}
    assert not {family: outcomes[family] for family in FAMILIES if verdicts[family] == WRONG}
    counts = Counter(verdicts.values())
    assert counts[RIGHT] >= 0.9 * (counts[RIGHT] + counts[REFUSED])
    assert counts[UNBUILDABLE] <= 0.2 * len(FAMILIES)
