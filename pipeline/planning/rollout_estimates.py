"""Estimates for a stage's rollout workers, each of which holds the whole policy, any reward model and a KV cache."""

import math

from pipeline.config.rollouts import RolloutConfig
from pipeline.models.memory import MAX_VERSIONS_SHARE, MemoryFootprint
from pipeline.planning.estimates import RolloutEstimate
from pipeline.training.speed import sampling_seconds


def rollout_weight_bytes(footprint: MemoryFootprint) -> int:
    models = footprint.models
    held = models.policy, *models.reward_models, *models.classifiers
    return sum(dims.parameters for dims in held) * footprint.value_bytes


def estimate_rollout_workers(config: RolloutConfig, footprint: MemoryFootprint) -> RolloutEstimate:
    """`footprint` has the stage's whole workload, and the rollout workers as its hardware."""
    models = footprint.models
    workload = footprint.workload
    hardware = footprint.hardware
    versions = (config.lag + 1) * models.trained_in(models.policy) * footprint.value_bytes
    versions_on_host = hardware.is_gpu and versions > MAX_VERSIONS_SHARE * hardware.memory
    held = rollout_weight_bytes(footprint) + (0 if versions_on_host else versions)
    at_once = footprint.decode_batch(held)

    seconds = None
    if workload.tokens and hardware.has_known_speed:
        steps = workload.tokens / workload.update_tokens * workload.rows / workload.sampled
        scoring_flops = workload.tokens * models.reward_flops(workload.length)
        scoring = scoring_flops / (hardware.workers * hardware.flops * workload.utilisation)
        seconds = steps * sampling_seconds(footprint, at_once) + scoring
    return RolloutEstimate(
        workers=hardware.workers,
        memory_bytes=math.ceil(footprint.overhead + held + footprint.least_generation()),
        host_bytes=math.ceil(versions) if versions_on_host else 0,
        decode_batch=at_once,
        seconds=seconds,
    )
