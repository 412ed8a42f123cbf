"""Estimates of how long training and sampling take. They rank the layouts, and give `baton plan` its times."""

import math

from pipeline.models.memory import MemoryFootprint, TrainingLayout

_PASS_OVERHEAD_TOKENS = 256  # However small, a micro-batch reads every weight and adds to every gradient.
_EAGER_SLOWDOWN = 1.15  # ZeRO 3 rules out compiling the blocks.
_LINK_EFFICIENCY = 0.5  # NCCL reaches about 0.8 of NVLink's rate, but only with messages of gigabytes.
_OFFLOADED_PARAMETERS = 2e8  # How many a worker moves to the host, updates and moves back, each second.
_SAMPLING_SLOWDOWN = 2  # Against reading the weights and the KV cache at the memory's full bandwidth.


def update_seconds(footprint: MemoryFootprint, layout: TrainingLayout) -> float:
    """The time of one optimizer step of each trained model, with the scoring of its rows but without their sampling."""
    workload = footprint.workload
    hardware = footprint.hardware
    # If there are fewer rows than groups of workers, some groups are idle.
    tokens = workload.update_tokens / min(hardware.workers, workload.separate_rows * layout.sequence_parallel)
    micro_batch_tokens = footprint.micro_batch_rows(layout) * workload.row_tokens / layout.sequence_parallel
    micro_batches = math.ceil(tokens / micro_batch_tokens)

    flops_per_token = footprint.models.flops_per_token(workload) * _recomputation(footprint, layout)
    if not hardware.is_gpu:
        return tokens * flops_per_token / (hardware.flops * workload.utilisation)
    flops = (tokens + (micro_batches - 1) * _PASS_OVERHEAD_TOKENS) * flops_per_token
    seconds = flops / (hardware.flops * workload.utilisation)
    if layout.zero == 3 and not footprint.dims.experts_per_token:
        seconds *= _EAGER_SLOWDOWN
    seconds += _zero_seconds(footprint, layout.zero, micro_batches)
    seconds += _all_to_all_seconds(footprint, layout, tokens)
    if layout.offload_optimizer:
        seconds += footprint.models.trained / hardware.workers / _OFFLOADED_PARAMETERS
    return seconds


def sampling_seconds(footprint: MemoryFootprint, decode_batch: int) -> float:
    """The time in which a worker samples its share of a step's completions, of full length, `decode_batch` at once."""
    dims = footprint.dims
    workload = footprint.workload
    rows = footprint.sampled_per_worker
    mean_length = (workload.mean_row_tokens or workload.length) - workload.completion_tokens / 2
    cached_tokens = sum(min(window or mean_length, mean_length) for window in dims.windows)
    values_per_step = math.ceil(rows / decode_batch) * dims.parameters + rows * cached_tokens * 2 * dims.kv_width
    bytes_per_step = values_per_step * footprint.kv_bytes + rows * 2 * dims.state_bytes  # States are read and written.
    return _SAMPLING_SLOWDOWN * workload.completion_tokens * bytes_per_step / footprint.hardware.bandwidth


def _recomputation(footprint: MemoryFootprint, layout: TrainingLayout) -> float:
    """The FLOPs of training under this layout, relative to those of one forward and one backward pass."""
    dims = footprint.dims
    forward_passes = 3.0 + layout.activation_checkpointing
    if layout.mlp_tiles > 1:
        mlp_flops = 2 * (3 if dims.has_gated_mlp else 2) * dims.layers * dims.width * dims.mlp_width
        forward_passes += mlp_flops / dims.forward_flops(footprint.workload.length)
    return forward_passes / 3


def _zero_seconds(footprint: MemoryFootprint, zero: int, micro_batches: int) -> float:
    """ZeRO 1 reduces the gradients once an update, and the later stages once a micro-batch."""
    workers = footprint.hardware.workers
    models = footprint.models
    if zero == 3:  # The weights are gathered for each pass, whether they are trained or not.
        values = micro_batches * (2 * models.trained + 2 * models.learner_parameters + models.frozen_parameters)
    else:
        values = (micro_batches if zero == 2 else 1) * 2 * models.trained + models.trained
    sent = values * footprint.value_bytes * (workers - 1) / workers
    return sent / (_LINK_EFFICIENCY * footprint.hardware.ring_bandwidth)


def _all_to_all_seconds(footprint: MemoryFootprint, layout: TrainingLayout, tokens: float) -> float:
    """Each pass through a layer exchanges its queries, keys, values and outputs."""
    group = layout.sequence_parallel
    learners = footprint.models.learners
    values = sum(2 * dims.layers * (dims.query_width + dims.split_kv_width(group)) for dims in learners)
    passes = 2 + layout.activation_checkpointing
    sent = tokens * passes * values * footprint.value_bytes * (group - 1) / group
    return sent / (_LINK_EFFICIENCY * footprint.hardware.all_to_all_bandwidth(group))
