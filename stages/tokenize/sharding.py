"""Encodes text into token shards.

Files are gathered into file groups. A group's text is cut into blocks, and each block becomes one shard. Both depend
only on the corpus. A task reads a whole group and encodes one stripe of it: the blocks where
`block % stripes == stripe`. So any number of tasks gives the same shards, and even a single compressed file is encoded
in parallel.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TypeVar

import numpy as np

from pipeline.core.errors import Stopped
from pipeline.data.filters import FilterChain
from pipeline.data.layouts import read_outcomes
from pipeline.data.shard_files import HELD_OUT, TRAIN, source_of
from pipeline.data.shards import token_dtype
from pipeline.data.stats import DataStats, RowOutcome
from pipeline.io.files import DataFile
from pipeline.store.details import Details
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import WorkDir, part_slot
from stages.tokenize import minhash
from stages.tokenize.decontamination import Decontaminator
from stages.tokenize.tokenizer import encoder

# Each shard has an index of its documents, so that some can be filtered out afterwards, and may have MinHash bands.
INDEX = ".index.bin"
BANDS = ".bands.bin"
INDEX_ENTRY = np.dtype([("hash", "<u8"), ("tokens", "<u4"), ("bytes", "<u4"), ("held_out", "?")])
_CHARACTERS_PER_STOP_CHECK = 2**18

T = TypeVar("T")
EncodedDocument = tuple[tuple[int, int, int, bool], bytes]  # A document's index entry, and its token ids.


@dataclass(frozen=True)
class FileGroup:
    """Consecutive files of one source, which a task reads as one stream."""

    name: str
    files: list[DataFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def group_files(files: Sequence[DataFile], size: int) -> list[FileGroup]:
    """Gather one source's files into groups of about `size` bytes."""
    chunks = _chunk_by_size(files, size, lambda file: file.size)
    return [FileGroup(f"{files[0].source:03d}-{number:06d}", list(chunk)) for number, chunk in chunks]


def name_of(shard: Snapshot) -> str:
    """Return a shard's name, without the suffix that marks a filtered copy."""
    return shard.location.stem.partition("+")[0]


def index_of(shard: Snapshot) -> np.ndarray:
    """Read a shard's document index."""
    with shard.open(name_of(shard) + INDEX) as file:
        return np.frombuffer(file.read(), INDEX_ENTRY)


@dataclass(frozen=True)
class Sharder:
    """Writes and commits token shards. Its methods run in parallel tasks."""

    work: WorkDir
    vocabulary: Snapshot
    shard_bytes: int
    held_out: float
    stop_requested: Callable[[], bool]
    filters: Sequence[FilterChain]  # For each source.
    test_sets: Mapping[str, Sequence[DataFile]]  # To decontaminate against, by task.
    with_bands: bool

    @property
    def _dtype(self) -> np.dtype:
        return token_dtype(self.vocabulary.manifest.details.vocabulary.size)

    def encode(self, file_group: FileGroup, stripe: int, stripes: int, blocks: float) -> tuple[list[Snapshot], bool]:
        """Return one stripe's shards among the group's first `blocks`, and whether the group ends within them."""
        outcomes = (outcome for file in file_group.files for outcome in read_outcomes(file, "text"))
        shards: list[Snapshot] = []
        for block, chunk in _chunk_by_size(outcomes, self.shard_bytes, _characters):
            if block >= blocks:
                return shards, False
            if block % stripes == stripe:
                name = f"{file_group.name}-{block:06d}"
                stats = DataStats()
                bands: list[np.ndarray] = []
                documents = self._encode_documents(chunk, self.filters[source_of(name)].fresh(), stats, bands)
                shards.append(self.work.intact_part(name) or self._write(name, name, documents, stats, bands))
        return shards, True

    def filter_shard(self, shard: Snapshot, keep_bits: np.ndarray) -> Snapshot:
        """Return a copy of the shard with only the documents whose bit is set in `keep_bits`."""
        name = name_of(shard)
        index = index_of(shard)

        def documents() -> Iterator[EncodedDocument]:
            with shard.open(name + TRAIN) as train, shard.open(name + HELD_OUT) as held_out:
                for entry, kept in zip(index.tolist(), np.unpackbits(keep_bits), strict=False):
                    _, tokens, _, is_held_out = entry
                    split = held_out if is_held_out else train
                    ids = split.read(tokens * self._dtype.itemsize)
                    if kept:
                        yield entry, ids

        part = f"{name}+{hashlib.sha256(keep_bits.tobytes()).hexdigest()[:16]}"
        return self.work.intact_part(part) or self._write(part, name, documents(), DataStats())

    def hold_out_end(self, shard: Snapshot, tokens: int, at_most: int) -> Snapshot:
        """Return a copy with its last `tokens` held out, or its last whole documents if those are `at_most` so many."""
        name = name_of(shard)
        index = index_of(shard)
        width = self._dtype.itemsize
        from_end = index["tokens"][~index["held_out"]][::-1].astype(np.int64).cumsum()
        whole = int(from_end[min(int(np.searchsorted(from_end, tokens)), len(from_end) - 1)])
        first_held_out = int(from_end[-1]) - (whole if whole <= at_most else tokens)

        def documents() -> Iterator[EncodedDocument]:
            with shard.open(name + TRAIN) as train, shard.open(name + HELD_OUT) as held_out:
                for digest, length, size, was_held_out in index.tolist():
                    if was_held_out:
                        yield (digest, length, size, True), held_out.read(length * width)
                        continue
                    trained = min(max(first_held_out - train.tell() // width, 0), length)
                    for part, is_held_out in ((trained, False), (length - trained, True)):
                        if part:
                            yield (digest, part, size * part // length, is_held_out), train.read(part * width)

        part = f"{shard.location.stem}+{first_held_out}"
        return self.work.intact_part(part) or self._write(part, name, documents(), DataStats())

    @cached_property
    def _decontaminate(self) -> Callable[[RowOutcome], RowOutcome]:
        return Decontaminator(self.test_sets) if self.test_sets else lambda outcome: outcome

    def _encode_documents(
        self, outcomes: Iterable[RowOutcome], filters: FilterChain, stats: DataStats, bands: list[np.ndarray]
    ) -> Iterator[EncodedDocument]:
        encode = encoder(self.vocabulary.path("tokenizer.json"), self._dtype)
        width = self._dtype.itemsize
        eos = self.vocabulary.manifest.details.vocabulary.eos_id.to_bytes(width, "little")
        for _, batch in _chunk_by_size(outcomes, _CHARACTERS_PER_STOP_CHECK, _characters):
            if self.stop_requested():
                raise Stopped("Stopped. The shards so far are saved.")
            for outcome in map(self._decontaminate, map(filters, batch)):
                stats.count(outcome)
                if outcome.kept:
                    if self.with_bands:
                        bands.append(minhash.bands_of(outcome.result.text, stats.kept - 1))
                    raw = outcome.result.text.encode()
                    ids = encode(outcome.result.text) + eos
                    digest = int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest())
                    # The split is by content hash, so that no copy of a held-out document is trained on.
                    yield (digest, len(ids) // width, len(raw), digest < self.held_out * 2**64), ids

    def _write(
        self,
        part: str,
        name: str,
        documents: Iterable[EncodedDocument],
        stats: DataStats,
        bands: list[np.ndarray] | None = None,
    ) -> Snapshot:
        """`stats` and `bands` fill up as `documents` is read."""
        with self.work.staging() as staging:
            train, held_out, index_path = (staging.folder / (name + suffix) for suffix in (TRAIN, HELD_OUT, INDEX))
            with (
                train.open("wb") as train_file,
                held_out.open("wb") as held_out_file,
                index_path.open("wb") as index_file,
            ):
                for entry, ids in documents:
                    *_, is_held_out = entry
                    split = held_out_file if is_held_out else train_file
                    split.write(ids)
                    index_file.write(np.array(entry, INDEX_ENTRY).tobytes())
            index = np.fromfile(index_path, INDEX_ENTRY)
            if self.with_bands and bands is not None:
                minhash.write_bands(staging.folder / (name + BANDS), bands)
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
            details=Details(account=stats.stored()),
        )
        return self.work.commit(part_slot(part), manifest)


def _characters(outcome: RowOutcome) -> int:
    return len(outcome.result.text) if outcome.kept else 1


def _chunk_by_size(items: Iterable[T], size: int, measure: Callable[[T], int]) -> Iterator[tuple[int, Iterator[T]]]:
    """Lazily split items into numbered chunks. A chunk ends once the sum of `measure(item)` reaches `size`."""
    number = 0
    filled = 0

    def chunk_of(item: T) -> int:
        nonlocal number, filled
        if filled >= size:
            number += 1
            filled = 0
        filled += measure(item)
        return number

    return groupby(items, chunk_of)
