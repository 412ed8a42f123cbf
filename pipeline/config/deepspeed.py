"""Checking `resources.deepspeed`, the settings that are passed on to DeepSpeed."""

from typing import Any

from pipeline.core.errors import suggest

_ZERO = "zero_optimization"

# They change only speed, memory, rounding and logs. DeepSpeed ignores a top-level key that it does not know.
_ALLOWED = {
    "": "communication_data_type comms_logger flops_profiler wall_clock_breakdown memory_breakdown steps_per_print",
    _ZERO: (
        "reduce_bucket_size allgather_bucket_size allgather_partitions overlap_comm contiguous_gradients "
        "reduce_scatter use_multi_rank_bucket_allreduce sub_group_size offload_param "
        "stage3_prefetch_bucket_size stage3_param_persistence_threshold stage3_model_persistence_threshold "
        "stage3_max_live_parameters stage3_max_reuse_distance zero_hpz_partition_size"
    ),
}
_REFUSED = {
    "it would change the scale of the loss or of its gradient": (
        "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps managed_gradient_accumulation "
        "prescale_gradients gradient_predivide_factor gradient_allreduce_op fp16 amp"
    ),
    "its state is not in a checkpoint, so a resume would not be exact": (
        "zenflow zero_quantized_weights zero_quantized_gradients zero_quantized_nontrainable_weights zeropp_loco_param "
        "mics_shard_size data_efficiency curriculum_learning progressive_layer_drop compression_training elasticity"
    ),
    "it reorders ZeRO's partitions, which Baton's optimizer and checkpoints rely on": "round_robin_gradients",
    "set the stage's `optimizer`, `lr` and `schedule` instead": "optimizer scheduler",
    "set the stage's `max_grad_norm` instead": "gradient_clipping",
    "set `resources.precision` instead": "bf16 torch_autocast",
    "set `resources.zero` instead": "stage",
    "set `resources.offload_optimizer` instead": "offload_optimizer",
    "set `resources.activation_checkpointing` instead": "activation_checkpointing",
}


def check_deepspeed(settings: dict[str, Any]) -> dict[str, Any]:
    zero = settings.get(_ZERO, {})
    if not isinstance(zero, dict):
        raise ValueError(f"`{_ZERO}` must be a mapping of settings")
    for section, keys in (("", settings.keys() - {_ZERO}), (_ZERO, zero.keys())):
        disallowed = keys - set(_ALLOWED[section].split())
        if disallowed:
            raise ValueError(_explain_refusal(min(disallowed, key=str), section))
    if settings.get("communication_data_type", "fp32") not in ("fp32", "bf16"):
        raise ValueError("`communication_data_type` must be fp32 or bf16: in fp16, gradients would need loss scaling")
    offload = zero.get("offload_param")
    if isinstance(offload, dict) and offload.get("device") == "nvme":
        raise ValueError("`offload_param` cannot use NVMe, since a checkpoint reads the weights from memory")
    return settings


def _explain_refusal(key: str, section: str) -> str:
    for reason, refused in _REFUSED.items():
        if key in refused.split():
            return f"`{key}` cannot be passed to DeepSpeed: {reason}"
    known = _ALLOWED[section].split()
    if not section:
        if key in _ALLOWED[_ZERO].split():
            return f"`{key}` belongs under `{_ZERO}`"
        known.append(_ZERO)
    return f"`{key}` is not a setting that Baton passes to DeepSpeed. {suggest(str(key), known)}"
