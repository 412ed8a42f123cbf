"""Training workers under Ray Train, replaced when they die."""

import gc
import ipaddress
import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from pipeline.errors import LESS_MEMORY, BatonError, Stopped
from pipeline.recipe.recipe import Stage
from pipeline.runner.job import Job
from pipeline.runner.placement import Placement

if TYPE_CHECKING:
    from pipeline.world import World


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


class _OwnProcessGroup(BackendConfig):
    """Ray's torch backend would listen on every interface, and import torch in the driver and the controller."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without two that each start an actor, at seconds apiece: Baton uses no Ray Data, and ends its own jobs."""
        unused = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [each for each in super()._create_default_callbacks() if type(each).__name__ not in unused]


def train_on_ray(job: Job, stages: Sequence[Stage], placement: Placement) -> None:
    """Ray's own limit on failures never resets, and it retries errors that are sure to come again. So retry here."""
    failures, last_saved = 0, None
    for attempt in count():
        if not (left := [stage for stage in stages if not job.run.stage(stage.name).finished]):
            return
        if job.run.asked_to_stop():
            raise Stopped("Stopped.")
        try:
            _fit(job, left, placement, f"{left[0].name}-{attempt}")
        except ray.train.TrainingFailedError as error:
            causes = list(getattr(error, "worker_failures", {}).values()) or [error]
            if explained := next((cause for cause in causes if isinstance(cause, BatonError)), None):
                raise explained from None
            print(error, flush=True)
            stage = next(iter(job.unfinished()), left[-1])
            saved = (stage.name, job.run.stage(stage.name).checkpoint_step)
            failures, last_saved = (failures + 1 if saved == last_saved else 1), saved
            _announce_or_give_up(job, stage, causes, failures)


def _announce_or_give_up(job: Job, stage: Stage, causes: Sequence[BaseException], failures: int) -> None:
    # A worker's death shows on the others as a broken connection, so name the death.
    died = any("WorkerHealthCheck" in type(cause).__name__ for cause in causes)
    first_line = str(causes[0]).strip().partition("\n")[0]
    what = "A worker died" if died else f"A worker failed ({type(causes[0]).__name__}: {first_line:.300})"
    limit = stage.resources.max_restarts
    if failures > limit:
        hint = f" If the system killed it for memory: {LESS_MEMORY}" if died else ""
        raise BatonError(f"{what} in {stage.name}, and `resources.max_restarts` ({limit}) is used up.{hint}")
    step = job.run.stage(stage.name).checkpoint_step
    since = f"step {step}" if step else "the start"
    job.run.notify(stage.name, f"{what}. Starting new workers from {since} (restart {failures} of {limit}).")


def _fit(job: Job, stages: Sequence[Stage], placement: Placement, name: str) -> None:
    _Trainer(
        _work,
        train_loop_config={"job": job, "stages": stages, "placement": placement},
        backend_config=_OwnProcessGroup(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=placement.gpu,
            resources_per_worker={"CPU": placement.cpus} | ({"GPU": 1} if placement.gpu else {}),
        ),
        run_config=ray.train.RunConfig(name=name, storage_path=str(job.run.logs / "ray-train")),
    ).fit()


def _work(config: dict[str, Any]) -> None:
    # The imports make a million objects that live for good, which the collector would walk again and again.
    gc.disable()
    _keep_compiled_kernels()
    world = _join_world(config["placement"])
    from pipeline.runner.worker import carry_out, keep_freed_memory

    gc.freeze()
    gc.enable()
    keep_freed_memory()
    # Every rank stops at the same step. An error would have Ray kill the leader before it has reported that.
    with suppress(Stopped):
        carry_out(config["job"], config["stages"], world)


def _keep_compiled_kernels() -> None:
    """Where a restart does not remove them. torch settles on a folder as it is imported."""
    with suppress(OSError, RuntimeError):  # There may be no home, or none to write to.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / "inductor"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))


def _join_world(placement: Placement) -> "World":
    import torch
    import torch.distributed as dist

    from pipeline.world import World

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

    store = _rendezvous(rank, size)
    timeout = timedelta(seconds=placement.timeout)
    dist.init_process_group(
        "nccl" if placement.gpu else "gloo", store=store, rank=rank, world_size=size, timeout=timeout
    )
    # Groups that DeepSpeed makes later take this default, and not the first group's timeout.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
    return World(rank, size, device)


def _rendezvous(rank: int, size: int) -> Any:
    import torch.distributed as dist

    host = ray.util.get_node_ip_address()
    if ipaddress.ip_address(host).is_loopback:
        # All ranks are on this machine. A TCPStore would ask the DNS server for the names of its peers.
        folder = ray.get_runtime_context().worker.node.get_session_dir_path()
        return dist.FileStore(broadcast_from_rank_zero(f"{folder}/{uuid.uuid4().hex}.rendezvous"), size)
    descriptor, address = None, None
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        address, descriptor = listener.getsockname()[:2], listener.detach()
    host, port = broadcast_from_rank_zero(address)
    return dist.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=descriptor)
