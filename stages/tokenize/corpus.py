"""Builds the tokenized corpus: per-source token quotas and deduplication.

The result does not depend on the number of tasks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from pipeline.config.corpus import quotas
from pipeline.data.shard_files import source_of
from pipeline.data.stats import DataStats
from pipeline.io.files import by_source
from pipeline.store.manifest import Snapshot
from pipeline.training.context import StageRun, TaskPool
from stages.tokenize.config import TokenizeConfig
from stages.tokenize.duplicates import ShardPrefix, exact_duplicates, near_duplicates
from stages.tokenize.sharding import INDEX_ENTRY, FileGroup, Sharder, group_files, index_of, name_of

# Every stripe reads its whole file group, so beyond this many, reading rather than encoding is the bottleneck.
_MAX_STRIPES = 16
_SHARDS_PER_FILE_GROUP = 4
_CHARACTERS_PER_TOKEN = 5
# A larger quota makes more of the later sources' documents copies, which may enlarge it again. The quotas are taken
# as settled once they grow by less than this share of `max_tokens`.
_SETTLED_GROWTH = 0.01
_BEYOND_QUOTA = "beyond `max_tokens`"
_MIN_HELD_OUT_TOKENS = 2**13
_MAX_HELD_OUT_SHARE = 0.1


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
    available: float = math.inf  # The same, once it is exhausted.
    quota: float = math.inf
    stats: DataStats = field(default_factory=DataStats)

    def total(self, metric: str) -> int:
        return int(sum(shard.manifest.metrics[metric] for shard in self.shards))


class Corpus:
    """Tokenizes the sources in parallel, then removes duplicates and documents beyond `max_tokens`."""

    def __init__(self, sharder: Sharder, config: TokenizeConfig, run: StageRun, pool: TaskPool) -> None:
        self._sharder = sharder
        self._config = config
        self._run = run
        self._pool = pool
        source_files = by_source(run.files)
        weights = run.stage.weights() or [max(1.0, sum(file.size for file in files)) for files in source_files]
        self._sources = [
            SourceState(name, group_files(files, _SHARDS_PER_FILE_GROUP * sharder.shard_bytes), weight)
            for name, files, weight in zip(config.corpus_sources().names, source_files, weights, strict=True)
        ]

    def build(self) -> list[SourceState]:
        """Return the finished sources. With `max_tokens`, read in growing rounds until each source meets its quota."""
        self._set_quotas()
        is_settled = False
        while self._under_quota() or not is_settled:
            under_quota = self._under_quota()
            for source in under_quota:
                estimate = source.quota * _CHARACTERS_PER_TOKEN / self._sharder.shard_bytes
                source.blocks = max(estimate, 2 * source.blocks if source.shards else 1)
            if under_quota:
                self._read(under_quota)
            is_settled = self._recount()
        self._filter_shards()
        for source in self._sources:
            self._hold_out_an_end(source)
        return self._sources

    def _under_quota(self) -> list[SourceState]:
        return [source for source in self._sources if not source.exhausted and source.tokens < source.quota]

    def _set_quotas(self) -> None:
        if self._config.max_tokens:
            weights = [source.weight for source in self._sources]
            amounts = quotas(self._config.max_tokens, weights, [source.available for source in self._sources])
            for source, amount in zip(self._sources, amounts, strict=True):
                source.quota = amount

    def _recount(self) -> bool:
        """Count each source's tokens, and share out any shortfall. Returns whether the quotas have settled."""
        if not self._config.max_tokens:
            return True
        for source in self._sources:
            source.tokens = 0
        for source, _, _, tokens in self._documents():
            source.tokens += tokens
        for source in self._sources:
            if source.exhausted:
                source.available = min(source.available, source.tokens)
        before = [source.quota for source in self._sources]
        self._set_quotas()
        growth = sum(max(0, source.quota - quota) for source, quota in zip(self._sources, before, strict=True))
        return growth <= _SETTLED_GROWTH * self._config.max_tokens

    def _read(self, sources: Sequence[SourceState]) -> None:
        """Tokenize each source up to its `blocks` limit, reusing committed shards."""
        wanted = [group for source in sources for group in self._groups_to_read(source)]
        stripes = min(math.ceil((self._config.tasks or self._pool.size) / len(wanted)), _MAX_STRIPES)
        jobs = [(file_group, stripe, stripes, blocks) for file_group, blocks in wanted for stripe in range(stripes)]
        shards_by_group: dict[str, list[Snapshot]] = {file_group.name: [] for file_group, _ in wanted}
        ended = set()
        results = self._pool.map(self._sharder.encode, jobs, self._config.tasks)
        for done, (index, (shards, reached_end)) in enumerate(results, 1):
            name = jobs[index][0].name
            shards_by_group[name] += shards
            if reached_end:
                ended.add(name)
            self._run.progress.report(step=done, steps=len(jobs))
        for source in sources:
            source.shards = []
            source.exhausted = True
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

    def _documents(self) -> Iterator[tuple[SourceState, Snapshot, dict[str, np.ndarray], int]]:
        """Yield each shard with the masks of the documents to drop, by reason, and its tokens that are not duplicates.

        With `max_tokens`, the sources are taken one at a time, so that each is compared only with what stays of those
        before it.
        """
        has_quotas = bool(self._config.max_tokens)
        kept_so_far: list[ShardPrefix] = []
        remaining = {source.name: source.quota for source in self._sources}
        passes = [[source] for source in self._sources] if has_quotas else [self._sources]
        for sources in passes:
            shards = [(source, shard) for source in sources for shard in source.shards]
            whole = [ShardPrefix(shard, int(shard.manifest.metrics["documents"])) for _, shard in shards]
            masks = islice(self._duplicates([*kept_so_far, *whole]), len(kept_so_far), None)
            for (source, shard), prefix, duplicates in zip(shards, whole, masks, strict=True):
                index = index_of(shard) if has_quotas else np.zeros(prefix.documents, INDEX_ENTRY)
                is_uncounted = np.logical_or.reduce([index["held_out"], *duplicates.values()])
                tokens = index["tokens"].astype(np.int64) * ~is_uncounted
                is_beyond = tokens.cumsum() > remaining[source.name]
                remaining[source.name] -= int(tokens.sum())
                if not is_beyond.all():
                    kept_so_far.append(ShardPrefix(shard, int((~is_beyond).sum())))
                yield source, shard, {_BEYOND_QUOTA: is_beyond, **duplicates}, int(tokens.sum())

    def _duplicates(self, shards: Sequence[ShardPrefix]) -> Iterator[dict[str, np.ndarray]]:
        """Yield each shard's masks of the documents that copy an earlier one, by reason."""
        config = self._config
        with self._sharder.work.staging() as scratch:
            finders = {"an exact duplicate": exact_duplicates(shards, scratch.folder)} if config.deduplicate else {}
            if config.deduplicate == "near":
                finders["a near-duplicate"] = near_duplicates(shards, scratch.folder, self._pool, config.tasks)
            for _ in shards:
                yield {reason: next(masks) for reason, masks in finders.items()}
        scratch.discard()

    def _filter_shards(self) -> None:
        """Drop duplicates and documents beyond the quotas, rewriting only the shards that are partly kept."""
        final = []
        to_filter = []
        for source, shard, masks, _ in self._documents():
            assert shard.manifest.details.account
            source.stats.add(DataStats.from_stored(shard.manifest.details.account))
            kept = np.ones(int(shard.manifest.metrics["documents"]), bool)
            for reason, dropped in masks.items():
                source.stats.drop_kept(reason, int((dropped & kept).sum()))
                kept &= ~dropped
            if kept.all() and not self._sharder.with_bands:  # The copy has no bands, which are no longer needed.
                final.append(shard)
            elif kept.any():
                to_filter.append((shard, np.packbits(kept)))
        unread = sum(not source.exhausted for source in self._sources)
        if unread:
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
        already = source.total("held_out_tokens")
        if self._sharder.held_out and wanted >= 2 and already < enough:
            shard_tokens = [shard.manifest.metrics["tokens"] for shard in source.shards]
            number = shard_tokens.index(max(shard_tokens))
            source.shards[number] = self._sharder.hold_out_end(
                source.shards[number], int(wanted - already), int(_MAX_HELD_OUT_SHARE * tokens)
            )
            self._run.progress.notify(
                f"`{source.name}` has too few documents to split by hash, so its end is held out: "
                f"{source.total('held_out_tokens'):,} tokens."
            )
