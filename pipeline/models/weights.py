"""Where each tensor's first value comes from: a checkpoint, the source model's files, or a seeded draw."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pipeline.core.rng import seed_of
from pipeline.models import lora
from pipeline.models.conversion import StoredWeights
from pipeline.models.loading import SCORE_HEAD, tensors_in
from pipeline.models.spec import ModelSpec

_NEW_TOKEN_NOISE_SCALE = 0.1


class InitialWeights:
    """Gives the values in fp32. New ones are seeded by name, so they do not depend on how the model is sharded."""

    def __init__(self, spec: ModelSpec, model: PreTrainedModel) -> None:
        self._spec = spec
        self._model = model
        self._checkpoint_readers: list[Callable[[str], Tensor | None]] = []
        checkpoint = spec.checkpoint
        if checkpoint and spec.lora:
            read_adapter = tensors_in(checkpoint.folder / lora.FOLDER)
            self._checkpoint_readers.append(lambda name: read_adapter(lora.peft_name(name)))
        if checkpoint and checkpoint.is_converted:
            self._checkpoint_readers.append(StoredWeights.in_folder(spec.skeleton, checkpoint.folder).read)
        elif checkpoint:
            self._checkpoint_readers.append(tensors_in(checkpoint.folder))

    def value(self, name: str, shape: torch.Size) -> Tensor | None:
        """None leaves the tensor as it was built."""
        for read in self._checkpoint_readers:
            saved = read(name)
            if saved is not None:
                return saved
        rng = torch.Generator().manual_seed(seed_of((self._spec.seed, "weights", name)))
        stored = self._spec.stored.read(lora.base_name(name)) if self._spec.stored else None
        if stored is not None:
            if self._spec.needs_new_embeddings and len(shape) > 0:
                return _with_new_rows(stored, shape[0], rng)
            return stored
        if lora.is_factor(name):
            return lora.initial_value(name, shape, rng)
        is_new = self._spec.new or (name == SCORE_HEAD and tensors_in(self._spec.weights_folder)(name) is None)
        return self._random_init(name, shape, rng) if is_new else None

    def _random_init(self, name: str, shape: torch.Size, rng: torch.Generator) -> Tensor | None:
        """Only the matrices of linear and embedding layers are drawn. Others may need a special initialisation."""
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if len(shape) < 2 or not isinstance(layer, nn.Linear | nn.Embedding | Conv1D):
            return None
        if self._spec.initial_stds:
            linear_std, embedding_std = self._spec.initial_stds
            std = embedding_std if isinstance(layer, nn.Embedding) else linear_std
        else:
            std = getattr(self._spec.config, "initializer_range", 0.02)
        return torch.randn(shape, generator=rng) * std


def _with_new_rows(embeddings: Tensor, rows: int, rng: torch.Generator) -> Tensor:
    """Extend an embedding matrix. New rows start near the mean, so new tokens take little probability from the rest."""
    if rows == len(embeddings):
        return embeddings
    offsets = torch.randn((rows - len(embeddings), *embeddings.shape[1:]), generator=rng) * embeddings.std(0)
    return torch.cat([embeddings, embeddings.mean(0) + _NEW_TOKEN_NOISE_SCALE * offsets])
