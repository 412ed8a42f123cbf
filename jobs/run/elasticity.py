"""Following a cluster's size: waiting for enough nodes to start on, and stopping to use more once they have come."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from jobs.run.job import Job
from jobs.run.launcher import Launcher
from jobs.run.placement import InsufficientCapacity, Node, Placement, choose_placement
from pipeline.config.recipe import StageSpec
from pipeline.config.values import parse_duration
from pipeline.core.errors import BatonError, Stopped, UsageError
from pipeline.store.runs import Run

_DEFAULT_WAIT = "30min"
# Nodes that were asked for together come at about the same time, and each restart of the workers costs a start-up.
_SETTLING_SECONDS = 30


def wait_for_placement(job: Job, stage: StageSpec, launcher: Launcher) -> Placement:
    """Place as many of the stage's workers as fit, once its minimum does."""
    max_wait = stage.resources.wait_for_nodes or _DEFAULT_WAIT
    deadline = time.monotonic() + parse_duration(max_wait)
    while True:
        try:
            placement = choose_placement(stage.resources, _checked_nodes(job, launcher))
            break
        except InsufficientCapacity as error:
            job.run.notify(stage.name, f"{error.shortfall} Waiting up to {max_wait} for nodes.")
            with launcher.requesting([error.min_bundles]) as request:
                granted = False
                while not granted:
                    if job.run.stop_requested():
                        raise Stopped("Stopped while waiting for nodes.") from None
                    if time.monotonic() > deadline:
                        message = f"{error.shortfall} No more came in {max_wait} (`resources.wait_for_nodes`)."
                        raise BatonError(message) from None
                    granted = request.granted(1, seconds=1)
    if placement.missing:
        job.run.notify(stage.name, f"Training on {placement.workers} of the workers, as there is no capacity for more.")
    return placement


def _checked_nodes(job: Job, launcher: Launcher) -> list[Node]:
    """The job passed preflight once, so a fault now is not the recipe's, and another try may succeed."""
    try:
        return launcher.checked_nodes(job)
    except UsageError as error:
        raise BatonError(str(error)) from None


@contextmanager
def scaling_up(run: Run, stage: StageSpec, placement: Placement, launcher: Launcher) -> Iterator[None]:
    """While an elastic stage is short of workers, watch for capacity. Once there is some, have it save and stop."""
    if not placement.missing:
        yield
        return
    finished = threading.Event()
    stop_requested = threading.Event()
    status_before = run.stage(stage.name)

    def watch() -> None:
        # Not before the workers are placed, as the request would otherwise take their resources.
        while run.stage(stage.name) == status_before:
            if finished.wait(run.poll_seconds):
                return
        min_bundle = placement.bundle | {"CPU": stage.resources.cpus_per_worker or 1}
        group_size = stage.resources.sequence_parallel or 1
        groups = placement.missing // group_size
        with launcher.requesting([[min_bundle] * group_size] * groups) as request:
            while not request.granted(1, seconds=1):
                if finished.is_set():
                    return
            request.granted(groups, _SETTLING_SECONDS)
        if not finished.is_set() and not run.stop_requested():
            run.notify(stage.name, f"There is capacity for more than {placement.workers} workers. Saving, to use it.")
            stop_requested.set()
            run.request_stop()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
        if stop_requested.is_set():  # If the user has asked as well, the supervisor asks again.
            run.clear_stop_request()
