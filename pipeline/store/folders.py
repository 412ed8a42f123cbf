"""Inspecting a Hugging Face model folder without importing transformers."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.store.manifest import TEMPLATES_FOLDER, Product

# The files that a model or tokenizer is loaded from. Pickled weights are deliberately excluded.
FILE_PATTERNS = (
    *("*.safetensors", "*.json", "*.jinja", f"{TEMPLATES_FOLDER}/*.jinja"),
    *("*.model", "*.model.v[0-9]", "*.tiktoken", "*.spm", "*.bpe", "bpe.codes", "prophetnet.tokenizer"),
    *("merges.txt", "vocab.txt", "dict.txt"),
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors")

TRUST_VARIABLE = "BATON_TRUST_REMOTE_CODE"
_CONFIGS_WITH_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def model_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in FILE_PATTERNS for path in folder.glob(pattern)}) + custom_code_files(folder)


def is_weight_file(name: str) -> bool:
    return name.endswith((".safetensors", ".index.json")) or name in ADAPTER_FILES


def custom_code_files(folder: Path) -> list[Path]:
    """Return the folder's Python files, if its config declares custom classes with `auto_map`."""
    has_custom_code = any("auto_map" in read_json(folder / name) for name in _CONFIGS_WITH_CODE)
    return sorted(folder.glob("*.py")) if has_custom_code else []


def made_by_baton(folder: Path) -> bool:
    return "only_pretrained" in read_model_config(folder)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object.")
    return value


def read_model_config(path: Path) -> dict[str, Any]:
    """Read a model's config, given its folder or the JSON file itself."""
    config = read_json(path if path.is_file() else path / "config.json")
    if "model_type" not in config:
        raise UsageError(f"{path} is not a model: it has no config.json with a `model_type`.")
    return config


def has_chat_template(folder: Path) -> bool:
    if (folder / "chat_template.jinja").exists():
        return True
    return bool(read_json(folder / "tokenizer_config.json").get("chat_template"))


def infer_product(folder: Path) -> Product:
    """Classify a model folder as a reward model, a chat model or a base model."""
    config = read_model_config(folder)
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "reward"
    return "chat" if has_chat_template(folder) and not config.get("only_pretrained") else "base"


def trust_remote_code() -> bool:
    """Return whether a model's custom code may run. Ray tasks and workers inherit the environment variable."""
    return os.environ.get(TRUST_VARIABLE) == "1"


def load_error(what: str, folder: Path, error: Exception) -> UsageError:
    """Convert an exception from `from_pretrained` into a UsageError."""
    if "trust_remote_code" in str(error):
        return UsageError(
            f"{folder} needs custom code, which Baton does not run by default. Review it, and then set "
            f"`trust_remote_code: true` at the top of the recipe, or for other commands {TRUST_VARIABLE}=1."
        )
    return UsageError(f"Cannot load {what} from {folder}: {error!s:.400}")


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """`tokenizers` reports a failed write as a bare Exception. Raise the OSError that it stands for."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        match = re.search(r"\(os error (\d+)\)", str(error))
        if not match:
            raise
        code = int(match[1])
        raise OSError(code, os.strerror(code), str(folder)) from None
