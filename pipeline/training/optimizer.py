"""AdamW and Muon on ZeRO's flat partitions.

DeepSpeed's own Muon clips the orthogonalised update instead of the gradient and hides its momentum, and torch's needs
unsharded matrices. This one is told which shards of which parameters each partition holds, which is also all that a
checkpoint needs in order to be independent of the sharding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from pipeline.core.distributed import ProcessGroup
from pipeline.core.timing import timed
from pipeline.training.sharding import ParamShard, Partition, ShardedTensor, gather, scatter

WEIGHTS = "weights"
BETAS, EPSILON, MOMENTUM = (0.9, 0.95), 1e-8, 0.95
_STATE_NAMES = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}
_BUCKET_NUMEL = 2**26


def parameter_groups(
    model: PreTrainedModel, algorithm: str, weight_decay: float, embedding_lr_factor: float = 1.0
) -> list[dict[str, Any]]:
    """Split the trainable parameters into groups.

    Hidden matrices use `algorithm` and weight decay. Embeddings, heads, norms and biases use AdamW with no decay.
    """
    embeddings = [module for module in model.base_model.modules() if isinstance(module, nn.Embedding)]
    hidden = {id(p) for p in model.base_model.parameters() if len(shape_of(p)) == 2} - {
        id(m.weight) for m in embeddings
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    faster = {id(model.get_input_embeddings().weight)} if embedding_lr_factor != 1 else set()
    adamw = {"algorithm": "adamw", "decay": 0.0}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if id(p) in hidden], "algorithm": algorithm, "decay": weight_decay},
        {"params": [p for p in trainable if id(p) not in hidden and id(p) not in faster], **adamw},
        {"params": [p for p in trainable if id(p) in faster], "lr_factor": embedding_lr_factor, **adamw},
    ]
    return [group for group in groups if group["params"]]


def shape_of(parameter: Tensor) -> torch.Size:
    """Return a parameter's full shape, even under ZeRO 3, which empties the tensor between uses."""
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
    """Updates each flat partition with AdamW or Muon, as its parameter group says."""

    def __init__(self, groups: list[dict[str, Any]], pg: ProcessGroup, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0, "lr_factor": 1.0})
        self.updates = 0  # Includes the update in progress. DeepSpeed calls `step` once for each partition.
        self._pg = pg
        # Newton-Schulz in bf16 magnifies rounding, so it runs in the model's own precision.
        self._dtype = dtype
        self._partitions: dict[Tensor, Partition] = {}
        self._slots: dict[Tensor, dict[str, Tensor]] = {}
        self._spans: dict[str, list[slice]] = {}  # For each parameter, what every rank holds of it.
        self._split: set[str] = set()  # Names of the parameters that span more than one rank.

    def bind(self, partitions: Sequence[Partition]) -> None:
        """Register the partitions that the engine created, and allocate their optimizer state."""
        for partition in partitions:
            names = _STATE_NAMES[self.param_groups[partition.group]["algorithm"]]
            self._partitions[partition.flat] = partition
            self._slots[partition.flat] = {name: torch.zeros_like(partition.flat.data) for name in names}
        shards = [shard for partition in partitions for shard in partition.shards]
        by_rank = self._pg.all_gather({shard.name: shard.span for shard in shards})
        self._spans = {shard.name: [spans[shard.name] for spans in by_rank] for shard in shards}
        self._split = {name for name, spans in self._spans.items() if sum(s.stop > s.start for s in spans) > 1}

    def sharded(self, shard: ParamShard, local: Tensor) -> ShardedTensor:
        """Describe a tensor that is sharded as this parameter is."""
        return ShardedTensor(shard.shape, self._spans[shard.name], local)

    def shards(self) -> Iterator[tuple[ParamShard, dict[str, Tensor]]]:
        """Yield each parameter's local shard, with views of its master weights and optimizer state."""
        for flat, partition in self._partitions.items():
            tensors = {WEIGHTS: flat.data, **self._slots[flat]}
            for shard in partition.shards:
                yield shard, {name: shard.in_partition(tensor) for name, tensor in tensors.items()}

    @torch.no_grad()
    @timed("optimizer")
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            update = self._muon if group["algorithm"] == "muon" else self._adamw
            for flat in group["params"]:
                update(flat, group["lr"] * group["lr_factor"], group["decay"])

    def _adamw(self, flat: Tensor, lr: float, decay: float) -> None:
        assert flat.grad is not None
        state = self._slots[flat]
        steps_taken = torch.full((), self.updates - 1.0, device=flat.device)
        adamw(
            [flat], [flat.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [steps_taken],
            fused=True, amsgrad=False, maximize=False,
            beta1=BETAS[0], beta2=BETAS[1], eps=EPSILON, lr=lr, weight_decay=decay,
        )  # fmt: skip

    def _muon(self, flat: Tensor, lr: float, decay: float) -> None:
        assert flat.grad is not None
        momentum = self._slots[flat]["momentum"].lerp_(flat.grad, 1 - MOMENTUM)
        direction = flat.grad.lerp_(momentum, MOMENTUM)  # Nesterov.
        shards = self._partitions[flat].shards
        for bucket in _buckets([shard for shard in shards if shard.name in self._split], self._pg.size):
            self._orthogonalise_across_ranks(bucket, direction)
        for bucket in _buckets([shard for shard in shards if shard.numel and shard.name not in self._split]):
            self._orthogonalise([shard.in_partition(direction).view(shard.shape) for shard in bucket])
        flat.mul_(1 - lr * decay).sub_(direction, alpha=lr)

    def _orthogonalise_across_ranks(self, shards: Sequence[ParamShard], direction: Tensor) -> None:
        """Orthogonalise matrices that span ranks. Each is gathered to one rank, which scatters the result."""
        tensors = [self.sharded(shard, shard.in_partition(direction)) for shard in shards]
        owners = [index % self._pg.size for index in range(len(shards))]
        matrices = gather(tensors, owners, self._pg)
        self._orthogonalise(matrices)
        scatter(matrices, tensors, owners, self._pg)

    def _orthogonalise(self, matrices: Sequence[Tensor]) -> None:
        """Orthogonalise in place, and scale to the RMS of an AdamW update so that one learning rate serves both."""
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        for shape, same_shape in by_shape.items():
            results = orthogonalise(torch.stack(same_shape).to(self._pg.device, self._dtype))
            for matrix, result in zip(same_shape, results, strict=True):
                matrix.copy_(result).mul_(0.2 * max(shape) ** 0.5)


def _buckets(shards: Sequence[ParamShard], ranks: int = 1) -> Iterator[list[ParamShard]]:
    """Group matrices so that each of the ranks gets about `_BUCKET_NUMEL` elements at a time."""
    bucket: list[ParamShard] = []
    for shard in shards:
        bucket.append(shard)
        if sum(member.shape.numel() for member in bucket) >= _BUCKET_NUMEL * ranks:
            yield bucket
            bucket = []
    if bucket:
        yield bucket
