"""Attention over packed sequences (padding-free batching), with prefix sharing.

Sequences of unequal length are concatenated into one, which makes no difference to any layer but attention. Attention
is given a `backend` that knows the boundaries. For generation, the backend is the KV cache (generation/kv_cache.py).

Shapes: B sequences, L the longest one's length, T packed tokens, H heads, D the head dimension.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from pipeline.core.devices import to_device

BATON_ATTENTION = "baton"
_PACKABLE_FAMILIES = ("qwen3", "qwen2", "llama", "gpt2")
_QUERY_BLOCK, _MAX_MATMUL_LENGTH = 128, 2048
# oneDNN builds a kernel for each new shape, so T is padded to a multiple of this.
_TOKEN_MULTIPLE = 32


class AttentionBackend(Protocol):
    """Computes attention for one forward pass, given how that pass's sequences are laid out."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Take query, key and value as [batch, H, length, D], and return [batch, length, H, D]."""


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


AttentionInterface.register(BATON_ATTENTION, _attention)


def attention_for(config: PreTrainedConfig) -> str | None:
    """Choose Baton's attention for models with plain causal attention. Other models keep their own, and are padded."""
    windowed = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return BATON_ATTENTION if config.model_type in _PACKABLE_FAMILIES and not windowed else None


def supports_packing(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == BATON_ATTENTION


def _matmul_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Causal attention by explicit matmuls. Each block of queries is multiplied only with the keys up to its end."""
    batch, heads, length, _ = query.shape
    if key.shape[1] < heads:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    causal_mask = query.new_full((length, length), -torch.inf).triu_(1)
    outputs, end = [], 0
    for block in query.split(_QUERY_BLOCK, 1):
        start, end = end, end + block.shape[1]
        scores = torch.baddbmm(causal_mask[start:end, :end], block, key[:, :end].mT, alpha=scale)
        outputs.append((scores.softmax(-1) @ value[:, :end]).unflatten(0, (batch, heads)).transpose(1, 2))
    return torch.cat(outputs, 1)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # On CPU in bf16, flash attention is 2 to 4 times slower than matmuls. Long sequences still need it, because it does
    # not store the L x L attention weights.
    if not query.is_cuda and query.dtype == torch.bfloat16 and query.shape[2] <= _MAX_MATMUL_LENGTH:
        return _matmul_attention(query, key, value, scale)
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    return output.transpose(1, 2)


class DenseBatch:
    """The attention backend for an ordinary batch of sequences of equal length."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return _causal_attention(query, key, value, scale)


class PackedSequences:
    """The attention backend for packed sequences: T tokens in one row, unpacked to [B, L] only inside attention.

    Prefix sharing: a causal model gives the same outputs for the same prefix, so a prefix that several sequences
    share is packed only once. It may be a system message, or the whole prompt of a ranked group.
    """

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        longest = max(map(len, sequences))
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
        self._unpack_indices = to_device(self.token_indices.ravel(), device)
        self._pack_indices = _concat_and_pad(padded_indices, device)
        self.ids, self.positions = _concat_and_pad(ids, device)[None], self._pack_indices[None] % longest

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        def unpack(heads: Tensor) -> Tensor:
            tokens = heads[0].transpose(0, 1).index_select(0, self._unpack_indices)
            return tokens.unflatten(0, self.token_indices.shape).transpose(1, 2)

        output = _causal_attention(unpack(query), unpack(key), unpack(value), scale)
        return output.flatten(0, 1).index_select(0, self._pack_indices)[None]


def common_prefix_length(one: np.ndarray, other: np.ndarray) -> int:
    """The length of the longest common prefix of two token arrays."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def _concat_and_pad(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenate the arrays, and pad with zeros to a multiple of `_TOKEN_MULTIPLE`."""
    values = np.concatenate(parts).astype(np.int64)
    return to_device(np.pad(values, (0, -len(values) % _TOKEN_MULTIPLE)), device)
