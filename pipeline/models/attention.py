"""Baton's attention, which plugs into transformers' attention interface: sequence packing, with prefix sharing.

Sequences of unequal length are concatenated into one, which makes no difference to any layer but attention. Attention
is given a `backend` that knows the boundaries. For generation, the backend is the KV cache (kv_cache.py).

Shapes: B sequences, L the longest one's length, T packed tokens, H heads, D the head dimension.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from pipeline.core.devices import to_device
from pipeline.models.attention_kernels import AttentionOptions, causal_attention, has_varlen_attention, varlen_attention

BATON_ATTENTION = "baton"
# oneDNN builds a kernel for each new shape, so T is padded to a multiple of this.
_TOKEN_MULTIPLE = 32


class AttentionBackend(Protocol):
    """Computes attention for one forward pass, given how that pass's sequences are laid out."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Take query, key and value as [batch, H, length, D], and return [batch, length, H, D]."""


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # Such as attention sinks, or the indices of sparse attention, whose effect a small input may not show.
    for name, other in (("attention_mask", attention_mask), *others.items()):
        if isinstance(other, Tensor):
            raise NotImplementedError(f"this model's attention takes `{name}`")
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return backend.attend(layer, query, key, value, options), None


AttentionInterface.register(BATON_ATTENTION, _attention)


def use_packing(model: PreTrainedModel) -> None:
    """Switch the model to Baton's attention, in place. From then on, every forward pass needs a `backend`."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"this model has {min(others)} layers")
    if not model._can_set_attn_implementation():
        raise NotImplementedError("this model does not use transformers' attention interface")
    model.config._attn_implementation = BATON_ATTENTION


def supports_packing(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == BATON_ATTENTION


class DenseBatch:
    """The attention backend for an ordinary batch of sequences of equal length."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        batch, _, length, _ = query.shape
        # SDPA would need a mask for the window, which rules out its flash kernel.
        if options.is_windowed(length) and has_varlen_attention(query, value, options):
            boundaries = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=query.device)
            query, key, value = (heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value))
            return varlen_attention(query, key, value, boundaries, length, options).unflatten(0, (batch, length))
        return causal_attention(query, key, value, options)


class PackedSequences:
    """The attention backend for packed sequences: T tokens in one row, which only attention splits into sequences.

    Prefix sharing: a causal model gives the same outputs for the same prefix, so a prefix that several sequences
    share is packed only once. It may be a system message, or the whole prompt of a ranked group.
    """

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        self._lengths, self._device = np.array([len(sequence) for sequence in sequences]), device
        longest = int(self._lengths.max())
        # [B, L]: each token's index in the packed row. Padding is on the right, so no real token attends to it.
        self.token_indices = np.zeros((len(sequences), longest), np.int64)
        ids, padded_indices = [], []
        count, previous = 0, None
        # Sorting puts each sequence next to the one with which it shares the longest prefix.
        for row in sorted(range(len(sequences)), key=lambda row: sequences[row].tolist()):
            prefix_length = 0 if previous is None else common_prefix_length(sequences[row], sequences[previous])
            suffix = np.arange(prefix_length, len(sequences[row]))
            self.token_indices[row, :prefix_length] = self.token_indices[previous or 0, :prefix_length]
            self.token_indices[row, suffix] = count + suffix - prefix_length
            ids.append(sequences[row][prefix_length:])
            padded_indices.append(row * longest + suffix)
            count, previous = count + len(suffix), row
        self._padded_indices = _concat_and_pad(padded_indices)  # [T]: each token's index in the flattened [B, L].
        self.ids = to_device(_concat_and_pad(ids), device)[None]
        self.positions = to_device(self._padded_indices % longest, device)[None]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        packed = [heads[0].transpose(0, 1) for heads in (query, key, value)]
        if has_varlen_attention(query, value, options):
            unpack, pack, boundaries = self._varlen_layout
            query, key, value = (heads.index_select(0, unpack) for heads in packed)
            output = varlen_attention(query, key, value, boundaries, self.token_indices.shape[1], options)
        else:
            unpack, pack = self._padded_layout
            query, key, value = (
                heads.index_select(0, unpack).unflatten(0, self.token_indices.shape).transpose(1, 2) for heads in packed
            )
            output = causal_attention(query, key, value, options).flatten(0, 1)
        return output.index_select(0, pack)[None]

    @cached_property
    def _padded_layout(self) -> list[Tensor]:
        """The indices that unpack the row to [B * L], and those that pack it again."""
        return [to_device(indices, self._device) for indices in (self.token_indices.ravel(), self._padded_indices)]

    @cached_property
    def _varlen_layout(self) -> list[Tensor]:
        """The same for the whole sequences end to end, each with its own copy of a shared prefix, and their bounds."""
        is_token = (np.arange(self.token_indices.shape[1]) < self._lengths[:, None]).ravel()
        unpack, pack = self.token_indices.ravel()[is_token], (is_token.cumsum() - 1)[self._padded_indices]
        boundaries = np.append(0, self._lengths.cumsum()).astype(np.int32)
        return [to_device(indices, self._device) for indices in (unpack, pack, boundaries)]


def common_prefix_length(one: np.ndarray, other: np.ndarray) -> int:
    """The length of the longest common prefix of two token arrays."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _concat_and_pad(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the arrays, and pad with zeros to a multiple of `_TOKEN_MULTIPLE`."""
    values = np.concatenate(parts).astype(np.int64)
    return np.pad(values, (0, -len(values) % _TOKEN_MULTIPLE))
