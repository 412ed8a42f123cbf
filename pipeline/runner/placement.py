"""How many workers a stage gets, and what each asks of Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import UsageError
from pipeline.recipe.resources import Resources
from pipeline.recipe.values import seconds_in

_MAX_CPUS_FOR_A_GPU = 8


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Placement:
    """Stages in a row with equal placements share one set of workers."""

    workers: int
    gpu: bool
    cpus: int
    timeout: float


def place(resources: Resources, nodes: Sequence[Node]) -> Placement:
    gpus = sum(node.gpus for node in nodes)
    gpu = resources.device == "gpu" if resources.device else gpus > 0
    automatic = max(gpus, 1) if gpu else max(1, min(2, sum(node.cpus for node in nodes)))
    workers = (resources.workers or automatic) if resources.on_deepspeed else 1
    if gpu and workers > gpus:
        raise UsageError(f"The stage asks for {workers} GPUs, and Ray has {gpus}. Lower `resources.workers`.")

    def room(cpus: int) -> int:
        return sum(min(node.cpus // cpus, node.gpus if gpu else workers) for node in nodes)

    most = _MAX_CPUS_FOR_A_GPU if gpu else max(node.cpus for node in nodes)
    cpus = resources.cpus_per_worker or next((cpus for cpus in range(most, 0, -1) if room(cpus) >= workers), 1)
    if room(cpus) < workers:
        raise UsageError(
            f"The stage asks for {workers} workers with {cpus} CPUs each, and Ray has room for {room(cpus)}. "
            "Lower `resources.workers` or `resources.cpus_per_worker`."
        )
    return Placement(workers, gpu, cpus, seconds_in(resources.timeout))
