"""A run is one attempt at a recipe. Its workers report progress, and receive stop requests, through its files."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from pydantic import Field

from pipeline.core.errors import BatonError, Damaged, describe_error, restore_error
from pipeline.core.secrets import redacted
from pipeline.io.paths import AnyPath, local_staging, remove, replace, write_private
from pipeline.store.manifest import Hex, InputRef, Metrics
from pipeline.store.records import Record, RedactedSettings, RedactedText
from pipeline.store.results import Change

RunState = Literal["running", "succeeded", "failed", "gated", "stopped"]
StageState = Literal["pending", "running", "done", "cached", "failed", "gated", "stopped"]

# A run whose last heartbeat is older than this is considered dead, on any machine.
HEARTBEAT_TIMEOUT_SECONDS = 60
# The driver writes its record from several threads.
_DRIVER_LOCK = threading.Lock()
# It ends the ids of a sweep's runs, so that they can be skipped without being read.
_SWEEP_SUFFIX = "-sweep"

# A heartbeat keeps only a failure's message. After these two, running the recipe again can succeed.
KILLED = "The run was killed, or lost its machine. Run it again to resume."
UNRANKED = "Nobody has ranked"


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


def _is_alive(pid: int, birth: float | None) -> bool:
    started = _process_start_time(pid)
    return started is not None and birth is not None and abs(started - birth) <= 1.5


@lru_cache(maxsize=1)
def _exists_cached(path: AnyPath, time_bucket: float) -> bool:
    """Check whether a path exists, at most once per `time_bucket`, which serves only as a cache key."""
    return path.exists()


class SweepPoint(Record):
    """A run's place in a sweep."""

    sweep: str  # An id that the sweep's runs share.
    by: str  # `min` or `max`, and the STAGE.METRIC that ranks them.
    settings: RedactedSettings


class RunHeader(Record):
    """The immutable description of a run, written when it starts."""

    recipe: dict[str, Any]  # With overrides applied and paths made absolute, so that `resume` needs no file.
    has_secrets: bool = False  # If so, they are masked in `recipe`, and `Run.recipe_with_secrets` has them.
    stages: list[str]
    outside: list[InputRef] = Field(default_factory=list)  # Its external inputs from the store, which `gc` must keep.
    versions: dict[str, str] = Field(default_factory=dict)  # What names like `other/sft` resolved to, for `resume`.
    until: str | None = None
    tag: str | None = None
    job: str | None = None  # The Ray job id, if the run was submitted.
    upgrade: bool = False
    notices: dict[str, list[RedactedText]] = Field(default_factory=dict)  # What the plan had to say, by stage.
    rankings_of: str | None = None  # The id of the run that this one resumes, if it keeps that run's human rankings.
    sweep: SweepPoint | None = None
    host: str = Field(default_factory=socket.gethostname)
    machine: str = Field(default_factory=_pid_namespace)
    pid: int = Field(default_factory=os.getpid)
    birth: float | None = Field(default_factory=lambda: _process_start_time(os.getpid()))

    def redacted(self) -> Self:
        recipe = redacted(self.recipe)
        return self if recipe == self.recipe else self.model_copy(update={"recipe": recipe, "has_secrets": True})


class Heartbeat(Record):
    """A run's state, rewritten periodically to show that the run is alive."""

    state: RunState = "running"
    error: RedactedText | None = None
    time: float = Field(default_factory=time.time)


class DriverRecord(Record):
    """The driver's own heartbeat, and its notices by stage."""

    pid: int = Field(default_factory=os.getpid)
    birth: float | None = Field(default_factory=lambda: _process_start_time(os.getpid()))
    time: float = Field(default_factory=time.time)
    notices: dict[str, list[RedactedText]] = Field(default_factory=dict)
    failure: tuple[str, str] | None = None  # The error's class and message, if the driver has gone on to other runs.


class StageStatus(Record):
    state: StageState = "pending"
    phase: str | None = None  # While it runs: loading, training, saving and so on.
    artifact: str | None = None
    path: str | None = None
    step: int | None = None
    steps: int | None = None
    checkpoint_step: int | None = None
    resumed_from: int | None = None
    seconds: float | None = None
    metrics: Metrics = Field(default_factory=dict)
    baseline: dict[str, Change] = Field(default_factory=dict)  # Its evaluations beside its starting model's.
    evaluations: list[str] = Field(default_factory=list)  # The keys of their results.
    fingerprint: Hex | None = None
    notices: list[RedactedText] = Field(default_factory=list)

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
    waiting: bool = False  # Whether it ended for want of human rankings. Its `state` is then `failed`.

    @property
    def unfinished(self) -> bool:
        """Whether it is still running, or would go on if it were run again."""
        return self.state in ("running", "stopped") or self.waiting or self.error == KILLED


@dataclass(frozen=True)
class Run:
    """A handle on one run's folder in the store. Each record in it has one writer at a time."""

    root: AnyPath

    @classmethod
    def begin(cls, folder: AnyPath, header: RunHeader) -> Self:
        suffix = _SWEEP_SUFFIX if header.sweep else ""
        run = cls(folder / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}{suffix}")
        run.logs.mkdir(parents=True)
        run.write_heartbeat()
        public = header.redacted()
        if public.has_secrets:
            write_private(run._private_recipe, json.dumps(header.recipe).encode())
        public.create(run.root / "run.json")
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

    @property
    def _private_recipe(self) -> Path:
        """It is never uploaded, since a bucket has no files that only their owner can read."""
        return local_staging(self.root / "private.json")

    def header(self) -> RunHeader:
        """Return the run's description, in which any secrets are masked."""
        return self._stored_header().redacted()

    def header_if_intact(self) -> RunHeader | None:
        with suppress(Damaged):
            return self.header()
        return None

    @property
    def has_sweep_id(self) -> bool:
        return self.id.endswith(_SWEEP_SUFFIX)

    def is_plain(self) -> bool:
        """Whether its header is intact, and it is not a point of a sweep."""
        if self.has_sweep_id:
            return False
        header = self.header_if_intact()
        return header is not None and not header.sweep

    def recipe_with_secrets(self) -> dict[str, Any] | None:
        """Return the recipe as it was given, or None if its secrets belong to another user or machine."""
        header = self._stored_header()
        if not header.has_secrets:
            return header.recipe
        with suppress(OSError, ValueError):
            return json.loads(self._private_recipe.read_bytes())
        return None

    def _stored_header(self) -> RunHeader:
        header = RunHeader.read(self.root / "run.json")
        if not header:
            raise Damaged(f"{self.root / 'run.json'} is missing.")
        return header

    def write_heartbeat(self, state: RunState = "running", error: str | None = None) -> None:
        Heartbeat(state=state, error=error).replace(self.root / "pulse.json")

    def heartbeat(self) -> Heartbeat:
        """Return the last heartbeat, or a failed one if the run has died. It lives for as long as its driver does."""
        dead = Heartbeat(state="failed", error=KILLED)
        try:
            heartbeat = Heartbeat.read(self.root / "pulse.json")
            header = self._stored_header()
        except Damaged:  # Heartbeats are not fsynced, so a power cut may leave a torn write.
            return dead
        if heartbeat is None or heartbeat.state != "running":
            return heartbeat or dead
        driver = self._driver_record()
        if header.machine == _pid_namespace():
            if not _is_alive(header.pid, header.birth):
                return dead
            if driver and _is_alive(driver.pid, driver.birth):
                return heartbeat
        last_heard = max(heartbeat.time, driver.time if driver else 0)
        return heartbeat if time.time() - last_heard < HEARTBEAT_TIMEOUT_SECONDS else dead

    def write_driver_record(self, stage: str = "", notice: str | None = None, error: BatonError | None = None) -> None:
        """Renew the driver's heartbeat, with any notice for the user or the run's error. Only it calls this."""
        with _DRIVER_LOCK:
            record = self._driver_record()
            notices = record.notices if record else {}
            failure = record.failure if record else None
            if notice and notice not in notices.get(stage, ()):
                notices = notices | {stage: [*notices.get(stage, ()), notice]}
            if error:
                failure = describe_error(error)
            DriverRecord(notices=notices, failure=failure).replace(self.root / "driver.json")

    def failure(self) -> BatonError | None:
        record = self._driver_record()
        return restore_error(*record.failure) if record and record.failure else None

    def notify(self, stage: str, notice: str) -> None:
        """Show a notice from the driver. A running stage has its own record, which `Progress` writes."""
        self.write_driver_record(stage, notice)

    def _driver_record(self) -> DriverRecord | None:
        return DriverRecord.read_if_intact(self.root / "driver.json")

    def rankings_folder(self) -> AnyPath:
        """Return where the run pins the human rankings that it trains on."""
        return self.root.parent / (self.header().rankings_of or self.id) / "rankings"

    def stage(self, name: str) -> StageStatus:
        return StageStatus.read_if_intact(self.root / "stages" / f"{name}.json") or StageStatus()

    def metrics_log(self, stage: str) -> AnyPath:
        """Return the path of the stage's live metrics, which has one JSON line per step."""
        return self.root / "stages" / f"{stage}.jsonl"

    def trace(self, stage: str) -> AnyPath:
        return self.root / "logs" / f"{stage}.trace.json"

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
        header = self._stored_header()
        driver = self._driver_record()
        driver_notices = driver.notices if driver else {}
        stages = {}
        for name in header.stages:
            stage = self.stage(name)
            notices = [*header.notices.get(name, ()), *driver_notices.get(name, ()), *stage.notices]
            changes: dict[str, Any] = {"notices": list(dict.fromkeys(notices))}
            if stage.state == "running" and heartbeat.state in ("failed", "stopped"):
                changes |= {"state": heartbeat.state, "phase": None}
            stages[name] = stage.model_copy(update=changes)
        return RunStatus(
            name=self.name,
            run=self.id,
            state=heartbeat.state,
            error=heartbeat.error,
            logs=str(self.root / "logs"),
            stages=stages,
            waiting=(heartbeat.error or "").startswith(UNRANKED),
        )
