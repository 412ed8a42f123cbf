"""Estimates of each planned stage's tokens, FLOPs, time and memory, computed without loading a model."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import psutil

from jobs.lengths import BYTES_PER_TOKEN, RowLengths, measure_rows
from jobs.plan import Plan, PlannedStage
from pipeline.config.resources import Resources
from pipeline.config.rewards import RolloutConfig
from pipeline.config.shapes import Dimensions, Shape, Workload, forward_flops
from pipeline.config.stage import ChatDataConfig, TrainingConfig, held_out_fraction
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, UsageError
from pipeline.core.files import DataFile
from pipeline.core.hardware import GPUS, find_gpu
from pipeline.data.sources import files_of
from pipeline.models.memory import MemoryFootprint
from pipeline.store.folders import read_model_config
from pipeline.store.inputs import Input, Stored

ZERO_STAGES = (1, 2, 3)

_COMPRESSION_RATIO = 2.5
_PLAIN_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".arrow")
_CORE_FLOPS = 2e11
# A worker's fixed overhead: the imported libraries on CPU, and the CUDA context with NCCL's buffers on a GPU.
_PROCESS_BYTES, _CUDA_BYTES = 0.7e9, 2e9
_BUCKET_NUMEL = 10**8
_CHUNK_LOGITS = {False: 2**21, True: 2**27}  # Logits in one chunk of the loss, keyed by whether it is on a GPU.


@dataclass(frozen=True)
class Hardware:
    """The hardware that an estimate assumes."""

    name: str
    gpu: bool
    workers: int
    flops: float  # Peak FLOP/s of all workers together.
    memory: float  # Bytes per worker.
    precision: str

    @classmethod
    def of(cls, resources: Resources) -> "Hardware":
        """Use this machine's hardware, unless the recipe asks for GPUs that it lacks. The default GPU is an H100."""
        local_gpus = [] if resources.on_gpus is False else _local_gpus()
        if not local_gpus and not resources.on_gpus:
            workers, cores = (resources.worker_range or (2, 2))[1], os.cpu_count() or 1
            memory, precision = psutil.virtual_memory().total / workers, resources.precision or _cpu_precision()
            return cls("CPU", False, workers, cores * _CORE_FLOPS, memory, precision)
        name = next(gpu_name for gpu_name in (resources.gpu, *local_gpus, "H100") if gpu_name and find_gpu(gpu_name))
        gpu, workers = find_gpu(name) or GPUS["H100"], (resources.worker_range or (1, len(local_gpus) or 1))[1]
        flops = workers * gpu.teraflops * 1e12 / (16 if resources.precision == "fp32" else 1)
        return cls(name, True, workers, flops, gpu.gigabytes * 1e9, resources.precision or "bf16")


@dataclass(frozen=True)
class Estimate:
    """One stage's estimated cost. A field that cannot be estimated is None."""

    tokens: int | None = None
    parameters: int | None = None
    flops: float | None = None
    seconds: float | None = None
    hardware: str | None = None
    workers: int | None = None
    zero: int | None = None
    memory_bytes: dict[int, int] | None = None  # Peak per worker, by ZeRO stage.
    checkpoint_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)


def estimates(plan: Plan) -> dict[str, Estimate]:
    """Estimate every stage of the plan, by stage name."""
    shapes = {name: _shape_of(source) for name, source in plan.outside.items()}
    by_stage, tokenizers = {}, dict(plan.outside)  # For each name, the input that has its tokenizer, if one exists yet.
    for planned in plan.stages:
        stage = planned.stage
        files = [] if planned.unreachable_data else files_of(stage.config.sources())
        file_tokens, parent = _tokens_in(files), stage.inputs.get("from") or stage.inputs.get("corpus", "")
        if tokenizer := Stored("", planned.artifact) if planned.artifact else tokenizers.get(parent):
            tokenizers[stage.name] = tokenizer
        inputs = {role: shapes.get(source, Shape()) for role, source in stage.inputs.items()}
        shape = stage.config.shape(inputs)
        if not isinstance(stage.config, TrainingConfig):
            capped = min(filter(None, (file_tokens, shape.tokens)), default=None)
            shape = _shape_of(Stored("", planned.artifact)) if planned.artifact else replace(shape, tokens=capped)
            by_stage[stage.name] = Estimate(tokens=shape.tokens)
        elif dimensions := shape.dimensions:
            data_tokens = file_tokens or inputs.get("corpus", Shape()).tokens
            workload = stage.config.workload(dimensions.context, data_tokens)
            if lengths := _measure(stage.config, files, tokenizer):
                workload = _with_lengths(workload, stage.config, lengths, file_tokens or 0, dimensions.context)
            by_stage[stage.name] = _estimate_training(planned, dimensions, workload)
        else:
            details = planned.artifact.manifest.details if planned.artifact else {}
            by_stage[stage.name] = Estimate(parameters=details.get("parameters"))
        shapes[stage.name] = shape
    return by_stage


def _measure(config: TrainingConfig, files: list[DataFile], model: Input | None) -> RowLengths | None:
    if not (isinstance(config, ChatDataConfig) and config.layout):
        return None
    tokenizer = None
    with suppress(UsageError):
        tokenizer = model.folder(weights=False) / "tokenizer.json" if model else None
    return measure_rows(files, config.layout, config.row_options(), tokenizer)


def _with_lengths(
    workload: Workload, config: TrainingConfig, lengths: RowLengths, file_tokens: int, context: int
) -> Workload:
    """Use the rows' measured lengths. A rollout's completions still count as `max_new_tokens` long."""
    generated = config.completion_length(context) if isinstance(config, RolloutConfig) else 0
    tokens = lengths.capped(workload.length, generated)
    rows = config.rows_to_train(math.ceil(lengths.rows(file_tokens) * (1 - held_out_fraction(config))))
    completions_per_row = workload.sampled // config.batch_size or 1
    longest = min(workload.length, math.ceil(max(map(max, lengths.sample))) + generated)
    return replace(
        workload,
        tokens=round(rows * completions_per_row * fmean(tokens)),
        length=longest,
        # Rows past the sample may be longer, and it is the longest that must fit in memory.
        row_tokens=math.ceil(max(tokens)) if lengths.is_complete else workload.row_tokens,
    )


def _estimate_training(planned: PlannedStage, dims: Dimensions, workload: Workload) -> Estimate:
    config, resources = planned.stage.config, planned.stage.resources
    assert isinstance(config, TrainingConfig)
    hardware = Hardware.of(resources)
    gpu_bytes = hardware.memory if hardware.gpu else None
    shape, adapted = (dims.parameters, dims.layers, dims.width, workload.row_tokens), config.adapter is not None
    footprint = MemoryFootprint(
        *shape, hardware.workers, hardware.precision, resources, gpu_bytes, adapted, workload.trained, workload.frozen
    )
    checkpoint_bytes = int(footprint.trained) * workload.trained * (12 if config.optimizer == "adamw" else 8)
    if adapted:  # The checkpoint also holds the merged model.
        checkpoint_bytes += 4 * dims.parameters
    elif config.optimizer == "muon":  # The embeddings use AdamW, which has a second moment.
        checkpoint_bytes += 4 * dims.vocab_size * dims.width * workload.trained
    memory = {zero: int(_peak_memory(footprint, dims, workload, zero, checkpoint_bytes)) for zero in ZERO_STAGES}
    flops = workload.tokens and workload.tokens * workload.passes * forward_flops(
        dims.parameters, dims.layers, dims.width, workload.length
    )
    warnings = []
    if (needed := memory[footprint.zero]) > hardware.memory:
        fitting = [zero for zero in ZERO_STAGES if memory[zero] <= hardware.memory]
        advice = (
            f"It would under `resources.zero: {fitting[0]}`."
            if fitting
            else OUT_OF_MEMORY_ADVICE.partition(" The run")[0]
        )
        warnings.append(
            f"It won't fit: each worker needs about {needed / 1e9:.3g} GB under ZeRO {footprint.zero}, "
            f"and has {hardware.memory / 1e9:.3g} GB ({hardware.name}). {advice}"
        )
    seconds = flops and flops / (hardware.flops * workload.utilisation)
    return Estimate(
        workload.tokens,
        dims.parameters,
        flops,
        seconds,
        hardware.name,
        hardware.workers,
        footprint.zero,
        memory,
        checkpoint_bytes,
        warnings,
    )


def _peak_memory(
    footprint: MemoryFootprint, dims: Dimensions, workload: Workload, zero: int, checkpoint_bytes: int
) -> float:
    """Estimate one worker's peak memory in bytes: what stays resident, plus the largest transient allocation."""
    value_bytes, on_gpu = footprint.value_bytes, bool(footprint.gpu_bytes)
    # Under ZeRO 3, generation runs on an unsharded replica.
    replica = dims.parameters * value_bytes if zero == 3 and workload.sampled > 0 else 0
    buckets = workload.trained * min(dims.parameters, _BUCKET_NUMEL) * value_bytes * (2 if on_gpu else 1)
    resident = (_CUDA_BYTES if on_gpu else _PROCESS_BYTES) + footprint.state(zero) + replica + buckets

    rows = min(footprint.micro_batch(zero), math.ceil(workload.rows / footprint.workers))
    logits = min(rows * workload.row_tokens * dims.vocab_size, max(_CHUNK_LOGITS[on_gpu], 256 * dims.vocab_size))
    micro_batch = rows * footprint.activation_bytes + 2 * value_bytes * logits + 8 * dims.vocab_size * dims.width
    kv_cache_numel = math.ceil(workload.sampled / footprint.workers) * workload.length * dims.layers * 2 * dims.kv_width
    # On CPU the KV cache is in fp32, and a checkpoint's host copy of the state counts against the same memory.
    transient = (
        [micro_batch, kv_cache_numel * value_bytes]
        if on_gpu
        else [micro_batch, kv_cache_numel * 4, 2 * checkpoint_bytes / footprint.workers]
    )
    return resident + max(transient)


def _tokens_in(files: list[DataFile]) -> int | None:
    """Estimate the number of tokens from the files' sizes."""
    text_bytes = sum(
        file.size * (1 if file.name.lower().endswith(_PLAIN_SUFFIXES) else _COMPRESSION_RATIO) for file in files
    )
    return int(text_bytes / BYTES_PER_TOKEN) or None


def _shape_of(source: Input) -> Shape:
    if isinstance(source, Stored) and (manifest := source.snapshot.manifest).product == "tokens":
        return Shape(manifest.details["vocab_size"], tokens=int(manifest.metrics["tokens"]))
    with suppress(UsageError):  # It may be a tokenizer alone, or a function.
        config = read_model_config(source.folder(weights=False))
        return Shape(config.get("vocab_size"), dimensions=Dimensions.of(config), config=config)
    return Shape()


def _local_gpus() -> list[str]:
    cards = Path("/proc/driver/nvidia/gpus").glob("*/information")
    return [card.read_text().partition("\n")[0].removeprefix("Model:").strip() for card in cards]


def _cpu_precision() -> str:
    with suppress(OSError):
        return "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return "fp32"
