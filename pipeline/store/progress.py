"""The status record of a running stage. Whichever process runs the stage is its only writer."""

import threading
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.errors import BatonError
from pipeline.store.runs import Run, StageStatus


class Progress:
    """Reports a stage's progress to the supervisor, and polls for a stop request.

    With an object store a thread does both, so that training waits neither for a request nor for an outage to end.
    """

    def __init__(self, run: Run, stage: str) -> None:
        self.run = run
        self.stage = stage
        self._began = time.time()
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._stop_requested = False
        self._syncing_since: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self.run, self.stage)

    @cached_property
    def status(self) -> StageStatus:
        """It starts as the stored status, so that a restart keeps the notices of the workers before it."""
        return self.run.stage(self.stage)

    @property
    def store_is_down(self) -> bool:
        since = self._syncing_since
        return since is not None and time.monotonic() - since > self.run.poll_seconds

    def report(self, **changes: Any) -> None:
        with self._lock:
            self.status = self.status.model_copy(update={"seconds": time.time() - self._began} | changes)
            if isinstance(self.run.root, Path) or self._closed:
                self._write()
                return
            self._changed.set()
            if not self._thread:
                self._thread = threading.Thread(target=self._sync, daemon=True)
                self._thread.start()

    def notify(self, notice: str) -> None:
        with self._lock:
            if notice not in self.status.notices:
                self.report(notices=[*self.status.notices, notice])

    def stop_requested(self) -> bool:
        return self._stop_requested if self._thread else self.run.stop_requested()

    def close(self) -> None:
        """Return once the store has the last report."""
        if self._thread and not self._closed:
            self._closed = True
            self._changed.set()
            self._thread.join()
            self._write()

    def _sync(self) -> None:
        while not self._closed:
            changed = self._changed.is_set()
            self._syncing_since = time.monotonic()
            self._changed.clear()
            with suppress(BatonError, OSError):  # A fault that lasts is raised by the next commit, or by `close`.
                if changed:
                    self._write()
                self._stop_requested = self.run.stop_requested()
            self._syncing_since = None
            if not self._closed:
                self._changed.wait(self.run.poll_seconds)

    def _write(self) -> None:
        self.status.replace(self.run.root / "stages" / f"{self.stage}.json")
