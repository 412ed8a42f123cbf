"""A service's workers as Ray actors. Other actors call them directly, and the driver replaces those that are lost."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from jobs.ray import cluster
from jobs.ray.health import Pulse, cause_of, failures, ready
from jobs.run.launcher import Service, ServiceMain, WorkersFailed
from pipeline.training.rollout_workers import WorkerLost

# A call may last minutes, and none may wait for another. Each caller gets one more thread besides these.
_THREADS = 256


class _ServiceActor:
    """Ray holds calls to it until it is placed. Its server starts later still."""

    def __init__(self) -> None:
        self._server: Future[Any] = Future()

    def run(self, main: ServiceMain, index: int) -> None:
        main(index, self._server.set_result)

    def wait_for_server(self) -> None:
        self._server.result()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._server.result(), method)(*arguments)

    def ping(self) -> None:
        pass


@dataclass(eq=False)
class ActorHandle:
    """A `WorkerHandle` on Ray."""

    actor: Any
    has_started: bool = False

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            # Ray unpickles arguments as they arrive, which imports modules. Two threads cannot import transformers at
            # once, so nothing is sent until the server has done its own imports.
            if not self.has_started:
                ray.get(self.actor.wait_for_server.remote())
                self.has_started = True
            return ray.get(self.actor.call.remote(method, *arguments))
        except ray.exceptions.RayTaskError as error:
            raise cause_of(error) from None
        except ray.exceptions.RayError as error:
            ray.kill(self.actor)  # It may be lost only to this caller, and the driver replaces only what has died.
            raise WorkerLost(str(error)) from None


class ServiceSlot:
    """The driver's view of one place in a service, which one actor after another fills."""

    def __init__(
        self, name: str, service: Service, index: int, reservation: cluster.Reservation, callers: Sequence[Any]
    ) -> None:
        self._name = name
        self._service = service
        self._index = index
        self._reservation = reservation
        self._callers = callers
        self._start()

    def poll(self) -> None:
        """Replace the actor if it is lost. Call this every `POLL_SECONDS`."""
        causes = failures(ready([self._result])) or self._pulse.poll()
        if not causes:
            return
        if not self._pulse.has_answered and not ready([self._result]):
            raise WorkersFailed(causes)  # No node has come for it, so every role must be placed afresh.
        self.close()
        self._service.on_lost(self._index, causes[0])
        self._start()

    def close(self) -> None:
        ray.kill(self._actor)

    def _start(self) -> None:
        """Ray moves a lost node's bundles to other nodes, and asks an autoscaler for them if there are none."""
        self._actor = self._reservation.start_actor(_ServiceActor, _THREADS + len(self._callers))
        self._result = self._actor.run.remote(self._service.main, self._index)
        self._pulse = Pulse(self._actor, self._service.placement.timeout)
        for caller in self._callers:
            caller.introduce.remote(self._name, self._index, ActorHandle(self._actor))
