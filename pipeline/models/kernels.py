"""Running a stock model faster: fused norms, prepacked linear layers, and `torch.compile`.

The new layers take over the stock layers' parameters, so saved models stay stock.
"""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

# Those that are weight * x / rms(x). Others of the name add one to the weight.
_PLAIN = ("Qwen3RMSNorm", "Qwen2RMSNorm", "LlamaRMSNorm", "MistralRMSNorm")

_MAX_PARAMETERS = 10**9  # The second copy doubles the memory.
_TYPICAL_ROWS = 32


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


class FusedRMSNorm(nn.Module):
    """The stock RMSNorm converts to fp32 and back, and its autograd takes a dozen more passes over memory."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = stock.weight, stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or torch.compiler.is_compiling():  # There torch's own is one kernel.
            return F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
        if not torch.is_grad_enabled():
            return (x * _scale(x, self.variance_epsilon)).mul_(self.weight)
        return _RMSNorm.apply(x, self.weight, self.variance_epsilon)


class _Prepacked(nn.Module):
    """For inference on CPU, packs the weight once in oneDNN's layout.

    In bf16 torch repacks it for every matmul, which for a few rows takes longer than the matmul. In fp32 it calls MKL,
    which on AMD processors has half of oneDNN's throughput.
    """

    weight: Tensor
    bias: Any
    _packed: Tensor | None = None

    def train(self, mode: bool = True) -> Self:
        """Drops the packed copy. Whoever changes the weight calls this, or `eval`."""
        self._packed = None
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        if self.training or torch.is_grad_enabled() or not x.is_cpu or not x.numel():
            return super().forward(x)
        if self._packed is None:
            matrix = self.weight.T.contiguous() if isinstance(self, Conv1D) else self.weight
            self._packed = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)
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
    for name, module in list(model.named_modules()):
        if type(module).__name__ in _PLAIN:
            model.set_submodule(name, FusedRMSNorm(module))


def use_prepacked_linears(model: nn.Module, dtype: torch.dtype) -> None:
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not hasattr(onednn, "_reorder_linear_weight"):
        return
    if dtype == torch.bfloat16 and not onednn._is_mkldnn_bf16_supported():
        return
    if sum(parameter.numel() for parameter in model.parameters()) > _MAX_PARAMETERS:
        return
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, PrepackedLinear(module))
        elif type(module) is Conv1D:
            model.set_submodule(name, PrepackedConv1D(module))


@cache
def can_compile(device: str) -> bool:
    """Whether the machine has what Inductor calls on: a working compiler, Python's headers, and for GPUs Triton."""
    if (device == "cuda" and not find_spec("triton")) or not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        return False
    command = [compiler, "-x", "c++", "-fsyntax-only", "-fopenmp", "-I", sysconfig.get_path("include"), "-"]
    with suppress(OSError):
        trial = subprocess.run(command, input=b"#include <Python.h>\n#include <omp.h>\n", capture_output=True)
        return trial.returncode == 0
    return False


def compile_blocks(model: PreTrainedModel) -> None:
    """The blocks share one graph, so compile time does not grow with depth."""
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.forward = _compiled_for_training(block.forward)


def _compiled_for_training(forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(forward, dynamic=False)

    def either(hidden: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        # Each new shape is compiled anew, which measuring a model, or a pass with no rows, would never repay.
        steady = torch.is_grad_enabled() and hidden.shape[1] > 1
        return (compiled if steady else forward)(hidden, *arguments, **options)

    return either
