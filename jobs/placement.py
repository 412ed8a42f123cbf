"""How many workers a stage gets, and what each asks of Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.resources import Resources
from pipeline.config.values import seconds_in
from pipeline.core.errors import UsageError

_MAX_CPUS_FOR_A_GPU = 8

Bundle = dict[str, float]


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    id: str = ""
    host: str = ""


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    cpus: int
    timeout: float
    missing: int = 0  # How many more workers the stage would take.

    @property
    def bundle(self) -> Bundle:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})


class InsufficientCapacity(UsageError):
    """These nodes have too little room."""

    def __init__(self, message: str, least: Sequence[Bundle] = ()) -> None:
        super().__init__(message)
        self.least = list(least)


def choose_placement(resources: Resources, nodes: Sequence[Node]) -> Placement:
    """Stages in a row with equal placements share one set of workers."""
    gpus = sum(node.gpus for node in nodes)
    gpu = gpus > 0 if resources.on_gpus is None else resources.on_gpus
    automatic = max(gpus, 1) if gpu else max(1, min(2, sum(node.cpus for node in nodes)))
    fewest, most = resources.worker_range or (automatic, automatic)
    least = Placement(fewest, gpu, resources.cpus_per_worker or 1, seconds_in(resources.timeout))

    def room(cpus: int) -> int:
        return sum(min(node.cpus // cpus, node.gpus if gpu else most) for node in nodes)

    if (workers := min(most, room(least.cpus))) < fewest:
        if gpu and gpus < fewest:
            lack = f"{fewest} GPUs, and Ray has {gpus}. Lower `resources.workers`"
        else:
            lack = (
                f"{fewest} workers with {least.cpus} CPUs each, and Ray has room for {workers}. "
                "Lower `resources.workers` or `resources.cpus_per_worker`"
            )
        raise InsufficientCapacity(f"The stage asks for {lack}.", [least.bundle] * fewest)
    ample = _MAX_CPUS_FOR_A_GPU if gpu else max(node.cpus for node in nodes)
    cpus = resources.cpus_per_worker or next(cpus for cpus in range(ample, 0, -1) if room(cpus) >= workers)
    return Placement(workers, gpu, cpus, least.timeout, most - workers)
