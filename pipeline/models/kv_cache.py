"""The KV cache. Prompts are left-padded, so that all rows write a new token's keys and values to the same column.

Shapes: B rows, S cached columns, N prompt columns, H heads, D the head dimension, V the vocabulary size.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from pipeline.core.devices import any_kernels, to_device
from pipeline.data.packing import Packing, round_up
from pipeline.models.attention import AttentionBackend, AttentionOptions, supports_packing
from pipeline.models.cuda_graph import CudaGraph
from pipeline.models.model import LanguageModel
from pipeline.models.plain_attention import masked_attention

PADDING = -1
_COLUMN_MULTIPLE = 16  # CUDA's memory-efficient attention would otherwise pad the mask at every step.
_MERGE_PADDING_SLACK = 256  # Two caches are merged if the wider has at most twice the other's columns, plus this.
_MIN_STEPS_TO_CAPTURE = 16  # Capturing a CUDA graph costs a few eager steps.


class KVCache(ABC):
    """The keys and values of a batch's tokens so far. It runs the model, both for prefill and for decode."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._token_mask = torch.zeros(0, dtype=torch.bool, device=model.device)  # [B, S], false on padding.

    @abstractmethod
    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Run the model on the prompts, and return the next tokens' logits, [B, V]."""

    @abstractmethod
    def decode(self, ids: Tensor) -> Tensor:
        """Run the model on one more token for states row, and return [B, V] logits. A finished row's id is PADDING."""

    @abstractmethod
    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        """Evict all other rows, and make room for `steps` decode steps. A repeated index copies its row.

        `longest` is the most tokens that any of the kept rows has.
        """

    def merge(self, other: "KVCache") -> bool:
        """Append another cache's rows, for continuous batching, or return False. `keep_rows` must follow."""
        return False

    def _indices(self, rows: Sequence[int]) -> Tensor:
        return to_device(np.array(rows, np.int64), self._model.device)

    def _left_padded(self, rows: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
        padded = np.full((len(rows), max(map(len, rows))), PADDING)
        for target, row in zip(padded, rows, strict=True):
            target[-len(row) :] = row
        return to_device(padded, self._model.device)


def kv_cache_for(model: LanguageModel) -> KVCache:
    """Create the fastest kind of KV cache that the model supports."""
    if supports_packing(model.hf_model):
        return StaticKVCache(model)
    if "cache" in inspect.signature(model.hf_model.forward).parameters:
        return TransformersKVCache(model)
    return NoKVCache(model)


class StaticKVCache(KVCache):
    """A KV cache that is written in place. It is also the model's attention backend for decode.

    Between two calls of `keep_rows`, every decode step has the same shapes and buffers, and reads nothing on the host.
    So it compiles without a graph break, and can be replayed as a CUDA graph.
    """

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._layers: dict[nn.Module, list[Tensor]] = {}  # Keys and values, states [B, H, S, D].
        self._filled = 0  # The number of columns in use.
        self._new_column = torch.zeros(1, dtype=torch.long, device=model.device)  # The one that the next step writes.
        self._masks: dict[int | None, Tensor] = {}  # The current step's attention masks, by sliding window.
        self._graph: CudaGraph | None = None
        self._has_no_experts = not any("expert" in name for name, _ in model.named_parameters())

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        model = self._model
        packing = Packing.packed([np.array(prompt) for prompt in prompts], model.kernels.padded_size)
        token_indices = self._left_padded(packing.token_indices)
        backend = _PackedPrefill(model.attention(packing), token_indices)
        ids = to_device(packing.ids, model.device)
        positions = to_device(packing.positions[None], model.device)
        hidden = model.last_hidden(ids, token_indices[:, -1], position_ids=positions, use_cache=False, backend=backend)
        self._layers = backend.layers
        self._filled = token_indices.shape[1]
        self._token_mask = token_indices != PADDING
        return model.logits(hidden)

    def decode(self, ids: Tensor) -> Tensor:
        # Deterministic `index_copy_` would sort its one index. A dense model's forward pass has no atomic sums anyway.
        with any_kernels() if ids.is_cuda and self._has_no_experts else nullcontext():
            logits = self._graph.run(self.decode_step, ids) if self._graph else self.decode_step(ids)
        self._filled += 1
        self._new_column += 1
        return logits

    def decode_step(self, ids: Tensor) -> Tensor:
        """The device's part of `decode`. Running it twice has the same effect as running it once."""
        ids = ids[:, None]
        self._masks = {}
        self._token_mask.index_copy_(1, self._new_column, ids != PADDING)
        positions = self._token_mask.sum(1, keepdim=True) - 1
        hidden = self._model.last_hidden(ids.clamp(min=0), position_ids=positions, use_cache=False, backend=self)
        return self._model.logits(hidden)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self._layers[layer]
        keys.index_copy_(2, self._new_column, key.to(keys.dtype))
        values.index_copy_(2, self._new_column, value.to(keys.dtype))
        # Treat the query heads of states group as if they were tokens, so that the keys need not be repeated.
        queries = query.to(keys.dtype).reshape(*key.shape[:2], -1, query.shape[3])
        output = masked_attention(queries, keys, values, self._mask(options), options)
        return output.reshape(*query.shape[:3], -1).to(query.dtype).transpose(1, 2)

    def _mask(self, options: AttentionOptions) -> Tensor:
        if options.window not in self._masks:
            columns = torch.arange(self._token_mask.shape[1], device=self._token_mask.device)
            distance = self._new_column - columns
            visible = self._token_mask[:, None, None] & (distance >= 0)
            if options.window:
                visible &= distance < options.window
            # Padding attends to itself, because the softmax of a fully masked row is NaN.
            self._masks[options.window] = visible | (columns == self._new_column)
        return self._masks[options.window]

    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        indices = self._indices(rows)
        used = slice(self._filled - longest, self._filled)
        spare = round_up(longest + steps, _COLUMN_MULTIPLE) - longest
        self._graph = None  # It refers to the old buffers.
        self._token_mask = F.pad(self._token_mask[indices, used], (0, spare))
        for layer, cached in self._layers.items():
            kept = (states[:, :, used].index_select(0, indices) for states in cached)
            self._layers[layer] = [F.pad(states, (0, 0, 0, spare)).contiguous() for states in kept]
        self._filled = longest
        self._new_column = self._indices([longest])
        if self._model.device.type == "cuda" and steps >= _MIN_STEPS_TO_CAPTURE:
            self._graph = CudaGraph(self._model)

    def merge(self, other: KVCache) -> bool:
        assert isinstance(other, StaticKVCache)
        width = max(self._filled, other._filled)
        if width > 2 * min(self._filled, other._filled) + _MERGE_PADDING_SLACK:
            return False  # Every row would be padded to the length of one long prompt.

        def left_padded(tensor: Tensor, filled: int) -> Tensor:
            return F.pad(tensor[..., :filled, :], (0, 0, width - filled, 0))

        def joined(first: Tensor, second: Tensor) -> Tensor:
            """Join this cache's [B, ..., S, D] tensor and the other's, with their last filled columns aligned."""
            return torch.cat([left_padded(first, self._filled), left_padded(second, other._filled)])

        for layer, (keys, values) in self._layers.items():
            other_keys, other_values = other._layers[layer]
            self._layers[layer] = [joined(keys, other_keys), joined(values, other_values)]
        self._token_mask = joined(self._token_mask[..., None], other._token_mask[..., None])[..., 0]
        self._filled = width
        return True


class _PackedPrefill:
    """The attention backend for prefill. Prompts are packed with prefix sharing, and states gets its own cache row."""

    def __init__(self, attention: AttentionBackend, token_indices: Tensor) -> None:
        self._attention = attention
        # [B, N], into the packed row. PADDING indexes its last token, which decode then masks out.
        self._token_indices = token_indices
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # With one query per row, as in decode, the CPU's bf16 kernel takes three times as long as its fp32 one.
        dtype = torch.float32 if key.is_cpu else key.dtype
        self.layers[layer] = [states[0].to(dtype)[:, self._token_indices].transpose(0, 1) for states in (key, value)]
        return self._attention.attend(layer, query, key, value, options)


class _GrowingKVCache(KVCache):
    """The base of the caches for models that keep their own attention. Every step has a new shape."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        return self._extend(self._left_padded(prompts))

    def decode(self, ids: Tensor) -> Tensor:
        return self._extend(ids[:, None])

    def _extend(self, ids: Tensor) -> Tensor:
        self._token_mask = torch.cat([self._token_mask, ids != PADDING], 1)
        positions = (self._token_mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp_(min=0)
        return self._model.logits(self._last_hidden(ids.clamp(min=0), positions))

    @abstractmethod
    def _last_hidden(self, ids: Tensor, positions: Tensor) -> Tensor: ...

    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        self._token_mask = self._token_mask[self._indices(rows)]


class TransformersKVCache(_GrowingKVCache):
    """Wraps transformers' `DynamicCache`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._cache = DynamicCache(config=model.hf_model.config)

    def _last_hidden(self, ids: Tensor, positions: Tensor) -> Tensor:
        mask = self._token_mask.long()
        return self._model.last_hidden(
            ids, attention_mask=mask, position_ids=positions, cache=self._cache, use_cache=True
        )

    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        super().keep_rows(rows, longest, steps)
        self._cache.reorder_cache(self._indices(rows))


class NoKVCache(_GrowingKVCache):
    """The fallback for models with no standard KV cache. Each row is recomputed separately for every token."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self._ids = torch.zeros(0, dtype=torch.long, device=model.device)

    def _last_hidden(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, ids], 1)
        rows = zip(self._ids, self._token_mask, strict=True)
        return torch.cat([self._model.last_hidden(row[mask][None], use_cache=False) for row, mask in rows])

    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        super().keep_rows(rows, longest, steps)
        self._ids = self._ids[self._indices(rows)]
