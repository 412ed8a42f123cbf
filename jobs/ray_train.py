"""Running stages on Ray Train's workers, and restarting the workers when some are lost."""

import gc
import ipaddress
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from jobs import cluster, ray_internals
from jobs.job import Job
from jobs.placement import InsufficientCapacity, Node, Placement, choose_placement
from jobs.preflight import Preflight, healthy_nodes
from jobs.watchdog import clear_stalls, describe_stalls, read_stalls
from pipeline.config.recipe import StageSpec
from pipeline.config.values import parse_duration
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, BatonError, MicroBatchTooLarge, Stopped, UsageError, one_line

if TYPE_CHECKING:
    from pipeline.core.distributed import ProcessGroup

Work = list[tuple[Job, StageSpec]]

_DEFAULT_WAIT = "30min"
_MIN_HEALTH_CHECK_SECONDS = 60


def run_with_restarts(job: Job, later: Sequence[Job], preflight: bool) -> None:
    """Run the worker stages that come next. With `preflight`, the nodes are checked before every start.

    Workers that finish the job go on to those of the `later` jobs that need the same, which saves their start-up.
    Ray's own limit on failures never resets, and it retries errors that are sure to come again. So retry here.
    """
    failures, last_saved = 0, None
    while remaining := list(takewhile(lambda stage: stage.on_workers, job.unfinished())):
        if job.run.stop_requested():
            raise Stopped("Stopped.")
        first = remaining[0]
        placement = _wait_for_placement(job, first, preflight)
        if placement.missing:
            job.run.notify(
                first.name, f"Training on {placement.workers} of the workers, as there is no capacity for more."
            )
        try:
            with cluster.scaling_up(job.run, first, placement):
                name = f"{first.name}-{uuid.uuid4().hex[:8]}"
                run_on_workers(_sharing_workers([job, *later], placement), placement, name)
        except ray.train.TrainingFailedError as error:
            causes = causes_of(error)
            if "StartupTimeout" in type(causes[0]).__name__:  # Other jobs hold the resources, or a node has just gone.
                job.run.notify(first.name, "Waiting for the workers' resources to be free.")
                continue
            if too_large := next((cause for cause in causes if isinstance(cause, MicroBatchTooLarge)), None):
                job = job.with_smaller_micro_batch(too_large)
                continue
            if explained := next((cause for cause in causes if isinstance(cause, BatonError)), None):
                raise explained from None
            print(error, flush=True)
            if later and not job.unfinished():  # A later job failed. It will get restarts of its own.
                return
            stage = next(iter(job.unfinished()), remaining[-1])
            saved = (stage.name, job.run.stage(stage.name).checkpoint_step)
            failures, last_saved = (failures + 1 if saved == last_saved else 1), saved
            _announce_or_give_up(job, stage, causes, failures)
            clear_stalls(job.run)


def _wait_for_placement(job: Job, stage: StageSpec, preflight: bool) -> Placement:
    max_wait = stage.resources.wait_for_nodes or _DEFAULT_WAIT
    deadline = time.monotonic() + parse_duration(max_wait)
    while True:
        try:
            return choose_placement(stage.resources, _checked_nodes(job) if preflight else cluster.nodes())
        except InsufficientCapacity as error:
            shortfall = str(error).partition(" Lower")[0]
            job.run.notify(stage.name, f"{shortfall} Waiting up to {max_wait} for nodes.")
            with cluster.requesting(error.min_bundles) as group:
                granted = False
                while not granted:
                    if job.run.stop_requested():
                        raise Stopped("Stopped while waiting for nodes.") from None
                    if time.monotonic() > deadline:
                        raise BatonError(
                            f"{shortfall} No more came in {max_wait} (`resources.wait_for_nodes`)."
                        ) from None
                    granted = group.wait(1)


def _checked_nodes(job: Job) -> list[Node]:
    """The job passed preflight once, so a fault now is not the recipe's, and another try may succeed."""
    try:
        return healthy_nodes(Preflight.of_job(job))
    except UsageError as error:
        raise BatonError(str(error)) from None


def _sharing_workers(jobs: Sequence[Job], placement: Placement) -> Work:
    """The first job's next stage, and those after it that can use its workers. accelerate's state keeps TRL's apart."""
    queue, nodes = [(job, stage) for job in jobs for stage in job.unfinished()], cluster.nodes()
    sharing = queue[:1]
    with suppress(InsufficientCapacity):
        for (_, before), (job, stage) in pairwise(queue):
            apart = "trl" in (before.config.kind, stage.config.kind) or not stage.on_workers
            # Only the first job's run is watched for more capacity.
            if (
                apart
                or choose_placement(stage.resources, nodes) != placement
                or (placement.missing and job is not jobs[0])
            ):
                break
            sharing.append((job, stage))
    return sharing


def _announce_or_give_up(job: Job, stage: StageSpec, causes: Sequence[BaseException], failures: int) -> None:
    # A worker's death shows on the others as a broken connection, so name the death.
    died = any("WorkerHealthCheck" in type(cause).__name__ for cause in causes)
    what = "A worker died" if died else f"A worker failed ({one_line(causes[0])})"
    limit = stage.resources.max_restarts
    hint = f" If the system killed it for memory: {OUT_OF_MEMORY_ADVICE}" if died else ""
    if stalls := read_stalls(job.run):
        what, hint = "A worker made no progress", f"\n{describe_stalls(stalls)}"
        if any(stall.in_user_code for stall in stalls):  # It would hang there again.
            raise BatonError(
                f"{stage.name} made no progress for {stage.resources.timeout} (`resources.timeout`).{hint}"
            )
    if failures > limit:
        raise BatonError(f"{what} in {stage.name}, and `resources.max_restarts` ({limit}) is used up.{hint}")
    step = job.run.stage(stage.name).checkpoint_step
    since = f"step {step}" if step else "the start"
    job.run.notify(stage.name, f"{what}. Starting new workers from {since} (restart {failures} of {limit}).")


class _SharedDevices(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.


class _OwnProcessGroup(BackendConfig):
    """Replaces Ray's torch backend, which listens on every interface and imports torch in the driver and controller."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedDevices


def run_on_workers(work: Work, placement: Placement, name: str) -> None:
    _fit(_stages_worker, {"work": work}, placement, work[0][0].run.logs / "ray-train", name)


def probe_workers(placement: Placement, scratch: Path) -> dict[str, Any]:
    try:
        return _fit(_probe_worker, {}, placement, scratch, "collective")
    except ray.train.TrainingFailedError as error:
        cause = causes_of(error)[0]
        raise BatonError(f"An all-reduce among {placement.workers} workers failed: {cause!s:.500}") from None


def causes_of(error: Exception) -> list[Exception]:
    """Return the workers' errors behind a Ray Train failure, or else the controller's."""
    return list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]


def _fit(
    worker: Callable[[dict[str, Any]], Any], config: dict[str, Any], placement: Placement, storage: Path, name: str
) -> Any:
    """Run `worker` on every rank, and return rank 0's result."""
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
    # For a worker whose watchdog cannot run either, as it is suspended or stuck in C code that holds the GIL.
    timeout = max(placement.timeout, _MIN_HEALTH_CHECK_SECONDS)
    return ray_internals.fit(trainer, {"RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(timeout)})


def _stages_worker(config: dict[str, Any]) -> None:
    # The imports make a million objects that live for good, which the garbage collector would walk again and again.
    gc.disable()
    _set_inductor_cache()
    pg = _init_process_group(config["placement"])
    from jobs.worker import run_stages

    gc.freeze()
    gc.enable()
    # Every rank stops at the same step. An error would have Ray kill rank 0 before it has reported that.
    with suppress(Stopped):
        for job, stage in config["work"]:
            run_stages(job, [stage], pg)


def _probe_worker(config: dict[str, Any]) -> dict[str, Any]:
    pg = _init_process_group(config["placement"])
    from pipeline.core.probe import probe
    from pipeline.models.compilation import can_compile

    return probe(pg) | {"can_compile": all(pg.all_gather(can_compile(pg.device.type)))}


def _set_inductor_cache() -> None:
    """Cache compiled kernels where a restart does not remove them. This must run before torch is imported."""
    with suppress(OSError, RuntimeError):  # The home folder may be missing or read-only.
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

        # Deterministic cuBLAS needs this. It is read once, so it cannot wait for the stage that asks for that.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device := get_device())
    torch.set_num_threads(placement.cpus)
    # DeepSpeed takes LOCAL_RANK for the index of the GPU.
    local_rank = device.index if placement.gpu else context.get_local_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank), DS_ACCELERATOR=device.type)

    # gloo would resolve the hostname, which on many systems gives a loopback address.
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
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
