"""The shape of a model to pretrain. Every one is a stock Hugging Face architecture."""

import math
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import ValidationInfo, field_validator, model_validator

from pipeline.config.values import BaseConfig, Count, Positive, base_folder
from pipeline.core.errors import UsageError
from pipeline.store.folders import config_in

Family = Literal["qwen3", "llama", "gpt2"]
FAMILIES = get_args(Family)

_LAYERS, _CONTEXT, _HEAD_WIDTH = 6, 1024, 64
_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
}
# What a published config says of its weights, its tokenizer and its own code.
_NOT_SHAPE = ("_name_or_path", "architectures", "auto_map", "quantization_config", "dtype", "torch_dtype")


class Architecture(BaseConfig):
    type: Family | None = None
    """`qwen3`, which is the default, `llama` or `gpt2`."""
    layers: Count | None = None
    """Transformer blocks. The default is 6."""
    width: Count | None = None
    """By default 64 for each layer."""
    heads: Count | None = None
    """By default one for every 64 of the width."""
    kv_heads: Count | None = None
    """Heads of keys and values: fewer for grouped-query attention, or 1 for multi-query. Not for GPT-2."""
    context: Count | None = None
    """The longest sequence. The default is 1024."""
    rope_base: Positive | None = None
    """Of the rotary positions. The default is 10,000. Not for GPT-2."""
    sliding_window: Count | None = None
    """Every other layer, from the first, sees only so many tokens. For Qwen3."""
    tied: bool | None = None
    """Whether the head shares the embeddings' weights. By default it does."""
    config: dict[str, Any] | str | None = None
    """Any causal Hugging Face config, in place of `type`: a mapping, a JSON file, a folder or a Hub model."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, raw: Any) -> Any:
        return {"type" if raw in FAMILIES else "config": raw} if isinstance(raw, str) else raw

    @field_validator("type", mode="before")
    @classmethod
    def _as_people_write_it(cls, name: Any) -> Any:
        return name.lower().replace("-", "") if isinstance(name, str) else name

    @field_validator("config")
    @classmethod
    def _read(cls, config: dict[str, Any] | str, info: ValidationInfo) -> dict[str, Any] | str:
        """A file counts by what it says, wherever it lies."""
        if isinstance(config, dict):
            return config
        if not (path := base_folder(info) / Path(config).expanduser()).exists():
            if config.startswith((".", "~", "/")) or config.endswith(".json"):
                raise ValueError(f"there is no such file: {path}")
            return config
        try:
            return config_in(path)
        except UsageError as error:
            raise ValueError(str(error)) from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.foreign:
            for key in ("type", "rope_base", "sliding_window"):
                if getattr(self, key):
                    raise ValueError(f"`{key}` does not go with a whole `config`. Set it in the config")
            return self
        if self._width % (self._heads * (1 if self.type == "gpt2" else 2)):
            raise ValueError(f"a width of {self._width} does not split into {self._heads} heads of even width")
        if self._heads % (self.kv_heads or 1):
            raise ValueError(f"{self._heads} heads do not split into groups for {self.kv_heads} `kv_heads`")
        if self.type == "gpt2" and (self.rope_base or self._kv_heads != self._heads):
            raise ValueError("GPT-2 has learned positions and keys for every head: no `rope_base` or `kv_heads`")
        if self.sliding_window and self.type in ("llama", "gpt2"):
            raise ValueError(f"stock {self.type} has no sliding windows. Choose `type: qwen3`")
        return self

    @property
    def foreign(self) -> bool:
        """Whether `config` is a whole one, which the other keys change. Otherwise it adds to what they describe."""
        return isinstance(self.config, str) or "model_type" in (self.config or {})

    @property
    def known_context(self) -> int | None:
        return self.context or (None if self.config else _CONTEXT)

    @property
    def _layers(self) -> int:
        return self.layers or _LAYERS

    @property
    def _width(self) -> int:
        return self.width or _HEAD_WIDTH * self._layers

    @property
    def _heads(self) -> int:
        return self.heads or max(1, self._width // _HEAD_WIDTH)

    @property
    def _kv_heads(self) -> int:
        return self.kv_heads or self._heads

    @property
    def _feed_forward(self) -> int:
        """Three gated matrices of 8/3 the width weigh as much as the classic two of four times it."""
        wanted = self._width * 8 / 3
        return 256 * math.ceil(wanted / 256) if self._width >= 256 else 64 * max(1, round(wanted / 64))

    def hf_config(self, vocab_size: int, named: dict[str, Any] | None = None) -> dict[str, Any]:
        """`named` is the config of the model that `config` names, if it names one."""
        given = named or (self.config if isinstance(self.config, dict) else {})
        config = self._changed(given) if self.foreign else self._described() | given
        kept = {key: value for key, value in config.items() if key not in _NOT_SHAPE and not key.endswith("_token_id")}
        return kept | {"vocab_size": vocab_size}

    def _changed(self, config: dict[str, Any]) -> dict[str, Any]:
        changes = {theirs: getattr(self, ours) for ours, theirs in _KEYS.items() if getattr(self, ours) is not None}
        if self.layers and (kinds := config.get("layer_types")):
            changes["layer_types"] = [kinds[layer % len(kinds)] for layer in range(self.layers)]
        heads, kv_heads = ((config | changes).get(_KEYS[key]) for key in ("heads", "kv_heads"))
        if isinstance(heads, int) and isinstance(kv_heads, int) and heads % max(kv_heads, 1):
            raise UsageError(f"{heads} heads do not split into groups for {kv_heads} `kv_heads`. Set both.")
        return config | changes

    def _described(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.type or "qwen3",
            "num_hidden_layers": self._layers,
            "hidden_size": self._width,
            "num_attention_heads": self._heads,
            "max_position_embeddings": self.context or _CONTEXT,
            "tie_word_embeddings": self.tied is not False,
        }
        if self.type == "gpt2":
            return config | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        config |= {
            "intermediate_size": self._feed_forward,
            "num_key_value_heads": self._kv_heads,
            "head_dim": self._width // self._heads,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_base or 10_000.0},
        }
        if self.sliding_window:
            kinds = [("sliding_attention", "full_attention")[layer % 2] for layer in range(self._layers)]
            config |= {"use_sliding_window": True, "sliding_window": self.sliding_window, "layer_types": kinds}
        return config
