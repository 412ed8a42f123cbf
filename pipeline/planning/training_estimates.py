"""Estimates of a training stage's tokens, FLOPs, time and memory."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

import psutil

from pipeline.config.recipe import StageSpec
from pipeline.config.resources import Resources
from pipeline.config.rollouts import RolloutConfig
from pipeline.config.shapes import Dimensions, Workload
from pipeline.config.stage import ChatDataConfig, TrainingConfig, held_out_fraction
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, UsageError
from pipeline.core.hardware import find_gpu, local_gpus
from pipeline.models.memory import MemoryFootprint
from pipeline.planning.estimates import Estimate, EstimateContext, tokens_in
from pipeline.planning.lengths import RowLengths, measure_rows

ZERO_STAGES = (1, 2, 3)

_CORE_FLOPS = 2e11
_FP32_SLOWDOWN = 16  # On a GPU, against bf16.


@dataclass(frozen=True)
class Hardware:
    """The hardware that an estimate assumes."""

    name: str
    gpu: bool
    workers: int
    flops: float | None  # Peak FLOP/s of all workers together, if Baton knows the GPU.
    memory: float  # Bytes per worker.
    precision: str

    @classmethod
    def of(cls, resources: Resources) -> Self:
        """Use this machine's hardware, unless the recipe asks for GPUs that it lacks. The default GPU is an H100."""
        gpus = [] if resources.on_gpus is False else local_gpus()
        if not gpus and not resources.on_gpus:
            workers = resources.worker_range[1] if resources.worker_range else 2
            cores = os.cpu_count() or 1
            memory = psutil.virtual_memory().total / workers
            return cls("CPU", False, workers, cores * _CORE_FLOPS, memory, resources.precision or _cpu_precision())

        workers = resources.worker_range[1] if resources.worker_range else max(len(gpus), 1)
        precision = resources.precision or "bf16"
        name = resources.gpu or (gpus[0].name if gpus else "H100")
        model = find_gpu(name)
        slowdown = _FP32_SLOWDOWN if precision == "fp32" else 1
        flops = workers * model.teraflops * 1e12 / slowdown if model else None
        is_local = bool(gpus) and not resources.gpu
        memory = model.gigabytes * 1e9 if model and not is_local else gpus[0].memory_bytes
        return cls(name, True, workers, flops, memory, precision)


def estimate_training(stage: StageSpec, dimensions: Dimensions, context: EstimateContext) -> Estimate:
    """The stage's config must have a value for each setting that depends on the model's size."""
    config = stage.config
    assert isinstance(config, TrainingConfig)
    workload = config.workload(dimensions.context, context.data_tokens)
    workload = replace(workload, evaluated=stage.evaluates_in_training)
    lengths = _measure_lengths(config, context)
    if lengths:
        workload = _with_lengths(workload, config, lengths, tokens_in(context.files) or 0, dimensions.context)

    hardware = Hardware.of(stage.resources)
    gpu_bytes = hardware.memory if hardware.gpu else None
    has_adapter = config.adapter is not None
    footprint = MemoryFootprint(
        dimensions, workload, hardware.workers, hardware.precision, stage.resources, gpu_bytes, has_adapter
    )
    checkpoint_bytes = int(footprint.trained) * workload.trained * (12 if config.optimizer == "adamw" else 8)
    if has_adapter:  # The checkpoint also holds the merged model.
        checkpoint_bytes += 4 * dimensions.parameters
    elif config.optimizer == "muon":  # The embeddings use AdamW, which has a second moment.
        checkpoint_bytes += 4 * dimensions.vocab_size * dimensions.width * workload.trained
    memory = {zero: int(_peak_memory(footprint, zero, checkpoint_bytes)) for zero in ZERO_STAGES}

    flops = None
    if workload.tokens is not None:
        flops = workload.tokens * workload.passes * dimensions.forward_flops(workload.length)
    return Estimate(
        tokens=workload.tokens,
        parameters=dimensions.parameters,
        flops=flops,
        seconds=flops / (hardware.flops * workload.utilisation) if flops and hardware.flops else None,
        hardware=hardware.name,
        workers=hardware.workers,
        zero=footprint.zero,
        memory_bytes=memory,
        checkpoint_bytes=checkpoint_bytes,
        warnings=_memory_warnings(memory, footprint.zero, hardware),
        tokens_per_reduction=footprint.rows_per_reduction * workload.row_tokens,
    )


def _measure_lengths(config: TrainingConfig, context: EstimateContext) -> RowLengths | None:
    if not (isinstance(config, ChatDataConfig) and config.layout):
        return None
    tokenizer = None
    if context.tokenizer:
        with suppress(UsageError):
            tokenizer = context.tokenizer.folder(weights=False) / "tokenizer.json"
    return measure_rows(context.files, config.layout, config.row_options(), tokenizer)


def _with_lengths(
    workload: Workload, config: TrainingConfig, lengths: RowLengths, file_tokens: int, context: int
) -> Workload:
    """Use the rows' measured lengths. A rollout's completions still count as `max_new_tokens` long."""
    generated = config.completion_length(context) if isinstance(config, RolloutConfig) else 0
    tokens = lengths.capped(workload.length, generated)
    rows = config.rows_to_train(math.ceil(lengths.rows(file_tokens) * (1 - held_out_fraction(config))))
    completions_per_row = max(workload.sampled // config.batch_size, 1)
    longest = math.ceil(max(map(max, lengths.sample))) + generated
    return replace(
        workload,
        tokens=round(rows * completions_per_row * fmean(tokens)),
        length=min(workload.length, longest),
        # Rows past the sample may be longer, and it is the longest that must fit in memory.
        row_tokens=math.ceil(max(tokens)) if lengths.is_complete else workload.row_tokens,
    )


def _peak_memory(footprint: MemoryFootprint, zero: int, checkpoint_bytes: int) -> float:
    """One worker's peak. On CPU, a checkpoint's copy is in the same memory, and is written during the next steps."""
    saving = 0 if footprint.gpu_bytes else 2 * checkpoint_bytes / footprint.workers
    return footprint.overhead + footprint.peak(zero) + saving


def _memory_warnings(memory: dict[int, int], zero: int, hardware: Hardware) -> list[str]:
    if memory[zero] <= hardware.memory:
        return []
    fitting = [other for other in ZERO_STAGES if memory[other] <= hardware.memory]
    if fitting:
        advice = f"It would under `resources.zero: {fitting[0]}`."
    else:
        advice = OUT_OF_MEMORY_ADVICE.partition(" The run")[0]
    return [
        f"It won't fit: each worker needs about {memory[zero] / 1e9:.3g} GB under ZeRO {zero}, "
        f"and has {hardware.memory / 1e9:.3g} GB ({hardware.name}). {advice}"
    ]


def _cpu_precision() -> str:
    with suppress(OSError):
        return "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return "fp32"
