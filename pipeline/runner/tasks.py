"""Stages that run as plain tasks, and not in the training loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from pipeline.errors import BatonError, explained
from pipeline.inputs import Stored
from pipeline.recipe.recipe import Stage
from pipeline.recipe.stage import TaskSettings
from pipeline.runner.job import POLL_SECONDS, Job
from pipeline.store.manifest import refuse_damaged
from pipeline.store.work import ARTIFACT

R = TypeVar("R")


class Pool(Protocol):
    size: int

    def map(self, function: Callable[..., R], jobs: Sequence[tuple[Any, ...]], at_once: int) -> Iterator[tuple[int, R]]:
        """Call `function(*job)` for each job, and yield its index and result as it ends."""


class RayPool:
    def __init__(self, size: int) -> None:
        self.size = size

    def map(self, function: Callable[..., R], jobs: Sequence[tuple[Any, ...]], at_once: int) -> Iterator[tuple[int, R]]:
        import ray

        call, shared = ray.remote(_call), ray.put(function)
        waiting = list(enumerate(jobs))[::-1]
        running: dict[Any, int] = {}
        while waiting or running:
            while waiting and len(running) < at_once:
                index, job = waiting.pop()
                running[call.remote(shared, *job)] = index
            [done], _ = ray.wait(list(running))
            try:
                yield running.pop(done), ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, BatonError) else error) from None


def _call(function: Callable[..., R], *arguments: Any) -> R:
    with explained():
        return function(*arguments)


def carry_out_tasks(job: Job, stage: Stage, pool: Pool) -> None:
    assert isinstance(stage.settings, TaskSettings)
    assignment = job.begin(stage)
    while assignment.must_wait():
        time.sleep(POLL_SECONDS)
    if not (artifact := assignment.work.open()):
        for each in assignment.inputs.values():
            if isinstance(each, Stored):
                refuse_damaged(each.name, each.snapshot.faults())
        artifact = assignment.work.commit(ARTIFACT, stage.settings.run(assignment, pool))
        assignment.work.remove_parts_outside(artifact)
    job.settle(stage, artifact, time.time() - assignment.began)
