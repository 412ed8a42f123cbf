"""Human rankings of sampled completions, kept as an append-only log so that no rater's work can be overwritten."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from pipeline.io.paths import AnyPath
from pipeline.store.records import Record

_MAX_CONCURRENT_REQUESTS = 16


class Judgement(Record):
    """One rater's ranking of one item, or their skipping or undoing of it."""

    item: int  # The row's index in the samples artifact.
    rater: str
    verdict: Literal["ranked", "skipped", "undone"]
    ranks: list[int | None] = Field(default_factory=list)  # One per completion shown. 1 is the best.
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))


class LabelStore:
    """The judgements of one samples artifact, numbered in order of arrival across all processes."""

    def __init__(self, store_root: AnyPath, digest: str) -> None:
        self.root = store_root / "labels" / digest
        self._lock = threading.Lock()
        self._log: list[Judgement] = []
        self._latest: dict[tuple[str, int], Judgement] = {}
        self._count = max((int(path.stem) for path in self.root.glob("[0-9]*.json")), default=0)
        paths = [self._path(number) for number in range(1, self._count + 1)]
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as threads:
            for judgement in threads.map(Judgement.read, paths):
                if judgement:
                    self._apply(judgement)

    def current(self) -> list[Judgement]:
        """Return each rater's latest judgement of each item, oldest first."""
        with self._lock:
            self._read_new()
            return list(self._latest.values())

    def history(self) -> list[Judgement]:
        """Return the judgements that took effect, oldest first, including those that were replaced or undone."""
        with self._lock:
            self._read_new()
            return list(self._log)

    def add(self, judgement: Judgement) -> None:
        """Append a judgement, and return once it is durable."""
        with self._lock:
            while not judgement.create(self._path(self._count + 1)):
                self._read_new()

    def _read_new(self) -> None:
        while judgement := Judgement.read(self._path(self._count + 1)):
            self._count += 1
            self._apply(judgement)

    def _apply(self, judgement: Judgement) -> None:
        key = (judgement.rater, judgement.item)
        earlier = self._latest.get(key)
        if earlier and earlier.verdict == "ranked" and judgement.verdict == "skipped":
            return  # It came from a page that was out of date. Only an undo withdraws a ranking.
        self._log.append(judgement)
        self._latest.pop(key, None)
        if judgement.verdict != "undone":
            self._latest[key] = judgement

    def _path(self, number: int) -> AnyPath:
        return self.root / f"{number:08d}.json"
