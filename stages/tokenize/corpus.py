"""How much of each source is read, and which of its documents are kept. None of it depends on the number of tasks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.core.files import by_source
from pipeline.data.stats import DataStats
from pipeline.store.manifest import Snapshot
from pipeline.training.context import StageRun, TaskPool
from stages.tokenize.config import TokenizeConfig
from stages.tokenize.sharding import FileGroup, Sharder, group_files, index_of, name_of

# Each stripe reads its whole bundle, and reading is only so many times faster than encoding.
_MAX_STRIPES = 16
_SHARDS_IN_A_BUNDLE = 4
_CHARACTERS_IN_A_TOKEN = 5

BUCKET_DOCUMENTS = 2**22


@dataclass
class SourceReader:
    """One source, as far as it has been read."""

    file_groups: list[FileGroup]
    weight: float
    blocks: float = math.inf  # How far to read.
    shards: list[Snapshot] = field(default_factory=list)
    exhausted: bool = False
    tokens: int = 0  # To train on, without duplicates.


def quotas(total: float, weights: Sequence[float], available: Sequence[float]) -> list[float]:
    """Share `total` by weight. What a source cannot supply goes to the others."""
    shares, weight_left = [0.0] * len(weights), sum(weights)
    for source in sorted(range(len(weights)), key=lambda source: available[source] / weights[source]):
        shares[source] = min(available[source], total * weights[source] / weight_left)
        total, weight_left = total - shares[source], weight_left - weights[source]
    return shares


class Corpus:
    def __init__(self, sharder: Sharder, config: TokenizeConfig, run: StageRun, pool: TaskPool) -> None:
        self._sharder, self._config, self._run, self._pool = sharder, config, run, pool
        sources = by_source(run.files)
        weights = run.stage.weights() or [max(1.0, sum(file.size for file in files)) for files in sources]
        self._readings = [
            SourceReader(group_files(files, _SHARDS_IN_A_BUNDLE * sharder.shard_bytes), weight)
            for files, weight in zip(sources, weights, strict=True)
        ]

    def make(self) -> tuple[list[Snapshot], DataStats]:
        """Under a cap, read on until every source has its share. Otherwise one round reads everything."""
        while short := [(each, quota) for each, quota in self._quotas() if not each.exhausted and each.tokens < quota]:
            for reading, quota in short:
                guess = quota * _CHARACTERS_IN_A_TOKEN / self._sharder.shard_bytes
                reading.blocks = max(guess, 2 * reading.blocks if reading.shards else 1)
            self._read([reading for reading, _ in short])
            if self._config.max_tokens:
                self._count()
        return self._keep()

    def _quotas(self) -> list[tuple[SourceReader, float]]:
        if not self._config.max_tokens:
            return [(reading, math.inf) for reading in self._readings]
        available = [reading.tokens if reading.exhausted else math.inf for reading in self._readings]
        shares = quotas(self._config.max_tokens, [reading.weight for reading in self._readings], available)
        return list(zip(self._readings, shares, strict=True))

    def _read(self, readings: Sequence[SourceReader]) -> None:
        wanted = [each for reading in readings for each in self._within_reach(reading)]
        stripes = min(math.ceil((self._config.tasks or self._pool.size) / len(wanted)), _MAX_STRIPES)
        jobs = [(file_group, stripe, stripes, blocks) for file_group, blocks in wanted for stripe in range(stripes)]
        made: dict[str, list[Snapshot]] = {file_group.name: [] for file_group, _ in wanted}
        ended = set()
        for done, (index, (shards, whole)) in enumerate(
            self._pool.map(self._sharder.encode, jobs, self._config.tasks), 1
        ):
            made[name := jobs[index][0].name] += shards
            ended |= {name} if whole else set()
            self._run.progress.report(step=done, steps=len(jobs))
        for reading in readings:
            reading.shards, reading.exhausted = [], True
            for file_group in reading.file_groups:
                reading.shards += sorted(made.get(file_group.name, []), key=name_of)
                if file_group.name not in ended:
                    reading.exhausted = False
                    break

    def _within_reach(self, reading: SourceReader) -> Iterator[tuple[FileGroup, float]]:
        left = reading.blocks
        for file_group in reading.file_groups:
            if left > 0:
                yield file_group, left
            left -= max(1, file_group.size / self._sharder.shard_bytes)

    def _documents(self) -> Iterator[tuple[SourceReader, Snapshot, np.ndarray, np.ndarray]]:
        """For every shard, which of its documents are first copies, and how many tokens each gives to training."""
        shards = [(reading, shard) for reading in self._readings for shard in reading.shards]
        with self._sharder.work.staging() as scratch:
            repeated = repeats([shard for _, shard in shards], scratch.folder) if self._config.deduplicate else None
            for reading, shard in shards:
                documents = int(shard.manifest.metrics["documents"])
                first = ~next(repeated) if repeated else np.ones(documents, dtype=bool)
                if not self._config.max_tokens:  # Then no count is needed, and the index stays unread.
                    yield reading, shard, first, np.zeros(documents, np.int64)
                    continue
                index = index_of(shard)
                yield reading, shard, first, index["tokens"].astype(np.int64) * (first & ~index["held_out"])
        scratch.discard()

    def _count(self) -> None:
        for reading in self._readings:
            reading.tokens = 0
        for reading, _, _, tokens in self._documents():
            reading.tokens += int(tokens.sum())

    def _keep(self) -> tuple[list[Snapshot], DataStats]:
        stats, whole, thinned = DataStats(), [], []
        room = {id(reading): quota for reading, quota in self._quotas()}
        for reading, shard, first, tokens in self._documents():
            kept = first & (tokens.cumsum() <= room[id(reading)])
            room[id(reading)] -= int(tokens.sum())
            stats.add(DataStats.from_json(shard.manifest.details["account"]))
            stats.drop_kept("an exact duplicate", int((~first).sum()))
            stats.drop_kept("beyond `max_tokens`", int((first & ~kept).sum()))
            if kept.all():
                whole.append(shard)
            elif kept.any():
                thinned.append((shard, np.packbits(kept)))
        if unread := sum(not reading.exhausted for reading in self._readings):
            self._run.progress.notify(f"`max_tokens` is reached, so {unread} of the sources were not read to the end.")
        rewritten = [shard for _, shard in self._pool.map(self._sharder.thin, thinned, self._config.tasks)]
        return sorted(whole + rewritten, key=name_of), stats


def repeats(shards: Sequence[Snapshot], scratch: Path) -> Iterator[np.ndarray]:
    """For each shard, which of its documents have an earlier copy, by a 64-bit hash.

    Hashes are dealt into buckets on disk, so that copies share a bucket and each bucket fits in memory.
    """
    starts = np.cumsum([0, *(int(shard.manifest.metrics["documents"]) for shard in shards)])
    buckets = [scratch / f"bucket-{number}" for number in range(max(1, math.ceil(starts[-1] / BUCKET_DOCUMENTS)))]
    for shard, start in zip(shards, starts, strict=False):
        hashes = index_of(shard)["hash"]
        _deal(
            np.stack([hashes, np.arange(start, start + len(hashes), dtype=np.uint64)], 1),
            hashes % len(buckets),
            buckets,
        )

    found = [scratch / f"shard-{number}" for number in range(len(shards))]
    for bucket in buckets:
        hashes, places = _taken(bucket).reshape(-1, 2).T
        later = np.delete(places, np.unique(hashes, return_index=True)[1])
        _deal(later, np.searchsorted(starts, later.astype(np.int64), side="right") - 1, found)

    for path, start, end in zip(found, starts, starts[1:], strict=False):
        repeated = np.zeros(end - start, dtype=bool)
        repeated[_taken(path).astype(np.int64) - start] = True
        yield repeated


def _deal(values: np.ndarray, numbers: np.ndarray, paths: Sequence[Path]) -> None:
    order = np.argsort(numbers, kind="stable")
    used, firsts = np.unique(numbers[order], return_index=True)
    for number, part in zip(used, np.split(values[order], firsts[1:]), strict=False):
        with paths[number].open("ab") as file:
            file.write(part.tobytes())


def _taken(path: Path) -> np.ndarray:
    values = np.fromfile(path, np.uint64) if path.exists() else np.zeros(0, np.uint64)
    path.unlink(missing_ok=True)
    return values
