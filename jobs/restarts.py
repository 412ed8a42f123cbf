"""Running stages on the workers, and restarting them when workers or nodes are lost."""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

import ray.train

from jobs import cluster
from jobs.job import Job
from jobs.placement import InsufficientCapacity, Node, Placement, choose_placement
from jobs.preflight import Preflight, healthy_nodes
from jobs.ray_train import causes_of, run_on_workers
from pipeline.config.recipe import StageSpec
from pipeline.config.values import seconds_in
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, BatonError, Stopped, UsageError

_DEFAULT_WAIT = "30min"


def run_with_restarts(job: Job, preflight: bool) -> None:
    """Run the worker stages that come next. With `preflight`, the nodes are checked before every start.

    Ray's own limit on failures never resets, and it retries errors that are sure to come again. So retry here.
    """
    failures, last_saved = 0, None
    while left := list(takewhile(lambda stage: stage.on_workers, job.unfinished())):
        if job.run.stop_requested():
            raise Stopped("Stopped.")
        first = left[0]
        placement = _wait_for_placement(job, first, preflight)
        if placement.missing:
            job.run.notify(
                first.name, f"Training on {placement.workers} of the workers, as there is no capacity for more."
            )
        try:
            with cluster.scaling_up(job.run, first, placement):
                name = f"{first.name}-{uuid.uuid4().hex[:8]}"
                run_on_workers(job, [first, *_with_same_placement(left[1:], placement)], placement, name)
        except ray.train.TrainingFailedError as error:
            causes = causes_of(error)
            if "StartupTimeout" in type(causes[0]).__name__:  # Other jobs hold the resources, or a node has just gone.
                job.run.notify(first.name, "Waiting for the workers' resources to be free.")
                continue
            if explained := next((cause for cause in causes if isinstance(cause, BatonError)), None):
                raise explained from None
            print(error, flush=True)
            stage = next(iter(job.unfinished()), left[-1])
            saved = (stage.name, job.run.stage(stage.name).checkpoint_step)
            failures, last_saved = (failures + 1 if saved == last_saved else 1), saved
            _announce_or_give_up(job, stage, causes, failures)


def _wait_for_placement(job: Job, stage: StageSpec, preflight: bool) -> Placement:
    patience = stage.resources.wait_for_nodes or _DEFAULT_WAIT
    deadline = time.monotonic() + seconds_in(patience)
    while True:
        try:
            return choose_placement(stage.resources, _checked_nodes(job) if preflight else cluster.nodes())
        except InsufficientCapacity as error:
            lack = str(error).partition(" Lower")[0]
            job.run.notify(stage.name, f"{lack} Waiting up to {patience} for nodes.")
            with cluster.requesting(error.least) as group:
                granted = False
                while not granted:
                    if job.run.stop_requested():
                        raise Stopped("Stopped while waiting for nodes.") from None
                    if time.monotonic() > deadline:
                        raise BatonError(f"{lack} No more came in {patience} (`resources.wait_for_nodes`).") from None
                    granted = group.wait(1)


def _checked_nodes(job: Job) -> list[Node]:
    """The job passed preflight once, so a fault now is not the recipe's, and another try may succeed."""
    try:
        return healthy_nodes(Preflight.of_job(job))
    except UsageError as error:
        raise BatonError(str(error)) from None


def _with_same_placement(stages: Sequence[StageSpec], placement: Placement) -> list[StageSpec]:
    same, nodes = [], cluster.nodes()
    with suppress(InsufficientCapacity):
        for stage in takewhile(lambda stage: choose_placement(stage.resources, nodes) == placement, stages):
            same.append(stage)
    return same


def _announce_or_give_up(job: Job, stage: StageSpec, causes: Sequence[BaseException], failures: int) -> None:
    # A worker's death shows on the others as a broken connection, so name the death.
    died = any("WorkerHealthCheck" in type(cause).__name__ for cause in causes)
    first_line = str(causes[0]).strip().partition("\n")[0]
    what = "A worker died" if died else f"A worker failed ({type(causes[0]).__name__}: {first_line:.300})"
    limit = stage.resources.max_restarts
    if failures > limit:
        hint = f" If the system killed it for memory: {OUT_OF_MEMORY_ADVICE}" if died else ""
        raise BatonError(f"{what} in {stage.name}, and `resources.max_restarts` ({limit}) is used up.{hint}")
    step = job.run.stage(stage.name).checkpoint_step
    since = f"step {step}" if step else "the start"
    job.run.notify(stage.name, f"{what}. Starting new workers from {since} (restart {failures} of {limit}).")
