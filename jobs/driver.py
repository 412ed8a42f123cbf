"""Ray's driver. It connects to Ray, runs the preflight checks, and then each unfinished stage of a job.

`jobs/driver_process.py` starts it, and says why it is a process of its own.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import ray

from jobs import cluster
from jobs.driver_process import DoctorRequest
from jobs.job import Job
from jobs.placement import choose_placement, groups_that_fit
from jobs.preflight import Preflight, healthy_nodes
from pipeline.config.recipe import StageSpec
from pipeline.config.resources import Resources
from pipeline.core.errors import WAIT_OUT_OUTAGES, BatonError, Stopped, explain_os_errors
from pipeline.store.folders import TRUST_VARIABLE
from pipeline.store.inputs import Stored
from pipeline.store.manifest import raise_if_damaged
from pipeline.store.runs import Run
from pipeline.store.work import ARTIFACT
from pipeline.training.context import TaskPool
from stages import load_algorithm

R = TypeVar("R")

# How many tasks may be queued at once. An autoscaler adds nodes only for queued tasks.
_MAX_PENDING = 256
_HEARTBEAT_SECONDS = 10


def run_jobs(jobs: Sequence[Job], address: str | None, scratch: Path) -> None:
    """Run each job's unfinished stages in order. Several jobs run side by side, as far as the cluster has room."""
    threading.Thread(target=_send_heartbeats, args=([job.run for job in jobs],), daemon=True).start()
    stages, trusted = [stage for job in jobs for stage in job.unfinished()], jobs[0].recipe.trust_remote_code
    _connect(stages, address, scratch, {TRUST_VARIABLE: str(int(trusted)), WAIT_OUT_OUTAGES: "1"})
    if on_workers := [stage for stage in stages if stage.on_workers]:
        # Importing Ray Train takes seconds, so overlap it with tokenizing.
        threading.Thread(target=import_module, args=("jobs.ray_train",), daemon=True).start()
    if address:
        healthy_nodes(Preflight.of_job(jobs[0]))
    for job in jobs:
        for stage in job.unfinished():
            if stage.on_workers and stage.resources.workers not in (None, 1) and not stage.resources.on_deepspeed:
                job.run.notify(stage.name, "Training on one worker, as the plain torch engine takes no more.")
    if len(jobs) == 1:
        while jobs[0].unfinished():
            _advance(jobs, address)
        return

    # Tokenizing comes first, since it needs the CPUs that workers would hold.
    _run_in_turn(jobs, address, lambda stage: not stage.on_workers)
    lanes = min(len(jobs), groups_that_fit([stage.resources for stage in on_workers], cluster.nodes()))
    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(lambda lane: _run_in_turn(jobs[lane::lanes], address, lambda _: True), range(lanes)))


def _run_in_turn(jobs: Sequence[Job], address: str | None, wanted: Callable[[StageSpec], bool]) -> None:
    """Advance the jobs for as long as their next stage is `wanted`. One that fails is recorded, and the rest go on."""

    def pending() -> list[Job]:
        return [job for job in jobs if any(map(wanted, job.unfinished()[:1])) and not job.run.failure()]

    while queue := pending():
        try:
            with explain_os_errors():
                _advance(queue, address)
        except Stopped:
            raise
        except BatonError as error:
            # The workers may have gone on from the first job to later ones.
            failed = next((job for job in queue if job.unfinished()), queue[0])
            failed.run.write_driver_record(error=error)


def _advance(jobs: Sequence[Job], address: str | None) -> None:
    """Run the first job's next stages, on Ray Train's workers or as Ray tasks. Its workers may go on to the others."""
    job, *later = jobs
    if (remaining := job.unfinished())[0].on_workers:
        from jobs.ray_train import run_with_restarts

        _check_capacity(remaining, ask_autoscaler=True)
        run_with_restarts(job, later, preflight=bool(address))
    else:
        cpus = sum(node.cpus for node in cluster.nodes())
        run_task_stage(job, remaining[0], RayPool(max(1, cpus), Preflight.of_job(job) if address else None))


def run_doctor(request: DoctorRequest, scratch: Path) -> dict[str, Any]:
    """Run the preflight checks, and time an all-reduce among as many workers as a stage gets by default."""
    from jobs.ray_train import probe_workers

    _connect(request.stages, request.address, scratch, {TRUST_VARIABLE: "0"})
    _check_capacity(request.stages, ask_autoscaler=True)
    preflight = Preflight.of(request.marker, request.stages, request.outside)
    nodes = healthy_nodes(preflight)
    # On CPUs the default would leave most nodes untried, so put one worker on each.
    workers = None if any(node.gpus for node in nodes) or len(nodes) < 2 else sum(node.cpus > 0 for node in nodes)
    placement = choose_placement(Resources(workers=workers or None, timeout="2min"), nodes)
    measured = probe_workers(placement, scratch)
    return {
        "nodes": [{"host": node.host, "cpus": node.cpus, "gpus": node.gpus} for node in nodes],
        "versions": preflight.software,
        "collective": {"workers": placement.workers, "backend": "nccl" if placement.gpu else "gloo", **measured},
    }


def _connect(stages: Sequence[StageSpec], address: str | None, scratch: Path, variables: dict[str, str]) -> None:
    resources = [stage.resources for stage in stages if stage.on_workers]
    max_workers = max(((stage_resources.worker_range or (1, 1))[1] for stage_resources in resources), default=1)
    cluster.connect(address, scratch, max_workers, variables)
    for stage_resources in () if address else resources:  # No node ever joins an embedded Ray.
        choose_placement(stage_resources, cluster.nodes())
    _check_capacity(stages, ask_autoscaler=False)


def _check_capacity(stages: Sequence[StageSpec], ask_autoscaler: bool) -> None:
    def needs(stage: StageSpec) -> Resources:
        one_cpu = Resources(workers=1, device="cpu", wait_for_nodes=stage.resources.wait_for_nodes)
        return stage.resources if stage.on_workers else one_cpu

    for resources in {each.model_dump_json(): each for each in map(needs, stages)}.values():
        cluster.check_capacity(resources, ask_autoscaler)


def run_task_stage(job: Job, stage: StageSpec, pool: TaskPool) -> None:
    """Run a stage that needs no worker group, such as tokenizing, as parallel tasks."""
    stage_run = job.start_stage(stage)
    with closing(stage_run.progress):
        while job.must_wait(stage_run):
            time.sleep(job.run.poll_seconds)
        if not (artifact := stage_run.work.open()):
            for source in stage_run.inputs.values():
                if isinstance(source, Stored):
                    raise_if_damaged(source.name, source.snapshot.faults(checksums=not source.snapshot.remote))
            manifest = load_algorithm(stage.config)(stage_run, pool)
            artifact = stage_run.work.commit(ARTIFACT, manifest)
            stage_run.work.remove_unused_parts(artifact)
        job.finish_stage(stage, artifact, stage_run.evaluations, stage_run.progress)


def _send_heartbeats(runs: Sequence[Run]) -> None:
    """A run is alive while its driver is, even if the command that started it has been suspended."""
    while True:
        for run in runs:
            with suppress(BatonError, OSError):
                run.write_driver_record()
        time.sleep(_HEARTBEAT_SECONDS)


@dataclass(frozen=True)
class RayPool:
    """A `TaskPool` of Ray tasks."""

    size: int
    preflight: Preflight | None = None  # Checked before each task, on its node.

    def map(
        self, function: Callable[..., R], jobs: Sequence[tuple[Any, ...]], at_once: int | None
    ) -> Iterator[tuple[int, R]]:
        call, shared = ray.remote(_call), (ray.put(self.preflight), ray.put(function))
        waiting = list(enumerate(jobs))[::-1]
        running: dict[Any, int] = {}
        while waiting or running:
            while waiting and len(running) < (at_once or max(self.size, _MAX_PENDING)):
                index, job = waiting.pop()
                running[call.remote(*shared, *job)] = index
            [done], _ = ray.wait(list(running))
            try:
                yield running.pop(done), ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, BatonError) else error) from None


def _call(preflight: Preflight | None, function: Callable[..., R], *arguments: Any) -> R:
    with explain_os_errors():
        if preflight:
            preflight.check_late_node()
        return function(*arguments)
