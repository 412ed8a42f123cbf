"""A published model's weights come out of a stage as they went in, but for what was trained."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.folders import read_json
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import history, run_here, tensors
from tests.support.stock import BARE, stock_model, stock_tokenizer, turns
from tests.support.tuning import COMPLETION, PROMPTS, Tuning, assert_same_logits, completion_loss, edit_json, load

WEIGHTS = "model.safetensors"
ROUTER_BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"
with_and_without_lora = pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])


@pytest.fixture
def tuning(tmp_path):
    return Tuning(tmp_path)


def router_bias_model(folder):
    """GLM-4.5's architecture, whose routers have a bias that is a buffer and not a parameter."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = stock_model(folder, "glm4_moe", first_k_dense_replace=0, **experts)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias.uniform_(-1, 1)
    model.save_pretrained(folder)
    return model


@with_and_without_lora
def test_persistent_buffers_are_exported(tuning, lora):
    source = router_bias_model(tuning.source)
    export = tuning.export(lora=lora)
    assert torch.equal(load_file(export / WEIGHTS)[ROUTER_BIAS], source.get_buffer(ROUTER_BIAS))
    assert_same_logits(load(export), source)


@with_and_without_lora
def test_resuming_is_exact_for_buffers_that_change_in_training(tuning, monkeypatch, lora):
    def balancing(router, hidden_states):
        """DeepSeek-V3's rule: lower the bias of each expert that has more than its share of the tokens."""
        outputs = forward(router, hidden_states)
        if router.training:
            scores = hidden_states.detach().flatten(0, -2) @ router.weight.detach().T
            chosen = (scores.sigmoid() + router.e_score_correction_bias).topk(2).indices
            tokens = chosen.flatten().bincount(minlength=4).float()
            router.e_score_correction_bias.sub_(0.1 * (tokens - tokens.mean()).sign())
        return outputs

    source = router_bias_model(tuning.source)
    forward = Glm4MoeTopkRouter.forward
    monkeypatch.setattr(Glm4MoeTopkRouter, "forward", balancing)
    recipe = tuning.recipe(steps=4, checkpoint_every=2, lr=1e-2, lora=lora)
    unbroken = Store(tuning.folder / "unbroken")
    run_here(recipe, unbroken)
    run_until_step(ProcessGroup(), recipe, tuning.store, "tuned", 2)
    assert not torch.equal(tensors(tuning.store, "tuned@2")[ROUTER_BIAS], source.get_buffer(ROUTER_BIAS))
    run_here(recipe, tuning.store)
    assert_same_bits(tuning.store, unbroken, ["tuned"])


def fp8_model(folder, block=8, reward=False):
    """Save block-scaled FP8 weights, and return the model that they stand for."""
    model = stock_model(folder, "qwen3", reward=reward)
    stored = load_file(folder / WEIGHTS)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            blocks = weight.view(len(weight) // block, block, -1, block)
            scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            quantised = (blocks / scales).to(torch.float8_e4m3fn)
            blocks.copy_(quantised.float() * scales)
            stored[name] = quantised.view(weight.shape)
            stored[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(stored, folder / WEIGHTS, {"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    edit_json(folder / "config.json", quantization_config=settings)
    return model


def test_a_quantised_reward_model_keeps_its_head(tuning):
    source = fp8_model(tuning.source, reward=True)
    head = load_file(tuning.export("reward") / WEIGHTS)["score.weight"]  # The stage scales it.
    assert torch.cosine_similarity(head, source.score.weight).item() == pytest.approx(1, abs=1e-5)


@with_and_without_lora
def test_fp8_weights_are_dequantised(tuning, lora):
    dequantised = fp8_model(tuning.source)
    export = tuning.export(lora=lora)
    loss = history(tuning.store, "tuned")[0]["loss"]
    assert loss == pytest.approx(completion_loss(dequantised, stock_tokenizer()), abs=1e-4)
    assert "quantization_config" not in read_json(export / "config.json")
    assert_same_logits(load(export), dequantised)


@with_and_without_lora
@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "awq"),
    ],
    ids=["4-bit", "4-bit-unnamed", "awq"],
)
def test_integer_weights_are_refused_by_the_plan(tuning, settings, method, lora):
    stock_model(tuning.source)
    edit_json(tuning.source / "config.json", quantization_config=settings)
    with pytest.raises(UsageError, match=f"is quantised with {method}.*Start from the model that it was made from"):
        tuning.action(lora=lora)


@with_and_without_lora
def test_experts_keep_their_published_names(tuning, lora):
    source = stock_model(tuning.source, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    exported = load_file(tuning.export(lora=lora) / WEIGHTS)
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in exported.keys() - source.state_dict().keys()
    torch.testing.assert_close(exported, load_file(tuning.source / WEIGHTS), atol=1e-6, rtol=0)


def image_text_model(folder):
    """Gemma 3, with its processor's files. As published, its configs have no pad token that a classifier can use."""
    tokenizer = stock_tokenizer()
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=shape | text | {"initializer_range": 0.2, "pad_token_id": None},
        vision_config=shape | {"image_size": 14, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "Gemma3ImageProcessor"}))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": "Gemma3Processor"}))


@with_and_without_lora
def test_the_text_model_trains_and_the_rest_is_carried_over(tuning, lora):
    image_text_model(tuning.source)
    export = tuning.export(lr=1e-2, weight_decay=0.1, lora=lora)
    before, after = load_file(tuning.source / WEIGHTS), load_file(export / WEIGHTS)
    assert after.keys() == before.keys()
    assert {name.partition(".")[0] for name in after} == {"language_model", "vision_tower", "multi_modal_projector"}
    assert {name.partition(".")[0] for name in after if not torch.equal(after[name], before[name])} == {
        "language_model"
    }
    for name in ("preprocessor_config.json", "processor_config.json"):
        assert (export / name).read_bytes() == (tuning.source / name).read_bytes()
    assert read_json(export / "config.json")["architectures"] == ["Gemma3ForConditionalGeneration"]


def test_an_exported_adapter_fits_the_published_image_text_class(tuning):
    image_text_model(tuning.source)
    export = tuning.export(lr=1e-2, lora={"rank": 2})
    adapted = PeftModel.from_pretrained(load(tuning.source, AutoModelForImageTextToText), export / "adapter")
    assert_same_logits(adapted, load(export, AutoModelForImageTextToText))
    with pytest.raises(AssertionError, match="not close"):
        assert_same_logits(adapted, load(tuning.source, AutoModelForImageTextToText))


def test_an_image_text_reward_model_scores_rows_in_a_batch_as_alone(tuning):
    image_text_model(tuning.source)
    export = tuning.export("reward", lr=1e-2)
    model, tokenizer = load(export, AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(export)
    chats = [turns(prompt, COMPLETION) for prompt in PROMPTS]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    alone = [model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits for chat in chats]
    torch.testing.assert_close(model(**batch).logits, torch.cat(alone))


def adapter_for(base, folder, targets="all-linear"):
    """Save a new base model and an adapter that changes it, and return the two as PEFT runs them."""
    stock_model(base)
    adapted = get_peft_model(load(base), LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(folder)
    return adapted.eval()


@with_and_without_lora
@pytest.mark.parametrize("targets", ["all-linear", ["up_proj", "down_proj"]], ids=["all", "mlp"])
def test_an_adapter_beside_the_weights_is_merged(tuning, targets, lora):
    adapted = adapter_for(tuning.source, tuning.source, targets)
    export = tuning.export(lora=lora)
    assert not (export / "adapter_config.json").exists()  # transformers would apply it a second time.
    assert_same_logits(load(export), adapted)


@with_and_without_lora
def test_an_adapter_alone_is_merged_into_the_base_that_it_names(tuning, lora):
    adapted = adapter_for(tuning.folder / "base", tuning.source)
    assert_same_logits(load(tuning.export(lora=lora)), adapted)


def test_an_adapters_own_chat_template_replaces_its_bases(tuning):
    adapter_for(tuning.folder / "base", tuning.source)
    stock_tokenizer(template=None).save_pretrained(tuning.source)
    edit_json(tuning.source / "tokenizer_config.json", chat_template=BARE)
    assert AutoTokenizer.from_pretrained(tuning.export()).chat_template == BARE


def test_a_change_to_an_adapters_base_runs_the_stage_again(tuning):
    adapter_for(tuning.folder / "base", tuning.source)
    tuning.export()
    assert tuning.action() == "skip"
    stock_model(tuning.folder / "base", initializer_range=0.1)
    assert tuning.action() == "run"


def test_an_adapter_whose_base_is_gone_is_refused_by_the_plan(tuning):
    adapter_for(tuning.folder / "base", tuning.source)
    shutil.rmtree(tuning.folder / "base")
    with pytest.raises(UsageError, match=r"is an adapter.*Correct `base_model_name_or_path`"):
        tuning.action()


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_lora_learns_to_stop_with_turn_tokens_that_were_never_trained(tuning, tied):
    tokenizer = stock_tokenizer()
    spare = [f"<|spare_{index}|>" for index in range(20)]
    tokenizer.add_tokens(spare, special_tokens=True)
    turn_ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    source = stock_model(tuning.source, "llama", tokenizer, initializer_range=0.3, tie_word_embeddings=tied)
    for layer in (source.get_input_embeddings(), source.get_output_embeddings()):
        layer.weight.data[turn_ids + tokenizer.convert_tokens_to_ids(spare)] = layer.weight.mean(0)
    source.save_pretrained(tuning.source)

    export = tuning.export(steps=60, lr=2e-2, weight_decay=0.1, lora={"rank": 8})
    tuned = load(export)
    prompt = tokenizer.apply_chat_template(turns(PROMPTS[0]), add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt + COMPLETION, add_special_tokens=False, return_tensors="pt")
    assert tuned(**inputs).logits[0, -1].softmax(-1)[tokenizer.eos_token_id] > 0.9
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (tuned.get_parameter(name) != source.get_parameter(name)).any(1)
        assert changed.nonzero().flatten().tolist() == turn_ids
    assert_same_logits(PeftModel.from_pretrained(source, export / "adapter"), tuned)


def test_lora_leaves_trained_turn_tokens_frozen(tuning):
    source = stock_model(tuning.source, pad_token_id=None)  # A pad token's embedding would start at zero.
    tuned = load(tuning.export(lr=1e-2, lora={"rank": 2}))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert torch.equal(tuned.get_parameter(name), source.get_parameter(name))
