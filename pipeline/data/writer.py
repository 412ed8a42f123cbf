"""Runs stages whose artifact is a file of rows. Rows are committed in parts, so a stop loses at most one part."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.config.stage import StageConfig
from pipeline.core import activity, fallbacks
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Stopped
from pipeline.core.hardware import environment
from pipeline.data.preferences import to_jsonl
from pipeline.store.manifest import Manifest, Origin, Snapshot, Summary
from pipeline.store.progress import Progress
from pipeline.store.work import ARTIFACT, WorkDir, part_slot

ROWS_PER_PART = 256


class InferenceTask(ABC):
    """An algorithm that runs frozen models to produce rows."""

    phase: activity.Phase
    file: str  # The name of the output file.
    count: int  # How many rows there will be, at most.
    notice: str  # Shown to the user before the stage starts.

    @abstractmethod
    def rows(self, indices: range) -> list[dict[str, Any]]:
        """Produce the rows with these indices. Runs on every rank."""

    @abstractmethod
    def summary(self, rows: Sequence[dict[str, Any]]) -> Summary:
        """Compute the stage's metrics from all the rows. Runs on rank 0."""


@dataclass(frozen=True)
class RowWriter:
    """Runs an `InferenceTask` part by part, reusing committed parts, and joins them into the artifact."""

    task: InferenceTask
    config: StageConfig
    origin: Origin
    work: WorkDir
    progress: Progress
    pg: ProcessGroup

    def write(self) -> Snapshot:
        if self.pg.is_main:
            self.progress.notify(self.task.notice)
        starts, parts = range(0, self.task.count, ROWS_PER_PART), []
        for index, start in enumerate(starts):
            if self.pg.is_main:
                self.progress.report(step=index, steps=len(starts))
            if self.pg.broadcast(self.progress.stop_requested):
                raise Stopped(f"Stopped after {start:,} rows, which are saved.")
            parts.append(
                self._load_or_write_part(f"{index:06d}", range(start, min(start + ROWS_PER_PART, self.task.count)))
            )
        return self.pg.broadcast(lambda: self._join(parts))

    def _load_or_write_part(self, name: str, indices: range) -> Snapshot:
        if part := self.pg.broadcast(lambda: self.work.intact_part(name)):
            return part
        with activity.phase(self.task.phase):
            content = to_jsonl(self.task.rows(indices))
        return self.pg.broadcast(lambda: self._commit(part_slot(name), content))

    def _join(self, parts: Sequence[Snapshot]) -> Snapshot:
        content = b"".join(part.path(self.task.file).read_bytes() for part in parts)
        summary = self.task.summary(list(map(json.loads, content.splitlines())))
        details = {"settings": self.config.in_full(), "environment": environment(), **summary.details}
        details |= fallbacks.details()
        artifact = self._commit(ARTIFACT, content, step=len(parts), metrics=summary.metrics, details=details)
        self.work.remove_unused_parts(artifact)
        return artifact

    def _commit(self, slot: str, content: bytes, **fields: Any) -> Snapshot:
        with self.work.staging() as staging:
            (staging.folder / self.task.file).write_bytes(content)
            files = staging.seal()
        product = self.config.product
        return self.work.commit(
            slot, Manifest(origin=self.origin, product=product, prefix=staging.prefix, files=files, **fields)
        )
