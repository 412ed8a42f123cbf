"""The user's side of a run: starting the driver, following it and taking signals. It imports no torch or Ray."""

import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from jobs.driver_process import DoctorRequest, DriverDied, DriverProcess, RunRequest
from jobs.job import Job, start_job
from jobs.plan import Plan
from pipeline.core.errors import BatonError, GateFailed, Stopped, UsageError, explain_os_errors
from pipeline.core.paths import create, publish, remove
from pipeline.store import Store
from pipeline.store.records import Record
from pipeline.store.runs import Heartbeat, RunState, RunStatus
from pipeline.store.store import check_store

Watcher = Callable[[RunStatus], None]

_BEAT_SECONDS = 5
# `timeout` and some schedulers signal both a process and its group, which must not count as insisting.
_ECHO_SECONDS = 1

_SECONDS = 600
_LOG_CHARACTERS = 2000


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


class DoctorReport(Record):
    store: str
    nodes: list[dict[str, Any]]
    versions: dict[str, str]
    collective: dict[str, Any]


def diagnose(plan: Plan | None, store: Store, address: str | None) -> DoctorReport:
    """Raises what is wrong."""
    stages, outside = (list(plan.recipe.stages.values()), list(plan.outside.values())) if plan else ([], [])
    check_store(store.root)
    create(marker := store.root / f".{uuid.uuid4().hex}.probe", b"")
    try:
        with (
            tempfile.TemporaryDirectory() as logs,
            DriverProcess.start(DoctorRequest(marker, stages, outside, address), Path(logs)) as driver,
        ):
            if driver.running(_SECONDS):
                log = Path(logs, "driver.log").read_text(errors="replace")[-_LOG_CHARACTERS:]
                raise BatonError(f"The checks did not end. Other jobs may hold the cluster. Ray's log ends:\n{log}")
            return DoctorReport(store=str(store.root), **driver.result())
    finally:
        remove(marker)
