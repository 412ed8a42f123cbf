"""Measuring the workers' interconnect and matmul throughput, for `baton doctor`."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pipeline.core.devices import has_bf16
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError
from pipeline.core.hardware import hardware_name

_REPEATS = 5


@dataclass(frozen=True)
class ProbeResult:
    hardware: str
    bytes_per_second: float | None  # The bus bandwidth. A lone worker has none.
    flops: float  # Of one worker.


def probe(pg: ProcessGroup) -> ProbeResult:
    """Check an all-reduce's result, and time it and a large matmul. Every rank must call this."""
    on_gpu = pg.device.type == "cuda"
    message = torch.full((2**26 if on_gpu else 2**22,), pg.rank + 1.0, device=pg.device)
    if not (pg.all_reduce(message) == pg.size * (pg.size + 1) / 2).all():
        raise BatonError("The sum over the workers is wrong.")
    # The bus bandwidth, as nccl-tests defines it: what each rank sends in a ring all-reduce.
    sent = 2 * (pg.size - 1) / pg.size * message.nbytes
    size = 8192 if on_gpu else 1024
    dtype = torch.bfloat16 if has_bf16(pg.device) else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=pg.device)
    return ProbeResult(
        hardware=hardware_name(torch.cuda.get_device_name(pg.device) if on_gpu else None),
        bytes_per_second=sent / _seconds(lambda: pg.all_reduce(message), pg) if pg.size > 1 else None,
        flops=2 * size**3 / _seconds(lambda: matrix @ matrix, pg),
    )


def _seconds(work: Callable[[], torch.Tensor], pg: ProcessGroup) -> float:
    """The slowest rank's best time."""
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        work().view(-1)[0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - began)
    return max(pg.all_gather(min(times)))
