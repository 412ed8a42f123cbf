"""What a driver needs of a cluster: start these workers, tell me when one fails, and end them all.

Ray is the one implementation that users run. The tests have another, whose workers are forked processes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from jobs.run.job import Job
from jobs.run.placement import Bundle, Node, Placement
from jobs.run.ranks import Rank
from pipeline.config.recipe import StageSpec
from pipeline.training.context import TaskPool


@dataclass(frozen=True)
class Role:
    """Workers that all run `main`. They are ranked among themselves, apart from the workers of any other role."""

    placement: Placement
    main: Callable[[Rank], Any]


class StartTimeout(Exception):
    """The workers could not be placed in time: other jobs hold the resources, or a node has just gone."""


class WorkerDied(Exception):
    """A worker's process has ended, or has stopped answering."""


class WorkersFailed(Exception):
    """Some workers have raised or died, and the rest have been ended. `causes` has the earliest failure first."""

    def __init__(self, causes: Sequence[BaseException]) -> None:
        super().__init__(causes)
        self.causes = causes


class CapacityRequest(Protocol):
    """Groups of bundles that an autoscaler can see. Each group is granted whole or not at all."""

    def granted(self, groups: int, seconds: float) -> bool:
        """Wait up to `seconds` for this many of the groups."""


class Launcher(Protocol):
    def launch(self, roles: Mapping[str, Role]) -> dict[str, list[Any]]:
        """Run every role's workers to their end, and return each role's results in the order of the ranks.

        Raises `StartTimeout` or `WorkersFailed`. No worker outlives the call.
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
