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

from pipeline.core.devices import to_device

OWN_ATTENTION = "baton"
_PLAIN_ATTENTION = ("qwen3", "qwen2", "llama", "gpt2")
_QUERY_BLOCK, _LONGEST_BY_PRODUCTS = 128, 2048
# oneDNN builds a kernel for each new shape, so T is filled up to a multiple of this.
_TOKEN_MULTIPLE = 32


class AttentionBackend(Protocol):
    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [batch, H, length, D], and returns [batch, length, H, D]."""


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    backend: AttentionBackend,
    **_: Any,
) -> tuple[Tensor, None]:
    return backend.attend(layer, query, key, value, scaling), None


AttentionInterface.register(OWN_ATTENTION, _attention)


def attention_for(config: PreTrainedConfig) -> str | None:
    """Baton's attention where the model's is plain causal softmax. Others keep their own, and are padded."""
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return OWN_ATTENTION if config.model_type in _PLAIN_ATTENTION and not windowed else None


def supports_packing(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == OWN_ATTENTION


def _by_products(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Causal attention as plain products. A block of queries meets only the keys up to its end."""
    batch, heads, length, _ = query.shape
    if key.shape[1] < heads:
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    query, key, value = (each.flatten(0, 1) for each in (query, key, value))
    future = query.new_full((length, length), -torch.inf).triu_(1)
    mixed, end = [], 0
    for block in query.split(_QUERY_BLOCK, 1):
        start, end = end, end + block.shape[1]
        scores = torch.baddbmm(future[start:end, :end], block, key[:, :end].mT, alpha=scale)
        mixed.append((scores.softmax(-1) @ value[:, :end]).unflatten(0, (batch, heads)).transpose(1, 2))
    return torch.cat(mixed, 1)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # On CPU in bf16 the flash kernel is two to four times slower. But it keeps no L x L weights.
    if not query.is_cuda and query.dtype == torch.bfloat16 and query.shape[2] <= _LONGEST_BY_PRODUCTS:
        return _by_products(query, key, value, scale)
    grouped = query.shape[1] != key.shape[1]
    mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed.transpose(1, 2)


class DenseBatch:
    """Rows of one length, as an ordinary batch."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _causal(query, key, value, scale)


class PackedSequences:
    """Rows as one sequence of T tokens, spread out to [B, L] for attention alone.

    A causal model gives the same outputs for the same beginning, so one that rows share is in the sequence once. That
    may be a system message, or the whole prompt of a ranked group.
    """

    def __init__(self, rows: Sequence[np.ndarray], device: torch.device) -> None:
        longest = max(map(len, rows))
        # Where each row's tokens are in the sequence. Padding comes after the real ones, so none of them sees it.
        self.places = np.zeros((len(rows), longest), np.int64)
        ids, cells = [], []
        count, previous = 0, None
        for row in sorted(range(len(rows)), key=lambda row: rows[row].tolist()):
            shared = 0 if previous is None else common_length(rows[row], rows[previous])
            new = np.arange(shared, len(rows[row]))
            self.places[row, :shared] = self.places[previous or 0, :shared]
            self.places[row, new] = count + new - shared
            ids.append(rows[row][shared:])
            cells.append(row * longest + new)
            count, previous = count + len(new), row
        self._spread, self._cells = to_device(self.places.ravel(), device), _filled(cells, device)
        self.ids, self.positions = _filled(ids, device)[None], self._cells[None] % longest

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def spread(heads: Tensor) -> Tensor:
            tokens = heads[0].transpose(0, 1).index_select(0, self._spread)
            return tokens.unflatten(0, self.places.shape).transpose(1, 2)

        return (
            _causal(spread(query), spread(key), spread(value), scale).flatten(0, 1).index_select(0, self._cells)[None]
        )


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _filled(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    numbers = np.concatenate(parts).astype(np.int64)
    return to_device(np.pad(numbers, (0, -len(numbers) % _TOKEN_MULTIPLE)), device)
