"""AdamW and Muon on ZeRO's flat partitions.

DeepSpeed's own Muon clips the orthogonalised update instead of the gradient and hides its momentum, and torch's needs
whole matrices. This one is told which slices of which parameters each partition holds, which is also all that a
checkpoint needs in order to forget the layout.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from pipeline.core.distributed import ProcessGroup

WEIGHTS = "weights"
BETAS, EPSILON, MOMENTUM = (0.9, 0.95), 1e-8, 0.95
_STATE = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}
_EXCHANGE_NUMEL = 2**26


@dataclass(frozen=True)
class ParamShard:
    """The run of a flattened parameter that this rank holds. It may be empty."""

    name: str
    shape: torch.Size
    start: int  # In the parameter.
    offset: int  # In the partition.
    numel: int

    def of_parameter(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.start + self.numel]

    def of_partition(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.numel]


@dataclass(frozen=True)
class Partition:
    """This rank's fp32 master weights for some parameters, with a piece for every one of them."""

    flat: Tensor
    pieces: list[ParamShard]
    group: int


def parameter_groups(model: PreTrainedModel, algorithm: str, weight_decay: float) -> list[dict[str, Any]]:
    """The hidden matrices, and the rest: embeddings, heads, norms and biases, which AdamW takes with no decay."""
    outer = [module for module in model.base_model.modules() if isinstance(module, nn.Embedding)]
    hidden = {id(p) for p in model.base_model.parameters() if len(shape_of(p)) == 2} - {id(m.weight) for m in outer}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if id(p) in hidden], "algorithm": algorithm, "decay": weight_decay},
        {"params": [p for p in trained if id(p) not in hidden], "algorithm": "adamw", "decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def shape_of(parameter: Tensor) -> torch.Size:
    """ZeRO 3 leaves a parameter empty between uses."""
    return getattr(parameter, "ds_shape", parameter.shape)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps on [count, rows, columns], which take every singular value to about one."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class PartitionedOptimizer(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], pg: ProcessGroup, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.updates = 0  # Counting the one in progress. DeepSpeed calls `step` once for each partition.
        self._pg = pg
        # Newton-Schulz in bf16 magnifies rounding, so it runs in the model's own precision.
        self._dtype = dtype
        self._partitions: dict[Tensor, Partition] = {}
        self._slots: dict[Tensor, dict[str, Tensor]] = {}
        self._split: set[str] = set()

    def bind(self, partitions: Sequence[Partition]) -> None:
        """Learn where the parameters ended up, and create their state."""
        for partition in partitions:
            names = _STATE[self.param_groups[partition.group]["algorithm"]]
            self._partitions[partition.flat] = partition
            self._slots[partition.flat] = {name: torch.zeros_like(partition.flat.data) for name in names}
        split = [p.name for partition in partitions for p in partition.pieces if 0 < p.numel < p.shape.numel()]
        self._split = set().union(*self._pg.all_gather(split))

    def shards(self) -> Iterator[tuple[ParamShard, dict[str, Tensor]]]:
        """For every parameter, views of this rank's part of its master weights and of its state."""
        for flat, partition in self._partitions.items():
            tensors = {WEIGHTS: flat.data, **self._slots[flat]}
            for piece in partition.pieces:
                yield piece, {name: piece.of_partition(tensor) for name, tensor in tensors.items()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rule = self._muon if group["algorithm"] == "muon" else self._adamw
            for flat in group["params"]:
                rule(flat, group["lr"], group["decay"])

    def _adamw(self, flat: Tensor, lr: float, decay: float) -> None:
        assert flat.grad is not None
        state = self._slots[flat]
        done = torch.full((), self.updates - 1.0, device=flat.device)
        adamw(
            [flat], [flat.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [done],
            fused=True, amsgrad=False, maximize=False,
            beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, lr=lr, weight_decay=decay,
        )  # fmt: skip

    def _muon(self, flat: Tensor, lr: float, decay: float) -> None:
        assert flat.grad is not None
        momentum = self._slots[flat]["momentum"].lerp_(flat.grad, 1 - MOMENTUM)
        direction = flat.grad.lerp_(momentum, MOMENTUM)  # Nesterov.
        pieces = self._partitions[flat].pieces
        for bucket in _buckets([piece for piece in pieces if piece.name in self._split]):
            self._orthogonalise_together(bucket, direction)
        for bucket in _buckets([piece for piece in pieces if piece.numel and piece.name not in self._split]):
            self._orthogonalise([piece.of_partition(direction).view(piece.shape) for piece in bucket])
        flat.mul_(1 - lr * decay).sub_(direction, alpha=lr)

    def _orthogonalise_together(self, pieces: Sequence[ParamShard], direction: Tensor) -> None:
        """For matrices that lie across ranks: assemble them, give each to one rank, and hand the results round."""
        sizes = [piece.shape.numel() for piece in pieces]
        buffer = torch.zeros(sum(sizes), device=self._pg.device)
        matrices = [part.view(piece.shape) for piece, part in zip(pieces, buffer.split(sizes), strict=True)]
        for piece, matrix in zip(pieces, matrices, strict=True):
            piece.of_parameter(matrix).copy_(piece.of_partition(direction))
        self._pg.all_reduce_disjoint(buffer)
        self._orthogonalise(self._pg.shard(matrices))
        for index, matrix in enumerate(matrices):
            if index % self._pg.size != self._pg.rank:
                matrix.zero_()
        self._pg.all_reduce_disjoint(buffer)
        for piece, matrix in zip(pieces, matrices, strict=True):
            piece.of_partition(direction).copy_(piece.of_parameter(matrix))

    def _orthogonalise(self, matrices: Sequence[Tensor]) -> None:
        """In place, and scaled to the RMS of an AdamW update, so that one learning rate serves both."""
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        for shape, alike in by_shape.items():
            results = orthogonalise(torch.stack(alike).to(self._pg.device, self._dtype))
            for matrix, result in zip(alike, results, strict=True):
                matrix.copy_(result).mul_(0.2 * max(shape) ** 0.5)


def _buckets(pieces: Sequence[ParamShard]) -> Iterator[list[ParamShard]]:
    bucket: list[ParamShard] = []
    for piece in pieces:
        bucket.append(piece)
        if sum(each.shape.numel() for each in bucket) >= _EXCHANGE_NUMEL:
            yield bucket
            bucket = []
    if bucket:
        yield bucket
