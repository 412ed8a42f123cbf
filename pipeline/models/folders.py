"""What a Hugging Face folder says of itself, read without importing transformers."""

import json
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.store.manifest import Product

# What a model or tokenizer is loaded from. Pickled weights are never among them.
FILE_PATTERNS = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")


def model_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in FILE_PATTERNS for path in folder.glob(pattern)})


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None


def has_chat_template(folder: Path) -> bool:
    return (folder / "chat_template.jinja").exists() or bool(
        _json(folder / "tokenizer_config.json").get("chat_template")
    )


def product_in(folder: Path) -> Product:
    config = _json(folder / "config.json")
    if not config:
        raise UsageError(f"{folder} is not a model: it has no config.json.")
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "reward"
    return "chat" if has_chat_template(folder) and not config.get("only_pretrained") else "base"
