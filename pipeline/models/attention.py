"""Running a stock model's trunk on rows of unequal length, with no work spent on padding.

The rows are laid end to end as one sequence, which is all the same to every layer but attention. Attention is handed
a `layout` that knows where the rows are. Shapes: B rows, L the longest, T tokens in all, H heads, D their width.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

OWN_ATTENTION = "baton"
_PLAIN_ATTENTION = ("qwen3", "qwen2", "llama", "gpt2")


class Layout(Protocol):
    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [batch, H, length, D], and returns [batch, length, H, D]."""


def _attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    return layout.attend(layer, query, key, value, scaling), None


AttentionInterface.register(OWN_ATTENTION, _attention)


def attention_for(config: PreTrainedConfig) -> str | None:
    """Baton's attention where the model's is plain causal softmax. Others keep their own, and are padded."""
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return OWN_ATTENTION if config.model_type in _PLAIN_ATTENTION and not windowed else None


def takes_layouts(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == OWN_ATTENTION


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed.transpose(1, 2)


class Rectangle:
    """Rows of one length, as an ordinary batch."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _causal(query, key, value, scale)


class EndToEnd:
    """Rows as one sequence of T tokens, spread out to [B, L] for attention alone."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        columns = np.arange(lengths.max())
        starts = np.cumsum(lengths) - lengths
        self._shape = (len(lengths), len(columns))
        # Padding repeats a row's last token. It comes after the real ones, so none of them sees it.
        self._spread = torch.from_numpy((starts[:, None] + np.minimum(columns, lengths[:, None] - 1)).ravel()).to(
            device
        )
        self._real = torch.from_numpy(np.flatnonzero(columns < lengths[:, None])).to(device)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def spread(heads: Tensor) -> Tensor:
            return heads[0].transpose(0, 1).index_select(0, self._spread).unflatten(0, self._shape).transpose(1, 2)

        return _causal(spread(query), spread(key), spread(value), scale).flatten(0, 1).index_select(0, self._real)[None]


def hidden_states(model: PreTrainedModel, rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The trunk's output for every token of every row, as [T, width]. No row sees another."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids = torch.from_numpy(np.concatenate(rows).astype(np.int64)).to(device)
    if not takes_layouts(model):
        mask = torch.from_numpy(real).to(device)
        padded = ids.new_zeros(mask.shape).masked_scatter(mask, ids)
        return model.base_model(padded, use_cache=False).last_hidden_state[mask]
    if real.all():
        output = model.base_model(ids.view(real.shape), use_cache=False, layout=Rectangle())
    else:
        positions = torch.from_numpy(real.nonzero()[1]).to(device)
        layout = EndToEnd(lengths, device)
        output = model.base_model(ids[None], position_ids=positions[None], use_cache=False, layout=layout)
    return output.last_hidden_state.flatten(0, 1)
