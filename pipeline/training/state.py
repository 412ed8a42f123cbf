"""Saving and loading an engine's weights and optimizer state, in files that do not depend on the world size.

Tensors are stored unsharded, in fp32, under their parameters' names. Files go to the ranks round-robin. Each shard is
sent once, to the rank that writes its file.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from pipeline.core.devices import CPU
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, Damaged
from pipeline.models import lora
from pipeline.models.loading import tensor_files, tensors_in
from pipeline.models.spec import ModelSpec
from pipeline.training.engine import Engine
from pipeline.training.optimizer import WEIGHTS, shape_of
from pipeline.training.sharding import ShardedTensor, gather

FILE_BYTES = 2**30
OPTIMIZER = "optimizer"


class NotFinite(BatonError):
    """Training has diverged: a loss, gradient or weight is NaN or infinite."""


@dataclass(frozen=True)
class Entry:
    """A tensor to be stored. The rank that writes it gathers its `parts`, and makes it from them with `combine`."""

    shape: torch.Size
    parts: Sequence[ShardedTensor]
    combine: Callable[..., Tensor] = Tensor.float

    def on_host(self) -> "Entry":
        return replace(self, parts=[replace(part, local=part.local.to(CPU, copy=True)) for part in self.parts])


@dataclass(frozen=True)
class StateFile:
    """A safetensors file to be written, and the tensors that belong in it."""

    path: Path
    entries: dict[str, Entry]

    @property
    def size(self) -> int:
        return sum(4 * entry.shape.numel() for entry in self.entries.values())

    def on_host(self) -> "StateFile":
        """Copy this rank's shards to host memory, where further training cannot change them."""
        return StateFile(self.path, {name: entry.on_host() for name, entry in self.entries.items()})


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


def check_finite(files: Sequence[StateFile], pg: ProcessGroup) -> None:
    """Raise `NotFinite` on every rank if any rank's shard of a tensor is not finite."""
    parts = [(name, part.local) for file in files for name, entry in file.entries.items() for part in entry.parts]
    faulty = pg.all_reduce(torch.stack([(~local.isfinite()).any().to(pg.device, torch.int32) for _, local in parts]))
    for (name, _), ranks in zip(parts, faulty.tolist(), strict=True):
        if ranks:
            raise NotFinite(f"`{name}` is not finite")


def write_files(files: Sequence[StateFile], pg: ProcessGroup) -> list[Path]:
    """Gather and write the files, one on each rank at a time. Returns this rank's. `pg` must be on the host."""
    written = []
    for start in range(0, len(files), pg.size):
        group = files[start : start + pg.size]
        parts = [(p, writer) for writer, file in enumerate(group) for e in file.entries.values() for p in e.parts]
        wholes = iter(gather([part for part, _ in parts], [writer for _, writer in parts], pg))
        for file in pg.shard(group):
            tensors = {name: entry.combine(*islice(wholes, len(entry.parts))) for name, entry in file.entries.items()}
            written.append(write(file.path, tensors))
    return written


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


def _entries(engine: Engine, slot: str) -> dict[str, Entry]:
    local = ((shard, views[slot]) for shard, views in engine.optimizer.shards() if slot in views)
    return {shard.name: Entry(shard.shape, [engine.optimizer.sharded(shard, view)]) for shard, view in local}


def _merged(engine: Engine, trained: dict[str, Entry]) -> dict[str, Entry]:
    """Merge LoRA into the base weights, which are read from the base model's files, as the engine's may be rounded."""
    model, stored = engine.model.hf_model, engine.spec.weights(engine.model)
    in_files = tensor_files(engine.spec.folder).keys()

    def entry(name: str, shape: torch.Size) -> Entry:
        base = lora.base_name(name)
        factors = [part for factor in lora.factors_of(name) for part in trained[factor].parts]
        merge: Callable[..., Tensor] = partial(lora.merged, model, name)
        if in_files.isdisjoint([base, base.removeprefix(f"{model.base_model_prefix}.")]):
            return Entry(shape, [engine.sharded_parameter(name), *factors], merge)  # It was converted when loaded.
        return Entry(shape, factors, lambda *gathered: merge(stored(base, shape), *gathered))

    return {
        lora.base_name(name): trained.get(name) or entry(name, shape_of(parameter))
        for name, parameter in model.named_parameters()
        if not lora.is_factor(name)
    }


def _model_files(engine: Engine, entries: dict[str, Entry], folder: Path) -> list[StateFile]:
    """List the model's weight files. Rank 0 also writes the folder's other files, such as the config, right away."""
    files = _files(entries, folder, "model")
    if engine.pg.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        engine.spec.save_config_and_tokenizer(engine.model, folder)
        if len(files) > 1:
            weight_map = {name: file.path.name for file in files for name in file.entries}
            index = {"metadata": {"total_size": sum(file.size for file in files)}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return files


def _files(entries: dict[str, Entry], folder: Path, stem: str) -> list[StateFile]:
    if len(parts := list(_split_by_size(entries))) == 1:
        return [StateFile(folder / f"{stem}.safetensors", parts[0])]
    return [
        StateFile(folder / f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors", part)
        for number, part in enumerate(parts, 1)
    ]


def _split_by_size(entries: dict[str, Entry]) -> Iterator[dict[str, Entry]]:
    """Split the entries into groups of at most `FILE_BYTES`, one for each file. A larger tensor gets its own."""
    part: dict[str, Entry] = {}
    size = 0
    for name in sorted(entries):
        if part and size + 4 * entries[name].shape.numel() > FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name] = entries[name]
        size += 4 * entries[name].shape.numel()
    yield part
