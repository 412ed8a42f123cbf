"""Running a stage as parallel Ray tasks, as tokenizing is run."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray

from jobs.job import Job
from jobs.preflight import Preflight
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError, explain_os_errors
from pipeline.store.inputs import Stored
from pipeline.store.snapshot import raise_if_damaged
from pipeline.store.work import ARTIFACT
from pipeline.training.context import TaskPool
from stages import load_algorithm

R = TypeVar("R")

# So many tasks may be queued at once. It is queued tasks that make an autoscaler add nodes.
_MAX_PENDING = 256


def run_task_stage(job: Job, stage: StageSpec, pool: TaskPool) -> None:
    stage_run = job.start_stage(stage)
    while job.must_wait(stage_run):
        time.sleep(job.run.poll_seconds)
    if not (artifact := stage_run.work.open()):
        for each in stage_run.inputs.values():
            if isinstance(each, Stored):
                raise_if_damaged(each.name, each.snapshot.faults(checksums=not each.snapshot.remote))
        manifest = load_algorithm(stage.config)(stage_run, pool)
        artifact = stage_run.work.commit(ARTIFACT, manifest)
        stage_run.work.remove_parts_outside(artifact)
    job.finish_stage(stage, artifact, stage_run.progress.seconds)


@dataclass(frozen=True)
class RayPool:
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
