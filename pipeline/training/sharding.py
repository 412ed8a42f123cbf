"""Tensors that are sharded over the ranks, and moving each to the one rank that needs it whole.

In pipeline/training a shard is always one rank's slice of a parameter, as in ZeRO, and never a file of a corpus.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.core.distributed import ProcessGroup


@dataclass(frozen=True)
class ParamShard:
    """The contiguous range of a flattened parameter that this rank holds. It may be empty."""

    name: str
    shape: torch.Size
    start: int  # Index of its first element in the flattened parameter.
    offset: int  # Index of its first element in the partition.
    numel: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.numel)

    def in_parameter(self, full: Tensor) -> Tensor:
        """Return a view of this shard in a tensor with the full parameter's shape."""
        return full.view(-1)[self.span]

    def in_partition(self, flat: Tensor) -> Tensor:
        """Return a view of this shard in a tensor laid out like the flat partition."""
        return flat[self.offset : self.offset + self.numel]


@dataclass(frozen=True)
class Partition:
    """This rank's flat fp32 master weights for some parameters, with one shard for each of them."""

    flat: Tensor
    shards: list[ParamShard]
    group: int  # Index into the optimizer's `param_groups`.


@dataclass(frozen=True)
class ShardedTensor:
    """A tensor of which each rank holds one span, when it is flattened."""

    shape: torch.Size
    spans: Sequence[slice]  # By rank.
    local: Tensor  # The values in this rank's span.


def even_spans(numel: int, ranks: int) -> list[slice]:
    """Split a tensor as ZeRO 3 does, which pads it to a multiple of the world size."""
    size = -(-numel // ranks)
    return [slice(min(rank * size, numel), min((rank + 1) * size, numel)) for rank in range(ranks)]


def gather(tensors: Sequence[ShardedTensor], owners: Sequence[int], pg: ProcessGroup) -> list[Tensor]:
    """Send each shard once, to its tensor's owner. Returns the whole tensors that this rank owns, in order."""
    full_tensors = []
    sends = []
    receives = []
    for tensor, owner in zip(tensors, owners, strict=True):
        if owner != pg.rank:
            sends.append((owner, tensor.local.to(pg.device)))
            continue
        whole = torch.empty(tensor.shape.numel(), dtype=tensor.local.dtype, device=pg.device)
        whole[tensor.spans[pg.rank]].copy_(tensor.local)
        receives += [(rank, whole[span]) for rank, span in enumerate(tensor.spans) if rank != pg.rank]
        full_tensors.append(whole.view(tensor.shape))
    pg.exchange(sends, receives)
    return full_tensors


def scatter(
    full_tensors: Sequence[Tensor], tensors: Sequence[ShardedTensor], owners: Sequence[int], pg: ProcessGroup
) -> None:
    """The inverse of `gather`: overwrite every rank's shards from the owners' whole tensors."""
    owned = iter(full_tensors)
    sends = []
    receives = []
    shards = []
    for tensor, owner in zip(tensors, owners, strict=True):
        if owner == pg.rank:
            whole = next(owned).view(-1)
            sends += [(rank, whole[span]) for rank, span in enumerate(tensor.spans) if rank != pg.rank]
            shards.append(whole[tensor.spans[pg.rank]])
        else:
            shards.append(torch.empty_like(tensor.local, device=pg.device))  # `local` may be offloaded to the host.
            receives.append((owner, shards[-1]))
    pg.exchange(sends, receives)
    for tensor, shard in zip(tensors, shards, strict=True):
        tensor.local.copy_(shard)
