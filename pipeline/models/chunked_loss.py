"""Chunked cross-entropy and log-probabilities, fused with the LM head so that the full logits are never materialised.

Shapes: hidden [N, width], weight [V, width], targets [N].
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Logits per chunk: few enough to stay in a CPU's cache, or enough to saturate a GPU.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**27}
_MIN_CHUNK_TOKENS = 256
_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS[hidden.device.type] // len(weight))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _log_softmax(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """Log-probabilities over the vocabulary, in fp32."""
    logits = (hidden @ weight.T).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def _logit_gradient(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the gradient of -log p(target) with respect to the logits, softmax - one_hot(target), and p(target).

    This stays in the model's precision, where p - 1 would round to zero as p nears 1. So the target's entry is computed
    as minus the sum of the other probabilities.
    """
    logits = hidden @ weight.T
    grad_logits = (logits if temperature == 1 else logits.div_(temperature)).softmax(-1)
    # Indexing avoids `scatter_`, which on CPU casts the whole bf16 tensor to fp32 and back.
    at_targets = torch.arange(len(targets), device=targets.device), targets
    target_probs = grad_logits[at_targets]
    grad_logits[at_targets] = torch.zeros_like(target_probs)
    grad_logits[at_targets] = -grad_logits.sum(1)
    return grad_logits, target_probs


def _gradient_buffers(ctx: Any, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
    """Allocate the gradient buffers for `hidden` and `weight`. A frozen head gets None."""
    return torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None


def _accumulate(total: Tensor | None, grad_logits: Tensor, hidden: Tensor) -> None:
    """total += grad_logits.T @ hidden. The total is in fp32, so it stays accurate over many chunks."""
    if total is None:
        return
    if total.dtype == hidden.dtype:
        total.addmm_(grad_logits.T, hidden)
    else:
        total += grad_logits.T @ hidden


class _CrossEntropy(torch.autograd.Function):
    """All tokens have the same weight, so the forward pass computes the gradients while it has each chunk's logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden, grad_weight = _gradient_buffers(ctx, hidden, weight)
        for chunk in _chunks(hidden, weight):
            grad_logits, target_probs = _logit_gradient(hidden[chunk], weight, targets[chunk], 1)
            loss -= target_probs.float().clamp_(min=_MIN_PROBABILITY).log_().sum()
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            _accumulate(grad_weight, grad_logits, hidden[chunk])
        ctx.gradients = grad_hidden, grad_weight
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        grad_weight = None if grad_weight is None else grad_weight.mul_(grad_output).to(grad_hidden.dtype)
        return grad_hidden.mul_(grad_output), grad_weight, None


class _Logprobs(torch.autograd.Function):
    """Each token's upstream gradient is unknown in the forward pass, so the backward pass recomputes the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature = temperature
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            logprobs[chunk] = _log_softmax(hidden[chunk], weight, temperature).gather(1, targets[chunk, None])[:, 0]
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        grad_hidden, grad_weight = _gradient_buffers(ctx, hidden, weight)
        for chunk in _chunks(hidden, weight):
            grad_logits, _ = _logit_gradient(hidden[chunk], weight, targets[chunk], ctx.temperature)
            scale = (grad_output[chunk, None] / -ctx.temperature).to(hidden.dtype)
            torch.mm(grad_logits, weight, out=grad_hidden[chunk]).mul_(scale)
            _accumulate(grad_weight, grad_logits, hidden[chunk] * scale)
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None


def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy loss, summed over the tokens."""
    if not torch.is_grad_enabled():
        return -token_logprobs(hidden, weight, targets, 1).sum()
    return _CrossEntropy.apply(hidden, weight, targets)


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-probability at this temperature, as [N] in fp32."""
    return _Logprobs.apply(hidden, weight, targets, temperature)
