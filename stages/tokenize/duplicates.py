"""Finding duplicate documents across shards, through files, so that the driver's memory does not grow with them.

Each finder yields a mask for each shard, which is true for the documents that copy an earlier one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.store.manifest import Snapshot
from pipeline.training.context import TaskPool
from stages.tokenize import minhash
from stages.tokenize.sharding import BANDS, index_of, name_of

BUCKET_DOCUMENTS = 2**22  # How many document hashes the driver holds in memory at once.
BUCKET_BANDS = 2**18  # How many MinHash bands a task does.


class ShardPrefix(NamedTuple):
    """A shard's first documents, which are those that are compared."""

    shard: Snapshot
    documents: int


def exact_duplicates(shards: Sequence[ShardPrefix], scratch: Path) -> Iterator[np.ndarray]:
    """By 64-bit hashes. They are partitioned into buckets, so that copies share a bucket and each fits in memory."""
    starts = _first_documents(shards)
    buckets = [scratch / f"bucket-{number}" for number in range(max(1, math.ceil(starts[-1] / BUCKET_DOCUMENTS)))]
    for (shard, documents), start in zip(shards, starts, strict=False):
        hashes = index_of(shard)["hash"][:documents]
        positions = np.arange(start, start + len(hashes), dtype=np.uint64)
        _append_to_files(np.stack([hashes, positions], 1), hashes % len(buckets), buckets)

    def later_copies(bucket: Path) -> np.ndarray:
        hashes, positions = _read_and_delete(bucket).reshape(-1, 2).T
        return np.delete(positions, np.unique(hashes, return_index=True)[1])

    return _masks(map(later_copies, buckets), starts, scratch / "exact")


def near_duplicates(
    shards: Sequence[ShardPrefix], scratch: Path, pool: TaskPool, at_once: int | None
) -> Iterator[np.ndarray]:
    """By MinHash. Equal keys are in one range, so the result does not depend on how the ranges are split into tasks."""
    starts = _first_documents(shards)
    tasks = min(max(math.ceil(starts[-1] * minhash.BANDS / BUCKET_BANDS), 1), minhash.KEY_RANGES)
    edges = [minhash.KEY_RANGES * task // tasks for task in range(tasks + 1)]
    results = pool.map(partial(_near_copies, shards), [(range(*pair),) for pair in pairwise(edges)], at_once)
    return _masks((copies for _, copies in results), starts, scratch / "near")


def _near_copies(shards: Sequence[ShardPrefix], ranges: range) -> np.ndarray:
    records = []
    for (shard, documents), start in zip(shards, _first_documents(shards), strict=False):
        with shard.open(name_of(shard) + BANDS) as file:
            bands = minhash.read_bands(file, ranges, start)
        records.append(bands[bands["document"] < start + documents])
    return minhash.later_copies(np.concatenate(records)) if records else np.zeros(0, np.uint64)


def _first_documents(shards: Sequence[ShardPrefix]) -> np.ndarray:
    """Each shard's first position in the corpus, and then the corpus's size."""
    return np.cumsum([0, *(prefix.documents for prefix in shards)])


def _masks(copies: Iterable[np.ndarray], starts: np.ndarray, folder: Path) -> Iterator[np.ndarray]:
    """Turn positions in the corpus, which come in any order, into a mask for each shard."""
    folder.mkdir()
    files = [folder / str(number) for number in range(len(starts) - 1)]
    for positions in copies:
        _append_to_files(positions, np.searchsorted(starts, positions.astype(np.int64), side="right") - 1, files)
    for path, (start, end) in zip(files, pairwise(starts), strict=True):
        mask = np.zeros(end - start, dtype=bool)
        mask[_read_and_delete(path).astype(np.int64) - start] = True
        yield mask


def _append_to_files(values: np.ndarray, destinations: np.ndarray, paths: Sequence[Path]) -> None:
    """Append each `values[i]` to the file `paths[destinations[i]]`, preserving order."""
    order = np.argsort(destinations, kind="stable")
    used, firsts = np.unique(destinations[order], return_index=True)
    for destination, part in zip(used, np.split(values[order], firsts[1:]), strict=False):
        with paths[destination].open("ab") as file:
            file.write(part.tobytes())


def _read_and_delete(path: Path) -> np.ndarray:
    values = np.fromfile(path, np.uint64) if path.exists() else np.zeros(0, np.uint64)
    path.unlink(missing_ok=True)
    return values
