"""The shape of a model to pretrain."""

import math
from typing import Any, Self

from pydantic import model_validator

from pipeline.recipe.values import Count, Settings

_HEAD_WIDTH = 64


class Architecture(Settings):
    """A stock Qwen3 with tied embeddings."""

    layers: Count = 6
    """Transformer blocks."""
    width: Count | None = None
    """By default 64 for each layer."""
    heads: Count | None = None
    """By default one for every 64 of the width."""
    context: Count = 1024
    """The longest sequence."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self._width % (2 * self._heads):
            raise ValueError(f"a width of {self._width} does not split into {self._heads} heads of even width")
        return self

    @property
    def _width(self) -> int:
        return self.width or _HEAD_WIDTH * self.layers

    @property
    def _heads(self) -> int:
        return self.heads or max(1, self._width // _HEAD_WIDTH)

    @property
    def _feed_forward(self) -> int:
        """Three gated matrices of 8/3 the width weigh as much as the classic two of four times it."""
        wanted = self._width * 8 / 3
        return 256 * math.ceil(wanted / 256) if self._width >= 256 else 64 * max(1, round(wanted / 64))

    def config(self, vocab_size: int) -> dict[str, Any]:
        return {
            "model_type": "qwen3",
            "vocab_size": vocab_size,
            "num_hidden_layers": self.layers,
            "hidden_size": self._width,
            "intermediate_size": self._feed_forward,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._heads,
            "head_dim": self._width // self._heads,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": True,
        }

    def parameters(self, vocab_size: int) -> int:
        width = self._width
        block = 4 * width**2 + 3 * width * self._feed_forward + 2 * width + 2 * (width // self._heads)
        return vocab_size * width + self.layers * block + width
