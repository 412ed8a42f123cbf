"""Sampled replies, and their rankings as data that a stage can read."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.core.paths import create
from pipeline.data.rows import Message
from pipeline.store import Store
from pipeline.store.inputs import Stored
from pipeline.store.labels import Judgement, LabelStore
from pipeline.store.manifest import Snapshot, raise_if_damaged
from pipeline.store.runs import Run

SAMPLES, RANKINGS = "samples.jsonl", "rankings.jsonl"


class Unranked(UsageError):
    """A stage cannot run until people have ranked its data."""


@dataclass(frozen=True)
class SampledPrompt:
    prompt: list[Message]
    samples: list[str]  # Not `replies`, which a reader of rankings would take to be listed best first.
    models: list[str]
    columns: dict[str, Any]
    finished: list[bool] = field(default_factory=list)  # Whether each ended by itself.

    def distinct(self) -> list[int]:
        """The replies worth comparing: not empty, and the first of their kind."""
        texts = [each.strip() for each in self.samples]
        return [index for index, text in enumerate(texts) if text and texts.index(text) == index]

    def group(self, chosen: Sequence[int]) -> dict[str, Any]:
        """A row of rankings, but for their order. As turns, the replies cannot be mistaken for anything else."""
        replies = [[Message(role="assistant", content=self.samples[index])] for index in chosen]
        return {"prompt": self.prompt, "responses": replies}


def read_items(samples: Snapshot) -> list[SampledPrompt]:
    raise_if_damaged("The file of samples", samples.faults())
    return [SampledPrompt(**json.loads(line)) for line in samples.path(SAMPLES).read_bytes().splitlines()]


def to_jsonl(rows: Sequence[dict[str, Any]]) -> bytes:
    """A table's other columns may hold dates and the like."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()


def human_rankings(samples: Snapshot, store: Store) -> Iterator[tuple[dict[str, Any], Judgement]]:
    """A group for each rater of each item."""
    items, judgements = read_items(samples), LabelStore(store.root, samples.manifest.digest).current()
    for each in sorted(judgements, key=lambda each: (each.item, each.rater)):
        if shown := [index for index, rank in enumerate(each.ranks) if rank]:
            yield items[each.item].group(shown) | {"ranks": [each.ranks[index] for index in shown]}, each


def rankings_file(source: Stored, store: Store, run: Run | None = None) -> DataFile:
    """People's rankings are written out as they stand. A run keeps those that it first saw, through any restart."""
    snapshot = source.snapshot
    if source.product() == "rankings":
        file = snapshot.manifest.files[RANKINGS]
        return DataFile(str(snapshot.place / RANKINGS), "jsonl", file.size, sha256=file.sha256)
    if not (content := to_jsonl([row for row, _ in human_rankings(snapshot, store)])):
        raise Unranked(f"Nobody has ranked {source.name} yet. Run `baton label {source.name}`, and then this again.")
    if run and not create(first := run.root / "rankings" / f"{snapshot.manifest.digest}.jsonl", content):
        content = first.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    if not (place := store.root / "labels" / snapshot.manifest.digest / digest[:32] / RANKINGS).exists():
        create(place, content)
    return DataFile(str(place), "jsonl", len(content), sha256=digest)
