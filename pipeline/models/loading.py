"""Loading tokenizers, configs and weights from a folder."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from pipeline.core.devices import CPU
from pipeline.core.errors import UsageError
from pipeline.data.chat_template import NO_ARGS
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, PLAIN_CHAT_TEMPLATE, TURN_TOKENS
from pipeline.data.rows import TemplateArgs
from pipeline.data.template_variables import split_defaults, variables_read_by
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.store.folders import load_error, trust_remote_code

SCORE_HEAD = "score.weight"


@dataclass(frozen=True)
class ChosenTemplate:
    """A chat template that replaces a model's own, with the special tokens that it needs."""

    text: str
    tokens: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        chat = load_chat(folder, stop_ids=declared_stop_ids(folder))
        if not chat.tokenizer.chat_template:
            raise UsageError(f"`chat_template` names {folder}, which has no chat template.")
        text = chat.tokenizer.get_chat_template()
        added = chat.tokenizer.added_tokens_decoder
        tokens = {index: token.content for index, token in added.items() if token.special and token.content in text}
        stop_tokens = tuple(tokens[stop] for stop in chat.stop_ids if stop in tokens)
        return cls(text, tuple(tokens.values()), stop_tokens)


def load_chat(
    folder: Path,
    template: str | None = None,
    stop_ids: Sequence[int] = (),
    chosen: ChosenTemplate | None = None,
    variables: TemplateArgs = NO_ARGS,
) -> ChatTokenizer:
    """Load the folder's tokenizer. `template` is the chat template to use if it has none, and none is `chosen`.

    `variables` are a stage's `chat_template_kwargs`, which are added to the defaults that the model was saved with.
    """
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code())
    except (OSError, ValueError) as error:
        raise load_error("a tokenizer", folder, error) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"{folder} has a tokenizer that the `tokenizers` library cannot run. Baton needs one.")
    tokenizer.chat_template, defaults = split_defaults(tokenizer.chat_template)
    if chosen:
        defaults = {}
        tokenizer.add_tokens(list(chosen.tokens), special_tokens=True)
        tokenizer.chat_template = chosen.text
        tokenizer.response_template = None  # It belongs to the chat template that has been replaced.
        stop_ids = [*stop_ids, *tokenizer.convert_tokens_to_ids(list(chosen.stop_tokens))]
    if template and not tokenizer.chat_template:
        tokenizer.add_tokens(TURN_TOKENS if template == DEFAULT_CHAT_TEMPLATE else [], special_tokens=True)
        bos = "{{ bos_token }}" if ChatTokenizer(tokenizer).adds_bos else ""
        tokenizer.chat_template = bos + template
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.replace(PLAIN_CHAT_TEMPLATE, DEFAULT_CHAT_TEMPLATE)
    defaults |= variables_read_by(tokenizer.chat_template, variables)
    return ChatTokenizer(tokenizer, stop_ids, defaults)


def generation_settings(folder: Path) -> dict[str, Any]:
    """Read the folder's generation config, if it has one."""
    path = folder / GENERATION_CONFIG_NAME
    return json.loads(path.read_bytes()) if path.exists() else {}


def declared_stop_ids(folder: Path) -> list[int]:
    eos_ids = generation_settings(folder).get("eos_token_id")
    if isinstance(eos_ids, int):
        return [eos_ids]
    return eos_ids or []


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
    missing = set(loading_info["missing_keys"])
    if new_head:
        missing.discard(SCORE_HEAD)
    if SCORE_HEAD in missing:
        raise UsageError(f"{folder} has no reward head: its weights lack `{SCORE_HEAD}`.")
    if missing:
        raise UsageError(f"{folder} lacks some of its weights, such as `{min(missing)}`.")
    return model


def tensors_in(folder: Path) -> Callable[[str], Tensor | None]:
    """Return a function that reads one tensor by name from the folder's safetensors files, or None if it is absent."""
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)

    def read(name: str) -> Tensor | None:
        if name not in files:
            return None
        with safe_open(files[name], "pt") as file:
            return file.get_tensor(name)

    return read
