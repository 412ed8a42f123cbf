"""Builds the tokenized corpus: per-source token quotas and deduplication.

The result does not depend on the number of tasks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.config.corpus import quotas
from pipeline.core.files import by_source
from pipeline.data.shard_files import source_of
from pipeline.data.stats import DataStats
from pipeline.store.manifest import Snapshot
from pipeline.training.context import StageRun, TaskPool
from stages.tokenize.config import TokenizeConfig
from stages.tokenize.duplicates import exact_duplicates, near_duplicates
from stages.tokenize.sharding import INDEX_ENTRY, FileGroup, Sharder, group_files, index_of, name_of

# Every stripe reads its whole file group, so beyond this many, reading rather than encoding is the bottleneck.
_MAX_STRIPES = 16
_SHARDS_PER_FILE_GROUP = 4
_CHARACTERS_PER_TOKEN = 5
_MIN_HELD_OUT_TOKENS, _MAX_HELD_OUT_SHARE = 2**13, 0.1


@dataclass
class SourceState:
    """How much of one source has been tokenized so far."""

    name: str
    file_groups: list[FileGroup]
    weight: float
    blocks: float = math.inf  # How many blocks to read.
    shards: list[Snapshot] = field(default_factory=list)
    exhausted: bool = False
    tokens: int = 0  # Training tokens so far, excluding duplicates.
    stats: DataStats = field(default_factory=DataStats)

    def total(self, metric: str) -> int:
        return int(sum(shard.manifest.metrics[metric] for shard in self.shards))


class Corpus:
    """Tokenizes the sources in parallel, then removes duplicates and documents beyond `max_tokens`."""

    def __init__(self, sharder: Sharder, config: TokenizeConfig, run: StageRun, pool: TaskPool) -> None:
        self._sharder, self._config, self._run, self._pool = sharder, config, run, pool
        source_files = by_source(run.files)
        weights = run.stage.weights() or [max(1.0, sum(file.size for file in files)) for files in source_files]
        self._sources = [
            SourceState(name, group_files(files, _SHARDS_PER_FILE_GROUP * sharder.shard_bytes), weight)
            for name, files, weight in zip(config.corpus_sources().names, source_files, weights, strict=True)
        ]

    def build(self) -> list[SourceState]:
        """Return the finished sources. With `max_tokens`, read in growing rounds until each source meets its quota."""
        while under_quota := [
            (source, quota) for source, quota in self._quotas() if not source.exhausted and source.tokens < quota
        ]:
            for source, quota in under_quota:
                estimate = quota * _CHARACTERS_PER_TOKEN / self._sharder.shard_bytes
                source.blocks = max(estimate, 2 * source.blocks if source.shards else 1)
            self._read([source for source, _ in under_quota])
            if self._config.max_tokens:
                self._count_tokens()
        self._filter_shards()
        for source in self._sources:
            self._hold_out_an_end(source)
        return self._sources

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

    def _documents(self) -> Iterator[tuple[SourceState, Snapshot, dict[str, np.ndarray], np.ndarray]]:
        """Yield each shard with its masks of duplicates, by reason, and each document's training tokens."""
        config, shards = self._config, [shard for source in self._sources for shard in source.shards]
        with self._sharder.work.staging() as scratch:
            finders = {"an exact duplicate": exact_duplicates(shards, scratch.folder)} if config.deduplicate else {}
            if config.deduplicate == "near":
                finders["a near-duplicate"] = near_duplicates(shards, scratch.folder, self._pool, config.tasks)
            for source, shard in ((each, shard) for each in self._sources for shard in each.shards):
                is_first, duplicates = np.ones(int(shard.manifest.metrics["documents"]), bool), {}
                for reason, masks in finders.items():
                    duplicates[reason] = next(masks) & is_first
                    is_first &= ~duplicates[reason]
                index = index_of(shard) if config.max_tokens else np.zeros(len(is_first), INDEX_ENTRY)
                yield source, shard, duplicates, index["tokens"].astype(np.int64) * (is_first & ~index["held_out"])
        scratch.discard()

    def _count_tokens(self) -> None:
        for source in self._sources:
            source.tokens = 0
        for source, _, _, tokens in self._documents():
            source.tokens += int(tokens.sum())

    def _filter_shards(self) -> None:
        """Drop duplicates and documents beyond the quotas, rewriting only the shards that are partly kept."""
        final, to_filter = [], []
        remaining = {id(source): quota for source, quota in self._quotas()}
        for source, shard, duplicates, tokens in self._documents():
            source.stats.add(DataStats.from_json(shard.manifest.details["account"]))
            kept = np.ones(len(tokens), bool)
            for reason, dropped in (
                *duplicates.items(),
                ("beyond `max_tokens`", tokens.cumsum() > remaining[id(source)]),
            ):
                source.stats.drop_kept(reason, int((dropped & kept).sum()))
                kept &= ~dropped
            remaining[id(source)] -= int(tokens.sum())
            if kept.all() and not self._sharder.with_bands:  # The copy has no bands, which are no longer needed.
                final.append(shard)
            elif kept.any():
                to_filter.append((shard, np.packbits(kept)))
        if unread := sum(not source.exhausted for source in self._sources):
            self._run.progress.notify(f"`max_tokens` is reached, so {unread} of the sources were not read to the end.")
        final += [shard for _, shard in self._pool.map(self._sharder.filter_shard, to_filter, self._config.tasks)]
        for number, source in enumerate(self._sources):
            source.shards = sorted((shard for shard in final if source_of(name_of(shard)) == number), key=name_of)

    def _hold_out_an_end(self, source: SourceState) -> None:
        """If no document of a source fell into the held-out split, as with a few books, hold out its end.

        One of several sources also needs enough for a held-out loss of its own.
        """
        tokens = source.total("tokens")
        wanted = min(max(self._sharder.held_out * tokens, _MIN_HELD_OUT_TOKENS), _MAX_HELD_OUT_SHARE * tokens)
        enough = min(wanted, _MIN_HELD_OUT_TOKENS) / 2 if len(self._sources) > 1 else 1
        if self._sharder.held_out and wanted >= 2 and (already := source.total("held_out_tokens")) < enough:
            number = max(range(len(source.shards)), key=lambda each: source.shards[each].manifest.metrics["tokens"])
            source.shards[number] = self._sharder.hold_out_end(
                source.shards[number], int(wanted - already), int(_MAX_HELD_OUT_SHARE * tokens)
            )
            self._run.progress.notify(
                f"`{source.name}` has too few documents to split by hash, so its end is held out: "
                f"{source.total('held_out_tokens'):,} tokens."
            )
