"""An engine's weights and optimizer state as files that do not know how many ranks there were.

Tensors are whole, in fp32, under their parameters' names. Each file is assembled on one rank, and the ranks take turns.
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


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is yet to be made whole. Every rank must take part in that."""

    shape: torch.Size
    make: Callable[[], Tensor]


@dataclass(frozen=True)
class StateFile:
    path: Path
    entries: dict[str, LazyTensor]


def weight_files(engine: Engine, folder: Path, usable: bool) -> list[StateFile]:
    """Named as transformers and PEFT expect. Where the folder must be `usable` as a model, an adapter is merged."""
    trained = _entries(engine, WEIGHTS)
    if not engine.spec.lora:
        return _model_files(engine, trained, folder)
    if engine.pg.is_main:
        lora.describe(engine.model.hf_model, folder / lora.FOLDER)
    saved = {lora.peft_name(name): entry for name, entry in trained.items()}
    adapter = StateFile(folder / lora.FOLDER / "adapter_model.safetensors", saved)
    return [adapter, *(_model_files(engine, _merged(engine, trained), folder) if usable else ())]


def optimizer_files(engine: Engine, folder: Path) -> list[StateFile]:
    slots = sorted({slot for _, views in engine.optimizer.shards() for slot in views} - {WEIGHTS})
    return [file for slot in slots for file in _files(_entries(engine, slot), folder / OPTIMIZER / slot, "state")]


def assemble(files: Sequence[StateFile], pg: ProcessGroup) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Copies, on the host, of the files that are this rank's to write. Every rank must run this to its end."""
    for start in range(0, len(files), pg.size):
        mine = None
        for writer, file in enumerate(files[start : start + pg.size]):
            tensors = {}
            for name, entry in file.entries.items():
                if not (whole := entry.make()).isfinite().all():
                    raise NotFinite(f"`{name}` is not finite")
                if writer == pg.rank:
                    tensors[name] = whole.cpu().contiguous()
            mine = (file.path, tensors) if writer == pg.rank else mine
        if mine:
            yield mine


def write(path: Path, tensors: dict[str, Tensor]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not `save_file`, whose errors hide whether the disk is full, and whose files only their owner can read.
    path.write_bytes(save(tensors, metadata={"format": "pt"}))
    return path


def load_weights(engine: Engine, spec: ModelSpec) -> None:
    """Set the network and the fp32 masters, which an engine would otherwise take from rounded weights."""
    weights = spec.weights(engine.model)
    for piece, views in engine.optimizer.shards():
        if (value := weights(piece.name, piece.shape)) is not None:
            engine.assign(piece.name, value)
            views[WEIGHTS].copy_(piece.of_parameter(value))


def load_optimizer(engine: Engine, folder: Path) -> None:
    readers = {path.name: tensors_in(path) for path in (folder / OPTIMIZER).iterdir()}
    for piece, views in engine.optimizer.shards():
        for slot in views.keys() - {WEIGHTS} if piece.numel else ():
            if (value := readers[slot](piece.name)) is None:
                raise Damaged(f"{folder} has no {slot} for {piece.name}.")
            views[slot].copy_(piece.of_parameter(value))


def _entries(engine: Engine, slot: str) -> dict[str, LazyTensor]:
    held = ((piece, views[slot]) for piece, views in engine.optimizer.shards() if slot in views)
    return {piece.name: LazyTensor(piece.shape, partial(_assemble, piece, view, engine.pg)) for piece, view in held}


def _merged(engine: Engine, trained: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """What is frozen comes from the first model's files, as the network may hold it rounded."""
    model, stored = engine.model.hf_model, engine.spec.weights(engine.model)

    def make(name: str, shape: torch.Size) -> Tensor:
        frozen = stored(lora.base_name(name), shape)
        frozen = engine.full_parameter(name) if frozen is None else frozen
        return lora.merged(model, name, frozen, lambda factor: trained[factor].make())

    return {
        lora.base_name(name): trained.get(name) or LazyTensor(shape_of(each), partial(make, name, shape_of(each)))
        for name, each in model.named_parameters()
        if not lora.is_factor(name)
    }


def _model_files(engine: Engine, entries: dict[str, LazyTensor], folder: Path) -> list[StateFile]:
    """The leader writes the rest of the model's folder now."""
    files = _files(entries, folder, "model")
    if engine.pg.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        engine.spec.describe(engine.model, folder)
        if len(files) > 1:
            places = {name: file.path.name for file in files for name in file.entries}
            size = sum(4 * entry.shape.numel() for entry in entries.values())
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return files


def _files(entries: dict[str, LazyTensor], folder: Path, stem: str) -> list[StateFile]:
    if len(parts := list(_parts(entries))) == 1:
        return [StateFile(folder / f"{stem}.safetensors", parts[0])]
    return [
        StateFile(folder / f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors", part)
        for number, part in enumerate(parts, 1)
    ]


def _parts(entries: dict[str, LazyTensor]) -> Iterator[dict[str, LazyTensor]]:
    part: dict[str, LazyTensor] = {}
    size = 0
    for name in sorted(entries):
        if part and size + 4 * entries[name].shape.numel() > FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name] = entries[name]
        size += 4 * entries[name].shape.numel()
    yield part


def _assemble(piece: ParamShard, view: Tensor, pg: ProcessGroup) -> Tensor:
    whole = torch.zeros(piece.shape, device=pg.device)
    piece.of_parameter(whole).copy_(view)
    return pg.all_reduce_disjoint(whole)


class NotFinite(BatonError):
    """Training has diverged."""
