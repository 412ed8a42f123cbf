"""One attempt at a recipe. Its workers report through these files, and are asked to stop through them."""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from pydantic import Field

from pipeline.core.errors import Damaged
from pipeline.core.paths import AnyPath, local_staging, remove, replace
from pipeline.store.manifest import Hex, InputRef, Metrics
from pipeline.store.records import Record

RunState = Literal["running", "succeeded", "failed", "gated", "stopped"]
StageState = Literal["pending", "running", "done", "cached", "failed", "gated", "stopped"]

# A run that has not been heard from for this long is taken for dead, wherever it is.
SILENCE_SECONDS = 60
# The leader reports from two threads: the one that trains, and the one that writes checkpoints.
_REPORTING = threading.Lock()


def _machine() -> str:
    """Names the space in which process ids mean something. Containers on one host may each have their own."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _birth(pid: int) -> float | None:
    """Seconds from boot to a live process's start, which tells it from a later one with the same id."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


@lru_cache(maxsize=1)
def _existed(place: AnyPath, period: float) -> bool:
    return place.exists()


class RunHeader(Record):
    recipe: dict[str, Any]  # With overrides applied and paths made absolute, so that `resume` needs no file.
    stages: list[str]
    outside: list[InputRef] = Field(default_factory=list)  # What it takes from the store, which `gc` must leave.
    versions: dict[str, str] = Field(default_factory=dict)  # What names such as `other/sft` meant, for `resume`.
    until: str | None = None
    tag: str | None = None
    job: str | None = None  # Its id with Ray, if it was submitted.
    host: str = Field(default_factory=socket.gethostname)
    machine: str = Field(default_factory=_machine)
    pid: int = Field(default_factory=os.getpid)
    birth: float | None = Field(default_factory=lambda: _birth(os.getpid()))


class Heartbeat(Record):
    state: RunState = "running"
    error: str | None = None
    time: float = Field(default_factory=time.time)


class StageStatus(Record):
    state: StageState = "pending"
    artifact: str | None = None
    path: str | None = None
    step: int | None = None
    steps: int | None = None
    checkpoint_step: int | None = None
    resumed_from: int | None = None
    seconds: float | None = None
    metrics: Metrics = Field(default_factory=dict)
    fingerprint: Hex | None = None
    notices: list[str] = Field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.state in ("done", "cached")


class RunStatus(Record):
    name: str
    run: str
    state: RunState
    error: str | None
    logs: str
    stages: dict[str, StageStatus]


@dataclass(frozen=True)
class Run:
    root: AnyPath

    @classmethod
    def begin(cls, folder: AnyPath, header: RunHeader) -> Self:
        run = cls(folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}")
        run.logs.mkdir(parents=True)
        run.write_heartbeat()
        header.create(run.root / "run.json")
        return run

    @property
    def name(self) -> str:
        return self.root.parent.name

    @property
    def id(self) -> str:
        return self.root.name

    @property
    def logs(self) -> Path:
        """On this machine."""
        return local_staging(self.root / "logs")

    @property
    def poll_seconds(self) -> float:
        """Between two reports, or two looks at them. Each request to an object store takes time, and is paid for."""
        return 0.25 if isinstance(self.root, Path) else 3.0

    def header(self) -> RunHeader:
        if header := RunHeader.read(self.root / "run.json"):
            return header
        raise Damaged(f"{self.root / 'run.json'} is missing.")

    def write_heartbeat(self, state: RunState = "running", error: str | None = None) -> None:
        Heartbeat(state=state, error=error).replace(self.root / "pulse.json")

    def heartbeat(self) -> Heartbeat:
        """The run's state as last written, corrected if the writer has since died."""
        dead = Heartbeat(state="failed", error="The run was killed, or lost its machine. Run it again to resume.")
        try:
            heartbeat, header = Heartbeat.read(self.root / "pulse.json"), self.header()
        except Damaged:  # Progress is not flushed to disk, so a power cut may tear it.
            return dead
        if heartbeat is None or heartbeat.state != "running":
            return heartbeat or dead
        if header.machine == _machine():
            birth = _birth(header.pid)
            if birth is None or header.birth is None or abs(birth - header.birth) > 1.5:
                return dead
        return heartbeat if time.time() - heartbeat.time < SILENCE_SECONDS else dead

    def stage(self, name: str) -> StageStatus:
        with suppress(Damaged):
            return StageStatus.read(self.root / "stages" / f"{name}.json") or StageStatus()
        return StageStatus()

    def metrics_log(self, stage: str) -> AnyPath:
        """A line of JSON for each step so far."""
        return self.root / "stages" / f"{stage}.jsonl"

    def report(self, stage: str, **changes: Any) -> None:
        with _REPORTING:
            self.stage(stage).model_copy(update=changes).replace(self.root / "stages" / f"{stage}.json")

    def notify(self, stage: str, notice: str) -> None:
        if notice not in (notices := self.stage(stage).notices):
            self.report(stage, notices=[*notices, notice])

    def request_stop(self) -> None:
        replace(self.root / "stop", b"")

    def clear_stop_request(self) -> None:
        remove(self.root / "stop")
        _existed.cache_clear()

    def stop_requested(self) -> bool:
        stop = self.root / "stop"
        return stop.exists() if isinstance(stop, Path) else _existed(stop, time.monotonic() // self.poll_seconds)

    def status(self, heartbeat: Heartbeat | None = None) -> RunStatus:
        heartbeat = heartbeat or self.heartbeat()
        stages = {name: self.stage(name) for name in self.header().stages}
        if heartbeat.state in ("failed", "stopped"):
            for name, stage in stages.items():
                if stage.state == "running":
                    stages[name] = stage.model_copy(update={"state": heartbeat.state})
        logs = str(self.root / "logs")
        return RunStatus(
            name=self.name, run=self.id, state=heartbeat.state, error=heartbeat.error, logs=logs, stages=stages
        )


@dataclass(frozen=True)
class Progress:
    """How one stage of a run reports to the supervisor, and learns that it should stop."""

    run: Run
    stage: str
    began: float = field(default_factory=time.time)

    @property
    def seconds(self) -> float:
        return time.time() - self.began

    def report(self, **changes: Any) -> None:
        self.run.report(self.stage, seconds=self.seconds, **changes)

    def notify(self, notice: str) -> None:
        self.run.notify(self.stage, notice)

    def stop_requested(self) -> bool:
        return self.run.stop_requested()
