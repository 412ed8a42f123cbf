"""What a driver needs of a cluster: start these workers, tell me when one fails, and end them all.

Ray is the one implementation that users run. The tests have another, whose workers are forked processes.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from jobs.run.job import Job
from jobs.run.placement import Bundle, Node, Placement
from jobs.run.ranks import Rank
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import one_line
from pipeline.training.context import TaskPool
from pipeline.training.rollout_workers import WorkerHandle

# Takes the worker's index, and a function to which it hands the object that answers calls. It never returns.
ServiceMain = Callable[[int, Callable[[Any], None]], None]


@dataclass(frozen=True)
class Role:
    """Workers that all run `main`. They are ranked among themselves, apart from the workers of any other role."""

    placement: Placement
    main: Callable[[Rank], Any]


@dataclass(frozen=True)
class Service:
    """A role whose workers answer the calls of the other roles', for as long as those run. Each sees only its own GPU.

    They form no process group, so one that dies, raises or falls silent is replaced while all the others go on.
    """

    placement: Placement
    main: ServiceMain
    on_lost: Callable[[int, BaseException], None]  # Runs in the driver, before each replacement. It raises to give up.


class Directory:
    """A service's current workers, as a caller's process knows them. The launcher keeps it up to date."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._handles: dict[int, WorkerHandle] = {}
        self._changed = threading.Condition()

    def update(self, index: int, handle: WorkerHandle) -> None:
        with self._changed:
            self._handles[index] = handle
            self._changed.notify_all()

    def connect(self, index: int, lost: WorkerHandle | None = None) -> WorkerHandle:
        with self._changed:
            self._changed.wait_for(lambda: self._handles.get(index, lost) is not lost)
            return self._handles[index]


class StartTimeout(Exception):
    """The workers could not be placed in time: other jobs hold the resources, or a node has just gone."""


class WorkerDied(Exception):
    """A worker's process has ended, or has stopped answering."""


class WorkersFailed(Exception):
    """Some workers have raised or died, and the rest have been ended. `causes` has the earliest failure first."""

    def __init__(self, causes: Sequence[BaseException]) -> None:
        super().__init__(causes)
        self.causes = causes


def describe_failure(who: str, causes: Sequence[BaseException], has_stalled: bool) -> str:
    if has_stalled:
        return f"{who} made no progress"
    if has_died(causes):
        return f"{who} died"
    return f"{who} failed ({one_line(causes[0])})"


def has_died(causes: Sequence[BaseException]) -> bool:
    """The other workers see a death as a broken connection, so it need not be the first cause."""
    return any(isinstance(cause, WorkerDied) for cause in causes)


class CapacityRequest(Protocol):
    """Groups of bundles that an autoscaler can see. Each group is granted whole or not at all."""

    def granted(self, groups: int, seconds: float) -> bool:
        """Wait up to `seconds` for this many of the groups."""


class Launcher(Protocol):
    def launch(self, roles: Mapping[str, Role | Service]) -> dict[str, list[Any]]:
        """Run every `Role`'s workers to their end, and return each one's results in the order of the ranks.

        Raises `StartTimeout`, `WorkersFailed`, or what a service's `on_lost` does. No worker outlives the call.
        """

    def task_pool(self, job: Job) -> TaskPool:
        """Parallel tasks, for a stage that needs no process group."""

    def nodes(self) -> list[Node]:
        """The nodes that are alive."""

    def checked_nodes(self, job: Job) -> list[Node]:
        """The nodes that answer. Raises `UsageError` if one cannot run the job."""

    def check_capacity(self, stages: Sequence[StageSpec]) -> None:
        """Raise `InsufficientCapacity` if one of the stages could never be placed."""

    def requesting(self, groups: Sequence[Sequence[Bundle]]) -> AbstractContextManager[CapacityRequest]:
        """Ask for more capacity, and hold what is granted, for the duration of the block."""
