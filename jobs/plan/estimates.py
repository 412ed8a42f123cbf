"""Estimates of each planned stage's tokens, FLOPs, time and memory, computed without loading a model."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil

from jobs.plan.fingerprints import with_corpus_sources
from jobs.plan.lengths import BYTES_PER_TOKEN, RowLengths, measure_rows
from jobs.plan.plan import Plan
from pipeline.config.corpus import first_steps, quotas
from pipeline.config.recipe import StageSpec
from pipeline.config.resources import Resources
from pipeline.config.rewards import RolloutConfig
from pipeline.config.shapes import Dimensions, Shape, Workload
from pipeline.config.stage import ChatDataConfig, TrainingConfig, held_out_fraction
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, UsageError
from pipeline.core.hardware import find_gpu, local_gpus
from pipeline.data.shard_files import tokens_by_source
from pipeline.data.sources import files_of
from pipeline.io.files import DataFile, by_source
from pipeline.models.memory import MemoryFootprint
from pipeline.store.folders import read_model_config
from pipeline.store.inputs import Input, Stored
from stages.pretrain.config import PretrainConfig

ZERO_STAGES = (1, 2, 3)

_COMPRESSION_RATIO = 2.5
_PLAIN_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".arrow")
_CORE_FLOPS = 2e11
_MANY_EPOCHS = 4  # Muennighoff et al., 2023.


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
    def of(cls, resources: Resources) -> "Hardware":
        """Use this machine's hardware, unless the recipe asks for GPUs that it lacks. The default GPU is an H100."""
        gpus = [] if resources.on_gpus is False else local_gpus()
        if not gpus and not resources.on_gpus:
            workers, cores = (resources.worker_range or (2, 2))[1], os.cpu_count() or 1
            memory, precision = psutil.virtual_memory().total / workers, resources.precision or _cpu_precision()
            return cls("CPU", False, workers, cores * _CORE_FLOPS, memory, precision)
        workers = (resources.worker_range or (1, len(gpus) or 1))[1]
        precision = resources.precision or "bf16"
        name = resources.gpu or (gpus[0].name if gpus else "H100")
        known = find_gpu(name)
        flops = workers * known.teraflops * 1e12 / (16 if precision == "fp32" else 1) if known else None
        memory = known.gigabytes * 1e9 if known and (resources.gpu or not gpus) else gpus[0].memory_bytes
        return cls(name, True, workers, flops, memory, precision)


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
    tokens_per_reduction: int | None = None  # On one worker, between two reductions of the gradients.
    epochs: dict[str, float] | None = None  # In pretraining: how many times each source is read.
    settings: dict[str, float] | None = None  # The values of those that may follow from the model's size.


def estimates(plan: Plan) -> dict[str, Estimate]:
    """Estimate every stage of the plan, by stage name."""
    shapes = {name: _shape_of(source) for name, source in plan.outside.items()}
    by_stage, tokenizers = {}, dict(plan.outside)  # For each name, the input that has its tokenizer, if one exists yet.
    file_sizes: dict[str, list[float]] = {}  # The tokens that each corpus is expected to keep of each source.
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
            sizes = [max(_tokens_in(own) or 0, 1) for own in by_source(files)]
            file_sizes[stage.name] = quotas(shape.tokens or 0, stage.weights() or sizes, sizes) if sizes else []
        elif dimensions := shape.dimensions:
            data_tokens = file_tokens or inputs.get("corpus", Shape()).tokens
            stage = replace(stage, config=(config := _resolved(stage.config, dimensions, data_tokens, inputs)))
            workload = replace(config.workload(dimensions.context, data_tokens), evaluated=stage.evaluates_in_training)
            if lengths := _measure(config, files, tokenizer):
                workload = _with_lengths(workload, config, lengths, file_tokens or 0, dimensions.context)
            by_stage[stage.name] = replace(_estimate_training(stage, dimensions, workload), settings=_shown(config))
            if isinstance(stage.config, PretrainConfig):
                epochs = _epochs(stage, workload, tokenizers, file_sizes)
                by_stage[stage.name] = _with_epochs(by_stage[stage.name], epochs)
        else:
            details = planned.artifact.manifest.details if planned.artifact else {}
            by_stage[stage.name] = Estimate(parameters=details.get("parameters"))
        shapes[stage.name] = shape
    return by_stage


def _resolved(
    config: TrainingConfig, dims: Dimensions, data_tokens: int | None, inputs: Mapping[str, Shape]
) -> TrainingConfig:
    """Fill in the settings that depend on the model's size."""
    if not isinstance(config, PretrainConfig):
        return config.model_copy(update={"lr": config.learning_rate(dims.parameters)})
    start = inputs.get("from", Shape()).config
    published = start is not None and "only_pretrained" not in start
    return config.resolved(dims, config.max_length or dims.context, data_tokens or 0, published)


def _shown(config: TrainingConfig) -> dict[str, float]:
    keys = ["lr", "batch_size"]
    keys += ["tokens", "warmup_steps", "weight_decay", "beta2"] if isinstance(config, PretrainConfig) else []
    return {key: value for key in keys if (value := getattr(config, key)) is not None}


def _epochs(
    stage: StageSpec,
    workload: Workload,
    made: Mapping[str, Input],
    file_sizes: Mapping[str, list[float]],
) -> dict[str, float]:
    """How many times the mixture reads each source. Until the corpus is tokenized, its files' sizes stand in."""
    config, corpus = stage.config, made.get(stage.inputs["corpus"])
    assert isinstance(config, PretrainConfig)
    sizes: Sequence[float]
    if isinstance(corpus, Stored) and corpus.product() == "tokens":
        sizes = tokens_by_source(corpus.snapshot)
    else:
        sizes = file_sizes.get(stage.inputs["corpus"], [])
    if not (workload.tokens and any(sizes) and (sources := with_corpus_sources(stage, made).corpus_sources)):
        return {}
    steps = math.ceil(workload.tokens / workload.rows / workload.length)
    phases = [(0, sizes), *first_steps(sources.phases(config.mixture), steps, config.lr_schedule(steps).last_undecayed)]
    shares = [0.0] * len(sizes)
    for (start, weights), (end, _) in pairwise([*phases, (steps, sizes)]):
        shares = [
            share + (end - start) / steps * weight / sum(weights)
            for share, weight in zip(shares, weights, strict=False)
        ]
    return {
        name: workload.tokens * share / size
        for name, share, size in zip(sources.names, shares, sizes, strict=False)
        if size
    }


def _with_epochs(estimate: Estimate, epochs: dict[str, float]) -> Estimate:
    warnings = [
        f"It reads `{name}` {count:.3g} times. Beyond about {_MANY_EPOCHS}, repeated text teaches little."
        for name, count in epochs.items()
        if count > _MANY_EPOCHS
    ]
    return replace(estimate, epochs=epochs or None, warnings=estimate.warnings + warnings)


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


def _estimate_training(stage: StageSpec, dims: Dimensions, workload: Workload) -> Estimate:
    config, resources = stage.config, stage.resources
    assert isinstance(config, TrainingConfig)
    hardware = Hardware.of(resources)
    gpu_bytes = hardware.memory if hardware.gpu else None
    adapted = config.adapter is not None
    footprint = MemoryFootprint(dims, workload, hardware.workers, hardware.precision, resources, gpu_bytes, adapted)
    checkpoint_bytes = int(footprint.trained) * workload.trained * (12 if config.optimizer == "adamw" else 8)
    if adapted:  # The checkpoint also holds the merged model.
        checkpoint_bytes += 4 * dims.parameters
    elif config.optimizer == "muon":  # The embeddings use AdamW, which has a second moment.
        checkpoint_bytes += 4 * dims.vocab_size * dims.width * workload.trained
    memory = {zero: int(_peak_memory(footprint, zero, checkpoint_bytes)) for zero in ZERO_STAGES}
    flops = workload.tokens and workload.tokens * workload.passes * dims.forward_flops(workload.length)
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
    seconds = flops / (hardware.flops * workload.utilisation) if flops and hardware.flops else None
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
        footprint.rows_per_reduction * workload.row_tokens,
    )


def _peak_memory(footprint: MemoryFootprint, zero: int, checkpoint_bytes: int) -> float:
    """One worker's peak. On CPU, a checkpoint's copy is in the same memory, and is written during the next steps."""
    saving = 0 if footprint.gpu_bytes else 2 * checkpoint_bytes / footprint.workers
    return footprint.overhead + footprint.peak(zero) + saving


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


def _cpu_precision() -> str:
    with suppress(OSError):
        return "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return "fp32"
