"""What people made of sampled replies. Records are only ever added, so nobody's work can be overwritten."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from pipeline.core.paths import AnyPath
from pipeline.store.records import Record

_REQUESTS_AT_ONCE = 16


class Judgement(Record):
    item: int  # The row of the samples.
    rater: str
    verdict: Literal["ranked", "skipped", "undone"]
    ranks: list[int | None] = Field(default_factory=list)  # For each reply that was shown. 1 is the best.
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))


class LabelStore:
    """The judgements of one artifact, numbered in the order they were made by any process."""

    def __init__(self, store_root: AnyPath, digest: str) -> None:
        self.root, self._turn = store_root / "labels" / digest, threading.Lock()
        self._standing: dict[tuple[str, int], Judgement] = {}
        self._count = max((int(each.stem) for each in self.root.glob("[0-9]*.json")), default=0)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            for judgement in filter(None, threads.map(Judgement.read, map(self._place, range(1, self._count + 1)))):
                self._enter(judgement)

    def current(self) -> list[Judgement]:
        """Each rater's last word on each item, oldest first."""
        with self._turn:
            self._catch_up()
            return list(self._standing.values())

    def add(self, judgement: Judgement) -> None:
        """Returns once it is durable."""
        with self._turn:
            while not judgement.create(self._place(self._count + 1)):
                self._catch_up()

    def _catch_up(self) -> None:
        while judgement := Judgement.read(self._place(self._count + 1)):
            self._count += 1
            self._enter(judgement)

    def _enter(self, judgement: Judgement) -> None:
        self._standing.pop(key := (judgement.rater, judgement.item), None)
        if judgement.verdict != "undone":
            self._standing[key] = judgement

    def _place(self, number: int) -> AnyPath:
        return self.root / f"{number:08d}.json"
