"""Runs a plan from the user's process, which imports neither torch nor Ray."""

import json
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from pipeline import errors
from pipeline.errors import BatonError, GateFailed, Stopped, explained
from pipeline.plan import Plan
from pipeline.runner.job import POLL_SECONDS, Job, begin_job
from pipeline.runner.processes import end_session
from pipeline.store import Store
from pipeline.store.runs import Pulse, RunState, RunStatus

Watcher = Callable[[RunStatus], None]

_BEAT_SECONDS = 5
# `timeout` and some schedulers signal both a process and its group, which must not count as insisting.
_ECHO_SECONDS = 1


@dataclass(frozen=True)
class Outcome:
    status: RunStatus
    exit_status: int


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
) -> Outcome:
    signals = _Signals()
    with signals.caught():
        job = begin_job(plan, store, until, tag)
        failure: BatonError | None = None
        try:
            with explained():
                for planned in takewhile(lambda planned: planned.action == "skip", plan.stages):
                    assert planned.artifact
                    job.settle(planned.stage, planned.artifact)
                if job.unfinished():
                    _supervise(job, address, watch, signals)
        except BatonError as error:
            failure = error
        pulse = Pulse(state=_state_after(failure), error=str(failure) if failure else None)
        with suppress(OSError):  # The disk may be full, and the user must still be told.
            job.run.beat(pulse.state, pulse.error)
    watch(status := job.run.status(pulse))
    if isinstance(failure, Stopped):
        return Outcome(status, 128 + (signals.first or signal.SIGTERM))
    return Outcome(status, failure.exit_status if failure else 0)


def _state_after(failure: BatonError | None) -> RunState:
    if failure is None:
        return "succeeded"
    return "stopped" if isinstance(failure, Stopped) else "gated" if isinstance(failure, GateFailed) else "failed"


def _supervise(job: Job, address: str | None, watch: Watcher, signals: _Signals) -> None:
    with _driver(job, address) as driver:
        assert driver.stdout
        beaten = time.monotonic()
        while not select.select([driver.stdout], [], [], POLL_SECONDS)[0] and driver.poll() is None:
            if signals.insisted:
                raise Stopped("Stopped at once. The run resumes from its last checkpoint.")
            if signals.first and not job.run.asked_to_stop():
                job.run.ask_to_stop()
            if time.monotonic() - beaten > _BEAT_SECONDS:
                job.run.beat()
                beaten = time.monotonic()
            watch(status := job.run.status(Pulse()))
            if all(stage.finished for stage in status.stages.values()):
                return  # All that is left is for Ray Train to wind down.
        line = driver.stdout.readline() if driver.poll() is None else b""
    if not line and signals.first:  # A scheduler may signal every process of a job.
        raise Stopped("Stopped. The run resumes from its last checkpoint.")
    if not line:
        raise BatonError("Ray's driver died. Run the same command to resume.")
    if failure := json.loads(line):
        raise getattr(errors, failure[0], BatonError)(failure[1])


@contextmanager
def _driver(job: Job, address: str | None) -> Iterator[subprocess.Popen[bytes]]:
    # Ray puts sockets here, whose paths may not exceed about 100 bytes.
    short = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="baton-", dir=short, ignore_cleanup_errors=True) as scratch,
        (job.run.logs / "driver.log").open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "pipeline.runner.driver"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=job.run.logs,
            # Out of the terminal's process group, so that Ctrl-C leaves the workers alive to save.
            start_new_session=True,
        ) as driver,
    ):
        try:
            assert driver.stdin
            driver.stdin.write(pickle.dumps((job, address, Path(scratch))))
            driver.stdin.flush()
            yield driver
        finally:
            end_session(driver.pid)
