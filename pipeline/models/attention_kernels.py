"""Attention kernels, and the choice between them: SDPA, variable-length flash attention, or explicit matmuls.

Shapes: B sequences of L tokens, T tokens end to end, H heads, D the head dimension.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from pipeline.models.memory import MAX_MATMUL_ATTENTION_LENGTH

_QUERY_BLOCK = 128
_MAX_FLASH_HEAD_DIM = 256

# On Hopper and Blackwell, SDPA would prefer cuDNN. That builds a plan for each new shape, which takes a large part of a
# second, and with a mask it gives NaN gradients at some lengths (pytorch/pytorch#196678).
torch.backends.cuda.enable_cudnn_sdp(False)


class AttentionOptions(NamedTuple):
    """What one layer asks of its attention, beside being causal."""

    scale: float
    window: int | None = None  # The size of the sliding window, which counts the token itself.
    softcap: float | None = None  # Scores become softcap * tanh(score / softcap).

    def is_windowed(self, length: int) -> bool:
        return self.window is not None and self.window < length

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return [queries, keys]: whether the token at one position attends to the token at the other."""
        distance = queries[:, None] - keys
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


def has_varlen_attention(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Whether torch's flash attention can run. It needs Ampere or later, as bf16 does."""
    head_dim = query.shape[-1]
    fits = head_dim == value.shape[-1] and head_dim % 8 == 0 and head_dim <= _MAX_FLASH_HEAD_DIM
    return query.is_cuda and query.dtype == torch.bfloat16 and fits and not options.softcap


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, options: AttentionOptions
) -> Tensor:
    """Causal flash attention on [T, H, D], with no padding. `boundaries` holds the cumulative sequence lengths."""
    output = varlen_attn(
        query, key, value, boundaries, boundaries, longest, longest,
        scale=options.scale,
        window_size=(options.window - 1 if options.window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )  # fmt: skip
    assert isinstance(output, Tensor)
    return output


def causal_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention on [B, H, L, D]. Returns [B, L, H, D]."""
    length = query.shape[2]
    # On CPU in bf16, flash attention is 2 to 4 times slower than matmuls.
    matmuls_are_faster = query.is_cpu and query.dtype == torch.bfloat16 and length <= MAX_MATMUL_ATTENTION_LENGTH
    if matmuls_are_faster or options.softcap:
        return _matmul_attention(query, key, value, options)
    if options.is_windowed(length):
        positions = torch.arange(length, device=query.device)
        return masked_attention(query, key, value, options.visible(positions, positions), options).transpose(1, 2)
    if query.is_cuda and query.dtype == torch.float32:  # Its only memory-efficient kernel has no grouped queries.
        key, value = _repeat_heads(query, key, value)
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=options.scale, enable_gqa=grouped)
    return output.transpose(1, 2)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """Attention on [B, H, L, D] under a boolean mask. Returns the same layout."""
    # With a mask, CUDA's fast kernels do not support grouped-query attention, so the head counts must match.
    key, value = _repeat_heads(query, key, value)
    if not options.softcap:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=options.scale)
    blocks = zip(query.split(_QUERY_BLOCK, 2), visible.split(_QUERY_BLOCK, -2), strict=False)
    return torch.cat([_attend(block, key, value, mask, options) for block, mask in blocks], 2)


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Give each query head its own copy of its group's key and value head."""
    group = query.shape[1] // key.shape[1]
    return (key, value) if group == 1 else (key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))


def _matmul_attention(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention by explicit matmuls. Each block of queries is multiplied only with the keys that it can see."""
    batch, heads, length, _ = query.shape
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, *_repeat_heads(query, key, value)))
    positions = torch.arange(length, device=query.device)
    outputs, end = [], 0
    for block in query.split(_QUERY_BLOCK, 1):
        start, end = end, end + block.shape[1]
        keys = slice(max(0, start - options.window + 1) if options.window else 0, end)
        inputs = block, key[:, keys], value[:, keys], options.visible(positions[start:end], positions[keys]), options
        # Past this length, the attention weights take too much memory to keep for the backward pass.
        recompute = length > MAX_MATMUL_ATTENTION_LENGTH and torch.is_grad_enabled()
        output = checkpoint(_attend, *inputs, use_reentrant=False) if recompute else _attend(*inputs)
        outputs.append(output.unflatten(0, (batch, heads)).transpose(1, 2))
    return torch.cat(outputs, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    bias = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
    if options.softcap:
        scores = (query @ key.mT).mul_(options.scale / options.softcap).tanh_() * options.softcap + bias
    else:
        scores = torch.baddbmm(bias, query, key.mT, alpha=options.scale)
    return scores.softmax(-1) @ value
