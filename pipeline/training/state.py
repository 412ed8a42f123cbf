"""Saving and loading an engine's weights and optimizer state, in files that do not depend on the world size.

Tensors are stored unsharded, in fp32, under their parameters' names. Files go to the ranks round-robin, and each is
assembled and written by one rank.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, Damaged
from pipeline.models import lora
from pipeline.models.loading import tensors_in
from pipeline.models.spec import ModelSpec
from pipeline.training.engine import Engine
from pipeline.training.optimizer import WEIGHTS, ParamShard, shape_of

FILE_BYTES = 2**30
OPTIMIZER = "optimizer"


class NotFinite(BatonError):
    """Training has diverged: a loss, gradient or weight is NaN or infinite."""


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is gathered on demand. `gather` is a collective, so every rank must call it."""

    shape: torch.Size
    gather: Callable[[], Tensor]


@dataclass(frozen=True)
class StateFile:
    """A safetensors file to be written, and the tensors that belong in it."""

    path: Path
    entries: dict[str, LazyTensor]


def weight_files(engine: Engine, folder: Path, loadable: bool) -> list[StateFile]:
    """List the weight files, named as transformers and PEFT expect.

    With LoRA that is the adapter, and also the merged model if the folder must be `loadable` as a plain model.
    """
    trained = _entries(engine, WEIGHTS)
    if not engine.spec.lora:
        return _model_files(engine, trained, folder)
    if engine.pg.is_main:
        lora.save_config(engine.model.hf_model, folder / lora.FOLDER)
    saved = {lora.peft_name(name): entry for name, entry in trained.items()}
    adapter = StateFile(folder / lora.FOLDER / "adapter_model.safetensors", saved)
    return [adapter, *(_model_files(engine, _merged(engine, trained), folder) if loadable else ())]


def optimizer_files(engine: Engine, folder: Path) -> list[StateFile]:
    """List the optimizer state's files, with a folder for each slot, such as `exp_avg` or `momentum`."""
    slots = sorted({slot for _, views in engine.optimizer.shards() for slot in views} - {WEIGHTS})
    return [file for slot in slots for file in _files(_entries(engine, slot), folder / OPTIMIZER / slot, "state")]


def assemble(files: Sequence[StateFile], pg: ProcessGroup) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Gather the tensors, and yield host copies of the files that this rank writes. Every rank must exhaust this."""
    for start in range(0, len(files), pg.size):
        own_file = None
        for writer, file in enumerate(files[start : start + pg.size]):
            tensors = {}
            for name, entry in file.entries.items():
                if not (full := entry.gather()).isfinite().all():
                    raise NotFinite(f"`{name}` is not finite")
                if writer == pg.rank:
                    tensors[name] = full.cpu().contiguous()
            own_file = (file.path, tensors) if writer == pg.rank else own_file
        if own_file:
            yield own_file


def write(path: Path, tensors: dict[str, Tensor]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # `save_file` is avoided: its errors hide a full disk, and only their owner can read its files.
    path.write_bytes(save(tensors, metadata={"format": "pt"}))
    return path


def load_weights(engine: Engine, spec: ModelSpec) -> None:
    """Load the model's weights and the fp32 master weights, which would otherwise be copies of rounded weights."""
    weights = spec.weights(engine.model)
    for shard, views in engine.optimizer.shards():
        if (value := weights(shard.name, shard.shape)) is not None:
            engine.assign(shard.name, value)
            views[WEIGHTS].copy_(shard.in_parameter(value))


def load_optimizer(engine: Engine, folder: Path) -> None:
    """Load this rank's shards of the optimizer state from a checkpoint."""
    readers = {path.name: tensors_in(path) for path in (folder / OPTIMIZER).iterdir()}
    for shard, views in engine.optimizer.shards():
        for slot in views.keys() - {WEIGHTS} if shard.numel else ():
            if (value := readers[slot](shard.name)) is None:
                raise Damaged(f"{folder} has no {slot} for {shard.name}.")
            views[slot].copy_(shard.in_parameter(value))


def _entries(engine: Engine, slot: str) -> dict[str, LazyTensor]:
    local = ((shard, views[slot]) for shard, views in engine.optimizer.shards() if slot in views)
    return {shard.name: LazyTensor(shard.shape, partial(_gather, shard, view, engine.pg)) for shard, view in local}


def _merged(engine: Engine, trained: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Merge LoRA into the base weights, which are read from the base model's files, as the engine's may be rounded."""
    model, stored = engine.model.hf_model, engine.spec.weights(engine.model)

    def gather(name: str, shape: torch.Size) -> Tensor:
        frozen = stored(lora.base_name(name), shape)
        frozen = engine.full_parameter(name) if frozen is None else frozen
        return lora.merged(model, name, frozen, lambda factor: trained[factor].gather())

    return {
        lora.base_name(name): trained.get(name) or LazyTensor(shape_of(param), partial(gather, name, shape_of(param)))
        for name, param in model.named_parameters()
        if not lora.is_factor(name)
    }


def _model_files(engine: Engine, entries: dict[str, LazyTensor], folder: Path) -> list[StateFile]:
    """List the model's weight files. Rank 0 also writes the folder's other files, such as the config, right away."""
    files = _files(entries, folder, "model")
    if engine.pg.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        engine.spec.save_config_and_tokenizer(engine.model, folder)
        if len(files) > 1:
            weight_map = {name: file.path.name for file in files for name in file.entries}
            size = sum(4 * entry.shape.numel() for entry in entries.values())
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return files


def _files(entries: dict[str, LazyTensor], folder: Path, stem: str) -> list[StateFile]:
    if len(parts := list(_split_by_size(entries))) == 1:
        return [StateFile(folder / f"{stem}.safetensors", parts[0])]
    return [
        StateFile(folder / f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors", part)
        for number, part in enumerate(parts, 1)
    ]


def _split_by_size(entries: dict[str, LazyTensor]) -> Iterator[dict[str, LazyTensor]]:
    """Split the entries into groups of at most `FILE_BYTES`, one for each file. A larger tensor gets its own."""
    part: dict[str, LazyTensor] = {}
    size = 0
    for name in sorted(entries):
        if part and size + 4 * entries[name].shape.numel() > FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name] = entries[name]
        size += 4 * entries[name].shape.numel()
    yield part


def _gather(shard: ParamShard, view: Tensor, pg: ProcessGroup) -> Tensor:
    full = torch.zeros(shard.shape, device=pg.device)
    shard.in_parameter(full).copy_(view)
    return pg.all_reduce_disjoint(full)
