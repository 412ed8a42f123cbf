"""What `baton plan` says of a stage's layout: why it is chosen or, if none fits, what would help."""

from dataclasses import replace

from pipeline.config.resources import Resources
from pipeline.models.memory import MemoryFootprint, TrainingLayout
from pipeline.planning.rollout_estimates import rollout_weight_bytes
from pipeline.training.ladder import Ladder

_GPU_COUNTS = (2, 4, *range(8, 64, 8), 64, 96, 128, 192, 256, 512, 1024)


def describe_choice(ladder: Ladder, layout: TrainingLayout) -> str:
    footprint = ladder.footprint
    rows = int(footprint.micro_batch_rows(layout))
    micro_batches = f"micro-batches of {rows:,} x {footprint.workload.row_tokens:,} tokens"
    sentences = [f"{layout}, {micro_batches}.", _reason(ladder, layout)]
    if not footprint.hardware.is_gpu:
        return " ".join(sentences)
    if not ladder.has_room_for(layout):
        sentences.append("It leaves little to spare. If memory runs out, the stage tries a layout that needs less.")
    if layout.offload_optimizer:
        sentences.append(f"The hosts must have about {_gigabytes(footprint.offloaded)} of memory free, in all.")
        count = _gpus_without_offloading(ladder)
        if count:
            sentences.append(f"On {count} of these GPUs it would not have to offload.")
    if footprint.workload.sampled:
        sentences.append(f"A worker samples {ladder.decode_batch(layout)} full-length completions at once.")
    return " ".join(sentences)


def _reason(ladder: Ladder, layout: TrainingLayout) -> str:
    hardware = ladder.footprint.hardware
    plain = ladder.plain
    if layout == plain:
        return "The recipe's settings fit as they are." if ladder.settings else "Nothing slower is needed to fit."
    if ladder.has_room_for(plain):
        return f"This is the fastest that fits. {plain} alone would fit too, with less room for rows."
    return (
        f"This is the fastest that fits. {plain} alone would need {_gigabytes(ladder.needs(plain))}, "
        f"where a GPU has {_gigabytes(hardware.memory)} and must keep some free."
    )


def describe_shortfall(ladder: Ladder, layout: TrainingLayout, needed: float) -> str:
    footprint = ladder.footprint
    hardware = footprint.hardware
    if hardware.is_gpu and footprint.dims.parameters * footprint.value_bytes > hardware.memory:
        if footprint.workload.sampled:
            return f"It won't fit. {describe_unsharded(footprint, 'Sampling')} So would a vLLM server, as `generator`."
        if footprint.workload.evaluated:
            return f"It won't fit. {describe_unsharded(footprint, 'Evaluation')}"
    sentences = [
        f"It won't fit: each worker needs about {_gigabytes(needed)} under {layout}, "
        f"and has {_gigabytes(hardware.memory)} ({hardware.name})."
    ]
    unconstrained = replace(ladder, resources=Resources()).fastest_that_fits()
    if unconstrained and unconstrained != layout:
        keys = " and ".join(f"`resources.{key}`" for key in ladder.settings)
        instead = f"It would under {unconstrained}"
        sentences.append(
            f"{instead}, which Baton chooses without {keys}." if keys and hardware.is_gpu else f"{instead}."
        )
    length = "`max_new_tokens`" if footprint.workload.sampled else "`max_length`"
    if not hardware.is_gpu:
        return " ".join([*sentences, f"Otherwise use GPUs or `lora`, or lower {length}."])
    sentences.append(_more_gpus(ladder) or _no_number_is_enough(ladder, length))
    if _would_fit_beside_rollout_workers(ladder):
        sentences.append("Sampling needs a whole copy of the model, which `resources.rollout_workers` moves to others.")
    return " ".join(sentences)


def describe_unsharded(footprint: MemoryFootprint, activity: str) -> str:
    """For a model that is larger than a GPU."""
    hardware = footprint.hardware
    return (
        f"{activity} needs the whole model, {_gigabytes(footprint.dims.parameters * footprint.value_bytes)}, on each "
        f"worker, which has {_gigabytes(hardware.memory)} ({hardware.name}). Larger GPUs would help, not more."
    )


def _more_gpus(ladder: Ladder) -> str | None:
    found = _on_more_gpus(ladder)
    if not found:
        return None
    count, layout = found
    text = f"As it is, it would fit on {count} of these GPUs"
    if not ladder.footprint.on_deepspeed:
        text += " under DeepSpeed"
    if layout.offload_optimizer:
        text += f" with {_gigabytes(ladder.footprint.offloaded)} offloaded to their hosts"
        without = _gpus_without_offloading(ladder)
        if without:
            text += f", or on {without} without that"
    return f"{text}."


def _no_number_is_enough(ladder: Ladder, length_key: str) -> str:
    can_split = ladder.packs and ladder.footprint.dims.has_plain_attention
    reason = "" if can_split else ", and this model's rows cannot be split"
    return f"No number of these GPUs is enough for it as it is{reason}. Use larger ones, or lower {length_key}."


def _would_fit_beside_rollout_workers(ladder: Ladder) -> bool:
    footprint = ladder.footprint
    rollout_worker = footprint.overhead + rollout_weight_bytes(footprint) + footprint.least_generation()
    if not footprint.workload.sampled or rollout_worker > footprint.hardware.memory:
        return False
    return replace(ladder, footprint=footprint.beside_rollout_workers()).fastest_that_fits() is not None


def _gpus_without_offloading(ladder: Ladder) -> int | None:
    """None if it is the recipe that asks for offloading."""
    if "offload_optimizer" in ladder.settings:
        return None
    found = _on_more_gpus(replace(ladder, resources=ladder.resources.model_copy(update={"offload_optimizer": False})))
    return found[0] if found else None


def _on_more_gpus(ladder: Ladder) -> tuple[int, TrainingLayout] | None:
    """The least number that fits, and its layout. It is a power of two or fills whole nodes, and needs DeepSpeed."""
    hardware = ladder.footprint.hardware
    for count in _GPU_COUNTS:
        if count > hardware.workers and count == ladder.resources.in_whole_groups(count):
            footprint = replace(ladder.footprint, hardware=replace(hardware, workers=count), on_deepspeed=True)
            layout = replace(ladder, footprint=footprint).fastest_that_fits()
            if layout:
                return count, layout
    return None


def _gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.0f} GB" if nbytes >= 1e10 else f"{nbytes / 1e9:.2g} GB"
