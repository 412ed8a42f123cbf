"""Chunked cross-entropy and log-probabilities, fused with the LM head so that the full logits are never materialised.

Shapes: hidden [N, width], weight [V, width], bias [V], targets [N].
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.memory import loss_chunk_tokens

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


class LogitTransform(NamedTuple):
    """What a model does to its LM head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, given the transform's output."""
        return (transformed / self.softcap).square_().sub_(1).mul_(-self.scale) if self.softcap else self.scale


class Head(NamedTuple):
    """A linear LM head."""

    weight: Tensor
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = loss_chunk_tokens(len(weight), on_gpu=not hidden.is_cpu)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _log_softmax(hidden: Tensor, head: Head, temperature: float) -> Tensor:
    """Log-probabilities over the vocabulary, in fp32."""
    logits = head.transform.apply_(F.linear(hidden, head.weight, head.bias).float())
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1)


def _logit_gradient(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the gradient of -log p(target) with respect to the head's output, and p(target).

    It is softmax - one_hot(target), times the transform's slope. This stays in the model's precision, where p - 1 would
    round to zero as p nears 1. So the target's entry is computed as minus the sum of the other probabilities.
    """
    logits = head.transform.apply_(F.linear(hidden, head.weight, head.bias))
    slope = head.transform.slope(logits)
    grad_logits = (logits if temperature == 1 else logits.div_(temperature)).softmax(-1)
    # Indexing avoids `scatter_`, which on CPU casts the whole bf16 tensor to fp32 and back.
    at_targets = torch.arange(len(targets), device=targets.device), targets
    target_probs = grad_logits[at_targets]
    grad_logits[at_targets] = torch.zeros_like(target_probs)
    grad_logits[at_targets] = -grad_logits.sum(1)
    return grad_logits if head.transform == LogitTransform() else grad_logits.mul_(slope), target_probs


def _head_gradients(ctx: Any, head: Head) -> list[Tensor | None]:
    """Allocate the gradients of the weight and the bias, in fp32 for accuracy over many chunks. None if frozen."""
    return [
        torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
        for tensor, needed in zip((head.weight, head.bias), ctx.needs_input_grad[1:3], strict=True)
    ]


def _accumulate(total: Tensor | None, grad_logits: Tensor, inputs: Tensor) -> None:
    """total += grad_logits.T @ inputs. For a bias, the inputs are a vector."""
    if total is None:
        return
    if total.dtype == inputs.dtype and inputs.dim() == 2:
        total.addmm_(grad_logits.T, inputs)
    else:
        total += grad_logits.T @ inputs


class _CrossEntropy(torch.autograd.Function):
    """All tokens have the same weight, so the forward pass computes the gradients while it has each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, targets: Tensor
    ) -> Tensor:
        head, loss = Head(weight, bias, transform), hidden.new_zeros((), dtype=torch.float32)
        grad_hidden, (grad_weight, grad_bias) = torch.empty_like(hidden), _head_gradients(ctx, head)
        for chunk in _chunks(hidden, weight):
            grad_logits, target_probs = _logit_gradient(hidden[chunk], head, targets[chunk], 1)
            loss -= target_probs.float().clamp_(min=_MIN_PROBABILITY).log_().sum()
            torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            _accumulate(grad_weight, grad_logits, hidden[chunk])
            _accumulate(grad_bias, grad_logits, torch.ones_like(target_probs))
            del grad_logits  # Before the next chunk's are computed.
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients, dtype = ctx.gradients, ctx.gradients[0].dtype
        del ctx.gradients
        return *(None if each is None else each.mul_(grad_output).to(dtype) for each in gradients), None, None


class _Logprobs(torch.autograd.Function):
    """Each token's upstream gradient is unknown in the forward pass, so the backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Tensor,
        temperature: float,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform, ctx.temperature = transform, temperature
        head, logprobs = Head(weight, bias, transform), hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            logprobs[chunk] = _log_softmax(hidden[chunk], head, temperature).gather(1, targets[chunk, None])[:, 0]
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform)
        grad_hidden, (grad_weight, grad_bias) = torch.empty_like(hidden), _head_gradients(ctx, head)
        for chunk in _chunks(hidden, weight):
            grad_logits, _ = _logit_gradient(hidden[chunk], head, targets[chunk], ctx.temperature)
            scale = (grad_output[chunk, None] / -ctx.temperature).to(hidden.dtype)
            torch.mm(grad_logits, weight, out=grad_hidden[chunk]).mul_(scale)
            _accumulate(grad_weight, grad_logits, hidden[chunk] * scale)
            _accumulate(grad_bias, grad_logits, scale[:, 0])
            del grad_logits
        grad_head = (None if each is None else each.to(weight.dtype) for each in (grad_weight, grad_bias))
        return grad_hidden, *grad_head, None, None, None


def cross_entropy(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """The cross-entropy loss, summed over the tokens."""
    if not torch.is_grad_enabled():
        return -token_logprobs(hidden, head, targets, 1).sum()
    return _CrossEntropy.apply(hidden, *head, targets)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-probability at this temperature, as [N] in fp32."""
    return _Logprobs.apply(hidden, *head, targets, temperature)
