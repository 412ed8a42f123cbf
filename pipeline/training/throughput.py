"""Throughput, MFU and GPU memory."""

import time
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig

from pipeline.config.shapes import forward_flops
from pipeline.core.distributed import ProcessGroup
from pipeline.core.hardware import gpu_named
from pipeline.store.manifest import Metrics

# Metrics that count a step's work, and so have a rate.
_WORK = ("tokens", "examples", "episodes")
# Left out of the rates, as they pay for allocating and compiling.
_SLOW_STEPS = 2


class Throughput:
    """Work done by all ranks, by the wall clock, from the third step on."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._since = clock, clock()
        self._steps = 0
        self._done: Metrics = {}

    def after(self, metrics: Metrics) -> Metrics:
        self._steps += 1
        self._done = {key: self._done.get(key, 0) + metrics[key] for key in _WORK if key in metrics}
        rates = {f"{key}_per_second": done / (self._clock() - self._since) for key, done in self._done.items()}
        if self._steps <= _SLOW_STEPS:
            self._since, self._done = self._clock(), {}
        return rates


def flops_per_token(config: PreTrainedConfig, parameters: int, length: int) -> int:
    return 3 * forward_flops(parameters, config.num_hidden_layers, config.hidden_size, length)


def mfu(flops_per_second: float, gpu: str, count: int) -> Metrics:
    """Nothing for a GPU whose peak is not known."""
    known = gpu_named(gpu)
    return {"mfu": flops_per_second / (known.teraflops * 1e12 * count)} if known else {}


def gpu_metrics(pg: ProcessGroup, flops_per_second: float) -> Metrics:
    """Nothing on CPU. Memory is this rank's peak."""
    if pg.device.type != "cuda":
        return {}
    used = mfu(flops_per_second, torch.cuda.get_device_name(pg.device), pg.size) if flops_per_second else {}
    return used | {"gpu_bytes": torch.cuda.max_memory_allocated(pg.device)}
