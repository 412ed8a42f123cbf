"""Reads and encodes rows on all ranks, and caches a training stage's examples as memory-mapped Arrow files.

A node's ranks share one copy through the page cache, and a restart maps it again instead of encoding. The files
are private to the user, and are used only if their checksums match.
"""

import hashlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, Self, TypeVar

import pyarrow as pa

from pipeline.core import activity
from pipeline.core.distributed import ProcessGroup
from pipeline.data.serialization import deserialize, serialize
from pipeline.data.stats import DataStats, Dropped
from pipeline.io import cache
from pipeline.io.paths import sync, temp_file_beside
from pipeline.store.details import StoredStats
from pipeline.store.records import Record, digest_of, digest_of_file

T = TypeVar("T")
# Turns a row into an example and says whether it was truncated, or raises `Dropped`.
Encoder = Callable[[Any], tuple[T, bool]]

_ROWS_PER_CHUNK = 2**12
_SCHEMA = pa.schema({"example": pa.large_binary()})
_SUMMARY = "summary.json"
# The libraries that read, render, tokenize and store the rows.
_LIBRARIES = ("jinja2", "msgpack", "numpy", "openpyxl", "pyarrow", "tokenizers", "transformers")


def encode_rows(rows: Iterable[Any], encode: Encoder[T], stats: DataStats, pg: ProcessGroup) -> Iterator[list[T]]:
    """Yield the rows' examples in chunks. Each rank encodes a shard of a chunk, and every rank gets all of it."""

    def try_encode(row: Any) -> tuple[T, bool] | str:
        activity.tick()
        try:
            return encode(row)
        except Dropped as reason:
            return str(reason)

    remaining = iter(rows)
    while chunk := list(islice(remaining, _ROWS_PER_CHUNK)):
        examples = []
        for result in pg.map(lambda shard: list(map(try_encode, shard)), chunk, _ROWS_PER_CHUNK):
            if isinstance(result, str):
                stats.drop_kept(result)
            else:
                example, truncated = result
                examples.append(example)
                stats.truncated += truncated
        yield examples


def read_examples(rows: Iterable[Any], encode: Encoder[T], stats: DataStats, pg: ProcessGroup) -> list[T]:
    """Encode rows into a list in memory."""
    return [example for chunk in encode_rows(rows, encode, stats, pg) for example in chunk]


class Examples(Generic[T]):
    """Examples in memory-mapped Arrow files, each deserialized when it is asked for."""

    def __init__(self, chunks: Sequence[pa.Array]) -> None:
        self.chunks = chunks
        self._column = pa.chunked_array(chunks, pa.large_binary())

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(pa.ipc.open_file(pa.memory_map(str(path))).read_all().column(0).chunks)

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        return cls([chunk for part in parts for chunk in part.chunks])

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: int) -> T:
        return deserialize(self._column[int(index)].as_py())


class _Serialized(NamedTuple):
    content: bytes
    length: int
    is_held_out: bool


class _Summary(Record):
    """It is written last, and commits the files."""

    checksums: dict[str, str]  # Of each source's file, and then of the held-out examples' file.
    longest: int
    stats: StoredStats


@dataclass(frozen=True)
class Dataset(Generic[T]):
    """A stage's encoded data."""

    sources: list[Examples[T]]  # The training examples of each source.
    held_out: Examples[T]
    longest: int
    stats: DataStats

    @classmethod
    def open(cls, folder: Path) -> Self:
        summary = _Summary.read(folder / _SUMMARY)
        assert summary
        *sources, held_out = (Examples[T].open(folder / name) for name in summary.checksums)
        return cls(sources, held_out, summary.longest, DataStats.from_stored(summary.stats))


@dataclass(frozen=True)
class DatasetBuilder(Generic[T]):
    """Encodes a stage's rows, unless every node has them cached. Every rank must build together."""

    read_sources: Callable[[DataStats], list[Iterator[Any]]]  # Each source's rows, counted in the stats.
    encode: Encoder[T]
    length: Callable[[T], int]
    held_out: float
    pg: ProcessGroup

    def build(self, key: str, check_inputs: Callable[[], None]) -> Dataset[T]:
        """`key` identifies the data and the settings. `check_inputs` raises if what it names has changed since."""
        with _cache_folder(digest_of([key, _code_digest(), os.getuid()])[:32]) as folder:
            stat = folder.stat()
            place = (socket.gethostname(), stat.st_dev, stat.st_ino)
            is_writer = self.pg.all_gather(place).index(place) == self.pg.rank
            if not all(self.pg.all_gather(not is_writer or _is_intact(folder))):
                self._encode(folder if is_writer else None, check_inputs)
                self.pg.all_gather(None)  # A barrier.
            return Dataset[T].open(folder)

    def _encode(self, folder: Path | None, check_inputs: Callable[[], None]) -> None:
        """Encode every row. One rank of each node has the folder, and writes."""
        stats = DataStats()
        longest = 0
        sources = self.read_sources(stats)
        paths = [folder / f"{index}.arrow" for index in range(len(sources) + 1)] if folder else []
        with ExitStack() as stack:
            files = [stack.enter_context(_written_whole(path)) for path in paths]
            writers = [stack.enter_context(pa.ipc.new_file(file, _SCHEMA)) for file in files]
            for source, rows in enumerate(sources):
                for chunk in encode_rows(rows, self._serialize, stats, self.pg):
                    longest = max([longest, *(example.length for example in chunk)])
                    if writers:
                        _write(writers[source], [example for example in chunk if not example.is_held_out])
                        _write(writers[-1], [example for example in chunk if example.is_held_out])
            check_inputs()
        if folder:
            checksums = {path.name: _checksum(path) for path in paths}
            _Summary(checksums=checksums, longest=longest, stats=stats.stored()).replace(folder / _SUMMARY)

    def _serialize(self, row: Any) -> tuple[_Serialized, bool]:
        example, truncated = self.encode(row)
        is_held_out = self.held_out > 0 and row.split_point < self.held_out
        return _Serialized(serialize(example), self.length(example), is_held_out), truncated


def _write(writer: pa.RecordBatchFileWriter, examples: Sequence[_Serialized]) -> None:
    writer.write_batch(pa.record_batch([[example.content for example in examples]], _SCHEMA))


def _is_intact(folder: Path) -> bool:
    with suppress(OSError):
        summary = _Summary.read_if_intact(folder / _SUMMARY)
        if summary:
            return all(_checksum(folder / name) == checksum for name, checksum in summary.checksums.items())
    return False


def _checksum(path: Path) -> str:
    activity.tick()
    return digest_of_file(path)


@contextmanager
def _cache_folder(key: str) -> Iterator[Path]:
    """Yield a private folder of the node's cache or, failing that, a temporary one. Mapped files outlive either."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(cache.pinned_folder(key))
        except OSError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield folder


@contextmanager
def _written_whole(path: Path) -> Iterator[BinaryIO]:
    with temp_file_beside(path) as temp:
        with temp.open("wb") as file:
            yield file
        sync(temp)
        temp.replace(path)


def _code_digest() -> str:
    """Identify the code that encodes examples and defines their classes, so that no other version's are reused."""
    root = Path(__file__).parents[2]
    sources = sorted(path for package in ("pipeline", "stages") for path in (root / package).rglob("*.py"))
    code = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return digest_of([code, *map(version, _LIBRARIES)])
