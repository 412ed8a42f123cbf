"""What a model remembers of the tokens so far. Prompts are padded on the left, so all rows write to the same column.

Shapes: B rows, S columns so far, N new tokens a row, H heads, D their width.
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
# Room is made for so many more columns at a time, so that a generous limit on a reply's length costs nothing.
_SPARE_COLUMNS = 64
_TOLERATED_PADDING = 256


class KVCache(ABC):
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._real = torch.zeros(0, dtype=torch.bool, device=model.device)  # [B, S], false on padding.

    def extend(self, ids: Tensor) -> Tensor:
        """Read [B, N] more tokens or PADDING, and return the trunk's output after the last."""
        self._real = torch.cat([self._real, ids != PADDING], 1)
        positions = (self._real.cumsum(1)[:, -ids.shape[1] :] - 1).clamp_(min=0)
        return self._read(ids.clamp(min=0), positions)

    @abstractmethod
    def _read(self, ids: Tensor, positions: Tensor) -> Tensor: ...

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""
        self._real = self._real[rows]

    def merge(self, other: "KVCache") -> bool:
        """Put another's rows after these, if this kind of cache can."""
        return False


def kv_cache_for(model: LanguageModel) -> KVCache:
    if supports_packing(model.hf_model):
        return PreallocatedKVCache(model)
    return (
        TransformersKVCache(model)
        if "cache" in inspect.signature(model.hf_model.forward).parameters
        else NoKVCache(model)
    )


class PreallocatedKVCache(KVCache):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._layers: dict[nn.Module, Tensor] = {}  # [2, B, H, S and some to spare, D]
        self._visible: Tensor | None = None

    def _read(self, ids: Tensor, positions: Tensor) -> Tensor:
        columns = torch.arange(self._real.shape[1], device=ids.device)
        new = columns[-ids.shape[1] :, None]
        # Padding sees itself, as a softmax over nothing is not a number.
        self._visible = ((self._real[:, None] & (columns <= new)) | (columns == new))[:, None]
        return self._model.last(ids, position_ids=positions, use_cache=False, backend=self)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        end = self._real.shape[1]
        start = end - key.shape[2]
        if layer not in self._layers:
            # For one query a row, the CPU's bf16 kernel takes three times as long as its fp32 one.
            dtype = key.dtype if key.is_cuda else torch.float32
            self._layers[layer] = key.new_empty(2, *key.shape[:2], end + _SPARE_COLUMNS, key.shape[-1], dtype=dtype)
        elif self._layers[layer].shape[3] < end:
            self._layers[layer] = _with_room(self._layers[layer])
        keys, values = self._layers[layer][..., :end, :]
        keys[:, :, start:], values[:, :, start:] = key, value
        # Given a mask, CUDA's fast kernels take only as many heads of queries as of keys.
        asking = query.to(keys.dtype)
        if query.shape[2] == 1:
            asking = asking.reshape(*keys.shape[:2], -1, query.shape[3])  # A group's heads, as if they were tokens.
        elif (group := query.shape[1] // keys.shape[1]) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        mixed = F.scaled_dot_product_attention(asking, keys, values, self._visible, scale=scale)
        return mixed.reshape(query.shape).to(query.dtype).transpose(1, 2)

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        used = slice(int(self._real.any(0).byte().argmax()), self._real.shape[1])  # The longest row may have gone.
        self._real = self._real[:, used]
        for layer, held in self._layers.items():
            self._layers[layer] = _with_room(held[..., used, :], rows)

    def merge(self, other: KVCache) -> bool:
        assert isinstance(other, PreallocatedKVCache)
        both = [(each, each._real.shape[1]) for each in (self, other)]
        width = max(columns for _, columns in both)
        if width > 2 * min(columns for _, columns in both) + _TOLERATED_PADDING:
            return False  # One long prompt would make every row as costly.
        for layer in self._layers:
            parts = [F.pad(each._layers[layer][..., :columns, :], (0, 0, width - columns, 0)) for each, columns in both]
            self._layers[layer] = _with_room(torch.cat(parts, 1))
        self._real = torch.cat([F.pad(each._real, (width - columns, 0)) for each, columns in both])
        return True


def _with_room(filled: Tensor, rows: Tensor | None = None) -> Tensor:
    """A copy of these rows, or of all, with columns to spare."""
    rows = torch.arange(filled.shape[1], device=filled.device) if rows is None else rows
    _, _, heads, columns, width = filled.shape
    roomy = filled.new_empty(2, len(rows), heads, columns + _SPARE_COLUMNS, width)
    torch.index_select(filled, 1, rows, out=roomy[..., :columns, :])
    return roomy


class TransformersKVCache(KVCache):
    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._cache = DynamicCache(config=model.hf_model.config)

    def _read(self, ids: Tensor, positions: Tensor) -> Tensor:
        mask = self._real.long()
        return self._model.last(ids, attention_mask=mask, position_ids=positions, cache=self._cache, use_cache=True)

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._cache.reorder_cache(rows)


class NoKVCache(KVCache):
    """For a model that keeps its state in some way of its own: each row is read anew, alone, for every token."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._ids = torch.zeros(0, dtype=torch.long, device=model.device)

    def _read(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, ids], 1)
        rows = zip(self._ids, self._real, strict=True)
        return torch.cat([self._model.last(row[real][None], use_cache=False) for row, real in rows])

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._ids = self._ids[rows]
