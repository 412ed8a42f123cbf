"""How much of a GPU the training uses."""

import torch
from transformers import PreTrainedConfig

from pipeline.store.manifest import Metrics
from pipeline.world import World

# Dense bf16 TFLOP/s, as NVIDIA states them. The first whose name is in the device's counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


def flops_per_token(config: PreTrainedConfig, parameters: int, length: int) -> int:
    """Forward and backward, as the PaLM paper counts them."""
    return 6 * parameters + 12 * config.num_hidden_layers * config.hidden_size * length


def mfu(flops_per_second: float, gpu: str, count: int) -> Metrics:
    """Nothing for a GPU whose peak is not known."""
    peak = next((peak for name, peak in _PEAKS.items() if name in gpu), None)
    return {"mfu": flops_per_second / (peak * 1e12 * count)} if peak else {}


def gpu_metrics(world: World, flops_per_second: float) -> Metrics:
    """Nothing on CPU. Memory is this rank's peak."""
    if world.device.type != "cuda":
        return {}
    used = mfu(flops_per_second, torch.cuda.get_device_name(world.device), world.size) if flops_per_second else {}
    return used | {"gpu_bytes": torch.cuda.max_memory_allocated(world.device)}
