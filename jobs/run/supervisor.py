"""The user's side of a run: starting the driver, monitoring it and handling signals. It imports no torch or Ray."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from jobs.plan.plan import Plan
from jobs.run.driver_process import DriverDied, DriverProcess, RunRequest
from jobs.run.job import Job, start_job
from pipeline.config.values import parse_duration
from pipeline.core.errors import BatonError, GateFailed, Stopped, StoreUnavailable, UsageError, explain_os_errors
from pipeline.io.paths import publish
from pipeline.store import Store
from pipeline.store.runs import Heartbeat, RunState, RunStatus, SweepPoint

Watcher = Callable[[RunStatus], None]

_HEARTBEAT_SECONDS = 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# `timeout` and some schedulers signal both a process and its group, which must not count as a second signal.
_DEBOUNCE_SECONDS = 1

_STOP_SECONDS = 30.0
_JOBS_PER_POLL = 4  # With more, each is polled less often.


@dataclass(frozen=True)
class RunOutcome:
    """How a run ended, and the exit status for the command."""

    status: RunStatus
    exit_status: int
    failure: BatonError | None


@dataclass
class _Signals:
    """The first signal asks the workers to save and stop. A second stops them at once, unless it is SIGUSR1."""

    first: int | None = None
    forced: bool = False
    _since: float = 0.0

    def _receive(self, number: int, _: object) -> None:
        if self.first is None:
            self.first = number
            self._since = time.monotonic()
        if number != signal.SIGUSR1:
            self.forced = time.monotonic() - self._since > _DEBOUNCE_SECONDS

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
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
    sweep: SweepPoint | None = None,
) -> RunOutcome:
    """Run the plan to its end, calling `watch` with its status."""

    def start(plan: Plan) -> Job:
        return replace(start_job(plan, store, until, tag, submission, sweep), profile=profile)

    return run_plans([plan], start, watch, address)[0]


def run_plans(
    plans: Sequence[Plan], start: Callable[[Plan], Job], watch: Watcher, address: str | None
) -> list[RunOutcome]:
    """Run the plans under one driver, which starts only if a stage has work to do. One may fail, and the rest go on."""
    signals = _Signals()
    outcomes: dict[str, RunOutcome] = {}

    def end(job: Job, failure: BatonError | None) -> None:
        heartbeat = Heartbeat(state=_state_after(failure), error=str(failure) if failure else None)
        with suppress(OSError, BatonError):  # The disk may be full, and the user must still be told.
            job.run.write_heartbeat(heartbeat.state, heartbeat.error)
            publish(job.run.root / "logs")
        outcomes[job.run.id] = RunOutcome(job.run.status(heartbeat), _exit_status(failure, signals), failure)
        watch(outcomes[job.run.id].status)

    with signals.caught(), explain_os_errors():
        jobs = [start(plan) for plan in plans]
        for job, plan in zip(jobs, plans, strict=True):
            failure = _failure_of(_skip_cached_stages, job, plan)
            if failure or not job.unfinished():
                end(job, failure)
        running = [job for job in jobs if job.run.id not in outcomes]
        if running:
            failure = _failure_of(_supervise, running, address, watch, signals, end)
            for job in running:
                if job.run.id not in outcomes:
                    own_failure = job.run.failure() if len(running) > 1 else None
                    end(job, own_failure or failure)
    return [outcomes[job.run.id] for job in jobs]


def _exit_status(failure: BatonError | None, signals: _Signals) -> int:
    if isinstance(failure, Stopped):
        return 128 + (signal.SIGINT if signals.first == signal.SIGINT else signal.SIGTERM)
    return failure.exit_status if failure else 0


def _failure_of(function: Callable[..., None], *arguments: Any) -> BatonError | None:
    try:
        with explain_os_errors():
            function(*arguments)
    except BatonError as error:
        return error
    return None


def _skip_cached_stages(job: Job, plan: Plan) -> None:
    for planned in plan.stages:
        if planned.action != "skip":
            if planned.blocker:
                raise UsageError(planned.blocker)
            return
        job.skip_stage(planned)


def _state_after(failure: BatonError | None) -> RunState:
    if failure is None:
        return "succeeded"
    if isinstance(failure, Stopped):
        return "stopped"
    return "gated" if isinstance(failure, GateFailed) else "failed"


def _supervise(
    jobs: Sequence[Job],
    address: str | None,
    watch: Watcher,
    signals: _Signals,
    end: Callable[[Job, BatonError | None], None],
) -> None:
    """Follow the driver. A job that ends before the others is ended at once, which frees its leases."""
    with DriverProcess.start(RunRequest(jobs, address), jobs[0].run.logs) as driver:
        running = [(job, job.run.status(Heartbeat())) for job in jobs]
        last_heartbeat = time.monotonic()
        last_advance = time.monotonic()
        while driver.running(jobs[0].run.poll_seconds * math.ceil(len(running) / _JOBS_PER_POLL)):
            if signals.forced:
                raise Stopped("Stopped at once. The run resumes from its last checkpoint.")
            before = _positions(running)
            heartbeat_is_due = time.monotonic() - last_heartbeat > _HEARTBEAT_SECONDS
            if heartbeat_is_due:
                last_heartbeat = time.monotonic()
            is_stopping = signals.first is not None
            running = [(job, _poll(job, status, watch, heartbeat_is_due, is_stopping)) for job, status in running]
            if all(_is_finished(status) for _, status in running):
                return  # All that is left is for the workers to wind down.
            if len(running) > 1:
                _end_finished(running, end)
            if not is_stopping or _positions(running) != before:
                last_advance = time.monotonic()
            if is_stopping:
                _check_worth_waiting(running, idle_seconds=time.monotonic() - last_advance)
        try:
            driver.result()
        except DriverDied:
            if signals.first:  # A scheduler may signal every process of a job.
                raise Stopped("Stopped. The run resumes from its last checkpoint.") from None
            raise


def _end_finished(running: list[tuple[Job, RunStatus]], end: Callable[[Job, BatonError | None], None]) -> None:
    """End the jobs that have finished or failed, and remove them from `running`."""
    for job, status in list(running):
        with suppress(StoreUnavailable):
            failure = job.run.failure()
            if failure or _is_finished(status):
                running.remove((job, status))
                end(job, failure)


def _check_worth_waiting(running: Sequence[tuple[Job, RunStatus]], idle_seconds: float) -> None:
    """After a signal, raise `Stopped` unless some workers may yet save."""
    if not any(state in ("running", "gated") for state, _ in _positions(running)):
        raise Stopped("Stopped.")  # There is nothing to save, and the workers may be waiting for capacity.
    if idle_seconds > max(starmap(_seconds_to_stop, running)):
        raise Stopped("Stopped without saving, as the step did not end. The run resumes from its last checkpoint.")


def _poll(job: Job, last: RunStatus, watch: Watcher, heartbeat_is_due: bool, is_stopping: bool) -> RunStatus:
    try:
        if is_stopping and not job.run.stop_requested():
            job.run.request_stop()
        if heartbeat_is_due:
            job.run.write_heartbeat()
        last = job.run.status(Heartbeat())
        watch(last)
    except StoreUnavailable:
        watch(_with_notice(last, "The store does not answer. The run goes on, and saves when it is back."))
    return last


def _is_finished(status: RunStatus) -> bool:
    return all(stage.finished for stage in status.stages.values())


def _positions(running: Sequence[tuple[Job, RunStatus]]) -> list[tuple[str, int | None]]:
    return [(stage.state, stage.step) for _, status in running for stage in status.stages.values()]


def _seconds_to_stop(job: Job, status: RunStatus) -> float:
    """How long the workers get after a signal: enough for two of their steps, or, once they are saving, the timeout."""
    seconds = _STOP_SECONDS
    for name, stage in status.stages.items():
        if stage.state != "running":
            continue
        if stage.phase == "saving":
            seconds += parse_duration(job.recipe.stages[name].resources.timeout)
        elif stage.metrics.get("tokens_per_second"):
            seconds += 2 * stage.metrics.get("tokens", 0) / stage.metrics["tokens_per_second"]
    return seconds


def _with_notice(status: RunStatus, notice: str) -> RunStatus:
    stages = {
        name: stage.model_copy(update={"notices": [*stage.notices, notice]}) if stage.state == "running" else stage
        for name, stage in status.stages.items()
    }
    return status.model_copy(update={"stages": stages})
