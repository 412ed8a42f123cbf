"""How many workers a stage gets, and which Ray resources each of them requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.resources import Resources
from pipeline.config.values import parse_duration
from pipeline.core.errors import UsageError

_MAX_CPUS_PER_GPU = 8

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

    @property
    def bundle(self) -> Bundle:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})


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
    default_workers = max(gpus, 1) if gpu else max(1, min(2, sum(node.cpus for node in nodes)))
    min_workers, max_workers = resources.worker_range or (default_workers, default_workers)
    smallest = Placement(min_workers, gpu, resources.cpus_per_worker or 1, parse_duration(resources.timeout))

    def capacity(cpus: int) -> int:
        return sum(min(node.cpus // cpus, node.gpus if gpu else max_workers) for node in nodes)

    workers = min(max_workers, capacity(smallest.cpus))
    if workers < min_workers:
        if gpu and gpus < min_workers:
            shortfall = f"{min_workers} GPUs, and Ray has {gpus}"
            advice = "Lower `resources.workers`."
        else:
            shortfall = f"{min_workers} workers with {smallest.cpus} CPUs each, and Ray has room for {workers}"
            advice = "Lower `resources.workers` or `resources.cpus_per_worker`."
        raise InsufficientCapacity(f"The stage asks for {shortfall}.", advice, [smallest.bundle] * min_workers)
    max_cpus = _MAX_CPUS_PER_GPU if gpu else max(node.cpus for node in nodes)
    cpus = resources.cpus_per_worker or next(cpus for cpus in range(max_cpus, 0, -1) if capacity(cpus) >= workers)
    return Placement(workers, gpu, cpus, smallest.timeout, max_workers - workers)


def groups_that_fit(stages: Sequence[Resources], nodes: Sequence[Node]) -> int:
    """How many worker groups can run at once, whichever of these stages each is running. It is at least one."""
    counts = []
    for resources in stages:
        try:
            placement = choose_placement(resources, nodes)
        except InsufficientCapacity:
            return 1
        workers = sum(min(node.cpus // placement.cpus, node.gpus if placement.gpu else node.cpus) for node in nodes)
        counts.append(workers // placement.workers)
    return max(1, min(counts, default=1))
