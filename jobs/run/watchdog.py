"""Noticing that a worker makes no progress, and saying where it is stuck.

A thread on each worker follows `pipeline.core.activity`. Halfway to the timeout it records the worker's stack in the
store, and the trainers' rank 0 warns the user. At the timeout it ends the worker, and the driver reports the stacks.
"""

import faulthandler
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from types import CoroutineType, FrameType

import psutil

from pipeline.config.values import parse_duration
from pipeline.core import activity
from pipeline.core.errors import BatonError
from pipeline.io.paths import AnyPath, remove, sorted_glob
from pipeline.store.code import tracing
from pipeline.store.progress import Progress
from pipeline.store.records import Record
from pipeline.store.runs import Run

_POLL_SECONDS = 0.5
# These phases are spent inside libraries, which report no progress. There, I/O or a change in memory counts as some.
_SILENT_PHASES = ("loading", "compiling", "saving")
_MIN_SILENT_SECONDS = 600
_PROGRESS_BYTES = 2**20
_FRAMES_SHOWN = 6
_STACKS_SHOWN = 4
_TRAINER = "Worker"


class Stall(Record):
    role: str  # What a message calls the worker.
    rank: int
    phase: str
    stack: str
    in_user_code: bool


@contextmanager
def watching(
    run: Run, timeout: str, rank: int, progress: Progress | None = None, role: str = _TRAINER
) -> Iterator[None]:
    """Watch the calling thread. The one worker that has the stage's `progress` also reports its phase, and warns."""
    done = threading.Event()
    describe = partial(_stall, role, rank, threading.get_ident())
    clock = _IdleClock(parse_duration(timeout))
    watch = partial(_watch, _stall_file(run, role, rank), clock, describe, progress, done)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        done.set()
        watchdog.join()


def _watch(
    record: AnyPath,
    clock: "_IdleClock",
    describe: Callable[[str], Stall],
    progress: Progress | None,
    done: threading.Event,
) -> None:
    state = "quiet"  # Then "recorded", and with `progress` "warned".
    while not done.wait(_POLL_SECONDS):
        clock.poll()
        with suppress(BatonError, OSError):  # A full disk must not stop the watchdog.
            if progress and clock.phase != progress.status.phase:
                progress.report(phase=clock.phase)
            if not clock.seconds and state != "quiet":
                state = "quiet"
                remove(record)
            elif state == "quiet" and clock.seconds >= clock.limit / 2:
                state = "recorded"
                describe(clock.phase).replace(record)
            elif state == "recorded" and progress and clock.seconds >= clock.limit * 0.6:
                state = "warned"  # By now the other ranks have recorded their stacks.
                stalls = describe_stalls(read_stalls(progress.run))
                progress.notify(f"Warning: no progress for {clock.seconds:.0f}s. {stalls}")
        if clock.seconds >= clock.limit:
            faulthandler.dump_traceback(sys.__stderr__ or 2)
            os._exit(1)
    with suppress(BatonError, OSError):
        if state != "quiet" and clock.has_ticked:
            remove(record)


class _IdleClock:
    """The time since the last sign of progress. It counts polls, so a process that was suspended has not hung."""

    def __init__(self, timeout: float) -> None:
        self.seconds = 0.0
        self.phase = activity.current_phase
        self._timeout = timeout
        self._ticks = activity.ticks
        self._bytes = _bytes_moved()

    @property
    def limit(self) -> float:
        return max(self._timeout, _MIN_SILENT_SECONDS) if self.phase in _SILENT_PHASES else self._timeout

    @property
    def has_ticked(self) -> bool:
        return self._ticks != activity.ticks

    def poll(self) -> None:
        self.phase = activity.current_phase
        moved = _bytes_moved()
        has_moved = self.phase in _SILENT_PHASES and abs(moved - self._bytes) > _PROGRESS_BYTES
        if self.has_ticked or has_moved:
            self.seconds = 0.0
        else:
            self.seconds += _POLL_SECONDS
        self._ticks = activity.ticks
        self._bytes = moved


def _bytes_moved() -> int:
    process = psutil.Process()
    io = process.io_counters() if hasattr(process, "io_counters") else None  # macOS has none.
    return process.memory_info().rss + (io.read_chars + io.write_chars if io else 0)


def _stall(role: str, rank: int, thread: int, phase: str) -> Stall:
    stacks = {ident: _stack(frame) for ident, frame in sys._current_frames().items()}
    stack = stacks[thread]
    in_user_code = tracing.is_running()
    if in_user_code:  # An async function is on the event loop's thread or, while it awaits, on none.
        candidates = chain([stack], _awaiting_stacks(), stacks.values())
        stack = next((frames for frames in candidates if any(map(tracing.is_users, frames))), stack)
    users = list(filter(tracing.is_users, stack))
    if users:
        stack = stack[stack.index(users[0]) :]
    shown = [frame for frame in users[-1:] if frame not in stack[-_FRAMES_SHOWN:]] + stack[-_FRAMES_SHOWN:]
    lines = traceback.StackSummary.extract((frame, frame.f_lineno) for frame in shown).format()
    return Stall(role=role, rank=rank, phase=phase, stack="".join(lines).rstrip(), in_user_code=in_user_code)


def _stack(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _awaiting_stacks() -> Iterator[list[FrameType]]:
    """For each suspended coroutine, its frame and those of the coroutines that it awaits. The loop may be TRL's."""
    for coroutine in gc.get_objects():
        frames = []
        while type(coroutine) is CoroutineType and coroutine.cr_suspended and coroutine.cr_frame:
            frames.append(coroutine.cr_frame)
            coroutine = coroutine.cr_await
        if frames:
            yield frames


def _stall_file(run: Run, role: str, rank: int) -> AnyPath:
    return run.root / "stalls" / f"{role.lower().replace(' ', '-')}-{rank}.json"


def read_stalls(run: Run) -> list[Stall]:
    """The trainers'. They wait for one another, so one that hangs stalls them all."""
    stalls = map(Stall.read_if_intact, sorted_glob(run.root, "stalls/*.json"))
    return [stall for stall in stalls if stall and stall.role == _TRAINER]


def pop_stall(run: Run, role: str, rank: int) -> Stall | None:
    """Read and remove what a worker that has ended recorded."""
    record = _stall_file(run, role, rank)
    stall = Stall.read_if_intact(record)
    remove(record)
    return stall


def clear_stalls(run: Run) -> None:
    remove(run.root / "stalls")


def describe_stalls(stalls: Sequence[Stall]) -> str:
    """Group the workers by their stacks. A stack in the user's code comes first, and then the rarer ones."""
    by_place: dict[tuple[bool, str, str, str], list[Stall]] = {}
    for stall in sorted(stalls, key=lambda stall: stall.rank):
        by_place.setdefault((stall.in_user_code, stall.role, stall.phase, stall.stack), []).append(stall)
    groups = sorted(by_place.values(), key=lambda group: (not group[0].in_user_code, len(group)))
    lines = []
    for first, *others in groups[:_STACKS_SHOWN]:
        verb = f"and {len(others)} more are" if others else "is"
        lines.append(f"{first.role} {first.rank} {verb} stuck while {first.phase}, at:\n{first.stack}")
    return "\n".join(lines)
