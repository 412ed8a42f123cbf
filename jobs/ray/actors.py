"""Workers as Ray actors in one placement group: placing them, ranking them, watching them and ending them."""

import ipaddress
import os
import socket
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from jobs.ray import cluster
from jobs.run.launcher import Role, StartTimeout, WorkerDied, WorkersFailed
from jobs.run.ranks import Rank, TcpRendezvous

_START_SECONDS = 120
_MIN_SILENT_SECONDS = 60  # Imports can hold the GIL for long.
_POLL_SECONDS = 1
# After a failure, the others get this long to end by themselves. Most errors reach every rank, and rank 0 has logs to
# close. A death also shows on the others as a broken connection, which may be reported first.
_GRACE_SECONDS = 3


@dataclass(frozen=True)
class Location:
    """Where Ray has put an actor."""

    node: str
    host: str
    gpu: str | None  # As CUDA_VISIBLE_DEVICES names it.


class _Actor:
    """It has two threads, so that it answers a ping while it works."""

    def __init__(self) -> None:
        self._listener: int | None = None

    def locate(self) -> Location:
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU")
        return Location(context.get_node_id(), ray.util.get_node_ip_address(), gpus[0] if gpus else None)

    def show_gpus(self, gpus: Sequence[str]) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

    def listen(self, host: str) -> TcpRendezvous:
        """torch's own server would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._listener = listener.detach()
        return TcpRendezvous(host, port)

    def run(self, main: Callable[[Rank], Any], rank: Rank) -> Any:
        if isinstance(rank.rendezvous, TcpRendezvous):
            rank = replace(rank, rendezvous=replace(rank.rendezvous, listener=self._listener))
        return main(rank)

    def ping(self) -> None:
        pass


@dataclass
class _Worker:
    """The driver's view of an actor that is running its role."""

    actor: Any
    result: Any
    ping: Any
    max_silent_seconds: float
    silent_seconds: float = 0


def launch(roles: Mapping[str, Role], scratch: Path) -> dict[str, list[Any]]:
    bundles = [role.placement.bundle for role in roles.values() for _ in range(role.placement.workers)]
    with cluster.placement_group(bundles) as group, ExitStack() as stack:
        if not group.wait(_START_SECONDS):
            raise StartTimeout
        actors = [stack.enter_context(_actor_in(group, index)) for index in range(len(bundles))]
        workers: dict[str, list[_Worker]] = {}
        for name, role in roles.items():
            workers[name] = _start(role, actors[: role.placement.workers], scratch)
            del actors[: role.placement.workers]
        _watch([worker for role_workers in workers.values() for worker in role_workers])
        return {name: ray.get([worker.result for worker in role_workers]) for name, role_workers in workers.items()}


@contextmanager
def _actor_in(group: Any, bundle_index: int) -> Iterator[Any]:
    bundle = group.bundle_specs[bundle_index]
    actor_class = ray.remote(_Actor).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        max_concurrency=2,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index),
    )
    actor = actor_class.remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


def _start(role: Role, actors: Sequence[Any], scratch: Path) -> list[_Worker]:
    """Rank a role's actors, and have each run its `main`."""
    locations = _get_at_start([actor.locate.remote() for actor in actors])
    order = rank_order(locations)
    actors = [actors[index] for index in order]
    locations = [locations[index] for index in order]

    rendezvous: TcpRendezvous | str
    if ipaddress.ip_address(locations[0].host).is_loopback:  # A TCPStore would ask DNS for the names of its peers.
        rendezvous = str(scratch / f"{uuid.uuid4().hex}.rendezvous")
    else:
        [rendezvous] = _get_at_start([actors[0].listen.remote(locations[0].host)])
    # NCCL needs to see a node's other GPUs. This is a call of its own, as unpickling `main` may start CUDA.
    visible = [[peer.gpu for peer in locations if peer.gpu and peer.node == location.node] for location in locations]
    _get_at_start([actor.show_gpus.remote(gpus) for actor, gpus in zip(actors, visible, strict=True)])

    main = ray.put(role.main)
    max_silent_seconds = max(role.placement.timeout, _MIN_SILENT_SECONDS)
    ranks_on_node: Counter[str] = Counter()
    workers = []
    for index, (actor, location) in enumerate(zip(actors, locations, strict=True)):
        local_index = ranks_on_node[location.node]
        ranks_on_node[location.node] += 1
        gpu = local_index if role.placement.gpu else None
        rank = Rank(index, len(actors), local_index, gpu, role.placement.cpus, location.host, rendezvous)
        workers.append(_Worker(actor, actor.run.remote(main, rank), actor.ping.remote(), max_silent_seconds))
    return workers


def rank_order(locations: Sequence[Location]) -> list[int]:
    """Order the workers by node, and on a node by GPU, so that neighbouring ranks have the fastest links."""
    nodes = list(dict.fromkeys(location.node for location in locations))

    def position(index: int) -> tuple[int, int, str]:
        gpu = locations[index].gpu or ""
        return nodes.index(locations[index].node), len(gpu), gpu  # A GPU is named by a number or by a UUID.

    return sorted(range(len(locations)), key=position)


def _get_at_start(calls: Sequence[Any]) -> list[Any]:
    try:
        return ray.get(list(calls), timeout=_START_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise StartTimeout from None
    except ray.exceptions.RayError as error:
        raise WorkersFailed([_cause(error)]) from None


def _watch(workers: Sequence[_Worker]) -> None:
    """Return when all the workers have, or raise `WorkersFailed`."""
    running = [worker.result for worker in workers]
    while running:
        ended, running = ray.wait(running, timeout=_POLL_SECONDS)
        causes = _failures(ended)
        if causes and running:
            ended, running = ray.wait(running, num_returns=len(running), timeout=_GRACE_SECONDS)
            causes += _failures(ended)
        if causes:
            raise WorkersFailed(causes)
        if not ended:
            _check_health(workers)


def _check_health(workers: Sequence[_Worker]) -> None:
    """Find a worker whose own watchdog cannot run, as it is suspended or stuck in C code that holds the GIL.

    Polls are counted instead of seconds, so that the workers do not seem silent to a driver that was suspended.
    """
    answered = set(ray.wait([worker.ping for worker in workers], num_returns=len(workers), timeout=0)[0])
    for worker in workers:
        if worker.ping in answered:
            worker.ping = worker.actor.ping.remote()
            worker.silent_seconds = 0
        else:
            worker.silent_seconds += _POLL_SECONDS
        if worker.silent_seconds > worker.max_silent_seconds:
            raise WorkersFailed([WorkerDied(f"It has not answered for {worker.silent_seconds:.0f} seconds.")])


def _failures(results: Sequence[Any]) -> list[BaseException]:
    causes = []
    for result in results:
        try:
            ray.get(result)
        except ray.exceptions.RayError as error:
            causes.append(_cause(error))
    return causes


def _cause(error: Exception) -> BaseException:
    if not isinstance(error, ray.exceptions.RayTaskError):
        return WorkerDied(str(error))
    error.cause.add_note(str(error))  # It has the traceback in the worker.
    return error.cause
