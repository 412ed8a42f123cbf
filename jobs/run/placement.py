"""How many workers a stage gets, and which Ray resources each of them requests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.config.resources import Resources
from pipeline.config.values import parse_duration
from pipeline.core.errors import UsageError

_DEFAULT_CPU_WORKERS = 2
_MAX_CPUS_PER_GPU = 8
_MAX_SHARERS_PER_CORE = 2

Bundle = dict[str, float]  # One worker's resources, as in a Ray placement group.


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    id: str = ""
    host: str = ""


@dataclass(frozen=True)
class Placement:
    """A worker group: its size, each worker's resources, and the seconds after which a silent worker is given up."""

    workers: int
    gpu: bool
    cpus: int
    timeout: float
    missing: int = 0  # How many more workers an elastic stage could use.
    rollout_workers: int = 0  # Besides `workers`.
    shares_cores: bool = False  # Whether those use the trainers' cores. Otherwise each gets what a trainer does.

    @property
    def bundle(self) -> Bundle:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})

    @property
    def bundles(self) -> list[Bundle]:
        """What the group's own `workers` reserve."""
        return [self.bundle] * self.workers if self.cpus else []

    @property
    def rollout(self) -> "Placement":
        """The rollout workers, as a group of their own."""
        cpus = 0 if self.shares_cores else self.cpus
        return replace(self, workers=self.rollout_workers, cpus=cpus, missing=0, rollout_workers=0)


class InsufficientCapacity(UsageError):
    """The nodes cannot hold the stage's minimum number of workers, whose bundles are `min_bundles`."""

    def __init__(self, shortfall: str, advice: str, min_bundles: Sequence[Bundle]) -> None:
        super().__init__(f"{shortfall} {advice}")
        self.shortfall = shortfall
        self.min_bundles = list(min_bundles)


def choose_placement(resources: Resources, nodes: Sequence[Node]) -> Placement:
    """Fit as many workers as the stage allows. Consecutive stages with equal placements share one worker group."""
    gpus = sum(node.gpus for node in nodes)
    gpu = gpus > 0 if resources.on_gpus is None else resources.on_gpus
    shares_cores = not gpu and _can_share_cores(resources.rollout_workers, nodes)
    reserved = 0 if shares_cores else resources.rollout_workers
    available = gpus - reserved if gpu else min(_DEFAULT_CPU_WORKERS, sum(node.cpus for node in nodes) - reserved)
    min_workers, max_workers = _worker_range(resources, available)
    smallest = Placement(min_workers, gpu, resources.cpus_per_worker or 1, parse_duration(resources.timeout))

    def capacity(cpus: int) -> int:
        """How many trainers fit beside the rollout workers."""
        return sum(_room(node, cpus, gpu) for node in nodes) - reserved

    workers = min(max_workers, resources.in_whole_groups(capacity(smallest.cpus)))
    if workers < min_workers:
        raise _insufficient(smallest, reserved, nodes)
    max_cpus = _MAX_CPUS_PER_GPU if gpu else max(node.cpus for node in nodes)
    cpus = resources.cpus_per_worker or next(cpus for cpus in range(max_cpus, 0, -1) if capacity(cpus) >= workers)
    missing = max_workers - workers
    return Placement(workers, gpu, cpus, smallest.timeout, missing, resources.rollout_workers, shares_cores)


def _worker_range(resources: Resources, available: int) -> tuple[int, int]:
    """The least and the most trainers, in whole sequence-parallel groups. By default, those that are `available`."""
    group = resources.sequence_parallel or 1
    default = max(group, resources.in_whole_groups(available))
    least, most = resources.worker_range or (default, default)
    least = resources.in_whole_groups(least + group - 1)
    return least, max(least, resources.in_whole_groups(most))


def _can_share_cores(rollout_workers: int, nodes: Sequence[Node]) -> bool:
    """A trainer's threads decide its rounding on a CPU. So on one machine, rollout workers take no cores from it."""
    return len(nodes) == 1 and 0 < rollout_workers <= _MAX_SHARERS_PER_CORE * nodes[0].cpus


def _room(node: Node, cpus: int, gpu: bool) -> int:
    """How many workers the node can hold."""
    return min(node.cpus // cpus, node.gpus) if gpu else node.cpus // cpus


def _insufficient(smallest: Placement, rollout_workers: int, nodes: Sequence[Node]) -> InsufficientCapacity:
    needed = smallest.workers + rollout_workers
    gpus = sum(node.gpus for node in nodes)
    roles = f" ({smallest.workers} to train and {rollout_workers} for rollouts)" if rollout_workers else ""
    keys = ["workers", "rollout_workers"] if rollout_workers else ["workers"]
    if smallest.gpu and gpus < needed:
        shortfall = f"{needed} GPUs{roles}, and Ray has {gpus}"
    else:
        room = sum(_room(node, smallest.cpus, smallest.gpu) for node in nodes)
        shortfall = f"{needed} workers{roles} with {smallest.cpus} CPUs each, and Ray has room for {room}"
        keys.append("cpus_per_worker")
    advice = " or ".join(f"`resources.{key}`" for key in keys)
    return InsufficientCapacity(f"The stage asks for {shortfall}.", f"Lower {advice}.", [smallest.bundle] * needed)


def groups_that_fit(stages: Sequence[Resources], nodes: Sequence[Node]) -> int:
    """How many worker groups can run at once, whichever of these stages each is running. It is at least one."""
    counts = []
    for resources in stages:
        try:
            placement = choose_placement(resources, nodes)
        except InsufficientCapacity:
            return 1
        room = sum(_room(node, placement.cpus, placement.gpu) for node in nodes)
        counts.append(room // (placement.workers + placement.rollout_workers))
    return max(1, min(counts, default=1))
