"""Throughput, MFU and GPU memory."""

import time
from collections.abc import Callable

import torch

from pipeline.core.devices import peak_bytes
from pipeline.core.distributed import ProcessGroup
from pipeline.core.hardware import find_gpu
from pipeline.store.manifest import Metrics

# Metrics that count a step's work, and so have a rate.
_COUNTERS = ("tokens", "examples", "episodes")
# These steps include allocation and compilation, so later rates leave them out.
WARMUP_STEPS = 2


class Throughput:
    """Measures the global throughput by the wall clock, averaged from the third step on."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._since = clock()
        self._steps = 0
        self._totals: Metrics = {}

    def update(self, metrics: Metrics) -> Metrics:
        """Count a finished step's work, and return the `*_per_second` rates."""
        self._steps += 1
        self._totals = {key: self._totals.get(key, 0) + metrics[key] for key in _COUNTERS if key in metrics}
        rates = {f"{key}_per_second": total / (self._clock() - self._since) for key, total in self._totals.items()}
        if self._steps <= WARMUP_STEPS:
            self._since = self._clock()
            self._totals = {}
        return rates


def mfu(flops_per_second: float, gpu: str, count: int) -> Metrics:
    """Model FLOPs utilisation of `count` GPUs. Empty if the GPU's peak FLOP/s is unknown."""
    known = find_gpu(gpu)
    if not known:
        return {}
    return {"mfu": flops_per_second / (known.teraflops * 1e12 * count)}


def gpu_metrics(pg: ProcessGroup, flops_per_second: float) -> Metrics:
    """MFU and this rank's peak allocated GPU memory in this stage. Empty on CPU."""
    if pg.device.type != "cuda":
        return {}
    utilisation = mfu(flops_per_second, torch.cuda.get_device_name(pg.device), pg.size) if flops_per_second else {}
    return utilisation | {"gpu_bytes": peak_bytes(pg.device)}
