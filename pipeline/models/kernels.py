"""Changes to a stock model's layers: fused RMSNorm, prepacked linear layers, and no dropout.

The replacement layers reuse the stock layers' parameters, so saved models stay stock.
"""

import re
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.models.memory import FUSED_NORM_FAMILIES

# The norms that compute weight * x / rms(x). Some other RMSNorm classes use 1 + weight.
_STANDARD_RMS_NORMS = {f"{family.replace('_', '')}rmsnorm" for family in FUSED_NORM_FAMILIES}

_MAX_PREPACKED_PARAMETERS = 10**9  # The packed copy doubles the weights' memory.
_TYPICAL_BATCH_SIZE = 32


def _inverse_rms(x: Tensor, epsilon: Tensor) -> Tensor:
    """Compute 1 / sqrt(mean(x^2) + epsilon) in fp32."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.addcmul(epsilon, norm, norm, value=1 / x.shape[-1]).rsqrt_().to(x.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: Tensor) -> Tensor:
        scale = _inverse_rms(x, epsilon)
        normed = x * scale
        ctx.save_for_backward(normed, weight, scale)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, weight, scale = ctx.saved_tensors
        product = grad_output * normed
        grad_weight = product.flatten(0, -2).sum(0)
        projection = product.mul_(weight).sum(-1, keepdim=True).div_(-len(weight))
        return (grad_output * weight).addcmul_(normed, projection).mul_(scale), grad_weight, None


class FusedRMSNorm(nn.Module):
    """A faster RMSNorm. The stock one casts to fp32 and back, and its backward makes a dozen more memory passes."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = stock.weight, stock.variance_epsilon
        self._epsilon = torch.tensor(self.variance_epsilon, dtype=torch.float32, device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or torch.compiler.is_compiling():  # In these cases torch's rms_norm is a single kernel.
            return F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
        if not torch.is_grad_enabled():
            return (x * _inverse_rms(x, self._epsilon)).mul_(self.weight)
        return _RMSNorm.apply(x, self.weight, self._epsilon)


class _Prepacked(nn.Module):
    """A mixin for CPU inference that packs the weight into oneDNN's layout once."""

    weight: Tensor
    bias: Any
    _packed: Tensor | None = None

    def train(self, mode: bool = True) -> Self:
        """Invalidate the packed copy. Call this, or `eval`, after changing the weight."""
        self._packed = None
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        if self.training or torch.is_grad_enabled() or not x.is_cpu or not x.numel() or torch.compiler.is_compiling():
            return super().forward(x)
        if self._packed is None:
            matrix = self.weight.T.contiguous() if isinstance(self, Conv1D) else self.weight
            self._packed = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_BATCH_SIZE)
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")


class PrepackedLinear(_Prepacked, nn.Linear):
    def __init__(self, stock: nn.Linear) -> None:
        with torch.device("meta"):
            nn.Linear.__init__(self, stock.in_features, stock.out_features)
        self.weight, self.bias = stock.weight, stock.bias


class PrepackedConv1D(_Prepacked, Conv1D):
    def __init__(self, stock: Conv1D) -> None:
        with torch.device("meta"):
            Conv1D.__init__(self, stock.nf, stock.nx)
        self.weight, self.bias = stock.weight, stock.bias


def use_fused_norms(model: nn.Module) -> None:
    """Replace the model's standard RMSNorm layers with `FusedRMSNorm`, in place."""
    for name, module in list(model.named_modules()):
        if type(module).__name__.lower() in _STANDARD_RMS_NORMS:
            model.set_submodule(name, FusedRMSNorm(module))


def prepacking_is_faster(dtype: torch.dtype, device: torch.device) -> bool:
    """In bf16, torch repacks the weight for every matmul, which at small batch sizes takes longer than the matmul.

    In fp32 it calls MKL, which on AMD processors beats oneDNN with AVX2, but has half of its throughput with AVX-512.
    """
    return device.type == "cpu" and (dtype == torch.bfloat16 or torch.backends.cpu.get_cpu_capability() == "AVX512")


def use_prepacked_linears(model: PreTrainedModel) -> None:
    """Replace the linear layers with prepacked ones, in place, if oneDNN supports it and the model is small."""
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(onednn, "_reorder_linear_weight"):
        return
    if model.dtype == torch.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        return
    if sum(parameter.numel() for parameter in model.parameters()) > _MAX_PREPACKED_PARAMETERS:
        return
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, PrepackedLinear(module))
        elif type(module) is Conv1D:
            model.set_submodule(name, PrepackedConv1D(module))


def disable_dropout(model: nn.Module) -> None:
    """Set all dropout rates to zero, both in `nn.Dropout` modules and in attributes that are passed to `F.dropout`."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and re.search("dropout|pdrop|layerdrop", name):
                setattr(module, name, 0.0)
