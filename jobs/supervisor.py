"""Runs a plan from the user's process, which imports neither torch nor Ray."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile

from jobs.driver_process import DriverDied, DriverProcess, RunRequest
from jobs.job import Job, start_job
from jobs.plan import Plan
from pipeline.core.errors import BatonError, GateFailed, Stopped, UsageError, explain_os_errors
from pipeline.core.paths import publish
from pipeline.store import Store
from pipeline.store.runs import Heartbeat, RunState, RunStatus

Watcher = Callable[[RunStatus], None]

_BEAT_SECONDS = 5
# `timeout` and some schedulers signal both a process and its group, which must not count as insisting.
_ECHO_SECONDS = 1


@dataclass(frozen=True)
class Outcome:
    status: RunStatus
    exit_status: int
    failure: BatonError | None


@dataclass
class _Signals:
    """The first asks the workers to save and stop. A later one does not wait for them."""

    first: int | None = None
    insisted: bool = False
    _since: float = field(default=0.0)

    def _receive(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._since = number, time.monotonic()
        self.insisted = time.monotonic() - self._since > _ECHO_SECONDS

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def run_plan(
    plan: Plan,
    store: Store,
    watch: Watcher,
    *,
    until: str | None = None,
    tag: str | None = None,
    address: str | None = None,
    submission: str | None = None,
) -> Outcome:
    signals = _Signals()
    with signals.caught():
        job = start_job(plan, store, until, tag, submission)
        failure: BatonError | None = None
        try:
            with explain_os_errors():
                for planned in takewhile(lambda planned: planned.action == "skip", plan.stages):
                    assert planned.artifact
                    job.finish_stage(planned.stage, planned.artifact)
                if left := [planned for planned in plan.stages if planned.action != "skip"]:
                    if left[0].obstacle:
                        raise UsageError(left[0].obstacle)
                    _supervise(job, address, watch, signals)
        except BatonError as error:
            failure = error
        heartbeat = Heartbeat(state=_state_after(failure), error=str(failure) if failure else None)
        with suppress(OSError, BatonError):  # The disk may be full, and the user must still be told.
            job.run.write_heartbeat(heartbeat.state, heartbeat.error)
            publish(job.run.root / "logs")
    watch(status := job.run.status(heartbeat))
    if isinstance(failure, Stopped):
        return Outcome(status, 128 + (signals.first or signal.SIGTERM), failure)
    return Outcome(status, failure.exit_status if failure else 0, failure)


def _state_after(failure: BatonError | None) -> RunState:
    if failure is None:
        return "succeeded"
    return "stopped" if isinstance(failure, Stopped) else "gated" if isinstance(failure, GateFailed) else "failed"


def _supervise(job: Job, address: str | None, watch: Watcher, signals: _Signals) -> None:
    with DriverProcess.start(RunRequest(job, address), job.run.logs) as driver:
        beaten = time.monotonic()
        while driver.running(job.run.poll_seconds):
            if signals.insisted:
                raise Stopped("Stopped at once. The run resumes from its last checkpoint.")
            if signals.first and not job.run.stop_requested():
                job.run.request_stop()
            if time.monotonic() - beaten > _BEAT_SECONDS:
                job.run.write_heartbeat()
                beaten = time.monotonic()
            watch(status := job.run.status(Heartbeat()))
            if all(stage.finished for stage in status.stages.values()):
                return  # All that is left is for Ray Train to wind down.
            if signals.first and not any(stage.state in ("running", "gated") for stage in status.stages.values()):
                raise Stopped("Stopped.")  # There is nothing to save, and the workers may be waiting for room.
        try:
            driver.result()
        except DriverDied:
            if signals.first:  # A scheduler may signal every process of a job.
                raise Stopped("Stopped. The run resumes from its last checkpoint.") from None
            raise
