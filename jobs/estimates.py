"""What each stage of a plan will cost, worked out on paper."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from jobs.plan import Plan, Planned
from pipeline.config.resources import Resources
from pipeline.config.shapes import Dimensions, Shape, Workload, forward_flops
from pipeline.config.stage import TrainingConfig
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, UsageError
from pipeline.core.files import DataFile
from pipeline.core.hardware import GPUS, gpu_named
from pipeline.data.sources import files_of
from pipeline.models.memory import MemoryFootprint
from pipeline.store.folders import config_in
from pipeline.store.inputs import Input, Stored

ZERO_STAGES = (1, 2, 3)

_BYTES_IN_A_TOKEN, _COMPRESSION = 4, 2.5
_PLAIN_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".arrow")
_CORE_FLOPS = 2e11
# The libraries, once imported; and CUDA's context with NCCL's buffers.
_PROCESS_BYTES, _CUDA_BYTES = 0.7e9, 2e9
_BUCKET_VALUES = 10**8
_CHUNK_LOGITS = {False: 2**21, True: 2**27}


@dataclass(frozen=True)
class Hardware:
    name: str
    gpu: bool
    workers: int
    flops: float  # Of all workers together, at the peak.
    memory: float  # For each.
    precision: str

    @classmethod
    def of(cls, resources: Resources) -> "Hardware":
        """This machine's, unless the recipe asks for GPUs."""
        here = [] if resources.on_gpus is False else _gpus_here()
        if not here and not resources.on_gpus:
            workers, cores = (resources.worker_range or (2, 2))[1], os.cpu_count() or 1
            memory, precision = psutil.virtual_memory().total / workers, resources.precision or _precision_here()
            return cls("CPU", False, workers, cores * _CORE_FLOPS, memory, precision)
        name = next(each for each in (resources.gpu, *here, "H100") if each and gpu_named(each))
        gpu, workers = gpu_named(name) or GPUS["H100"], (resources.worker_range or (1, len(here) or 1))[1]
        flops = workers * gpu.teraflops * 1e12 / (16 if resources.precision == "fp32" else 1)
        return cls(name, True, workers, flops, gpu.gigabytes * 1e9, resources.precision or "bf16")


@dataclass(frozen=True)
class Estimate:
    """What cannot be told is None."""

    tokens: int | None = None
    parameters: int | None = None
    flops: float | None = None
    seconds: float | None = None
    hardware: str | None = None
    workers: int | None = None
    zero: int | None = None
    memory_bytes: dict[int, int] | None = None  # For each worker, by ZeRO stage.
    checkpoint_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)


def estimates(plan: Plan) -> dict[str, Estimate]:
    shapes = {name: _shape_of(each) for name, each in plan.outside.items()}
    found = {}
    for planned in plan.stages:
        stage, known = (
            planned.stage,
            None if planned.unreached else _tokens_in(files_of(planned.stage.config.sources())),
        )
        inputs = {role: shapes.get(source, Shape()) for role, source in stage.inputs.items()}
        shape = stage.config.shape(inputs)
        if not isinstance(stage.config, TrainingConfig):
            capped = min(filter(None, (known, shape.tokens)), default=None)
            shape = _shape_of(Stored("", planned.artifact)) if planned.artifact else replace(shape, tokens=capped)
            found[stage.name] = Estimate(tokens=shape.tokens)
        elif size := shape.dimensions:
            data = known or inputs.get("corpus", Shape()).tokens
            found[stage.name] = _training(planned, size, stage.config.workload(size.context, data))
        else:
            details = planned.artifact.manifest.details if planned.artifact else {}
            found[stage.name] = Estimate(parameters=details.get("parameters"))
        shapes[stage.name] = shape
    return found


def _training(planned: Planned, size: Dimensions, work: Workload) -> Estimate:
    settings, resources = planned.stage.config, planned.stage.resources
    assert isinstance(settings, TrainingConfig)
    on = Hardware.of(resources)
    gpu_bytes = on.memory if on.gpu else None
    shape, adapted = (size.parameters, size.layers, size.width, work.row_tokens), settings.adapter is not None
    footprint = MemoryFootprint(
        *shape, on.workers, on.precision, resources, gpu_bytes, adapted, work.trained, work.frozen
    )
    saved = int(footprint.trained) * work.trained * (12 if settings.optimizer == "adamw" else 8)
    if adapted:  # The merged model.
        saved += 4 * size.parameters
    elif settings.optimizer == "muon":  # AdamW keeps the embeddings.
        saved += 4 * size.vocab_size * size.width * work.trained
    memory = {zero: int(_peak(footprint, size, work, zero, saved)) for zero in ZERO_STAGES}
    flops = work.tokens and work.tokens * work.passes * forward_flops(
        size.parameters, size.layers, size.width, work.length
    )
    warnings = []
    if (needed := memory[footprint.zero]) > on.memory:
        fitting = [zero for zero in ZERO_STAGES if memory[zero] <= on.memory]
        advice = (
            f"It would under `resources.zero: {fitting[0]}`."
            if fitting
            else OUT_OF_MEMORY_ADVICE.partition(" The run")[0]
        )
        warnings.append(
            f"It won't fit: each worker needs about {needed / 1e9:.3g} GB under ZeRO {footprint.zero}, "
            f"and has {on.memory / 1e9:.3g} GB ({on.name}). {advice}"
        )
    seconds = flops and flops / (on.flops * work.utilisation)
    return Estimate(
        work.tokens, size.parameters, flops, seconds, on.name, on.workers, footprint.zero, memory, saved, warnings
    )


def _peak(footprint: MemoryFootprint, size: Dimensions, work: Workload, zero: int, saved: int) -> float:
    value, on_gpu = footprint.value_bytes, bool(footprint.gpu_bytes)
    # Under ZeRO 3, a model that samples does so from a whole copy.
    whole = (zero == 3 and work.sampled > 0) * size.parameters * value
    buckets = work.trained * min(size.parameters, _BUCKET_VALUES) * value * (2 if on_gpu else 1)
    lasting = (_CUDA_BYTES if on_gpu else _PROCESS_BYTES) + footprint.state(zero) + whole + buckets

    rows = min(footprint.micro_batch(zero), math.ceil(work.rows / footprint.workers))
    logits = min(rows * work.row_tokens * size.vocab_size, max(_CHUNK_LOGITS[on_gpu], 256 * size.vocab_size))
    a_pass = rows * footprint.row + 2 * value * logits + 8 * size.vocab_size * size.width
    cached = math.ceil(work.sampled / footprint.workers) * work.length * size.layers * 2 * size.kv_width
    # On CPU the cache is in fp32, and a checkpoint's copy of the state is in the same memory as all else.
    passing = [a_pass, cached * value] if on_gpu else [a_pass, cached * 4, 2 * saved / footprint.workers]
    return lasting + max(passing)


def _tokens_in(files: list[DataFile]) -> int | None:
    text = sum(file.size * (1 if file.name.lower().endswith(_PLAIN_SUFFIXES) else _COMPRESSION) for file in files)
    return int(text / _BYTES_IN_A_TOKEN) or None


def _shape_of(given: Input) -> Shape:
    if isinstance(given, Stored) and (manifest := given.snapshot.manifest).product == "tokens":
        return Shape(manifest.details["vocab_size"], tokens=int(manifest.metrics["tokens"]))
    with suppress(UsageError):  # It may be a tokenizer alone, or a function.
        config = config_in(given.folder(weights=False))
        return Shape(config.get("vocab_size"), dimensions=Dimensions.of(config), config=config)
    return Shape()


def _gpus_here() -> list[str]:
    cards = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return [card.read_text().partition("\n")[0].removeprefix("Model:").strip() for card in cards]


def _precision_here() -> str:
    with suppress(OSError):
        return "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return "fp32"
