"""A run is one attempt at a recipe. Its workers report progress, and receive stop requests, through its files."""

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

# A run whose last heartbeat is older than this is considered dead, on any machine.
HEARTBEAT_TIMEOUT_SECONDS = 60
# Rank 0 reports from two threads: the training thread and the checkpoint writer.
_REPORT_LOCK = threading.Lock()


def _pid_namespace() -> str:
    """Identify this boot's PID namespace. Containers on one host may each have their own."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _process_start_time(pid: int) -> float | None:
    """Return a live process's start time in seconds since boot, which guards against PID reuse."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - psutil.boot_time()
    except psutil.Error:
        return None


@lru_cache(maxsize=1)
def _exists_cached(path: AnyPath, time_bucket: float) -> bool:
    """Check whether a path exists, at most once per `time_bucket`, which serves only as a cache key."""
    return path.exists()


class RunHeader(Record):
    """The immutable description of a run, written when it starts."""

    recipe: dict[str, Any]  # With overrides applied and paths made absolute, so that `resume` needs no file.
    stages: list[str]
    outside: list[InputRef] = Field(default_factory=list)  # Its inputs from the store, which `gc` must keep.
    versions: dict[str, str] = Field(default_factory=dict)  # What names like `other/sft` resolved to, for `resume`.
    until: str | None = None
    tag: str | None = None
    job: str | None = None  # The Ray job id, if the run was submitted.
    host: str = Field(default_factory=socket.gethostname)
    machine: str = Field(default_factory=_pid_namespace)
    pid: int = Field(default_factory=os.getpid)
    birth: float | None = Field(default_factory=lambda: _process_start_time(os.getpid()))


class Heartbeat(Record):
    """A run's state, rewritten periodically to show that the run is alive."""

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
    """A handle on one run's folder in the store."""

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
        """The local folder for the run's logs."""
        return local_staging(self.root / "logs")

    @property
    def poll_seconds(self) -> float:
        """The interval between status writes or reads. It is longer for object stores, whose requests cost money."""
        return 0.25 if isinstance(self.root, Path) else 3.0

    def header(self) -> RunHeader:
        if header := RunHeader.read(self.root / "run.json"):
            return header
        raise Damaged(f"{self.root / 'run.json'} is missing.")

    def write_heartbeat(self, state: RunState = "running", error: str | None = None) -> None:
        Heartbeat(state=state, error=error).replace(self.root / "pulse.json")

    def heartbeat(self) -> Heartbeat:
        """Return the last heartbeat, or a failed one if the process that wrote it has died."""
        dead = Heartbeat(state="failed", error="The run was killed, or lost its machine. Run it again to resume.")
        try:
            heartbeat, header = Heartbeat.read(self.root / "pulse.json"), self.header()
        except Damaged:  # Heartbeats are not fsynced, so a power cut may leave a torn write.
            return dead
        if heartbeat is None or heartbeat.state != "running":
            return heartbeat or dead
        if header.machine == _pid_namespace():
            birth = _process_start_time(header.pid)
            if birth is None or header.birth is None or abs(birth - header.birth) > 1.5:
                return dead
        return heartbeat if time.time() - heartbeat.time < HEARTBEAT_TIMEOUT_SECONDS else dead

    def stage(self, name: str) -> StageStatus:
        with suppress(Damaged):
            return StageStatus.read(self.root / "stages" / f"{name}.json") or StageStatus()
        return StageStatus()

    def metrics_log(self, stage: str) -> AnyPath:
        """Return the path of the stage's live metrics, which has one JSON line per step."""
        return self.root / "stages" / f"{stage}.jsonl"

    def report(self, stage: str, **changes: Any) -> None:
        """Update fields of a stage's status."""
        with _REPORT_LOCK:
            self.stage(stage).model_copy(update=changes).replace(self.root / "stages" / f"{stage}.json")

    def notify(self, stage: str, notice: str) -> None:
        """Add a notice for the user to a stage's status, unless it is already there."""
        if notice not in (notices := self.stage(stage).notices):
            self.report(stage, notices=[*notices, notice])

    def request_stop(self) -> None:
        replace(self.root / "stop", b"")

    def clear_stop_request(self) -> None:
        remove(self.root / "stop")
        _exists_cached.cache_clear()

    def stop_requested(self) -> bool:
        stop = self.root / "stop"
        return stop.exists() if isinstance(stop, Path) else _exists_cached(stop, time.monotonic() // self.poll_seconds)

    def status(self, heartbeat: Heartbeat | None = None) -> RunStatus:
        """Return the status of the run and its stages. If the run died or stopped, so did any running stage."""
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
    """A stage's channel for reporting progress to the supervisor, and for polling for a stop request."""

    run: Run
    stage: str
    start_time: float = field(default_factory=time.time)

    @property
    def seconds(self) -> float:
        return time.time() - self.start_time

    def report(self, **changes: Any) -> None:
        self.run.report(self.stage, seconds=self.seconds, **changes)

    def notify(self, notice: str) -> None:
        self.run.notify(self.stage, notice)

    def stop_requested(self) -> bool:
        return self.run.stop_requested()
