"""RMSNorm in few passes over memory. The stock one converts to fp32 and back, and autograd takes a dozen more."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Those that are weight * x / rms(x). Others of the name add one to the weight.
_PLAIN = ("Qwen3RMSNorm", "Qwen2RMSNorm", "LlamaRMSNorm", "MistralRMSNorm")


def _scale(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_().to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _scale(x, epsilon)
        normed = x * scale
        ctx.save_for_backward(normed, weight, scale)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, weight, scale = ctx.saved_tensors
        product = upstream * normed
        by_weight = product.flatten(0, -2).sum(0)
        along = product.mul_(weight).sum(-1, keepdim=True).div_(-len(weight))
        return (upstream * weight).addcmul_(normed, along).mul_(scale), by_weight, None


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or torch.compiler.is_compiling():  # There torch's own is one kernel.
            return F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
        if not torch.is_grad_enabled():
            return (x * _scale(x, self.variance_epsilon)).mul_(self.weight)
        return _RMSNorm.apply(x, self.weight, self.variance_epsilon)


def quicken_norms(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ in _PLAIN:
            # Not a `forward` of each one's own, for which every block would be compiled apart.
            module.__class__ = RMSNorm
