"""The architecture of a model to pretrain, which is always a stock Hugging Face one."""

import math
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import ValidationInfo, field_validator, model_validator

from pipeline.config.shapes import Dimensions
from pipeline.config.values import BaseConfig, Context, Count, Heads, Layers, Positive, Width, base_folder
from pipeline.core import limits
from pipeline.core.errors import UsageError
from pipeline.store.folders import read_model_config

Family = Literal["qwen3", "llama", "gpt2"]
FAMILIES = get_args(Family)

_DEFAULT_LAYERS = 6
_DEFAULT_CONTEXT = 1024
_HEAD_DIM = 64
WIDE = 768  # From this width on, heads are twice as wide. Attention is then about a fifth faster on a GPU.
_WIDE_HEAD_DIM = 128
_HF_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
}
# Keys of a published config that describe its weights, its tokenizer or its remote code, and not its architecture.
_NON_ARCHITECTURE_KEYS = ("_name_or_path", "architectures", "auto_map", "quantization_config", "dtype", "torch_dtype")
# The limits on the sizes in a Hugging Face config, under the names that the model families give them.
_HF_LIMITS = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), limits.LAYERS),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "head_dim"), limits.WIDTH),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "n_inner", "ffn_dim"), 8 * limits.WIDTH),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head", "n_heads"), limits.HEADS),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), limits.EXPERTS),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), limits.CONTEXT),
}


class Architecture(BaseConfig):
    type: Family | None = None
    """The model family: `qwen3` (the default), `llama` or `gpt2`."""
    layers: Layers | None = None
    """The number of transformer blocks. The default is 6."""
    width: Width | None = None
    """The hidden size. The default is `64 * layers`."""
    heads: Heads | None = None
    """The number of attention heads. By default each is 64 wide or, from a width of 768 on, 128 where that divides."""
    kv_heads: Heads | None = None
    """The number of KV heads: fewer for grouped-query attention, or 1 for multi-query. Not for GPT-2."""
    context: Context | None = None
    """The context length, in tokens. The default is 1024."""
    rope_base: Positive | None = None
    """The base (theta) of the rotary position embeddings (RoPE). The default is 10,000. Not for GPT-2."""
    sliding_window: Count | None = None
    """The sliding attention window, in tokens. Every other layer uses it, starting with the first. Qwen3 only."""
    tied: bool | None = None
    """Whether the LM head's weights are tied to the input embeddings. By default they are."""
    config: dict[str, Any] | str | None = None
    """Any causal Hugging Face config, in place of `type`: a mapping, a JSON file, a folder or a Hub model."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, raw: Any) -> Any:
        """A recipe may give just a name: a family's, or else a config's."""
        if not isinstance(raw, str):
            return raw
        return {"type": raw} if raw in FAMILIES else {"config": raw}

    @field_validator("type", mode="before")
    @classmethod
    def _normalise_type(cls, name: Any) -> Any:
        return name.lower().replace("-", "") if isinstance(name, str) else name

    @field_validator("config")
    @classmethod
    def _inline_config_file(cls, config: dict[str, Any] | str, info: ValidationInfo) -> dict[str, Any] | str:
        """Inline a local config file, so that the recipe depends on its contents and not on its path."""
        if isinstance(config, dict):
            return config
        path = base_folder(info) / Path(config).expanduser()
        if not path.exists():
            if config.startswith((".", "~", "/")) or config.endswith(".json"):
                raise ValueError(f"there is no such file: {path}")
            return config
        try:
            return read_model_config(path)
        except UsageError as error:
            raise ValueError(str(error)) from None

    @field_validator("config")
    @classmethod
    def _check_sizes(cls, config: dict[str, Any] | str) -> dict[str, Any] | str:
        if not isinstance(config, dict):
            return config
        for key, size in config.items():
            if key in _HF_LIMITS and isinstance(size, int | float) and size > _HF_LIMITS[key]:
                raise ValueError(f"expected `{key}` to be at most {_HF_LIMITS[key]:,}, and found {size!s:.80}")
        return config

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.has_full_config:
            for key in ("type", "rope_base", "sliding_window"):
                if getattr(self, key):
                    raise ValueError(f"`{key}` cannot be combined with a whole `config`. Set it in the config")
            return self
        head_dim_multiple = 1 if self.type == "gpt2" else 2  # RoPE rotates pairs of dimensions.
        if self._width % (self._heads * head_dim_multiple):
            raise ValueError(f"a width of {self._width} does not split into {self._heads} heads of even width")
        if self._heads % (self.kv_heads or 1):
            raise ValueError(f"{self._heads} heads do not split into groups for {self.kv_heads} `kv_heads`")
        if self.type == "gpt2" and (self.rope_base or self._kv_heads != self._heads):
            raise ValueError(
                "GPT-2 has learned positions and no grouped-query attention. Remove `rope_base` and `kv_heads`"
            )
        if self.sliding_window and self.type in ("llama", "gpt2"):
            raise ValueError(f"stock {self.type} has no sliding windows. Choose `type: qwen3`")
        return self

    @property
    def has_full_config(self) -> bool:
        """Whether `config` is a complete config, which the other keys override. If not, it overrides them."""
        return isinstance(self.config, str) or "model_type" in (self.config or {})

    @property
    def known_context(self) -> int | None:
        """The context length, or None if it depends on `config`."""
        if self.context:
            return self.context
        return None if self.config else _DEFAULT_CONTEXT

    @property
    def _layers(self) -> int:
        return self.layers or _DEFAULT_LAYERS

    @property
    def _width(self) -> int:
        return self.width or _HEAD_DIM * self._layers

    @property
    def _heads(self) -> int:
        if self.heads:
            return self.heads
        head_dim = _WIDE_HEAD_DIM if self._has_wide_heads else _HEAD_DIM
        return max(1, self._width // head_dim)

    @property
    def _has_wide_heads(self) -> bool:
        heads, remainder = divmod(self._width, _WIDE_HEAD_DIM)
        config_sets_heads = any("head" in key for key in self.config or ())
        return self._width >= WIDE and not remainder and heads % (self.kv_heads or 1) == 0 and not config_sets_heads

    @property
    def _kv_heads(self) -> int:
        return self.kv_heads or self._heads

    @property
    def _intermediate_size(self) -> int:
        """The MLP's width. SwiGLU's 3 matrices at 8/3 * width have as many parameters as 2 at 4 * width."""
        exact = self._width * 8 / 3
        if self._width >= 256:
            return 256 * math.ceil(exact / 256)
        return 64 * max(1, round(exact / 64))

    def hf_config(self, vocab_size: int, named: dict[str, Any] | None = None) -> dict[str, Any]:
        """Build the Hugging Face config. If `config` names a Hub model, pass that model's config as `named`."""
        inline = self.config if isinstance(self.config, dict) else {}
        given = named or inline
        if self.has_full_config:
            config = self._with_overrides(_text_model(given))
        else:
            config = self._config_from_fields() | given
        kept = {
            key: value
            for key, value in config.items()
            if key not in _NON_ARCHITECTURE_KEYS and not key.endswith("_token_id")
        }
        return kept | {"vocab_size": vocab_size}

    def changes_to(self, source: dict[str, Any]) -> dict[str, Any]:
        """What these keys change in a trained model's config. Only its context and its RoPE base can change."""
        text_config = source | (source.get("text_config") or {})
        dims = Dimensions.of(source)
        for key, (wanted, actual) in self._fixed_settings(source, text_config, dims).items():
            if wanted is not None and wanted != actual:
                raise UsageError(
                    f"`model.{key}` is {wanted}, and the model of `from` has {actual}. "
                    "With `from`, only `model.context` and `model.rope_base` can differ from its own."
                )

        changes: dict[str, Any] = {}
        if self.context and self.context != getattr(dims, "context", None):
            changes["max_position_embeddings"] = self.context
        rope = text_config.get("rope_parameters") or {}
        if self.rope_base and self.rope_base != rope.get("rope_theta", text_config.get("rope_theta")):
            changes["rope_theta"] = self.rope_base
        return changes

    def _fixed_settings(
        self, source: dict[str, Any], text_config: dict[str, Any], dims: Dimensions | None
    ) -> dict[str, tuple[Any, Any]]:
        """For each key that cannot change in a trained model: the recipe's value, and the model's."""
        if self.config and isinstance(self.config, str):
            raise UsageError("`model.config` is for a new model. With `from`, remove it.")
        actual = {key: getattr(dims, key, None) for key in ("layers", "width", "heads")}
        actual["type"] = source["model_type"]
        actual["kv_heads"] = text_config.get("num_key_value_heads") or actual["heads"]
        actual["tied"] = text_config.get("tie_word_embeddings", True)
        actual["sliding_window"] = text_config.get("sliding_window")
        settings = {key: (getattr(self, key), value) for key, value in actual.items()}
        if isinstance(self.config, dict):
            compared_keys = self.config.keys() - self._overrides.keys() - {"vocab_size"}
            for key, value in self.hf_config(vocab_size=0).items():
                if key in compared_keys:
                    default = value if self.has_full_config else None
                    settings[f"config.{key}"] = (value, text_config.get(key, default))
        return settings

    @property
    def _overrides(self) -> dict[str, Any]:
        """The fields that are set, under their Hugging Face names."""
        return {hf_key: getattr(self, field) for field, hf_key in _HF_KEYS.items() if getattr(self, field) is not None}

    def _with_overrides(self, config: dict[str, Any]) -> dict[str, Any]:
        config = config | self._overrides
        layer_types = config.get("layer_types")
        if self.layers and layer_types:
            config["layer_types"] = [layer_types[layer % len(layer_types)] for layer in range(self.layers)]
        heads = config.get("num_attention_heads")
        kv_heads = config.get("num_key_value_heads")
        if isinstance(heads, int) and isinstance(kv_heads, int) and heads % max(kv_heads, 1):
            raise UsageError(f"{heads} heads do not split into groups for {kv_heads} `kv_heads`. Set both.")
        return config

    def _config_from_fields(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "model_type": self.type or "qwen3",
            "num_hidden_layers": self._layers,
            "hidden_size": self._width,
            "num_attention_heads": self._heads,
            "max_position_embeddings": self.context or _DEFAULT_CONTEXT,
            "tie_word_embeddings": self.tied is not False,
        }
        if self.type == "gpt2":
            return config | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        config |= {
            "intermediate_size": self._intermediate_size,
            "num_key_value_heads": self._kv_heads,
            "head_dim": self._width // self._heads,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_base or 10_000.0},
        }
        if self.sliding_window:
            layer_types = ["full_attention" if layer % 2 else "sliding_attention" for layer in range(self._layers)]
            config |= {"use_sliding_window": True, "sliding_window": self.sliding_window, "layer_types": layer_types}
        return config


def _text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Of an image-text model's config, the text model's. Text would not train a new vision tower."""
    if not config.get("text_config"):
        return config
    tying = {key: value for key, value in config.items() if key == "tie_word_embeddings"}
    return config["text_config"] | tying
