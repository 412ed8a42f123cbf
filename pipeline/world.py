"""This process's place among the ranks. Every rank knows the global batch, and works on its share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.errors import BatonError

T = TypeVar("T")
R = TypeVar("R")


@cache
def _second_group() -> Any:
    return dist.new_group(backend="gloo")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def aside(self) -> "World":
        """The same ranks on a channel of their own, for a second thread. All must call this together."""
        return self if self.size == 1 else replace(self, device=torch.device("cpu"), group=_second_group())

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def micro_batches(self, items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
        """This rank's share, in as many parts as any rank has. Some may be empty."""
        for start in range(0, len(items), size * self.size):
            yield self.share(items[start : start + size * self.size])

    def map(self, function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T], size: int) -> list[R]:
        """One result for each item, on every rank. All ranks call `function` equally often."""
        shares = self.gather([result for batch in self.micro_batches(items, size) for result in function(batch)])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def decide(self, function: Callable[[], T]) -> T:
        """Call `function` on the leader alone, and give every rank its result, or its BatonError."""
        if self.size == 1:
            return function()
        try:
            result: list[Any] = [function() if self.leads else None]
        except BatonError as error:
            result = [error]
        dist.broadcast_object_list(result, src=0, group=self.group)
        if isinstance(result[0], BatonError):
            raise result[0]
        return result[0]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def merge(self, tensor: Tensor) -> Tensor:
        """Join, in place, fp32 tensors whose non-zero parts do not overlap. Adding as integers keeps every bit."""
        self.sum(tensor.view(torch.int32))
        return tensor
