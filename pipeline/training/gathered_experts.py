"""Letting ZeRO 3 free a mixture's experts between the forward and the backward pass.

ZeRO 3 frees a gathered parameter by replacing its data, so any view of it keeps the memory. transformers multiplies by
a transposed view of each stack of experts, and autograd saves that view. Every rank would then hold all the experts of
all the layers. So only the view's place is saved, and it is taken again once ZeRO 3 has gathered the parameter.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pipeline.training.optimizer import shape_of


class _View(NamedTuple):
    parameter: Tensor
    shape: Size
    stride: tuple[int, ...]
    offset: int  # From the parameter's first element.


def free_experts_after_use(model: nn.Module) -> None:
    """Do not use it with activation checkpointing, whose own saved-tensor hooks these would override."""
    for module in model.modules():
        stacks = [parameter for parameter in module.parameters(recurse=False) if len(shape_of(parameter)) == 3]
        if stacks:
            module.forward = partial(_forward, module.forward, stacks)


def _forward(forward: Callable[..., Any], stacks: Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
    with saved_tensors_hooks(partial(_pack, stacks), _unpack):
        return forward(*arguments, **options)


def _pack(stacks: Sequence[Tensor], tensor: Tensor) -> Tensor | _View:
    for stack in stacks:
        if tensor is stack or tensor._base is stack:
            offset = int(tensor.storage_offset() - stack.storage_offset())
            return _View(stack, tensor.shape, tensor.stride(), offset)
    return tensor.detach()


def _unpack(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    stack = saved.parameter.detach()
    return stack.as_strided(saved.shape, saved.stride, stack.storage_offset() + saved.offset)
