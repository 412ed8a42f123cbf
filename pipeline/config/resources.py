"""Where and how a stage runs. None of it is in a fingerprint: it changes speed and rounding alone."""

from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, TypeAdapter, field_validator, model_validator

from pipeline.config.values import BaseConfig, Count, Duration, NonNegativeInt, Text
from pipeline.core.errors import suggest
from pipeline.core.hardware import GPUS, gpu_named


class Elastic(BaseConfig):
    min: Count = 1
    max: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"`min` is {self.min}, which is more than `max`")
        return self


def _count_or_range(raw: Any) -> Any:
    """Or else a mistake would be reported once for each of the two."""
    return Elastic.model_validate(raw) if isinstance(raw, dict | Elastic) else TypeAdapter(Count).validate_python(raw)


class Resources(BaseConfig):
    workers: Annotated[int | Elastic, BeforeValidator(_count_or_range)] | None = None
    """Training processes, or `{min, max}` to take what there is room for. By default one a GPU, or two on CPU."""
    device: Literal["cpu", "gpu"] | None = None
    """By default GPUs, if Ray has any."""
    gpu: Text | None = None
    """Which kind, such as `H100`, for the estimates of `baton plan`. It implies `device: gpu`."""
    cpus_per_worker: Count | None = None
    """By default an equal share of the cores."""
    engine: Literal["deepspeed", "torch"] | None = None
    """By default DeepSpeed, where it is installed. Plain torch runs on one worker."""
    zero: Literal[1, 2, 3] | None = None
    """The ZeRO stage. By default the lowest whose state fits."""
    precision: Literal["bf16", "fp32"] | None = None
    """By default bf16, where the hardware has it."""
    micro_batch: Count | None = None
    """Rows in one pass on one worker. By default from the model's size and the memory."""
    compile: bool | None = None
    """Compile the blocks, in pretraining under ZeRO 1 or 2. By default if the run is long and a compiler exists."""
    activation_checkpointing: bool = False
    """Compute activations again in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in host memory."""
    deterministic: bool = False
    """Use only GPU kernels that repeat bit for bit."""
    max_restarts: NonNegativeInt = 3
    """How often dead workers are replaced with no new checkpoint in between."""
    timeout: Duration = "10min"
    """How long a worker waits for the others in a collective."""
    wait_for_nodes: Duration | None = None
    """How long to wait for room. By default 30min, and a cluster that has too little and no autoscaler is refused."""

    @field_validator("gpu")
    @classmethod
    def _known(cls, name: str) -> str:
        if not gpu_named(name):
            raise ValueError(f"Baton has no figures for `{name}`. {suggest(name, GPUS)}")
        return name

    @property
    def on_gpus(self) -> bool | None:
        """None where that depends on the machine."""
        return self.device == "gpu" if self.device else True if self.gpu else None

    @property
    def worker_range(self) -> tuple[int, int] | None:
        if not self.on_deepspeed:
            return 1, 1
        if isinstance(self.workers, Elastic):
            return self.workers.min, self.workers.max
        return (self.workers, self.workers) if self.workers else None

    @property
    def on_deepspeed(self) -> bool:
        return self.engine == "deepspeed" if self.engine else find_spec("deepspeed") is not None
