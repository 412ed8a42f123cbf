"""Estimates of a training stage's tokens, FLOPs, time and memory."""

import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from pipeline.config.recipe import StageSpec
from pipeline.config.resources import Resources
from pipeline.config.rollouts import RolloutConfig
from pipeline.config.shapes import Dimensions, Workload
from pipeline.config.stage import ChatDataConfig, TrainingConfig, held_out_fraction
from pipeline.core.errors import UsageError
from pipeline.core.hardware import Hardware, local_gpus
from pipeline.io.files import by_source
from pipeline.models.memory import MemoryFootprint
from pipeline.models.sizes import StageModels
from pipeline.planning.estimates import Estimate, EstimateContext, tokens_in
from pipeline.planning.layouts import describe_choice, describe_shortfall, describe_unsharded
from pipeline.planning.lengths import BYTES_PER_TOKEN, RowSizes, measure_rows, read_sizes
from pipeline.planning.rollout_estimates import estimate_rollout_workers, rollout_weight_bytes
from pipeline.training.ladder import ZERO_STAGES, Ladder
from pipeline.training.workloads import stage_models, stage_workload, trainers_footprint

_CACHED_STAGE_ROWS = 5000  # Of each source. Its estimate decides nothing, so it is not worth reading more.
_UNKNOWN_ROWS = "Its rows come from a `sample` or `rank` stage, so this assumes that they reach `max_length`."


def planned_hardware(resources: Resources) -> Hardware:
    """This machine's hardware, unless the recipe asks for GPUs that it lacks. The default GPU is an H100."""
    gpus = [] if resources.on_gpus is False else local_gpus()
    on_cpu = not gpus and not resources.on_gpus
    workers = 2 if on_cpu else max(len(gpus) - resources.rollout_workers, 1)
    if resources.worker_range:
        workers = resources.worker_range[1]
    workers = resources.in_whole_groups(workers) or resources.sequence_parallel or 1
    if on_cpu:
        return Hardware.cpus(workers, resources.precision or _cpu_precision())
    precision = resources.precision or "bf16"
    if resources.gpu or not gpus:
        return Hardware.gpus(resources.gpu or "H100", workers, precision)
    return Hardware.gpus(gpus[0].name, workers, precision, gpus[0].memory_bytes)


def estimate_training(stage: StageSpec, dimensions: Dimensions, context: EstimateContext) -> Estimate:
    """The stage's config must have a value for each setting that depends on the model's size."""
    config = stage.config
    assert isinstance(config, TrainingConfig)
    workload = stage_workload(config, dimensions.context, context.data_tokens, stage.evaluates_in_training)
    workload = _with_measured_rows(workload, config, dimensions, context)
    shapes = {role: output.shape for role, output in context.inputs.items()}
    adds_turn_tokens = (config.layout == "chat" or config.product == "reward") and not context.shape.has_chat_template
    models = stage_models(config, workload, dimensions, shapes, adapts_embeddings=adds_turn_tokens)

    resources = stage.resources
    hardware = planned_hardware(resources)
    whole = MemoryFootprint(models, workload, hardware, resources.on_deepspeed)
    footprint = trainers_footprint(whole, config, resources)
    ladder = Ladder(footprint, resources, packs=dimensions.packs)
    layout = ladder.choose()

    checkpoint_bytes = _checkpoint_bytes(models)
    # On CPU, a checkpoint's copy is in the same memory, and is written during the next steps.
    saving = 0 if hardware.is_gpu else 2 * checkpoint_bytes / hardware.workers
    peaks = {zero: footprint.expected_peak(ladder.under_zero(layout, zero)) for zero in ZERO_STAGES}
    needed = ladder.needs(layout) + saving
    fits = needed <= hardware.memory
    verdict = describe_choice(ladder, layout) if fits else describe_shortfall(ladder, layout, needed)
    if _has_stored_rows(config):
        verdict = f"{_UNKNOWN_ROWS} {verdict}"
    warnings = [] if fits else [verdict]
    if fits and stage.evaluations and dimensions.parameters * footprint.value_bytes > hardware.memory:
        warnings.append(f"Its evaluations won't fit. {describe_unsharded(footprint, 'Evaluation')}")

    flops = None
    seconds = None
    if workload.tokens is not None:
        flops = workload.tokens * models.flops_per_token(workload)
    if workload.tokens and hardware.has_known_speed:
        seconds = ladder.seconds(layout) * workload.tokens / workload.update_tokens
    # ZeRO 1 reduces the gradients once an update, and the later stages once a micro-batch.
    rows_per_reduction = footprint.rows_per_group(layout) if layout.zero == 1 else footprint.micro_batch_rows(layout)
    estimate = Estimate(
        tokens=workload.tokens,
        parameters=dimensions.parameters,
        flops=flops,
        seconds=seconds,
        hardware=hardware.name,
        workers=hardware.workers,
        zero=layout.zero,
        layout=asdict(layout),
        layout_reason=verdict if fits else None,
        memory_bytes={zero: int(footprint.overhead + peak + saving) for zero, peak in peaks.items()},
        checkpoint_bytes=checkpoint_bytes,
        warnings=warnings,
        tokens_per_reduction=round(rows_per_reduction * workload.row_tokens) // layout.sequence_parallel,
    )
    return _with_rollout_workers(estimate, stage, whole) if resources.rollout_workers else estimate


def _with_rollout_workers(trainers: Estimate, stage: StageSpec, footprint: MemoryFootprint) -> Estimate:
    """With a lag the two roles work at once. Without one they take turns."""
    config = stage.config
    assert isinstance(config, RolloutConfig)
    hardware = replace(footprint.hardware, workers=stage.resources.rollout_workers)
    rollouts = estimate_rollout_workers(config, replace(footprint, hardware=hardware))
    seconds = None
    if trainers.seconds and rollouts.seconds:
        seconds = max(trainers.seconds, rollouts.seconds) if config.lag else trainers.seconds + rollouts.seconds
    warnings = list(trainers.warnings)
    if rollouts.memory_bytes > hardware.memory:
        weights_fit = footprint.overhead + rollout_weight_bytes(footprint) < hardware.memory
        alternative = "lower `max_new_tokens`" if weights_fit else "a vLLM server as `generator`"
        warnings.append(
            f"It won't fit: each rollout worker needs about {rollouts.memory_bytes / 1e9:.3g} GB, and has "
            f"{hardware.memory / 1e9:.3g} GB ({hardware.name}). It holds the whole policy, so more of them would not "
            f"help. Use larger GPUs, or {alternative}."
        )
    return replace(
        trainers, seconds=seconds, trainer_seconds=trainers.seconds, rollout_workers=rollouts, warnings=warnings
    )


def _checkpoint_bytes(models: StageModels) -> int:
    """With LoRA, a checkpoint also holds the merged model."""
    return models.optimizer_bytes + (4 * models.policy.parameters if models.lora else 0)


def _with_measured_rows(
    workload: Workload, config: TrainingConfig, dimensions: Dimensions, context: EstimateContext
) -> Workload:
    """Use the rows' measured lengths. A rollout's completions still count as `max_new_tokens` long."""
    sources = _row_sizes(config, context)
    rows: float = sum(sizes.rows for sizes in sources)
    if not rows:
        return workload
    lengths = measure_rows(
        sources, _tokenizer_file(context), workload.length, workload.completion_tokens, dimensions.has_plain_attention
    )
    if context.artifact and any(sizes.rows == _CACHED_STAGE_ROWS for sizes in sources):
        read_bytes = sum(sum(sizes.sequence_bytes) for sizes in sources)
        rows *= max(BYTES_PER_TOKEN * (tokens_in(context.files) or 0) / max(read_bytes, 1), 1)
    trained_rows = config.rows_to_train(math.ceil(rows * (1 - held_out_fraction(config))))
    tokens = round(trained_rows * workload.group_size * lengths.mean_row)
    workload = replace(workload, tokens=tokens, mean_row_tokens=lengths.mean_row)
    has_tools = isinstance(config, RolloutConfig) and config.has_tools  # Their results may fill a row.
    if has_tools or _has_stored_rows(config):
        return workload
    return replace(workload, length=lengths.longest_sequence, row_tokens=lengths.longest_row)


def _row_sizes(config: TrainingConfig, context: EstimateContext) -> list[RowSizes]:
    """Of each source. There are none if the rows cannot be read, which the stage will report."""
    if context.source_mix:
        return [source.sizes for source in context.source_mix.sources.values()]
    if not (isinstance(config, ChatDataConfig) and config.layout):
        return []
    max_rows = _CACHED_STAGE_ROWS if context.artifact else None
    try:
        return [read_sizes(files, config.layout, config.row_options(), max_rows) for files in by_source(context.files)]
    except UsageError:
        return []


def _has_stored_rows(config: TrainingConfig) -> bool:
    return any(source.stored for source in config.sources())


def _tokenizer_file(context: EstimateContext) -> Path | None:
    if context.tokenizer:
        with suppress(UsageError):
            return context.tokenizer.folder(weights=False) / "tokenizer.json"
    return None


def _cpu_precision() -> str:
    with suppress(OSError):
        return "bf16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    return "fp32"
