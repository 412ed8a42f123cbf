"""What an export holds: its chat templates, and its weights in 16 bits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.models.casting import cast_folder
from pipeline.models.loading import load_chat
from pipeline.store import Store
from tests.support.command import here
from tests.support.small import recipe_of, run_here, snapshot

OLD_STORE = Path(__file__).parents[1] / "store/format-1-full/store"
SHAPE = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16, "patch_size": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
MODELS = {
    "glm4_moe": (AutoModelForCausalLM, SHAPE | EXPERTS),
    "gpt_oss": (AutoModelForCausalLM, SHAPE | {"num_local_experts": 4}),
    # Its router's bias is published under another name than it has in memory.
    "ernie4_5_moe": (AutoModelForCausalLM, SHAPE | {"moe_num_experts": 8, "moe_layer_start_index": 0}),
    "glm4v_moe": (
        AutoModelForImageTextToText,
        {"text_config": SHAPE | EXPERTS | {"rope_parameters": ROPE}, "vision_config": VISION},
    ),
}


def save_model(folder, model_type, **options):
    auto_class, settings = MODELS[model_type]
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings))
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained(folder, **options)
    return auto_class


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_exported_tokenizer_has_the_chat_template_that_training_uses(trained, tmp_path):
    here("export", "small/tokenize", tmp_path, store=trained)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template == load_chat(snapshot(trained, "tokenize").folder).tokenizer.chat_template
    messages = [{"role": "assistant", "content": "Four.", "reasoning_content": "Two and two."}]
    text = tokenizer.apply_chat_template(messages, tools=[{"name": "add_up"}], tokenize=False)
    assert "Two and two." in text
    assert "add_up" in text


def test_a_model_that_was_stored_with_the_plain_template_is_exported_with_the_full_one(tmp_path):
    store = Store(shutil.copytree(OLD_STORE, tmp_path / "store"))
    here("export", "full/sft", tmp_path / "out", store=store)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == DEFAULT_CHAT_TEMPLATE


def test_named_chat_templates_are_exported(data, trained, tmp_path):
    source = shutil.copytree(snapshot(trained, "sft").folder, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{# Tools. #}" + DEFAULT_CHAT_TEMPLATE)
    store = Store(tmp_path / "store")
    run_here(recipe_of(data, sft={"from": str(source), "data": "sft.jsonl", "steps": 1, "batch_size": 2}), store)
    here("export", "small/sft", tmp_path / "out", store=store)
    templates = AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert templates.keys() == {"default", "tool_use"}
    assert templates == AutoTokenizer.from_pretrained(source).chat_template


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_cast_folder_loads_as_transformers_would_have_cast_it(model_type, dtype, tmp_path):
    auto_class = save_model(tmp_path / "source", model_type)
    cast = shutil.copytree(tmp_path / "source", tmp_path / "cast")
    cast_folder(cast, dtype)
    expected = auto_class.from_pretrained(tmp_path / "source", dtype=dtype).state_dict()
    torch.testing.assert_close(auto_class.from_pretrained(cast).state_dict(), expected, rtol=0, atol=0)
    stored = load_file(cast / "model.safetensors")
    assert fp32_size(stored) == fp32_size(expected)


def fp32_size(tensors):
    return sum(tensor.numel() for tensor in tensors.values() if tensor.dtype == torch.float32)


def test_integer_and_bool_tensors_are_not_cast(tmp_path):
    save_model(tmp_path, "glm4_moe")
    exact = {"table": torch.tensor([257, 100_001]), "mask": torch.tensor([True, False])}
    save_file(exact, tmp_path / "model.safetensors")
    cast_folder(tmp_path, "bfloat16")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), exact)


def test_the_index_gives_the_size_of_the_cast_tensors(tmp_path):
    save_model(tmp_path, "glm4_moe", max_shard_size="4KB")
    cast_folder(tmp_path, "bfloat16")
    size = sum(tensor.nbytes for path in tmp_path.glob("*.safetensors") for tensor in load_file(path).values())
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["metadata"]["total_size"] == size


def test_every_dtype_in_the_config_is_the_new_one(tmp_path):
    save_model(tmp_path, "glm4v_moe")
    config = json.loads((tmp_path / "config.json").read_text())
    edit_config(
        tmp_path,
        torch_dtype="float32",
        text_config=config["text_config"] | {"dtype": "float32"},
        vision_config=config["vision_config"] | {"torch_dtype": "bfloat16"},
    )
    cast_folder(tmp_path, "float16")
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "float16"
    assert config["text_config"]["dtype"] == config["vision_config"]["torch_dtype"] == "float16"


def test_a_model_with_custom_code_is_cast_without_running_it(tmp_path):
    save_model(tmp_path, "glm4_moe")
    edit_config(tmp_path, model_type="mine", architectures=["MineForCausalLM"], auto_map={"AutoConfig": "mine.Config"})
    cast_folder(tmp_path, "bfloat16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
