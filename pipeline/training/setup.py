"""Resolving the `auto` resource settings. A checkpoint records the result, since bit-exact resume depends on it."""

from dataclasses import replace

import torch

from pipeline.config.resources import Resources
from pipeline.config.stage import TrainingConfig
from pipeline.core.devices import has_bf16
from pipeline.core.errors import UsageError
from pipeline.models.compilation import can_compile
from pipeline.models.memory import MemoryFootprint
from pipeline.models.routing import balancing_coefficient
from pipeline.models.spec import ModelSpec
from pipeline.store.records import Record
from pipeline.training.context import StageContext

# Compiling takes up to a minute and saves about a quarter of the time, so it breaks even after about three minutes.
# These are the FLOPs that one CPU thread or one GPU does in that time.
_CPU_BREAK_EVEN_FLOPS, _GPU_BREAK_EVEN_FLOPS = 1.5e13, 5e16


class Setup(Record):
    """The engine, ZeRO stage, precision and micro-batch size that a stage trains with."""

    engine: str
    workers: int
    device: str
    zero: int
    precision: str
    micro_batch: int
    threads: int
    compile: bool = False
    out_of_memory_at: int | None = None  # The micro-batch size that was first tried, if it had to be lowered.
    estimated_bytes: int | None = None  # The expected peak of the GPU's tensors or, on CPU, of the process.

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def with_micro_batch(self, rows: int) -> "Setup":
        """The setup to go on with after running out of memory."""
        return self.model_copy(
            update={"micro_batch": rows, "out_of_memory_at": self.out_of_memory_at or self.micro_batch}
        )

    def resuming(self, earlier: "Setup", resources: Resources) -> "Setup":
        """Adapt this setup to the checkpoint's, leaving alone whatever the recipe sets explicitly.

        With the same engine, world size and device, the earlier choices are repeated. Otherwise only fp32 is kept.
        """
        same_layout = (self.engine, self.workers, self.device) == (earlier.engine, earlier.workers, earlier.device)
        if same_layout:
            repeated = ["zero", "precision", "micro_batch"]
        else:
            repeated = ["precision"] if earlier.precision == "fp32" else []
        changes = {key: getattr(earlier, key) for key in repeated if getattr(resources, key) is None}
        if same_layout and resources.compile is None and changes.get("zero", self.zero) == earlier.zero:
            changes["compile"] = earlier.compile and can_compile(self.device)
        if same_layout and earlier.out_of_memory_at and resources.micro_batch in (None, earlier.out_of_memory_at):
            changes |= {"micro_batch": earlier.micro_batch, "out_of_memory_at": earlier.out_of_memory_at}
        if same_layout and resources.cpus_per_worker is None:
            changes["threads"] = earlier.threads
        return self.model_copy(update=changes)


def choose_setup(context: StageContext[TrainingConfig], spec: ModelSpec, max_tokens: int, static_flops: int) -> Setup:
    """Choose a setup from the device's total memory, not its free memory, so that a machine always chooses the same."""
    resources, pg = context.resources, context.pg
    precision = resources.precision or ("bf16" if has_bf16(pg.device) else "fp32")
    workload = context.config.workload(min(max_tokens, spec.context), None)
    footprint = MemoryFootprint(
        dims=spec.dimensions,
        workload=replace(workload, length=min(workload.length, max_tokens), row_tokens=max_tokens),
        workers=pg.size,
        precision=precision,
        resources=resources,
        gpu_bytes=torch.cuda.get_device_properties(pg.device).total_memory if pg.device.type == "cuda" else None,
        adapted=spec.lora is not None,
    )
    setup = Setup(
        engine="deepspeed" if resources.on_deepspeed else "torch",
        workers=pg.size,
        device=pg.device.type,
        zero=footprint.zero,
        precision=precision,
        micro_batch=footprint.micro_batch(footprint.zero),
        threads=torch.get_num_threads(),
    )
    if balancing_coefficient(spec.config) is not None:  # Its experts' shapes depend on the data.
        static_flops = 0
    setup = setup.model_copy(update={"compile": worth_compiling(static_flops, setup, resources)})
    if context.checkpoint:
        setup = setup.resuming(Setup(**context.checkpoint.manifest.details["setup"]), resources)
    if context.max_micro_batch:
        setup = setup.with_micro_batch(context.max_micro_batch)
    chosen = resources.model_copy(update={"micro_batch": setup.micro_batch})
    peak = replace(footprint, resources=chosen, precision=setup.precision).peak(setup.zero)
    return setup.model_copy(update={"estimated_bytes": int(peak + (0 if footprint.gpu_bytes else footprint.overhead))})


def worth_compiling(static_flops: int, setup: Setup, resources: Resources) -> bool:
    """Decide whether to use `torch.compile`.

    Only static shapes are compiled. With dynamic ones the kernels would depend on which shape came first, and so
    differ after a resume. ZeRO 3 is never compiled: it gathers weights in hooks, which cause graph breaks in every
    block.
    """
    if not static_flops or (setup.engine, setup.zero) == ("deepspeed", 3):
        return False
    if resources.compile is not None:
        if resources.compile and not can_compile(setup.device):
            raise UsageError("`resources.compile` needs a C++ compiler, and on GPUs Triton. Install one, or unset it.")
        return resources.compile
    break_even = setup.threads * _CPU_BREAK_EVEN_FLOPS if setup.device == "cpu" else _GPU_BREAK_EVEN_FLOPS
    return static_flops / setup.workers >= break_even and can_compile(setup.device)
