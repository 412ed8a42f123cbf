"""A published model's config and other files: which are read, and what a stage writes in their place."""

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.core.errors import UsageError
from pipeline.store.folders import read_json
from pipeline.store.inputs import HubModel
from tests.support.stock import CHATML, stock_model
from tests.support.tuning import Tuning, assert_same_logits, edit_json, load

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def tuning(tmp_path):
    tuning = Tuning(tmp_path)
    stock_model(tuning.source)
    return tuning


def as_transformers_4_saves(folder, scaling=None):
    edit_json(folder / "config.json", without=["rope_parameters"], rope_theta=5e5, rope_scaling=scaling)
    edit_json(folder / "tokenizer_config.json", without=["backend"], tokenizer_class="PreTrainedTokenizerFast")


@pytest.mark.parametrize("scaling", [None, YARN], ids=["unscaled", "yarn"])
def test_the_keys_that_transformers_4_reads_are_kept(tuning, scaling):
    as_transformers_4_saves(tuning.source, scaling)
    export = tuning.export()
    config = read_json(export / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, scaling)
    assert read_json(export / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert_same_logits(load(export), load(tuning.source))


@pytest.mark.parametrize("version", [4, 5])
def test_continued_pretraining_takes_a_longer_context_and_a_new_rope_base(tuning, version):
    if version == 4:
        as_transformers_4_saves(tuning.source)
    export = tuning.export("pretrain", model={"context": 256, "rope_base": 2e6}, max_length=200)
    config = read_json(export / "config.json")
    assert (config["max_position_embeddings"], config["rope_theta"]) == (256, 2e6)
    rope = {"rope_type": "default", "rope_theta": 2e6}
    assert_same_logits(load(export), AutoModelForCausalLM.from_pretrained(tuning.source, rope_parameters=rope))


def test_a_new_rope_base_reaches_the_old_key_where_layers_have_different_bases(tuning):
    stock_model(tuning.source, "gemma3_text", layer_types=["sliding_attention", "full_attention"])
    edit_json(tuning.source / "config.json", without=["rope_parameters"], rope_theta=1e6, rope_local_base_freq=1e4)
    config = read_json(tuning.export("pretrain", model={"rope_base": 5e6}) / "config.json")
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (5e6, 1e4)


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("type", {"type": "qwen3"}),
        ("layers", {"layers": 3}),
        ("width", {"width": 64}),
        ("heads", {"heads": 2}),
        ("kv_heads", {"kv_heads": 1}),
        ("tied", {"tied": True}),
        ("sliding_window", {"sliding_window": 8}),
        ("config.intermediate_size", {"config": {"intermediate_size": 64}}),
        ("config.rope_scaling", {"config": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}),
        ("config", {"config": "example/other"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_continued_pretraining_refuses_other_changes_to_the_architecture(tuning, key, model):
    with pytest.raises(UsageError, match=rf"`model\.{key}` is .*With `from`"):
        tuning.action("pretrain", model=model)


def test_continued_pretraining_accepts_keys_that_describe_the_source(tuning):
    model = {"type": "llama", "layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "tied": False}
    assert tuning.action("pretrain", model=model) == "run"


def test_learned_positions_cannot_be_lengthened(tuning):
    stock_model(tuning.source, "gpt2")
    with pytest.raises(UsageError, match="gpt2 has no rotary position embeddings"):
        tuning.action("pretrain", model={"context": 256})


@pytest.mark.parametrize("name", [TOOL_TEMPLATE, "tokenizer.tiktoken"])
def test_an_edit_to_any_file_that_is_loaded_runs_the_stage_again(tuning, name):
    path = tuning.source / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(CHATML)
    assert (tuning.export() / name).read_text() == CHATML
    (tuning.source / "README.md").write_text("Nothing loads this.")
    assert tuning.action() == "skip"
    path.write_text("Tools: " + CHATML)
    assert tuning.action() == "run"


def test_named_templates_that_the_tokenizer_config_holds_are_exported(tuning):
    templates = {"default": CHATML, "tool_use": "Tools: " + CHATML}
    (tuning.source / "chat_template.jinja").unlink()
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    edit_json(tuning.source / "tokenizer_config.json", chat_template=listed)
    assert AutoTokenizer.from_pretrained(tuning.export()).chat_template == templates


@pytest.mark.parametrize("weights", [True, False])
def test_the_files_that_are_loaded_are_downloaded_and_no_others(tmp_path, monkeypatch, weights):
    def snapshot_download(name, revision, **patterns):
        downloaded.extend(filter_repo_objects([*needed, *tensors, *unneeded], **patterns))
        return tmp_path

    needed = ["config.json", "preprocessor_config.json", "chat_template.jinja", TOOL_TEMPLATE, "modeling_own.py"]
    needed += ["tokenizer.json", "tokenizer.model", "tokenizer.tiktoken", "tokenizer.model.v3", "merges.txt"]
    tensors = ["model-00001-of-00002.safetensors", "adapter_model.safetensors"]
    unneeded = ["README.md", "pytorch_model.bin", "model.gguf", "original/model.safetensors", "onnx/config.json"]
    unneeded += ["adapter/adapter_model.safetensors", "a/config.json", "additional/model.safetensors"]
    unneeded += ["additional_chat_templates_old/tool_use.jinja"]
    downloaded = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    HubModel("example/model", "main").folder(weights)
    assert downloaded == (needed + tensors if weights else needed)
