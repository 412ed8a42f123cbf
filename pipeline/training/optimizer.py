"""AdamW and Muon on ZeRO's flat partitions.

DeepSpeed's own Muon clips the orthogonalised update instead of the gradient and hides its momentum, and torch's needs
unsharded matrices. This one is told which shards of which parameters each partition holds, which is also all that a
checkpoint needs in order to be independent of the sharding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from pipeline.core.distributed import ProcessGroup
from pipeline.core.timing import timed
from pipeline.training.sharding import ParamShard, Partition, ShardedTensor, gather, scatter

WEIGHTS = "weights"
BETA1, EPSILON, MOMENTUM = 0.9, 1e-8, 0.95
_STATE_NAMES = {"adamw": ("exp_avg", "exp_avg_sq"), "muon": ("momentum",)}
_BUCKET_NUMEL = 2**26


@dataclass(frozen=True)
class OptimizerConfig:
    algorithm: str
    weight_decay: float
    max_grad_norm: float
    embedding_lr_factor: float = 1.0
    faster_head: bool = False  # Whether that factor also applies to an LM head that is not tied.
    beta2: float = 0.95
    momentum_warmup: bool = False
    # Orthogonalise each query and key head apart, and give every neuron an update of the same size.
    balanced_muon: bool = False

    def momenta(self, update: int) -> tuple[float, float]:
        """Muon's momentum and Adam's beta1. Early gradients go stale soon, so the warmup begins with a short memory."""
        if not self.momentum_warmup:
            return MOMENTUM, BETA1
        forgetting = 2.5 / update**0.5
        return min(max(1 - forgetting, 0.75), MOMENTUM), min(max(1 - 2.5 * forgetting, 0.5), BETA1)


def parameter_groups(model: PreTrainedModel, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Split the trainable parameters into groups.

    Hidden matrices use the algorithm and the weight decay. Embeddings, heads, norms and biases use AdamW with no decay.
    A layer's experts, which transformers stacks in one tensor, use AdamW with the decay.
    """
    embeddings = [module for module in model.base_model.modules() if isinstance(module, nn.Embedding)]
    hidden = {id(p) for p in model.base_model.parameters() if len(shape_of(p)) == 2} - {
        id(m.weight) for m in embeddings
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    layers = [model.get_input_embeddings(), *([model.get_output_embeddings()] if config.faster_head else [])]
    faster = {id(layer.weight) for layer in layers} if config.embedding_lr_factor != 1 else set()
    experts = {id(p) for name, p in model.named_parameters() if "experts" in name and len(shape_of(p)) == 3}
    adamw = {"algorithm": "adamw", "decay": 0.0}
    groups: list[dict[str, Any]] = [
        {
            "params": [p for p in trainable if id(p) in hidden],
            "algorithm": config.algorithm,
            "decay": config.weight_decay,
        },
        {"params": [p for p in trainable if id(p) not in hidden | faster | experts], **adamw},
        {"params": [p for p in trainable if id(p) in experts], **adamw, "decay": config.weight_decay},
        {"params": [p for p in trainable if id(p) in faster], "lr_factor": config.embedding_lr_factor, **adamw},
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


def equalise_neurons(matrices: Tensor) -> Tensor:
    """Give the rows of tall matrices, or the columns of wide ones, equal norms, as NorMuon does but with no state.

    Orthogonalising leaves those unequal, so that some neurons would hardly learn. Each matrix keeps its norm.
    """
    units = F.normalize(matrices, dim=2 if matrices.shape[1] >= matrices.shape[2] else 1, eps=1e-10)
    return units.mul_(matrices.norm(dim=(1, 2), keepdim=True) / units.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7))


class PartitionedOptimizer(torch.optim.Optimizer):
    """Updates each flat partition with AdamW or Muon, as its parameter group says."""

    def __init__(self, model: PreTrainedModel, config: OptimizerConfig, pg: ProcessGroup, dtype: torch.dtype) -> None:
        super().__init__(parameter_groups(model, config), {"lr": 0.0, "lr_factor": 1.0})
        self._config, self._head_dim = config, getattr(model.config.get_text_config(), "head_dim", None) or 0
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
            beta1=self._config.momenta(self.updates)[1], beta2=self._config.beta2, eps=EPSILON,
            lr=lr, weight_decay=decay,
        )  # fmt: skip

    def _muon(self, flat: Tensor, lr: float, decay: float) -> None:
        assert flat.grad is not None
        beta = self._config.momenta(self.updates)[0]
        momentum = self._slots[flat]["momentum"].lerp_(flat.grad, 1 - beta)
        direction = flat.grad.lerp_(momentum, beta)  # Nesterov.
        shards = self._partitions[flat].shards
        for bucket in _buckets([shard for shard in shards if shard.name in self._split], self._pg.size):
            self._orthogonalise_across_ranks(bucket, direction)
        for bucket in _buckets([shard for shard in shards if shard.numel and shard.name not in self._split]):
            self._orthogonalise(bucket, [shard.in_partition(direction).view(shard.shape) for shard in bucket])
        flat.mul_(1 - lr * decay).sub_(direction, alpha=lr)

    def _orthogonalise_across_ranks(self, shards: Sequence[ParamShard], direction: Tensor) -> None:
        """Orthogonalise matrices that span ranks. Each is gathered to one rank, which scatters the result."""
        tensors = [self.sharded(shard, shard.in_partition(direction)) for shard in shards]
        owners = [index % self._pg.size for index in range(len(shards))]
        matrices = gather(tensors, owners, self._pg)
        self._orthogonalise(self._pg.shard(shards), matrices)
        scatter(matrices, tensors, owners, self._pg)

    def _orthogonalise(self, shards: Sequence[ParamShard], matrices: Sequence[Tensor]) -> None:
        """Orthogonalise in place, and scale to the RMS of an AdamW update so that one learning rate serves both."""
        alike = defaultdict(list)
        for shard, matrix in zip(shards, matrices, strict=True):
            alike[matrix.shape, self._block_rows(shard)].append(matrix)
        for ((rows, columns), block_rows), group in alike.items():
            blocks = torch.stack(group).to(self._pg.device, self._dtype).view(-1, block_rows, columns)
            results = orthogonalise(blocks).reshape(-1, rows, columns)
            results = equalise_neurons(results.float()) if self._config.balanced_muon else results
            for matrix, result in zip(group, results, strict=True):
                matrix.copy_(result).mul_(0.2 * max(block_rows, columns) ** 0.5)

    def _block_rows(self, shard: ParamShard) -> int:
        """How many of a matrix's rows are orthogonalised together."""
        has_heads = shard.name.endswith(("q_proj.weight", "k_proj.weight")) and self._head_dim
        by_head = self._config.balanced_muon and has_heads and shard.shape[0] % self._head_dim == 0
        return self._head_dim if by_head else shard.shape[0]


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
