"""A model under evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from pipeline.models.loading import Blueprint
from pipeline.world import World

T = TypeVar("T")
R = TypeVar("R")

_TOKENS_IN_A_PASS = {"cpu": 2**12, "cuda": 2**15}


@dataclass(frozen=True)
class Subject:
    blueprint: Blueprint
    world: World
    dtype: torch.dtype = torch.float32

    @cached_property
    def network(self) -> Any:
        return self.blueprint.frozen(self.dtype, self.world.device)

    @torch.no_grad()
    def map(self, function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], longest: int) -> list[R]:
        """Each item is measured once, on one rank, and every rank gets all the results."""
        return self.world.map(function, items, max(1, _TOKENS_IN_A_PASS[self.world.device.type] // longest))
