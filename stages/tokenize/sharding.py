"""Text to token shards.

Files are gathered into bundles, and a bundle's text is cut into blocks, each of which becomes one shard. Both follow
from the corpus alone. A task reads a bundle and encodes every so-manyth block, so any number of tasks gives the same
shards, and even a single compressed file is shared out.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import numpy as np

from pipeline.core.errors import Stopped
from pipeline.core.files import DataFile
from pipeline.data.layouts import read_outcomes
from pipeline.data.shards import HELD_OUT, TRAIN, token_dtype
from pipeline.data.stats import DataStats, Outcome
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import WorkDir, part_slot
from stages.tokenize.tokenizer import encoder

# Beside each shard is a list of its documents, for removing some of them afterwards.
INDEX = ".index.bin"
ENTRY = np.dtype([("hash", "<u8"), ("tokens", "<u4"), ("bytes", "<u4"), ("held_out", "?")])
_CHARACTERS_BETWEEN_STOPS = 2**18

T = TypeVar("T")
Encoded = tuple[tuple[int, int, int, bool], bytes]  # A document's entry, and its ids.


@dataclass(frozen=True)
class FileGroup:
    name: str
    files: list[DataFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def group_files(files: Sequence[DataFile], size: int) -> list[FileGroup]:
    """Of one source's files."""
    runs = _runs(files, size, lambda file: file.size)
    return [FileGroup(f"{files[0].source:03d}-{number:06d}", list(run)) for number, run in runs]


def name_of(shard: Snapshot) -> str:
    return shard.location.stem.partition("+")[0]


def index_of(shard: Snapshot) -> np.ndarray:
    with shard.open(name_of(shard) + INDEX) as file:
        return np.frombuffer(file.read(), ENTRY)


@dataclass(frozen=True)
class Sharder:
    work: WorkDir
    vocabulary: Snapshot
    shard_bytes: int
    held_out: float
    stop_requested: Callable[[], bool]

    @property
    def _dtype(self) -> np.dtype:
        return token_dtype(self.vocabulary.manifest.details["vocab_size"])

    def encode(self, file_group: FileGroup, stripe: int, stripes: int, blocks: float) -> tuple[list[Snapshot], bool]:
        """One stripe's shards among the bundle's first `blocks`, and whether the bundle ends within them."""
        outcomes = (outcome for file in file_group.files for outcome in read_outcomes(file, "text"))
        shards: list[Snapshot] = []
        for block, run in _runs(outcomes, self.shard_bytes, _characters):
            if block >= blocks:
                return shards, False
            if block % stripes == stripe:
                name, stats = f"{file_group.name}-{block:06d}", DataStats()
                documents = self._encoded(run, stats)
                shards.append(self.work.intact_part(name) or self._write(name, name, documents, stats))
        return shards, True

    def thin(self, shard: Snapshot, packed: np.ndarray) -> Snapshot:
        """The shard with only the documents whose bit is set."""
        name, index = name_of(shard), index_of(shard)

        def documents() -> Iterator[Encoded]:
            with shard.open(name + TRAIN) as train, shard.open(name + HELD_OUT) as held:
                for entry, kept in zip(index.tolist(), np.unpackbits(packed), strict=False):
                    ids = (held if entry[3] else train).read(entry[1] * self._dtype.itemsize)
                    yield from [(entry, ids)] if kept else []

        part = f"{name}+{hashlib.sha256(packed.tobytes()).hexdigest()[:16]}"
        return self.work.intact_part(part) or self._write(part, name, documents(), DataStats())

    def _encoded(self, outcomes: Iterable[Outcome], stats: DataStats) -> Iterator[Encoded]:
        encode, width = encoder(self.vocabulary.path("tokenizer.json"), self._dtype), self._dtype.itemsize
        end = self.vocabulary.manifest.details["eos_id"].to_bytes(width, "little")
        for _, batch in _runs(outcomes, _CHARACTERS_BETWEEN_STOPS, _characters):
            if self.stop_requested():
                raise Stopped("Stopped. The shards so far are saved.")
            for outcome in batch:
                stats.count(outcome)
                if outcome.kept:
                    raw, ids = outcome.result.text.encode(), encode(outcome.result.text) + end
                    fingerprint = int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest())
                    # By content, so that no copy of a held-out document is trained on.
                    yield (fingerprint, len(ids) // width, len(raw), fingerprint < self.held_out * 2**64), ids

    def _write(self, part: str, name: str, documents: Iterable[Encoded], stats: DataStats) -> Snapshot:
        with self.work.staging() as staging:
            train, held, listing = (staging.folder / (name + suffix) for suffix in (TRAIN, HELD_OUT, INDEX))
            with train.open("wb") as train_file, held.open("wb") as held_file, listing.open("wb") as index_file:
                for entry, ids in documents:
                    (held_file if entry[3] else train_file).write(ids)
                    index_file.write(np.array(entry, ENTRY).tobytes())
            index = np.fromfile(listing, ENTRY)
            files = staging.seal()
        counts = {
            "documents": len(index),
            "bytes": index["bytes"].sum(),
            "tokens": index["tokens"][~index["held_out"]].sum(),
            "held_out_tokens": index["tokens"][index["held_out"]].sum(),
        }
        manifest = Manifest(
            origin=self.vocabulary.manifest.origin.model_copy(update={"data": []}),
            product="tokens",
            prefix=staging.prefix,
            files=files,
            metrics={key: float(count) for key, count in counts.items()},
            details={"account": stats.as_json()},
        )
        return self.work.commit(part_slot(part), manifest)


def _characters(outcome: Outcome) -> int:
    return len(outcome.result.text) if outcome.kept else 1


def _runs(items: Iterable[T], size: int, measure: Callable[[T], int]) -> Iterator[tuple[int, Iterator[T]]]:
    """Numbered runs of items, each ending once it measures `size`. None is held in memory."""
    number = filled = 0

    def run_of(item: T) -> int:
        nonlocal number, filled
        if filled >= size:
            number, filled = number + 1, 0
        filled += measure(item)
        return number

    return groupby(items, run_of)
