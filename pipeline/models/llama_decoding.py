"""Decoding in the Llama family, by calling a stock model's layers directly.

A decode step is hundreds of small operations, so on CPU much of its time goes on transformers' Python between them.

Shapes: B rows of L tokens, H heads, D the head dimension.
"""

from typing import Any

import torch
from torch import Tensor

from pipeline.models.attention import AttentionBackend, AttentionOptions
from pipeline.models.model import LinearHeadLM

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


class LlamaLM(LinearHeadLM):
    """Trains as any `LinearHeadLM` does, and has a shorter path for prefill and decode."""

    def last_hidden(self, ids: Tensor, ends: Tensor | None = None, **options: Any) -> Tensor:
        decoder = self.hf_model.base_model
        backend = options["backend"]
        hidden = decoder.embed_tokens(ids)
        cos, sin = decoder.rotary_emb(hidden, options["position_ids"])
        cos = cos[:, :, None]  # [B, L, 1, D]
        sin = sin[:, :, None]
        sin[..., : sin.shape[-1] // 2].neg_()  # RoPE is then x * cos + (x with its halves swapped) * sin.
        for block in decoder.layers:
            hidden += _attention(block.self_attn, block.input_layernorm(hidden), cos, sin, backend)
            hidden += block.mlp(block.post_attention_layernorm(hidden))
        return decoder.norm(hidden[:, -1] if ends is None else hidden[0, ends])


def _attention(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, backend: AttentionBackend) -> Tensor:
    shape = (*x.shape[:2], -1, layer.head_dim)  # [B, L, H, D]
    query = layer.q_proj(x).view(shape)
    key = layer.k_proj(x).view(shape)
    value = layer.v_proj(x).view(shape)
    if hasattr(layer, "q_norm"):
        query = layer.q_norm(query)
        key = layer.k_norm(key)
    query = _apply_rope(query, cos, sin)
    key = _apply_rope(key, cos, sin)
    options = AttentionOptions(layer.scaling, _sliding_window(layer))
    output = backend.attend(layer, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options)
    return layer.o_proj(output.flatten(2))


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first half of `sin` must have been negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _sliding_window(layer: Any) -> int | None:
    """Qwen sets it for each layer, and Mistral for the whole model."""
    if hasattr(layer, "sliding_window"):
        return layer.sliding_window
    return layer.config.sliding_window if layer.config.model_type == "mistral" else None
