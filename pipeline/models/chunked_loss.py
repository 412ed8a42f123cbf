"""Cross-entropy and log-probabilities, fused with the LM head so that the full logits are never materialised.

For each chunk of tokens, one matmul makes the logits, a kernel turns them into their own gradient in place, and two
matmuls pass that on to the hidden states and the head. The kernel is `plain_logprobs` or, on a GPU, loss_kernel.py.

Shapes: hidden [N, width], weight [V, width], bias [V], targets [N].
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.memory import loss_chunk_tokens

# A GPU's matmuls are several times slower if the logits' rows are not aligned, as with GPT-2's 50,257 tokens.
_VOCAB_MULTIPLE = 16


class LogitTransform(NamedTuple):
    """What a model does to its LM head's output: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def at_temperature(self, temperature: float) -> "LogitTransform":
        softcap = self.softcap / temperature if self.softcap else self.softcap
        return LogitTransform(self.scale / temperature, softcap)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, given the transform's output."""
        return self.scale * (1 - (transformed / self.softcap) ** 2) if self.softcap else self.scale


def plain_logprobs(
    logits: Tensor, vocab_size: int, targets: Tensor, transform: LogitTransform, upstream: Tensor | None
) -> Tensor:
    """Return each target's log-probability in fp32. Any columns of `logits` past `vocab_size` are padding, and zero.

    If `upstream` is given, as the loss's gradient with respect to those log-probabilities, the logits are overwritten
    with their own gradient.
    """
    transformed = transform.apply_(logits[:, :vocab_size].to(torch.float32, copy=True))
    logprobs = transformed.log_softmax(-1)
    target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
    if upstream is not None:
        one_hot_minus_softmax = logprobs.exp_().neg_().scatter_(1, targets[:, None], -target_logprobs.expm1()[:, None])
        logits[:, :vocab_size] = one_hot_minus_softmax.mul_(upstream[:, None] * transform.slope(transformed))
    return target_logprobs


LogprobsKernel = Callable[[Tensor, int, Tensor, LogitTransform, Tensor | None], Tensor]


class Head(NamedTuple):
    """A linear LM head, and the kernel that takes its logits."""

    weight: Tensor
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()
    kernel: LogprobsKernel = plain_logprobs


def cross_entropy(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """The cross-entropy loss, summed over the tokens."""
    if not torch.is_grad_enabled():
        return -token_logprobs(hidden, head, targets, 1).sum()
    return _CrossEntropy.apply(hidden, head.weight, head.bias, head.transform, head.kernel, targets)


def token_logprobs(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-probability at this temperature, as [N] in fp32."""
    transform = head.transform.at_temperature(temperature)
    return _Logprobs.apply(hidden, head.weight, head.bias, transform, head.kernel, targets)


class _CrossEntropy(torch.autograd.Function):
    """All tokens have the same weight, so the forward pass computes the gradients while it has each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        kernel: LogprobsKernel,
        targets: Tensor,
    ) -> Tensor:
        upstream = hidden.new_full(targets.shape, -1, dtype=torch.float32)
        head = Head(weight, bias, transform, kernel)
        logprobs, ctx.gradients = _logprobs_and_gradients(hidden, head, targets, upstream, ctx.needs_input_grad)
        return -logprobs.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(grad_output)
        return *gradients, None, None, None


class _Logprobs(torch.autograd.Function):
    """Each token's upstream gradient is unknown in the forward pass, so the backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        kernel: LogprobsKernel,
        targets: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.transform = transform
        ctx.kernel = kernel
        aligned_weight, aligned_bias = _aligned(weight, bias)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            logits = F.linear(hidden[chunk], aligned_weight, aligned_bias)
            logprobs[chunk] = kernel(logits, len(weight), targets[chunk], transform, None)
            del logits  # Before the next chunk's are computed.
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform, ctx.kernel)
        _, gradients = _logprobs_and_gradients(hidden, head, targets, grad_output, ctx.needs_input_grad)
        return *gradients, None, None, None


def _logprobs_and_gradients(
    hidden: Tensor, head: Head, targets: Tensor, upstream: Tensor, needs_gradient: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the log-probabilities, and the gradients of the hidden states, the weight and the bias.

    The head's are summed over the chunks in fp32, and autograd rounds them once. A frozen head's are None.
    """
    vocab_size = len(head.weight)
    weight, bias = _aligned(head.weight, head.bias)
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    grad_hidden = torch.empty_like(hidden)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_gradient[1] else None
    grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needs_gradient[2] else None
    for chunk in _chunks(hidden, weight):
        logits = F.linear(hidden[chunk], weight, bias)
        logprobs[chunk] = head.kernel(logits, vocab_size, targets[chunk], head.transform, upstream[chunk])
        grad_logits = logits  # The kernel has overwritten them.
        torch.mm(grad_logits, weight, out=grad_hidden[chunk])
        if grad_weight is not None:
            _add_product(grad_weight, grad_logits.T, hidden[chunk])
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=torch.float32)
        del logits, grad_logits
    grad_head = [None if gradient is None else gradient[:vocab_size] for gradient in (grad_weight, grad_bias)]
    return logprobs, [grad_hidden, *grad_head]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where the total is in fp32. Only CUDA's matmul can add to a wider dtype than it reads."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _aligned(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Pad the vocabulary with zeros, to a multiple of `_VOCAB_MULTIPLE`."""
    padding = -len(weight) % _VOCAB_MULTIPLE
    if not padding:
        return weight, bias
    weight = F.pad(weight, (0, 0, 0, padding))
    if bias is not None:
        bias = F.pad(bias, (0, padding))
    return weight, bias


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = loss_chunk_tokens(len(weight), on_gpu=not hidden.is_cpu)
    return (slice(start, start + size) for start in range(0, len(hidden), size))
