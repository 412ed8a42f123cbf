"""Loading tokenizers, configs and weights from a folder."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from pipeline.core.devices import CPU
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, PLAIN_CHAT_TEMPLATE, TURN_TOKENS
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.store.folders import load_error, trust_remote_code

SCORE_HEAD = "score.weight"


def load_chat(folder: Path, template: str | None = None, stop_ids: Sequence[int] = ()) -> ChatTokenizer:
    """Load the folder's tokenizer. `template` is the chat template to use if it has none."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code())
    except (OSError, ValueError) as error:
        raise load_error("a tokenizer", folder, error) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"{folder} has a tokenizer that the `tokenizers` library cannot run. Baton needs one.")
    if template and not tokenizer.chat_template:
        tokenizer.add_tokens(TURN_TOKENS if template == DEFAULT_CHAT_TEMPLATE else [], special_tokens=True)
        bos = "{{ bos_token }}" if ChatTokenizer(tokenizer).adds_bos else ""
        tokenizer.chat_template = bos + template
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.replace(PLAIN_CHAT_TEMPLATE, DEFAULT_CHAT_TEMPLATE)
    return ChatTokenizer(tokenizer, stop_ids)


def generation_settings(folder: Path) -> dict[str, Any]:
    """Read the folder's generation config, if it has one."""
    path = folder / GENERATION_CONFIG_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def load_config(folder: Path) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code())
    except (OSError, ValueError) as error:
        raise load_error("a model", folder, error) from None


def load_model(
    auto_class: Any, folder: Path, new_head: bool = False, device: torch.device = CPU, **options: Any
) -> PreTrainedModel:
    """Load a model, and fail if any weights are missing. With `new_head`, the score head alone may be missing."""
    try:
        model, loading_info = auto_class.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=trust_remote_code(),
            output_loading_info=True,
            # With a device map, each tensor goes straight to the device, and the host never holds the whole model.
            device_map=None if device == CPU else {"": device},
            # By default transformers swaps in kernels from the Hub, so a resumed model would differ from a new one.
            **{"use_kernels": False} | options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise load_error("a model", folder, error) from None
    missing = set(loading_info["missing_keys"]) - ({SCORE_HEAD} if new_head else set())
    if SCORE_HEAD in missing:
        raise UsageError(f"{folder} has no reward head: its weights lack `{SCORE_HEAD}`.")
    if missing:
        raise UsageError(f"{folder} lacks some of its weights, such as `{min(missing)}`.")
    return model


def tensor_files(folder: Path) -> dict[str, Path]:
    """Map the name of each tensor in the folder's safetensors files to its file."""
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def tensors_in(folder: Path) -> Callable[[str], Tensor | None]:
    """Return a function that reads one tensor by name from the folder's safetensors files, or None if it is absent."""
    files = tensor_files(folder)

    def read(name: str) -> Tensor | None:
        if name not in files:
            return None
        with safe_open(files[name], "pt") as file:
            return file.get_tensor(name)

    return read
