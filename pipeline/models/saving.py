"""Saving a model's config, tokenizer and other files, so that whatever loads its source loads it too.

transformers 5 writes a config and a tokenizer in forms that transformers 4, and the servers built on it, misread or
refuse. It also drops the keys and files that it has no use for. So the source's are kept, and only changed where
Baton has changed the model.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from pipeline.store.folders import is_weight_file, model_files, read_json, save_tokenizer
from pipeline.store.manifest import HISTORY

Json = dict[str, Any]

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_TOKENIZER = "tokenizer.json"
# These describe the source's weights or where it was loaded from.
_OUTDATED_KEYS = ("quantization_config", "_name_or_path", "transformers_weights")
_LOADING_KEYS = ("backend", "is_local", "local_files_only")


def save_config(
    config: PreTrainedConfig, source: Path | None, as_loaded: PreTrainedConfig | None, folder: Path
) -> None:
    """Write the `source` folder's config, with whatever differs between it `as_loaded` and `config`."""
    saved = json.loads(config.to_json_string())
    if source and as_loaded and as_loaded.model_type == config.model_type:
        before, after = (json.loads(each.to_json_string(use_diff=False)) for each in (as_loaded, config))
        saved = _with_changes(read_json(source / CONFIG), before, after)
    for key in _OUTDATED_KEYS:
        saved.pop(key, None)
    _set_dtype(saved)
    text_config = config.get_text_config()
    text_key = next((key for key in config.sub_configs if getattr(config, key, None) is text_config), None)
    _add_old_rope_keys(saved.get(text_key, {}) if text_key else saved, text_config)
    _write_json(folder / CONFIG, saved)


def save_tokenizer_like(source: Path, tokenizer: Any, folder: Path) -> None:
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


def carry_over_files(source: Path, folder: Path) -> None:
    """Copy those of the source's files that have not been written, such as a processor's config or custom code."""
    for path in model_files(source):
        name = path.relative_to(source)
        is_replaced = is_weight_file(path.name) or path.name == HISTORY or (folder / name).exists()
        if not is_replaced and path.suffix != ".jinja":  # The tokenizer has saved the templates that it has.
            shutil.copyfile(path, folder / name)


def _with_changes(original: Json, before: Json, after: Json) -> Json:
    changed = dict(original)
    for key, value in after.items():
        if value == before.get(key):
            continue
        is_sub_config = all(isinstance(each, dict) for each in (value, before.get(key))) and "model_type" in value
        changed[key] = _with_changes(original.get(key) or {}, before[key], value) if is_sub_config else value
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
    if "rope_theta" in saved and "full_attention" in rope:  # There it is the base of the layers that see everything.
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
