"""Compiling a model's transformer blocks for training, with `torch.compile`."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from pipeline.core import fallbacks
from pipeline.core.devices import is_out_of_memory
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import one_line

COMPILED_BLOCKS = "torch.compile"
# The median token's relative error. A fused kernel keeps its intermediate values in fp32, so in bf16 it rounds less.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_MAX_GRAPHS = 64  # Beyond this many, Dynamo would run a new shape eagerly.

Forward = Callable[..., Any]


@cache
def can_compile(device: str) -> bool:
    """Whether Inductor's requirements are installed: a working C++ compiler, Python's headers and, for GPUs, Triton."""
    if (device == "cuda" and not find_spec("triton")) or not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        return False
    command = [compiler, "-x", "c++", "-fsyntax-only", "-fopenmp", "-I", sysconfig.get_path("include"), "-"]
    with suppress(OSError):
        probe = subprocess.run(command, input=b"#include <Python.h>\n#include <omp.h>\n", capture_output=True)
        return probe.returncode == 0
    return False


def compile_blocks(model: PreTrainedModel, pg: ProcessGroup) -> None:
    """Compile each transformer block. The blocks share one graph, so compile time does not grow with depth."""
    dispatcher, torch._dynamo.config.recompile_limit = _Dispatcher(pg), _MAX_GRAPHS
    for block in model.modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.forward = partial(dispatcher, block.forward, torch.compile(block.forward, dynamic=False))


class _Dispatcher:
    """Runs the compiled blocks in training, if the first agrees with the eager one on the first micro-batch.

    All ranks must take the same path, even for an empty micro-batch. Compiling changes the order in which gradients
    become ready, and ZeRO 2 lays out its reduce buckets in that order.
    """

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg = pg
        self._passed: bool | None = None

    def __call__(self, eager: Forward, compiled: Forward, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        is_training_step = torch.is_grad_enabled()  # Each new shape compiles again, which evaluation does not repay.
        if is_training_step and self._passed is None:
            faults = self._pg.all_gather(_fault(eager, compiled, hidden, arguments, options))
            fault = next(filter(None, faults), None)
            self._passed = fault is None
            fallbacks.record(COMPILED_BLOCKS, fault)
        return (compiled if is_training_step and self._passed else eager)(hidden, *arguments, **options)


def _fault(
    eager: Forward, compiled: Forward, hidden: Tensor, arguments: tuple[Any, ...], options: dict[str, Any]
) -> str | None:
    def output_and_gradient(forward: Forward) -> list[Tensor]:
        leaf = hidden.detach().requires_grad_()
        # Hides these passes from activation checkpointing, whose recomputation must save the same tensors.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            output = forward(leaf, *arguments, **options)
        output = output[0] if isinstance(output, tuple) else output
        return [output.detach().float(), torch.autograd.grad(output, leaf, output.detach())[0].float()]

    try:
        pairs = zip(output_and_gradient(compiled), output_and_gradient(eager), strict=True)
    except Exception as error:  # Such as a compiler's.
        if is_out_of_memory(error):
            raise
        return f"it failed ({one_line(error)})"
    errors = [((ours - plain).norm(dim=-1) / plain.norm(dim=-1)).quantile(0.5) for ours, plain in pairs]
    worst = float(torch.stack(errors).max())
    return None if worst <= _TOLERANCE[hidden.dtype] else f"a block's results differ from the eager ones by {worst:.2%}"
