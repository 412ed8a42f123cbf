"""The KV cache. Prompts are left-padded, so that all rows write a new token's keys and values to the same column.

Shapes: B rows, S cached columns, N new tokens per row, H heads, D the head dimension.
"""

import inspect
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from pipeline.models.attention import supports_packing
from pipeline.models.model import LanguageModel

PADDING = -1
# The cache grows by this many columns at a time, so a large `max_tokens` costs no memory in advance.
_SPARE_COLUMNS = 64
_MERGE_PADDING_SLACK = 256


class KVCache(ABC):
    """The keys and values of a batch's tokens so far. It runs the model, both for prefill and for decode."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._token_mask = torch.zeros(0, dtype=torch.bool, device=model.device)  # [B, S], false on padding.

    def extend(self, ids: Tensor) -> Tensor:
        """Run the model on [B, N] new ids, which may include PADDING, and return the last position's hidden state."""
        self._token_mask = torch.cat([self._token_mask, ids != PADDING], 1)
        positions = (self._token_mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp_(min=0)
        return self._forward(ids.clamp(min=0), positions)

    @abstractmethod
    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor: ...

    def select(self, rows: Tensor) -> None:
        """Keep only these rows, in this order. A repeated index copies its row."""
        self._token_mask = self._token_mask[rows]

    def merge(self, other: "KVCache") -> bool:
        """Append another cache's rows, for continuous batching. Return False if the caches cannot be merged."""
        return False


def kv_cache_for(model: LanguageModel) -> KVCache:
    """Create the fastest kind of KV cache that the model supports."""
    if supports_packing(model.hf_model):
        return PreallocatedKVCache(model)
    if "cache" in inspect.signature(model.hf_model.forward).parameters:
        return TransformersKVCache(model)
    return NoKVCache(model)


class PreallocatedKVCache(KVCache):
    """A KV cache with spare columns that are written in place. It is also the model's attention backend."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._layers: dict[nn.Module, Tensor] = {}  # Keys and values, as [2, B, H, S + spare, D].
        self._attention_mask: Tensor | None = None

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        columns = torch.arange(self._token_mask.shape[1], device=ids.device)
        new_columns = columns[-ids.shape[1] :, None]
        # Padding attends to itself, because the softmax of a fully masked row is NaN.
        visible = (self._token_mask[:, None] & (columns <= new_columns)) | (columns == new_columns)
        self._attention_mask = visible[:, None]
        return self._model.last_hidden(ids, position_ids=positions, use_cache=False, backend=self)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        end = self._token_mask.shape[1]
        start = end - key.shape[2]
        if layer not in self._layers:
            # With one query per row, as in decode, the CPU's bf16 kernel takes three times as long as its fp32 one.
            dtype = key.dtype if key.is_cuda else torch.float32
            self._layers[layer] = key.new_empty(2, *key.shape[:2], end + _SPARE_COLUMNS, key.shape[-1], dtype=dtype)
        elif self._layers[layer].shape[3] < end:
            self._layers[layer] = _with_spare_columns(self._layers[layer])
        keys, values = self._layers[layer][..., :end, :]
        keys[:, :, start:], values[:, :, start:] = key, value
        # With a mask, CUDA's fast kernels do not support grouped-query attention, so the head counts must match.
        queries = query.to(keys.dtype)
        if query.shape[2] == 1:
            # Treat the query heads of each group as if they were tokens.
            queries = queries.reshape(*keys.shape[:2], -1, query.shape[3])
        elif (group := query.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        output = F.scaled_dot_product_attention(queries, keys, values, self._attention_mask, scale=scale)
        return output.reshape(query.shape).to(query.dtype).transpose(1, 2)

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        # If the longest row was evicted, the leading columns hold only padding.
        used = slice(int(self._token_mask.any(0).byte().argmax()), self._token_mask.shape[1])
        self._token_mask = self._token_mask[:, used]
        for layer, cached in self._layers.items():
            self._layers[layer] = _with_spare_columns(cached[..., used, :], rows)

    def merge(self, other: KVCache) -> bool:
        assert isinstance(other, PreallocatedKVCache)
        caches = [(cache, cache._token_mask.shape[1]) for cache in (self, other)]
        width = max(columns for _, columns in caches)
        if width > 2 * min(columns for _, columns in caches) + _MERGE_PADDING_SLACK:
            return False  # Every row would be padded to the length of one long prompt.
        for layer in self._layers:
            parts = [
                F.pad(cache._layers[layer][..., :columns, :], (0, 0, width - columns, 0)) for cache, columns in caches
            ]
            self._layers[layer] = _with_spare_columns(torch.cat(parts, 1))
        self._token_mask = torch.cat([F.pad(cache._token_mask, (width - columns, 0)) for cache, columns in caches])
        return True


def _with_spare_columns(filled: Tensor, rows: Tensor | None = None) -> Tensor:
    """Copy these rows of a layer's cache, or all of them, into a new buffer with spare columns."""
    rows = torch.arange(filled.shape[1], device=filled.device) if rows is None else rows
    _, _, heads, columns, width = filled.shape
    buffer = filled.new_empty(2, len(rows), heads, columns + _SPARE_COLUMNS, width)
    torch.index_select(filled, 1, rows, out=buffer[..., :columns, :])
    return buffer


class TransformersKVCache(KVCache):
    """The KV cache for models that keep their own attention. It wraps transformers' `DynamicCache`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._cache = DynamicCache(config=model.hf_model.config)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        mask = self._token_mask.long()
        return self._model.last_hidden(
            ids, attention_mask=mask, position_ids=positions, cache=self._cache, use_cache=True
        )

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._cache.reorder_cache(rows)


class NoKVCache(KVCache):
    """The fallback for models with no standard KV cache. Each row is recomputed separately for every token."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._ids = torch.zeros(0, dtype=torch.long, device=model.device)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, ids], 1)
        rows = zip(self._ids, self._token_mask, strict=True)
        return torch.cat([self._model.last_hidden(row[mask][None], use_cache=False) for row, mask in rows])

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._ids = self._ids[rows]
