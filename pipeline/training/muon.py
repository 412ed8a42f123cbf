"""Muon (Jordan et al., 2024): momentum, whose matrices are orthogonalised before they are applied.

Shapes: a stack of matrices is [count, rows, columns].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.core import fallbacks
from pipeline.models.compilation import compilation_fault

COMPILED_MUON = "compiled Muon"


class Rates(NamedTuple):
    """One update's hyperparameters. They are tensors, so that a new value does not recompile the step."""

    lr: Tensor
    decay: Tensor  # The factor by which the weights shrink.
    beta: Tensor  # The momentum coefficient.


class Orthogonaliser(NamedTuple):
    """Turns a stack of directions into updates, with the RMS of AdamW's so that one learning rate serves both."""

    block_rows: int  # How many of a matrix's rows are orthogonalised together.
    equalise: bool  # Whether to apply `equalise_neurons`.
    dtype: torch.dtype  # Newton-Schulz in bf16 magnifies rounding, so it runs in the model's own precision.

    def updates(self, directions: Tensor) -> Tensor:
        columns = directions.shape[2]
        blocks = directions.to(self.dtype).view(-1, self.block_rows, columns)
        updates = orthogonalise(blocks).reshape(directions.shape).float()
        if self.equalise:
            updates = equalise_neurons(updates)
        return updates * (0.2 * max(self.block_rows, columns) ** 0.5)


def nesterov_(gradient: Tensor, momentum: Tensor, rates: Rates) -> Tensor:
    """Update the momentum in place, and return the Nesterov direction."""
    momentum.lerp_(gradient, 1 - rates.beta)
    return gradient.lerp(momentum, rates.beta)


def descend_(weights: Tensor, updates: Tensor, rates: Rates) -> None:
    weights.mul_(rates.decay).addcmul_(updates, rates.lr, value=-1)


def muon_step_(
    weights: Tensor, gradient: Tensor, momentum: Tensor, rates: Rates, orthogonaliser: Orthogonaliser
) -> None:
    """One whole step on a stack of matrices. Compiled, its elementwise work is a few passes around the matmuls."""
    descend_(weights, orthogonaliser.updates(nesterov_(gradient, momentum, rates)), rates)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take every singular value to about one."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    identity_term = 3.4445 * torch.eye(min(x.shape[1:]), device=x.device)
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = (identity_term - 4.7750 * gram.float() + 2.0315 * (gram @ gram).float()).to(x.dtype)
        x = x @ polynomial if tall else polynomial @ x
    return x


def equalise_neurons(matrices: Tensor) -> Tensor:
    """Give the rows of tall matrices, or the columns of wide ones, equal norms, as NorMuon does but with no state.

    Orthogonalising leaves those unequal, so that some neurons would hardly learn. Each matrix keeps its norm.
    """
    norms = matrices.norm(dim=2 if matrices.shape[1] >= matrices.shape[2] else 1, keepdim=True)
    to_unit = 1 / norms.clamp(min=1e-10)
    total_before = norms.norm(dim=(1, 2), keepdim=True)
    total_after = (norms * to_unit).norm(dim=(1, 2), keepdim=True)
    return matrices * (to_unit * total_before / total_after.clamp(min=1e-7))


def compiled_muon_step(
    shape: tuple[int, ...], orthogonaliser: Orthogonaliser, device: torch.device
) -> Callable[..., None]:
    """Compile `muon_step_`, and check it on a random stack of this shape. If it is faulty, return the eager one."""
    compiled = torch.compile(muon_step_, dynamic=False, fullgraph=True)

    def results(step: Callable[..., None]) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        weights, gradient, momentum = (torch.randn(shape, generator=generator, device=device) for _ in range(3))
        rates = Rates(*(torch.full((), value, device=device) for value in (1.0, 0.1, 0.9)))
        step(weights, gradient, momentum, rates, orthogonaliser)
        return [weights, momentum]

    fault = compilation_fault(results, muon_step_, compiled, orthogonaliser.dtype)
    fallbacks.record(COMPILED_MUON, fault)
    return muon_step_ if fault else compiled
