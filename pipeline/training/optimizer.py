"""AdamW and Muon on ZeRO's flat partitions.

DeepSpeed's own Muon clips the orthogonalised update instead of the gradient and hides its momentum, and torch's needs
unsharded matrices. This one is told which shards of which parameters each partition holds, which is also all that a
checkpoint needs in order to be independent of the sharding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from pipeline.core.distributed import ProcessGroup
from pipeline.core.timing import timed
from pipeline.models.classes import uniform_setting
from pipeline.training.muon import Orthogonaliser, Rates, compiled_muon_step, descend_, muon_step_, nesterov_
from pipeline.training.sharding import ParamShard, Partition, ShardedTensor, gather, scatter

WEIGHTS = "weights"
BETA1 = 0.9
EPSILON = 1e-8
MOMENTUM = 0.95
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
        momentum = min(max(1 - forgetting, 0.75), MOMENTUM)
        beta1 = min(max(1 - 2.5 * forgetting, 0.5), BETA1)
        return momentum, beta1


def parameter_groups(model: PreTrainedModel, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Split the trainable parameters into groups.

    Hidden matrices use the algorithm and the weight decay. Embeddings, heads, norms and biases use AdamW with no decay.
    A layer's experts, which transformers stacks in one tensor, use AdamW with the decay.
    """
    # These sets hold ids, since `==` on tensors compares their values.
    backbone = model.base_model
    embeddings = {id(module.weight) for module in backbone.modules() if isinstance(module, nn.Embedding)}
    hidden = {id(p) for p in backbone.parameters() if len(shape_of(p)) == 2} - embeddings
    experts = {id(p) for name, p in model.named_parameters() if "experts" in name and len(shape_of(p)) == 3}
    scaled_lr = set()
    if config.embedding_lr_factor != 1:
        scaled_lr.add(id(model.get_input_embeddings().weight))
        if config.faster_head:
            scaled_lr.add(id(model.get_output_embeddings().weight))
    grouped = hidden | experts | scaled_lr

    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [p for p in trainable if id(p) in hidden]
    if config.algorithm == "muon":  # Matrices of one shape are then adjacent in a partition, and stack with no copy.
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        matrices.sort(key=lambda p: (shape_of(p), _has_heads(names[id(p)])))
    adamw = {"algorithm": "adamw", "decay": 0.0}
    groups: list[dict[str, Any]] = [
        {"params": matrices, "algorithm": config.algorithm, "decay": config.weight_decay},
        {"params": [p for p in trainable if id(p) not in grouped], **adamw},
        {"params": [p for p in trainable if id(p) in experts], "algorithm": "adamw", "decay": config.weight_decay},
        {"params": [p for p in trainable if id(p) in scaled_lr], "lr_factor": config.embedding_lr_factor, **adamw},
    ]
    return [group for group in groups if group["params"]]


def shape_of(parameter: Tensor) -> torch.Size:
    """Return a parameter's full shape, even under ZeRO 3, which empties the tensor between uses."""
    return getattr(parameter, "ds_shape", parameter.shape)


def _has_heads(name: str) -> bool:
    return name.endswith(("q_proj.weight", "k_proj.weight"))


class PartitionedOptimizer(torch.optim.Optimizer):
    """Updates each flat partition with AdamW or Muon, as its parameter group says."""

    def __init__(
        self, model: PreTrainedModel, config: OptimizerConfig, pg: ProcessGroup, dtype: torch.dtype, compiled: bool
    ) -> None:
        super().__init__(parameter_groups(model, config), {"lr": 0.0, "lr_factor": 1.0})
        self._config = config
        self._head_dim = uniform_setting(model.config, "head_dim") or 0
        self.updates = 0  # Includes the update in progress. DeepSpeed calls `step` once for each partition.
        self._pg = pg
        self._dtype = dtype
        self._compiled = compiled
        self._muon_step: Callable[..., None] | None = None  # Chosen, and checked, at the first step.
        self._partitions: dict[Tensor, Partition] = {}
        self._slots: dict[Tensor, dict[str, Tensor]] = {}  # Each partition's optimizer state, such as `exp_avg`.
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
        for name, spans in self._spans.items():
            ranks_holding = sum(span.stop > span.start for span in spans)
            if ranks_holding > 1:
                self._split.add(name)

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
        _, beta1 = self._config.momenta(self.updates)
        adamw(
            [flat], [flat.grad], [state["exp_avg"]], [state["exp_avg_sq"]], [], [steps_taken],
            fused=True, amsgrad=False, maximize=False,
            beta1=beta1, beta2=self._config.beta2, eps=EPSILON,
            lr=lr, weight_decay=decay,
        )  # fmt: skip

    def _muon(self, flat: Tensor, lr: float, decay: float) -> None:
        beta, _ = self._config.momenta(self.updates)
        rates = Rates(*(torch.full((), value, device=flat.device) for value in (lr, 1 - lr * decay, beta)))
        shards = self._partitions[flat].shards
        split = [shard for shard in shards if shard.name in self._split]
        for bucket in _buckets(split, self._pg.size):
            self._muon_across_ranks(flat, bucket, rates)
        whole = [shard for shard in shards if shard.numel and shard.name not in self._split]
        for stack in self._stackable(whole):
            for bucket in _buckets(stack):
                for adjacent in _adjacent(bucket):
                    self._muon_on_stack(flat, adjacent, rates)

    def _muon_on_stack(self, flat: Tensor, shards: Sequence[ParamShard], rates: Rates) -> None:
        """Update matrices of one shape that are adjacent on this rank, through views of the partition."""
        weights, gradient, momentum = (view.view(-1, *shards[0].shape) for view in self._muon_views(flat, shards))
        orthogonaliser = self._orthogonaliser(shards[0])
        if flat.device.type != self._pg.device.type:  # The state is offloaded, but the matmuls belong on the device.
            direction = nesterov_(gradient, momentum, rates).to(self._pg.device)
            descend_(weights, orthogonaliser.updates(direction).to(flat.device), rates)
            return
        if self._muon_step is None:
            if self._compiled:
                self._muon_step = compiled_muon_step(weights.shape, orthogonaliser, flat.device)
            else:
                self._muon_step = muon_step_
        self._muon_step(weights, gradient, momentum, rates, orthogonaliser)

    def _muon_across_ranks(self, flat: Tensor, shards: Sequence[ParamShard], rates: Rates) -> None:
        """Update matrices that span ranks. Each direction is gathered to one rank, which scatters the update."""
        assert flat.grad is not None
        local_shards = [shard for shard in shards if shard.numel]
        views = [self._muon_views(flat, adjacent) for adjacent in _adjacent(local_shards)]
        # The gradient's buffer is reused: it holds the direction until the scatter, and then the update.
        for _, gradient, momentum in views:
            gradient.copy_(nesterov_(gradient, momentum, rates))

        directions = [self.sharded(shard, shard.in_partition(flat.grad)) for shard in shards]
        owners = [index % self._pg.size for index in range(len(shards))]
        owned = self._pg.shard(shards)
        matrices = dict(zip(owned, gather(directions, owners, self._pg), strict=True))
        for stack in self._stackable(owned):
            updates = self._orthogonaliser(stack[0]).updates(torch.stack([matrices[shard] for shard in stack]))
            matrices.update(zip(stack, updates.contiguous(), strict=True))
        scatter(list(matrices.values()), directions, owners, self._pg)

        for weights, update, _ in views:
            descend_(weights, update, rates)

    def _muon_views(self, flat: Tensor, adjacent: Sequence[ParamShard]) -> list[Tensor]:
        """The weights, gradient and momentum of shards that lie side by side."""
        assert flat.grad is not None
        span = slice(adjacent[0].offset, adjacent[-1].offset + adjacent[-1].numel)
        return [tensor[span].detach() for tensor in (flat, flat.grad, self._slots[flat]["momentum"])]

    def _stackable(self, shards: Sequence[ParamShard]) -> list[list[ParamShard]]:
        """Group the matrices that can be orthogonalised as one stack."""
        groups = defaultdict(list)
        for shard in shards:
            groups[shard.shape, self._orthogonaliser(shard)].append(shard)
        return list(groups.values())

    def _orthogonaliser(self, shard: ParamShard) -> Orthogonaliser:
        rows = shard.shape[0]
        balanced = self._config.balanced_muon
        by_head = balanced and _has_heads(shard.name) and self._head_dim and rows % self._head_dim == 0
        return Orthogonaliser(self._head_dim if by_head else rows, balanced, self._dtype)


def _adjacent(shards: Sequence[ParamShard]) -> list[list[ParamShard]]:
    """Split the shards into runs that have no gap in the partition."""
    runs: list[list[ParamShard]] = []
    for shard in shards:
        if runs and runs[-1][-1].offset + runs[-1][-1].numel == shard.offset:
            runs[-1].append(shard)
        else:
            runs.append([shard])
    return runs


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
