"""Builds the tokenized corpus: per-source token quotas and exact deduplication.

The result does not depend on the number of tasks.
"""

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

# Every stripe reads its whole file group, so beyond this many, reading rather than encoding is the bottleneck.
_MAX_STRIPES = 16
_SHARDS_PER_FILE_GROUP = 4
_CHARACTERS_PER_TOKEN = 5

# The number of document hashes that deduplication holds in memory at once.
BUCKET_DOCUMENTS = 2**22


@dataclass
class SourceState:
    """How much of one source has been tokenized so far."""

    file_groups: list[FileGroup]
    weight: float
    blocks: float = math.inf  # How many blocks to read.
    shards: list[Snapshot] = field(default_factory=list)
    exhausted: bool = False
    tokens: int = 0  # Training tokens so far, excluding duplicates.


def quotas(total: float, weights: Sequence[float], available: Sequence[float]) -> list[float]:
    """Split `total` in proportion to `weights`. A source's shortfall is redistributed to the others."""
    amounts, weight_left = [0.0] * len(weights), sum(weights)
    for source in sorted(range(len(weights)), key=lambda source: available[source] / weights[source]):
        amounts[source] = min(available[source], total * weights[source] / weight_left)
        total, weight_left = total - amounts[source], weight_left - weights[source]
    return amounts


class Corpus:
    """Tokenizes the sources in parallel, then removes duplicates and documents beyond `max_tokens`."""

    def __init__(self, sharder: Sharder, config: TokenizeConfig, run: StageRun, pool: TaskPool) -> None:
        self._sharder, self._config, self._run, self._pool = sharder, config, run, pool
        source_files = by_source(run.files)
        weights = run.stage.weights() or [max(1.0, sum(file.size for file in files)) for files in source_files]
        self._sources = [
            SourceState(group_files(files, _SHARDS_PER_FILE_GROUP * sharder.shard_bytes), weight)
            for files, weight in zip(source_files, weights, strict=True)
        ]

    def build(self) -> tuple[list[Snapshot], DataStats]:
        """Return the final shards. With `max_tokens`, read in growing rounds until each source meets its quota."""
        while under_quota := [
            (source, quota) for source, quota in self._quotas() if not source.exhausted and source.tokens < quota
        ]:
            for source, quota in under_quota:
                estimate = quota * _CHARACTERS_PER_TOKEN / self._sharder.shard_bytes
                source.blocks = max(estimate, 2 * source.blocks if source.shards else 1)
            self._read([source for source, _ in under_quota])
            if self._config.max_tokens:
                self._count_tokens()
        return self._filter_shards()

    def _quotas(self) -> list[tuple[SourceState, float]]:
        if not self._config.max_tokens:
            return [(source, math.inf) for source in self._sources]
        available = [source.tokens if source.exhausted else math.inf for source in self._sources]
        amounts = quotas(self._config.max_tokens, [source.weight for source in self._sources], available)
        return list(zip(self._sources, amounts, strict=True))

    def _read(self, sources: Sequence[SourceState]) -> None:
        """Tokenize each source up to its `blocks` limit, reusing committed shards."""
        wanted = [group for source in sources for group in self._groups_to_read(source)]
        stripes = min(math.ceil((self._config.tasks or self._pool.size) / len(wanted)), _MAX_STRIPES)
        jobs = [(file_group, stripe, stripes, blocks) for file_group, blocks in wanted for stripe in range(stripes)]
        shards_by_group: dict[str, list[Snapshot]] = {file_group.name: [] for file_group, _ in wanted}
        ended = set()
        for done, (index, (shards, reached_end)) in enumerate(
            self._pool.map(self._sharder.encode, jobs, self._config.tasks), 1
        ):
            shards_by_group[name := jobs[index][0].name] += shards
            if reached_end:
                ended.add(name)
            self._run.progress.report(step=done, steps=len(jobs))
        for source in sources:
            source.shards, source.exhausted = [], True
            for file_group in source.file_groups:
                source.shards += sorted(shards_by_group.get(file_group.name, []), key=name_of)
                if file_group.name not in ended:
                    source.exhausted = False
                    break

    def _groups_to_read(self, source: SourceState) -> Iterator[tuple[FileGroup, float]]:
        """Yield the file groups within the source's `blocks` limit, each with the number of blocks still to read."""
        left = source.blocks
        for file_group in source.file_groups:
            if left > 0:
                yield file_group, left
            left -= max(1, file_group.size / self._sharder.shard_bytes)

    def _documents(self) -> Iterator[tuple[SourceState, Snapshot, np.ndarray, np.ndarray]]:
        """Yield each shard with two per-document arrays: whether it is a first copy, and its training tokens."""
        shards = [(source, shard) for source in self._sources for shard in source.shards]
        with self._sharder.work.staging() as scratch:
            duplicates = (
                find_duplicates([shard for _, shard in shards], scratch.folder) if self._config.deduplicate else None
            )
            for source, shard in shards:
                documents = int(shard.manifest.metrics["documents"])
                is_first = ~next(duplicates) if duplicates else np.ones(documents, dtype=bool)
                if not self._config.max_tokens:  # No token count is needed, so skip reading the index.
                    yield source, shard, is_first, np.zeros(documents, np.int64)
                    continue
                index = index_of(shard)
                yield source, shard, is_first, index["tokens"].astype(np.int64) * (is_first & ~index["held_out"])
        scratch.discard()

    def _count_tokens(self) -> None:
        for source in self._sources:
            source.tokens = 0
        for source, _, _, tokens in self._documents():
            source.tokens += int(tokens.sum())

    def _filter_shards(self) -> tuple[list[Snapshot], DataStats]:
        """Drop duplicates and documents beyond the quotas, rewriting only the shards that are partly kept."""
        stats, unchanged, to_filter = DataStats(), [], []
        remaining = {id(source): quota for source, quota in self._quotas()}
        for source, shard, is_first, tokens in self._documents():
            kept = is_first & (tokens.cumsum() <= remaining[id(source)])
            remaining[id(source)] -= int(tokens.sum())
            stats.add(DataStats.from_json(shard.manifest.details["account"]))
            stats.drop_kept("an exact duplicate", int((~is_first).sum()))
            stats.drop_kept("beyond `max_tokens`", int((is_first & ~kept).sum()))
            if kept.all():
                unchanged.append(shard)
            elif kept.any():
                to_filter.append((shard, np.packbits(kept)))
        if unread := sum(not source.exhausted for source in self._sources):
            self._run.progress.notify(f"`max_tokens` is reached, so {unread} of the sources were not read to the end.")
        rewritten = [shard for _, shard in self._pool.map(self._sharder.filter_shard, to_filter, self._config.tasks)]
        return sorted(unchanged + rewritten, key=name_of), stats


def find_duplicates(shards: Sequence[Snapshot], scratch: Path) -> Iterator[np.ndarray]:
    """Yield a mask for each shard, true for documents whose 64-bit hash appeared earlier.

    Hashes are partitioned into buckets on disk, so that copies share a bucket and each bucket fits in memory.
    """
    starts = np.cumsum([0, *(int(shard.manifest.metrics["documents"]) for shard in shards)])
    buckets = [scratch / f"bucket-{number}" for number in range(max(1, math.ceil(starts[-1] / BUCKET_DOCUMENTS)))]
    for shard, start in zip(shards, starts, strict=False):
        hashes = index_of(shard)["hash"]
        _append_to_files(
            np.stack([hashes, np.arange(start, start + len(hashes), dtype=np.uint64)], 1),
            hashes % len(buckets),
            buckets,
        )

    duplicate_files = [scratch / f"shard-{number}" for number in range(len(shards))]
    for bucket in buckets:
        hashes, positions = _read_and_delete(bucket).reshape(-1, 2).T
        later_copies = np.delete(positions, np.unique(hashes, return_index=True)[1])
        _append_to_files(
            later_copies, np.searchsorted(starts, later_copies.astype(np.int64), side="right") - 1, duplicate_files
        )

    for path, start, end in zip(duplicate_files, starts, starts[1:], strict=False):
        duplicates = np.zeros(end - start, dtype=bool)
        duplicates[_read_and_delete(path).astype(np.int64) - start] = True
        yield duplicates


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
