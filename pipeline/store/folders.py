"""What a Hugging Face folder says of itself, read without importing transformers."""

import json
import os
from pathlib import Path
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.store.manifest import Product

# What a model or tokenizer is loaded from. Pickled weights are never among them.
FILE_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")

TRUST_VARIABLE = "BATON_TRUST_REMOTE_CODE"


def model_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in FILE_PATTERNS for path in folder.glob(pattern)}) + code_in(folder)


def code_in(folder: Path) -> list[Path]:
    """Its Python files, if it says that it has classes of its own."""
    own = any("auto_map" in _json(folder / name) for name in ("config.json", "tokenizer_config.json"))
    return sorted(folder.glob("*.py")) if own else []


def made_by_baton(folder: Path) -> bool:
    return "only_pretrained" in config_in(folder)


def _json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{path} should hold a JSON object.")
    return value


def config_in(place: Path) -> dict[str, Any]:
    """From a model's folder, or from the file itself."""
    if "model_type" not in (config := _json(place if place.is_file() else place / "config.json")):
        raise UsageError(f"{place} is not a model: it has no config.json with a `model_type`.")
    return config


def has_chat_template(folder: Path) -> bool:
    return (folder / "chat_template.jinja").exists() or bool(
        _json(folder / "tokenizer_config.json").get("chat_template")
    )


def product_in(folder: Path) -> Product:
    config = config_in(folder)
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "reward"
    return "chat" if has_chat_template(folder) and not config.get("only_pretrained") else "base"


def check_labels(folder: Path) -> None:
    if (labels := len(config_in(folder).get("id2label") or ())) > 2:
        raise UsageError(f"{folder} has {labels} labels, and a model that scores replies must have one or two.")


def trust_remote_code() -> bool:
    """Whether a model's own Python files may run. Ray's tasks and workers inherit the variable."""
    return os.environ.get(TRUST_VARIABLE) == "1"


def load_error(what: str, folder: Path, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(
            f"{folder} needs code of its own, which Baton runs only when asked. Read it, and then set "
            f"`trust_remote_code: true` at the top of the recipe, or for other commands {TRUST_VARIABLE}=1."
        )
    return UsageError(f"Cannot load {what} from {folder}: {error!s:.400}")
