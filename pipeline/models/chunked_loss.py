"""The language-model head, a few tokens at a time, so that the full logits never exist.

Shapes: hidden [N, width], weight [V, width], targets [N].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Logits in one chunk: few enough to stay in a CPU's cache, or to fill a GPU.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**27}
_MIN_CHUNK_TOKENS = 256
_LEAST = torch.finfo(torch.float32).tiny


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS[hidden.device.type] // len(weight))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _log_softmax(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """Log-probabilities over the vocabulary, in fp32."""
    logits = (hidden @ weight.T).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def _error(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The gradient of -log p(target) by the logits, which is the probabilities less one at the target; and p(target).

    It stays in the model's precision. There p - 1 would round to nothing as p nears 1, so it is taken from the rest.
    """
    logits = hidden @ weight.T
    error = (logits if temperature == 1 else logits.div_(temperature)).softmax(-1)
    # Not `scatter_`, which on CPU takes all of a bf16 tensor to fp32 and back.
    places = torch.arange(len(targets), device=targets.device), targets
    chosen = error[places]
    error[places] = torch.zeros_like(chosen)
    error[places] = -error.sum(1)
    return error, chosen


def _gradients(ctx: Any, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
    """Room for them. A frozen head needs none."""
    return torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None


def _accumulate(total: Tensor | None, error: Tensor, hidden: Tensor) -> None:
    """total += error.T @ hidden, where the total is fp32 however many chunks there are."""
    if total is None:
        return
    if total.dtype == hidden.dtype:
        total.addmm_(error.T, hidden)
    else:
        total += error.T @ hidden


class _CrossEntropy(torch.autograd.Function):
    """Every token weighs the same, so the gradient can be formed while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        by_hidden, by_weight = _gradients(ctx, hidden, weight)
        for chunk in _chunks(hidden, weight):
            error, chosen = _error(hidden[chunk], weight, targets[chunk], 1)
            loss -= chosen.float().clamp_(min=_LEAST).log_().sum()
            torch.mm(error, weight, out=by_hidden[chunk])
            _accumulate(by_weight, error, hidden[chunk])
        ctx.gradients = by_hidden, by_weight
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        by_hidden, by_weight = ctx.gradients
        del ctx.gradients
        by_weight = None if by_weight is None else by_weight.mul_(upstream).to(by_hidden.dtype)
        return by_hidden.mul_(upstream), by_weight, None


class _Logprobs(torch.autograd.Function):
    """Each token's weight is known only later, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature = temperature
        chosen = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            chosen[chunk] = _log_softmax(hidden[chunk], weight, temperature).gather(1, targets[chunk, None])[:, 0]
        return chosen

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        by_hidden, by_weight = _gradients(ctx, hidden, weight)
        for chunk in _chunks(hidden, weight):
            error, _ = _error(hidden[chunk], weight, targets[chunk], ctx.temperature)
            scale = (upstream[chunk, None] / -ctx.temperature).to(hidden.dtype)
            torch.mm(error, weight, out=by_hidden[chunk]).mul_(scale)
            _accumulate(by_weight, error, hidden[chunk] * scale)
        return by_hidden, None if by_weight is None else by_weight.to(weight.dtype), None, None


def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Summed over the tokens."""
    if not torch.is_grad_enabled():
        return -token_logprobs(hidden, weight, targets, 1).sum()
    return _CrossEntropy.apply(hidden, weight, targets)


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return _Logprobs.apply(hidden, weight, targets, temperature)
