"""What `auto` chooses. A checkpoint records it, as the bits of the next step depend on it."""

import torch
from transformers import PreTrainedConfig

from pipeline.errors import UsageError
from pipeline.models.compiling import can_compile
from pipeline.recipe.resources import Resources
from pipeline.store.records import Record
from pipeline.world import World

# What activations may take on CPU, and what is kept of them for each token, layer and unit of width.
_CPU_ACTIVATION_BYTES = 2**30
_ACTIVATIONS_PER_WIDTH = 32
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

    def following(self, earlier: "Setup", resources: Resources) -> "Setup":
        """On the same layout, repeat the earlier choices. On another, keep the precision if it can be had."""
        same = (self.engine, self.workers, self.device) == (earlier.engine, earlier.workers, earlier.device)
        repeated = ["zero", "precision", "micro_batch"] if same else ["precision"] * (earlier.precision == "fp32")
        changes = {key: getattr(earlier, key) for key in repeated if getattr(resources, key) is None}
        if same and resources.compile is None and changes.get("zero", self.zero) == earlier.zero:
            changes["compile"] = earlier.compile and can_compile(self.device)
        if same and resources.cpus_per_worker is None:
            changes["threads"] = earlier.threads
        return self.model_copy(update=changes)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def automatic_precision(resources: Resources, device: torch.device) -> str:
    return resources.precision or ("bf16" if has_bf16(device) else "fp32")


def activation_bytes(config: PreTrainedConfig, row_tokens: int, precision: str, checkpointing: bool) -> int:
    """Roughly, for one row."""
    layers = config.num_hidden_layers
    kept = layers + _ACTIVATIONS_PER_WIDTH if checkpointing else layers * _ACTIVATIONS_PER_WIDTH
    return row_tokens * config.hidden_size * kept * (2 if precision == "bf16" else 4)


def choose_setup(
    resources: Resources, world: World, config: PreTrainedConfig, parameters: int, row_tokens: int
) -> Setup:
    """From totals, never from what is free just now, so that the same machine always chooses the same."""
    precision = automatic_precision(resources, world.device)
    on_gpu = world.device.type == "cuda"
    memory = torch.cuda.get_device_properties(world.device).total_memory if on_gpu else None

    def state_bytes(zero: int) -> float:
        each = 2 if precision == "bf16" else 4
        weights, gradients = each / (world.size if zero == 3 else 1), each / (world.size if zero > 1 else 1)
        return parameters * (weights + gradients + (0 if resources.offload_optimizer else 16 / world.size))

    zero = resources.zero or next((zero for zero in (1, 2) if not memory or state_bytes(zero) < memory / 3), 3)
    room = (memory - state_bytes(zero)) / 3 if memory else _CPU_ACTIVATION_BYTES
    fitting = int(room // activation_bytes(config, row_tokens, precision, resources.activation_checkpointing))
    return Setup(
        engine="deepspeed" if resources.on_deepspeed else "torch",
        workers=world.size,
        device=world.device.type,
        zero=zero,
        precision=precision,
        micro_batch=resources.micro_batch or max(1, fitting),
        threads=torch.get_num_threads(),
    )


def worth_compiling(steady_flops: int, setup: Setup, resources: Resources) -> bool:
    """Only work of a steady shape is compiled. For others, the kernels would depend on which shape came first, and so
    differ after a resume. ZeRO 3 gathers weights in hooks, which would break every block into pieces."""
    if not steady_flops or (setup.engine, setup.zero) == ("deepspeed", 3):
        return False
    if resources.compile is not None:
        if resources.compile and not can_compile(setup.device):
            raise UsageError("`resources.compile` needs a C++ compiler, and on GPUs Triton. Install one, or unset it.")
        return resources.compile
    units = setup.workers * (setup.threads if setup.device == "cpu" else 1)
    return steady_flops / units >= _FLOPS_TO_REPAY_COMPILING[setup.device] and can_compile(setup.device)
