"""What the loop needs of an engine, and a plain torch one for where DeepSpeed is not to be had."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.config.resources import Resources
from pipeline.core.distributed import ProcessGroup
from pipeline.models.kernels import compile_blocks
from pipeline.models.model import Model
from pipeline.models.spec import ModelSpec
from pipeline.training.optimizer import ParamShard, Partition, PartitionedOptimizer, parameter_groups
from pipeline.training.setup import Setup


@dataclass(frozen=True)
class OptimizerConfig:
    """How gradients become an update."""

    algorithm: str
    weight_decay: float
    max_grad_norm: float


class Engine(ABC):
    model: Model
    optimizer: PartitionedOptimizer

    def __init__(
        self, spec: ModelSpec, optimizer: OptimizerConfig, setup: Setup, resources: Resources, pg: ProcessGroup
    ) -> None:
        self.spec, self.pg = spec, pg
        self._optimizer_config, self.setup, self._resources = optimizer, setup, resources
        self.model = self._build().train()
        if resources.activation_checkpointing:
            self.model.hf_model.activation_checkpointing_enable({"use_reentrant": False})
        if setup.compile:
            compile_blocks(self.model.hf_model)
        groups = parameter_groups(self.model.hf_model, optimizer.algorithm, optimizer.weight_decay)
        self.optimizer = PartitionedOptimizer(groups, pg, setup.dtype)
        self.optimizer.bind(self._partition())

    def _build(self) -> Model:
        return self.spec.build(self.setup.dtype).to(self.pg.device)

    @abstractmethod
    def _partition(self) -> list[Partition]:
        """Give the optimizer its fp32 master weights."""

    def __call__(self, *arguments: Any) -> Tensor:
        """The model's forward pass. Every rank must make as many as the others."""
        if not self.model.training:
            self.model.train()
        return self._forward(*arguments)

    @abstractmethod
    def _forward(self, *arguments: Any) -> Tensor: ...

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is summed over passes and ranks."""

    @abstractmethod
    def step(self) -> float:
        """Clip, update and clear. Returns the gradient's norm before clipping."""

    def assign(self, name: str, value: Tensor) -> None:
        """Set the weights that the network computes with. The master copy is the optimizer's."""
        self.model.hf_model.get_parameter(name).data.copy_(value)

    def full_parameter(self, name: str) -> Tensor:
        """A copy of the weights that the network computes with."""
        return self.model.hf_model.get_parameter(name).data.to(torch.float32, copy=True)

    def unsharded(self) -> Any:
        """The network as it stands, whole on this rank, for work in which ranks do not keep in step."""
        return self.model.eval()  # In training, layers whose activations are checkpointed ignore their cache.

    def close(self) -> None:  # noqa: B027
        """Let go of what outlives the engine otherwise."""


class TorchEngine(Engine):
    def _partition(self) -> list[Partition]:
        names = {parameter: name for name, parameter in self.model.hf_model.named_parameters()}
        self._groups = [group["params"] for group in self.optimizer.param_groups]
        partitions = []
        for index, parameters in enumerate(self._groups):
            flat = torch.cat([parameter.detach().flatten().float() for parameter in parameters])
            pieces, offset = [], 0
            for parameter in parameters:
                pieces.append(ParamShard(names[parameter], parameter.shape, 0, offset, parameter.numel()))
                offset += parameter.numel()
            self.optimizer.param_groups[index]["params"] = [flat]
            partitions.append(Partition(flat, pieces, index))
        self._partitions = partitions
        return partitions

    def _forward(self, *arguments: Any) -> Tensor:
        return self.model(*arguments)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> float:
        for partition, parameters in zip(self._partitions, self._groups, strict=True):
            gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in parameters)
            partition.flat.grad = torch.cat([gradient.flatten() for gradient in gradients]).float()
        self.model.zero_grad()
        norm = torch.nn.utils.clip_grad_norm_(
            [each.flat for each in self._partitions], self._optimizer_config.max_grad_norm
        )
        self.optimizer.step()
        self.optimizer.zero_grad()
        for partition, parameters in zip(self._partitions, self._groups, strict=True):
            for piece, parameter in zip(partition.pieces, parameters, strict=True):
                parameter.data.copy_(piece.of_partition(partition.flat).view(piece.shape))
        return float(norm)
