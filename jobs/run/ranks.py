"""A worker's first moments: from the rank that a launcher gives it to a process group. Only then is torch imported."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from pipeline.training.rollout_workers import RolloutWorkers

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from pipeline.core.distributed import ProcessGroup

_LONGEST_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class TcpRendezvous:
    host: str
    port: int
    listener: int | None = None  # On rank 0, the descriptor of the socket that listens there.


@dataclass(frozen=True)
class Rank:
    """One worker's place among those of its role. The ranks of a node are consecutive."""

    index: int
    size: int
    local_index: int
    gpu: int | None  # The index of its own among the GPUs that it can see.
    cpus: int
    host: str
    rendezvous: TcpRendezvous | str  # Or the path of a new file, if all the ranks are on one machine.
    services: Mapping[str, RolloutWorkers] = field(default_factory=dict)  # The launch's, by role.


def prepare_process(shares_cores: bool) -> None:
    """Set what torch reads as it is imported."""
    with suppress(OSError, RuntimeError):  # The home folder may be missing or read-only.
        # Compiled kernels are cached where a restart does not remove them.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / "inductor"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))
    if shares_cores:  # An idle thread would spin on a core that another process needs.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Imports make a million objects that live for good, which the garbage collector would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def take_device(gpu: int | None) -> "torch.device":
    """Make this GPU the current one, or use the CPU."""
    import torch

    if gpu is None:
        return torch.device("cpu")
    # Deterministic cuBLAS needs this. It is read once, so it cannot wait for the stage that asks for that.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = torch.device("cuda", gpu)
    torch.cuda.set_device(device)
    return device


def join_process_group(rank: Rank, timeout_seconds: float) -> "ProcessGroup":
    """Connect to the other ranks, over NCCL on GPUs and otherwise over gloo."""
    import torch
    import torch.distributed as dist

    from pipeline.core.distributed import ProcessGroup

    device = take_device(rank.gpu)
    torch.set_num_threads(rank.cpus)
    os.environ.update(
        RANK=str(rank.index),
        WORLD_SIZE=str(rank.size),
        LOCAL_RANK=str(rank.local_index if rank.gpu is None else rank.gpu),  # DeepSpeed takes it for the GPU's index.
        DS_ACCELERATOR=device.type,
    )
    _set_gloo_interface(rank.host)

    dist.init_process_group(
        "gloo" if rank.gpu is None else "nccl",
        store=_rendezvous_store(rank),
        rank=rank.index,
        world_size=rank.size,
        timeout=timedelta(seconds=timeout_seconds),
    )
    pg = ProcessGroup(rank.index, rank.size, device)
    pg.all_reduce(torch.zeros(1, device=device)).item()  # NCCL connects at its first collective.
    return pg


def lift_collective_timeouts() -> None:
    """Leave it to the watchdog and the health checks to find a hang.

    While one rank waits out an outage of the store, the others wait for it in a collective, for however long that is.
    """
    import torch.distributed as dist

    assert dist.group.WORLD
    dist.group.WORLD.set_timeout(_LONGEST_TIMEOUT)
    # Later groups, such as the checkpoints' and DeepSpeed's, take these defaults and not the first group's timeout.
    dist.distributed_c10d.default_pg_timeout = _LONGEST_TIMEOUT
    dist.distributed_c10d.default_pg_nccl_timeout = _LONGEST_TIMEOUT


def _set_gloo_interface(host: str) -> None:
    """gloo would resolve the hostname, which on many systems gives a loopback address."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _rendezvous_store(rank: Rank) -> "dist.Store":
    import torch.distributed as dist

    address = rank.rendezvous
    if isinstance(address, str):
        return dist.FileStore(address, rank.size)
    return dist.TCPStore(
        address.host, address.port, rank.size, is_master=rank.index == 0, master_listen_fd=address.listener
    )
