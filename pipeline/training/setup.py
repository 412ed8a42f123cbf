"""What `auto` chooses. A checkpoint records it, as the bits of the next step depend on it."""

import torch

from pipeline.config.resources import Resources
from pipeline.config.stage import TrainingConfig
from pipeline.core.devices import has_bf16
from pipeline.core.errors import UsageError
from pipeline.models.kernels import can_compile
from pipeline.models.memory import MemoryFootprint
from pipeline.models.spec import ModelSpec
from pipeline.store.records import Record
from pipeline.training.context import StageContext

# Compiling takes up to a minute and saves about a quarter. This is some three minutes' work for a thread or a GPU.
_FLOPS_TO_REPAY_COMPILING = {"cpu": 1.5e13, "cuda": 5e16}


class Setup(Record):
    engine: str
    workers: int
    device: str
    zero: int
    precision: str
    micro_batch: int
    threads: int
    compile: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def resuming(self, earlier: "Setup", resources: Resources) -> "Setup":
        """On the same layout, repeat the earlier choices. On another, keep the precision if it can be had."""
        same = (self.engine, self.workers, self.device) == (earlier.engine, earlier.workers, earlier.device)
        repeated = ["zero", "precision", "micro_batch"] if same else ["precision"] * (earlier.precision == "fp32")
        changes = {key: getattr(earlier, key) for key in repeated if getattr(resources, key) is None}
        if same and resources.compile is None and changes.get("zero", self.zero) == earlier.zero:
            changes["compile"] = earlier.compile and can_compile(self.device)
        if same and resources.cpus_per_worker is None:
            changes["threads"] = earlier.threads
        return self.model_copy(update=changes)


def choose_setup(context: StageContext[TrainingConfig], spec: ModelSpec, max_tokens: int, static_flops: int) -> Setup:
    """From total memory, never from what is free just now, so that the same machine always chooses the same."""
    resources, pg, work = context.resources, context.pg, context.config.workload(max_tokens, None)
    precision = resources.precision or ("bf16" if has_bf16(pg.device) else "fp32")
    footprint = MemoryFootprint(
        parameters=spec.parameters,
        layers=spec.config.num_hidden_layers,
        width=spec.config.hidden_size,
        row_tokens=max_tokens,
        workers=pg.size,
        precision=precision,
        resources=resources,
        gpu_bytes=torch.cuda.get_device_properties(pg.device).total_memory if pg.device.type == "cuda" else None,
        adapted=spec.lora is not None,
        learners=work.trained,
        frozen=work.frozen,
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
    setup = setup.model_copy(update={"compile": worth_compiling(static_flops, setup, resources)})
    if context.checkpoint:
        return setup.resuming(Setup(**context.checkpoint.manifest.details["setup"]), resources)
    return setup


def worth_compiling(static_flops: int, setup: Setup, resources: Resources) -> bool:
    """Only work of a steady shape is compiled. For others, the kernels would depend on which shape came first, and so
    differ after a resume. ZeRO 3 gathers weights in hooks, which would break every block into pieces."""
    if not static_flops or (setup.engine, setup.zero) == ("deepspeed", 3):
        return False
    if resources.compile is not None:
        if resources.compile and not can_compile(setup.device):
            raise UsageError("`resources.compile` needs a C++ compiler, and on GPUs Triton. Install one, or unset it.")
        return resources.compile
    units = setup.workers * (setup.threads if setup.device == "cpu" else 1)
    return static_flops / units >= _FLOPS_TO_REPAY_COMPILING[setup.device] and can_compile(setup.device)
