"""Saving a model's config, tokenizer and other files, so that whatever loads its source loads it too.

transformers 5 writes a config and a tokenizer in forms that transformers 4, and the servers built on it, misread or
refuse. It also drops the keys and files that it has no use for. So the source's are kept, and only changed where
Baton has changed the model.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from pipeline.data.template_variables import with_defaults
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.classes import set_pad_token
from pipeline.models.loading import generation_settings, load_config
from pipeline.models.spec import ModelSpec
from pipeline.store.folders import is_weight_file, model_files, read_json, save_tokenizer
from pipeline.store.manifest import HISTORY

Json = dict[str, Any]

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = "tokenizer.json"
# These describe the source's weights or where it was loaded from.
_OUTDATED_KEYS = ("quantization_config", "_name_or_path", "transformers_weights")
_LOADING_KEYS = ("backend", "is_local", "local_files_only")


def save_all_but_weights(
    spec: ModelSpec, model: PreTrainedModel, folder: Path, chat: ChatTokenizer | None = None
) -> None:
    """Save the config, the tokenizer, the generation config and the source's other files, beside fp32 weights.

    `chat` is the tokenizer, if a trainer has changed it.
    """
    config = copy.deepcopy(model.config)
    if chat:
        set_pad_token(config, chat.tokenizer.pad_token_id)
    else:
        chat = spec.chat
    config.architectures = [type(model).__name__]
    config.dtype = torch.float32
    config.only_pretrained = spec.product == "base"
    source = None if spec.new else spec.folder
    if not getattr(model, "is_quantized", False):  # A quantised model keeps the config that transformers wrote.
        _save_config(config, source, folder)
    tokenizer = copy.copy(chat.tokenizer)
    tokenizer.chat_template = with_defaults(tokenizer.chat_template, chat.template.defaults)
    _save_tokenizer(spec.vocabulary or spec.folder, tokenizer, folder)
    # Not by `save_pretrained`, which refuses settings that many published models have.
    tokens = GenerationConfig(eos_token_id=chat.stop_ids, pad_token_id=config.pad_token_id).to_diff_dict()
    settings = json.dumps(generation_settings(spec.folder) | tokens, indent=2, sort_keys=True)
    (folder / GENERATION_CONFIG_NAME).write_text(settings + "\n")
    if source:
        _copy_other_files(source, folder)
    if spec.product == "reward":
        (folder / GENERATION_CONFIG_NAME).unlink()


def _save_config(config: PreTrainedConfig, source: Path | None, folder: Path) -> None:
    """Write the `source` folder's config.json, updated with whatever Baton has changed in `config` since loading it."""
    saved = json.loads(config.to_json_string())
    if source:
        source_config = load_config(source)
        if source_config.model_type == config.model_type:
            before = json.loads(source_config.to_json_string(use_diff=False))
            after = json.loads(config.to_json_string(use_diff=False))
            saved = _with_changes(read_json(source / CONFIG), before, after)
    for key in _OUTDATED_KEYS:
        saved.pop(key, None)
    _set_dtype(saved)
    text_config = config.get_text_config()
    text_key = next((key for key in config.sub_configs if getattr(config, key, None) is text_config), None)
    _add_old_rope_keys(saved.get(text_key, {}) if text_key else saved, text_config)
    _write_json(folder / CONFIG, saved)


def _save_tokenizer(source: Path, tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer that was loaded from `source`, and may since have gained tokens or a chat template."""
    save_tokenizer(tokenizer, folder)
    original = read_json(source / TOKENIZER_CONFIG)
    settings = original | read_json(folder / TOKENIZER_CONFIG)
    for key in (*_LOADING_KEYS, "chat_template"):  # The template is in a file of its own.
        settings.pop(key, None)
    settings["tokenizer_class"] = original.get("tokenizer_class", settings["tokenizer_class"])
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "added_tokens_decoder" in settings:
        added = tokenizer.added_tokens_decoder
        settings["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
    _write_json(folder / TOKENIZER_CONFIG, settings)

    # transformers 5 rebuilds some tokenizers by its own rules, and llama.cpp recognises one by how it splits a text.
    published = read_json(source / _TOKENIZER)
    if published:
        added_tokens = read_json(folder / _TOKENIZER)["added_tokens"]
        if added_tokens == published.get("added_tokens"):
            shutil.copyfile(source / _TOKENIZER, folder / _TOKENIZER)
        else:
            _write_json(folder / _TOKENIZER, published | {"added_tokens": added_tokens})


def _copy_other_files(source: Path, folder: Path) -> None:
    """Copy those of the source's files that have not been written, such as a processor's config or custom code."""
    for path in model_files(source):
        name = path.relative_to(source)
        is_replaced = is_weight_file(path.name) or path.name == HISTORY or (folder / name).exists()
        if not is_replaced and path.suffix != ".jinja":  # The tokenizer has saved the templates that it has.
            shutil.copyfile(path, folder / name)


def _with_changes(original: Json, before: Json, after: Json) -> Json:
    """Apply to `original` the differences between `before` and `after`, in sub-configs too."""
    changed = dict(original)
    for key, value in after.items():
        old_value = before.get(key)
        if value == old_value:
            continue
        if isinstance(value, dict) and isinstance(old_value, dict) and "model_type" in value:
            changed[key] = _with_changes(original.get(key) or {}, old_value, value)
        else:
            changed[key] = value
    return changed


def _set_dtype(config: Json) -> None:
    """Weights are stored in fp32."""
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value:
            config[key] = "float32"
        elif isinstance(value, dict) and key.endswith("_config"):
            _set_dtype(value)


def _add_old_rope_keys(saved: Json, config: PreTrainedConfig) -> None:
    """transformers 4 ignores `rope_parameters`, and silently takes a base of 10,000 if it finds no `rope_theta`."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in saved and "full_attention" in rope:  # There `rope_theta` is for the full-attention layers.
        saved["rope_theta"] = rope["full_attention"].get("rope_theta", saved["rope_theta"])
    if "rope_parameters" not in saved or "rope_theta" not in rope:
        return
    saved["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        saved["partial_rotary_factor"] = rope["partial_rotary_factor"]
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if scaling.keys() - {"rope_type"} or scaling.get("rope_type", "default") != "default":
        saved["rope_scaling"] = scaling


def _write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
