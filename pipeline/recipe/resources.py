"""Where and how a stage runs. None of it is in a fingerprint: it changes speed and rounding alone."""

from importlib.util import find_spec
from typing import Literal

from pipeline.recipe.values import Count, Duration, Settings, Whole


class Resources(Settings):
    workers: Count | None = None
    """Training processes. By default one for each GPU, or two on CPU."""
    device: Literal["cpu", "gpu"] | None = None
    """By default GPUs, if Ray has any."""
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
    max_restarts: Whole = 3
    """How often dead workers are replaced with no new checkpoint in between."""
    timeout: Duration = "10min"
    """How long a worker waits for the others in a collective."""

    @property
    def on_deepspeed(self) -> bool:
        return self.engine == "deepspeed" if self.engine else find_spec("deepspeed") is not None
