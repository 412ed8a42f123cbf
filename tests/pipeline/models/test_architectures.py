import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from jobs.plan.plan import make_plan
from pipeline.config.shapes import Dimensions
from pipeline.core.errors import UsageError
from pipeline.data.sequences import TokenSequence
from pipeline.generation.generator import Request
from pipeline.generation.local import local_generator
from pipeline.generation.sampling import SamplingParams
from pipeline.models.architecture import Architecture
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import distance, history, on_deepspeed, run_here, run_stages, small_recipe, snapshot, tensors
from tests.support.stock import outputs, stock_model, stock_tokenizer

GEMMA = {"model_type": "gemma2", "intermediate_size": 48, "head_dim": 8, "num_key_value_heads": 1, "sliding_window": 8}
ARCHITECTURES = {
    "grouped": {"heads": 4, "kv_heads": 2, "rope_base": 500},
    "windowed": {"sliding_window": 4, "tied": False},
    "llama": {"type": "llama", "kv_heads": 1, "tied": False},
    "gpt2": {"type": "GPT-2"},
    "any config": {"config": GEMMA},
}
SHORT = tuple(f"stages.{stage}.steps=2" for stage in ("pretrain", "sft", "reward", "ppo"))


def recipe_for(data, name, *more):
    keys = (f"stages.pretrain.model.{key}={json.dumps(value)}" for key, value in ARCHITECTURES[name].items())
    return small_recipe(data, *SHORT, *keys, *more)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_goes_through_all_five_stages_sees_no_future_and_decodes_as_a_full_pass_does(data, fresh, name):
    store = fresh()
    assert run_here(recipe_for(data, name, "resources.activation_checkpointing=true"), store).state == "succeeded"
    assert history(store, "ppo")[0]["ratio_gap"] < 1e-4
    assert AutoModelForSequenceClassification.from_pretrained(snapshot(store, "reward").folder).num_labels == 1
    folder = snapshot(store, "ppo").folder
    stock, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert (stock.lm_head.weight is stock.get_input_embeddings().weight) == ARCHITECTURES[name].get("tied", True)

    model, ids = FrozenModel(ModelSpec(folder, "chat")).model, np.arange(20, 40)
    changed = np.where(np.arange(20) < 12, ids, 99)
    for others in ([], [TokenSequence.for_lm(ids[3:9])]):  # Rows of one length and of several take different paths.
        one, other = (outputs(model, [TokenSequence.for_lm(each), *others], 1.0)[:19] for each in (ids, changed))
        torch.testing.assert_close(one[:11], other[:11])
        assert not torch.isclose(one[12:], other[12:]).any()

    requests = [Request(tuple(ids[:length]), (length,), SamplingParams(), 12) for length in (2, 9)]
    for request, reply in zip(requests, local_generator(model, []).generate(requests), strict=True):
        logits = stock(torch.tensor([[*request.prompt, *reply.ids]])).logits[0, len(request.prompt) - 1 : -1]
        np.testing.assert_allclose(reply.logprobs, logits.detach().log_softmax(-1)[range(12), reply.ids], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", *exhaustive("any config")])
def test_under_zero_3_each_trains_as_on_one_worker(data, fresh, name):
    alone, sharded = fresh(), fresh()
    run_here(recipe_for(data, name), alone)
    on_ranks(2, run_stages, recipe_for(data, name, *on_deepspeed(3)), sharded)
    assert distance(tensors(alone, "ppo"), tensors(sharded, "ppo")) < 1e-4


@pytest.mark.parametrize(
    "shape", [{"layers": 3}, *({"layers": 2, **each} for each in list(ARCHITECTURES.values())[:4])]
)
def test_the_planned_number_of_parameters_is_the_real_one(shape):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**Architecture(**shape).hf_config(1000)))
    assert Dimensions.of(Architecture(**shape).hf_config(1000)).parameters == model.num_parameters()


@pytest.mark.parametrize("model_type", ["opt", "gpt_bigcode", "bloom"])
def test_no_dropout_is_left_in_training_whatever_the_config_says(tmp_path, model_type):
    stock_tokenizer().save_pretrained(tmp_path)
    shape = Architecture(config={"model_type": model_type, "attention_dropout": 0.5}, layers=1, width=16, heads=2)
    model = ModelSpec(tmp_path, "base", shape.hf_config(290)).build(torch.float32).train()
    rows = [TokenSequence.for_lm(np.arange(20, 40))]
    assert torch.equal(outputs(model, rows, 1.0), outputs(model, rows, 1.0))


def test_windows_alternate_and_the_rope_base_is_set():
    config = AutoConfig.for_model(**Architecture(layers=3, sliding_window=4, rope_base=500).hf_config(10))
    assert config.layer_types == ["sliding_attention", "full_attention", "sliding_attention"]
    assert (config.sliding_window, config.rope_parameters["rope_theta"]) == (4, 500)


@pytest.mark.parametrize("source", ["folder", "artifact"])
def test_another_models_config_is_taken_with_new_weights_and_the_corpuss_vocabulary(data, store, tmp_path, source):
    stock_model(tmp_path / "other", "gpt2")
    named = tmp_path / "other" if source == "folder" else "small/sft:v1"
    recipe = small_recipe(data, "name=new", *SHORT, f"stages.pretrain.model={{config: '{named}', layers: 1}}")
    run_here(recipe.until("pretrain"), store)
    config = AutoConfig.from_pretrained(snapshot(store, "new/pretrain").folder)
    assert (config.num_hidden_layers, config.hidden_size, config.vocab_size) == (1, 32, 400)
    assert config.model_type == {"folder": "gpt2", "artifact": "qwen3"}[source]


def image_text_recipe(data, folder):
    AutoConfig.for_model("gemma3", text_config={"intermediate_size": 48, "head_dim": 8}).save_pretrained(folder)
    model = {"config": str(folder), "kv_heads": 1}
    overrides = (f"stages.pretrain.model.{key}={value}" for key, value in model.items())
    return small_recipe(data, *SHORT, *overrides).until("pretrain")


def test_an_image_text_models_config_gives_its_text_model_with_the_other_keys(data, fresh, tmp_path):
    run_here(image_text_recipe(data, tmp_path), store := fresh())
    config = AutoConfig.from_pretrained(snapshot(store, "pretrain").folder)
    assert (config.model_type, config.num_hidden_layers, config.hidden_size) == ("gemma3_text", 2, 32)
    assert (config.max_position_embeddings, config.vocab_size) == (64, 400)


def test_a_run_stops_at_an_earlier_releases_model_of_such_a_config(data, store, tmp_path, monkeypatch):
    run_here(recipe := image_text_recipe(data, tmp_path), store)
    assert make_plan(recipe, store).stages[-1].action == "skip"
    monkeypatch.setattr("stages.upgrades.models.predates_conversion", lambda _: True)
    assert "the text model in `model.config`" in make_plan(recipe, store).stages[-1].blocker
    assert make_plan(small_recipe(data).until("pretrain"), store).stages[-1].action == "skip"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("{type: lama}", "'llama'"),
        ("{heads: 4, width: 32, kv_heads: 3}", "groups"),
        ("{type: gpt2, rope_base: 100}", "learned positions"),
        ("{type: llama, sliding_window: 8}", "no sliding windows"),
        ("{type: llama, config: {model_type: gemma2}}", "whole `config`"),
        ("gone.json", "no such file"),
        ("{config: {model_type: nonesuch}}", "cannot build"),
        ("{config: {model_type: bert}, layers: 1}", "both sides"),
        ("{config: {model_type: llama, num_key_value_heads: 4}, heads: 6}", "Set both"),
        ("{config: {model_type: vit, max_position_embeddings: 8}}", "cannot build"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(data, fresh, model, message):
    with pytest.raises(UsageError, match=message):
        run_here(small_recipe(data, f"stages.pretrain.model={model}"), fresh())
