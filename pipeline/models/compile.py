"""`torch.compile` for a model's blocks. They share one graph, so compile time does not grow with depth."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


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
