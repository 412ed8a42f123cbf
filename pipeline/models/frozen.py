"""Frozen models, which are run but not trained: reference models, reward models and models being served."""

from typing import Any, Protocol

import torch
from torch import Tensor

from pipeline.core.devices import CPU, default_device, inference_dtype
from pipeline.models import lora
from pipeline.models.batch import PackedBatch
from pipeline.models.model import Model
from pipeline.models.spec import ModelSpec
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import raise_if_damaged


class FrozenModel:
    """An unsharded, inference-only copy of a model on one device."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> None:
        self.spec = spec
        self.model: Any = spec.build(dtype, device).requires_grad_(False).eval()

    @torch.no_grad()
    def __call__(self, batch: PackedBatch, temperature: float) -> Tensor:
        """A language model's log-probabilities. If it is sharded, this is a collective."""
        return self.model(batch, temperature)


class Policy(Protocol):
    """A model being trained, which may be sharded."""

    model: Model

    def __call__(self, *arguments: Any) -> Tensor: ...


class LoraBaseModel:
    """A LoRA policy with its adapter disabled, which serves as the reference model at no extra memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @torch.no_grad()
    def __call__(self, batch: PackedBatch, temperature: float) -> Tensor:
        """Under ZeRO 3 this is a collective, so every rank must call it."""
        with lora.adapter_disabled(self._policy.model):
            return self._policy(batch, temperature)


ReferenceModel = FrozenModel | LoraBaseModel


def spec_of(source: Input) -> ModelSpec:
    """Return the spec of an input model. A stored model is first checked for damage, without checksums."""
    if isinstance(source, Stored):
        raise_if_damaged(source.name, source.snapshot.faults(checksums=False))
    return ModelSpec(source.folder(), source.product())


def spec_for_inference(source: Input) -> ModelSpec:
    """The spec of a model that answers users. Unlike in training and evaluation, its template gets the real date."""
    spec = spec_of(source)
    spec.chat.template.renderer.tells_real_date = True
    return spec


def load_for_inference(spec: ModelSpec, precision: str | None = None) -> FrozenModel:
    """Load a model on this machine's best device, for use outside a training run."""
    device = default_device()
    return FrozenModel(spec, inference_dtype(device, precision), device)
