"""Starting the workers with Ray Train, and joining them in a process group."""

import gc
import ipaddress
import os
import socket
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from jobs import ray_internals
from jobs.job import Job
from jobs.placement import Placement
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError, Stopped

if TYPE_CHECKING:
    from pipeline.core.distributed import ProcessGroup


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


class _OwnProcessGroup(BackendConfig):
    """Ray's torch backend would listen on every interface, and import torch in the driver and the controller."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


def run_on_workers(job: Job, stages: Sequence[StageSpec], placement: Placement, name: str) -> None:
    _fit(_stages_worker, {"job": job, "stages": stages}, placement, job.run.logs / "ray-train", name)


def try_all_reduce(placement: Placement, scratch: Path) -> None:
    try:
        _fit(_all_reduce_worker, {}, placement, scratch, "collective")
    except ray.train.TrainingFailedError as error:
        cause = causes_of(error)[0]
        raise BatonError(f"An all-reduce among {placement.workers} workers failed: {cause!s:.500}") from None


def causes_of(error: Exception) -> list[Exception]:
    return list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]


def _fit(
    worker: Callable[[dict[str, Any]], None], config: dict[str, Any], placement: Placement, storage: Path, name: str
) -> None:
    trainer = DataParallelTrainer(
        worker,
        train_loop_config=config | {"placement": placement},
        backend_config=_OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers, use_gpu=placement.gpu, resources_per_worker=placement.bundle
        ),
        # By default it would try for ever to start this many workers, whatever becomes of the nodes.
        run_config=ray.train.RunConfig(
            name=name, storage_path=str(storage), failure_config=ray.train.FailureConfig(controller_failure_limit=0)
        ),
    )
    ray_internals.skip_unused_callbacks(trainer)
    trainer.fit()


def _stages_worker(config: dict[str, Any]) -> None:
    # The imports make a million objects that live for good, which the garbage collector would walk again and again.
    gc.disable()
    _keep_compiled_kernels()
    pg = _init_process_group(config["placement"])
    from jobs.worker import keep_freed_memory, run_stages

    gc.freeze()
    gc.enable()
    keep_freed_memory()
    # Every rank stops at the same step. An error would have Ray kill rank 0 before it has reported that.
    with suppress(Stopped):
        run_stages(config["job"], config["stages"], pg)


def _all_reduce_worker(config: dict[str, Any]) -> None:
    import torch

    pg = _init_process_group(config["placement"])
    total = pg.all_reduce(torch.full((2**20,), pg.rank + 1.0, device=pg.device))
    if not (total == pg.size * (pg.size + 1) / 2).all():
        raise BatonError("The sum over the workers is wrong.")


def _keep_compiled_kernels() -> None:
    """Where a restart does not remove them. torch settles on a folder as it is imported."""
    with suppress(OSError, RuntimeError):  # There may be no home, or none to write to.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / "inductor"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))


def _init_process_group(placement: Placement) -> "ProcessGroup":
    import torch
    import torch.distributed as dist

    from pipeline.core.distributed import ProcessGroup

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    device = torch.device("cpu")
    if placement.gpu:
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    torch.set_num_threads(placement.cpus)
    # DeepSpeed takes LOCAL_RANK for the index of the GPU.
    local_rank = device.index if placement.gpu else context.get_local_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank), DS_ACCELERATOR=device.type)

    # gloo would go by the host's name, which on many systems stands for a loopback address.
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = _rendezvous(host, rank, size)
    timeout = timedelta(seconds=placement.timeout)
    dist.init_process_group(
        "nccl" if placement.gpu else "gloo", store=store, rank=rank, world_size=size, timeout=timeout
    )
    # Groups that DeepSpeed makes later take this default, and not the first group's timeout.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
    return ProcessGroup(rank, size, device)


def _rendezvous(host: str, rank: int, size: int) -> Any:
    import torch.distributed as dist

    if ipaddress.ip_address(host).is_loopback:
        # All ranks are on this machine. A TCPStore would ask the DNS server for the names of its peers.
        folder = ray_internals.session_folder()
        return dist.FileStore(broadcast_from_rank_zero(f"{folder}/{uuid.uuid4().hex}.rendezvous"), size)
    descriptor, address = None, None
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    host, port = broadcast_from_rank_zero(address)
    return dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)
