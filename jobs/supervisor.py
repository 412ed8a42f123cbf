"""The user's side of a run: starting the driver, monitoring it and handling signals. It imports no torch or Ray."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from jobs.driver_process import DriverDied, DriverProcess, RunRequest
from jobs.job import Job, start_job
from jobs.plan import Plan
from pipeline.config.values import parse_duration
from pipeline.core.errors import BatonError, GateFailed, Stopped, StoreUnavailable, UsageError, explain_os_errors
from pipeline.core.paths import publish
from pipeline.store import Store
from pipeline.store.runs import Heartbeat, RunState, RunStatus

Watcher = Callable[[RunStatus], None]

_HEARTBEAT_SECONDS = 5
# `timeout` and some schedulers signal both a process and its group, which must not count as a second signal.
_DEBOUNCE_SECONDS = 1

_STOP_SECONDS = 30.0


@dataclass(frozen=True)
class Outcome:
    """How a run ended, and the exit status for the command."""

    status: RunStatus
    exit_status: int
    failure: BatonError | None


@dataclass
class _Signals:
    """Records SIGINT and SIGTERM. The first asks the workers to save and stop, and a second stops them at once."""

    first: int | None = None
    forced: bool = False
    _since: float = field(default=0.0)

    def _receive(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._since = number, time.monotonic()
        self.forced = time.monotonic() - self._since > _DEBOUNCE_SECONDS

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        old_handlers = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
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
    profile: bool = False,
) -> Outcome:
    """Run the plan to its end, calling `watch` with its status. The driver starts only if a stage has work to do."""
    signals = _Signals()
    with signals.caught(), explain_os_errors():
        job = replace(start_job(plan, store, until, tag, submission), profile=profile)
        failure: BatonError | None = None
        try:
            with explain_os_errors():
                for planned in takewhile(lambda planned: planned.action == "skip", plan.stages):
                    job.skip_stage(planned)
                if remaining := [planned for planned in plan.stages if planned.action != "skip"]:
                    if remaining[0].obstacle:
                        raise UsageError(remaining[0].obstacle)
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
        status, last_heartbeat, last_advance = job.run.status(Heartbeat()), time.monotonic(), time.monotonic()
        while driver.running(job.run.poll_seconds):
            if signals.forced:
                raise Stopped("Stopped at once. The run resumes from its last checkpoint.")
            before = _position(status)
            try:
                if signals.first and not job.run.stop_requested():
                    job.run.request_stop()
                if time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS:
                    job.run.write_heartbeat()
                    last_heartbeat = time.monotonic()
                watch(status := job.run.status(Heartbeat()))
            except StoreUnavailable:
                watch(_with_notice(status, "The store does not answer. The run goes on, and saves when it is back."))
            if all(stage.finished for stage in status.stages.values()):
                return  # All that is left is for Ray Train to wind down.
            if not signals.first or _position(status) != before:
                last_advance = time.monotonic()
            if signals.first and not any(stage.state in ("running", "gated") for stage in status.stages.values()):
                raise Stopped("Stopped.")  # There is nothing to save, and the workers may be waiting for capacity.
            if time.monotonic() - last_advance > _seconds_to_stop(job, status):
                raise Stopped(
                    "Stopped without saving, as the step did not end. The run resumes from its last checkpoint."
                )
        try:
            driver.result()
        except DriverDied:
            if signals.first:  # A scheduler may signal every process of a job.
                raise Stopped("Stopped. The run resumes from its last checkpoint.") from None
            raise


def _position(status: RunStatus) -> list[tuple[str, int | None]]:
    return [(stage.state, stage.step) for stage in status.stages.values()]


def _seconds_to_stop(job: Job, status: RunStatus) -> float:
    """How long the workers get after a signal: enough for two of their steps, or, once they are saving, the timeout."""
    seconds = _STOP_SECONDS
    for name, stage in status.stages.items():
        if stage.state == "running" and stage.phase == "saving":
            seconds += parse_duration(job.recipe.stages[name].resources.timeout)
        elif stage.state == "running" and (rate := stage.metrics.get("tokens_per_second")):
            seconds += 2 * stage.metrics.get("tokens", 0) / rate
    return seconds


def _with_notice(status: RunStatus, notice: str) -> RunStatus:
    stages = {
        name: stage.model_copy(update={"notices": [*stage.notices, notice]}) if stage.state == "running" else stage
        for name, stage in status.stages.items()
    }
    return status.model_copy(update={"stages": stages})
