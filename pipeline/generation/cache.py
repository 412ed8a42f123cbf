"""Keys and values of the tokens so far. Prompts are padded on the left, so all rows write to the same column.

Shapes: B rows, S columns so far, N new tokens a row, H heads, D their width.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from pipeline.models.attention import takes_layouts


class Cache(Protocol):
    def extend(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """Read [B, N] more tokens, and return the hidden state after the last. `real` is [B, S], these included."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""


def cache_for(model: PreTrainedModel, columns: int) -> Cache:
    return Preallocated(model, columns) if takes_layouts(model) else ModelsOwn(model)


class Preallocated:
    def __init__(self, model: PreTrainedModel, columns: int) -> None:
        self._trunk = model.base_model
        self._columns = columns
        self._layers: dict[nn.Module, Tensor] = {}  # [2, B, H, columns, D]
        self._new = slice(0, 0)
        self._visible: Tensor | None = None

    def extend(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        self._new = slice(self._new.stop, real.shape[1])
        columns = torch.arange(real.shape[1], device=ids.device)
        new = columns[self._new, None]
        # Padding sees itself, as a softmax over nothing is not a number.
        self._visible = ((real[:, None] & (columns <= new)) | (columns == new))[:, None]
        return self._trunk(ids, position_ids=positions, use_cache=False, layout=self).last_hidden_state[:, -1]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if layer not in self._layers:
            # For one query a row, the CPU's bf16 kernel takes three times as long as its fp32 one.
            dtype = key.dtype if key.is_cuda else torch.float32
            self._layers[layer] = key.new_empty(2, *key.shape[:2], self._columns, key.shape[-1], dtype=dtype)
        keys, values = self._layers[layer][..., : self._new.stop, :]
        keys[:, :, self._new], values[:, :, self._new] = key, value
        grouped = query.shape[1] != key.shape[1]
        mixed = F.scaled_dot_product_attention(
            query.to(keys.dtype), keys, values, self._visible, scale=scale, enable_gqa=grouped
        )
        return mixed.to(query.dtype).transpose(1, 2)

    def select(self, rows: Tensor) -> None:
        filled = slice(self._new.stop)
        for layer, old in self._layers.items():
            self._layers[layer] = old.new_empty(2, len(rows), *old.shape[2:])
            self._layers[layer][..., filled, :] = old[:, rows, :, filled]


class ModelsOwn:
    def __init__(self, model: PreTrainedModel) -> None:
        self._trunk = model.base_model
        self._cache = DynamicCache(config=model.config)

    def extend(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        output = self._trunk(ids, attention_mask=real, position_ids=positions, cache=self._cache, use_cache=True)
        return output.last_hidden_state[:, -1]

    def select(self, rows: Tensor) -> None:
        self._cache.batch_select_indices(rows)
