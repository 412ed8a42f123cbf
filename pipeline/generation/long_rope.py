"""Decoding with LongRoPE, as in Phi-3.5, whose frequencies change once a sequence outgrows the original context.

transformers picks the frequencies for a whole batch, by its longest sequence. So short and long sequences are kept in
separate KV caches, and one that becomes long is prefilled again, since its cached keys have the short frequencies.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.models.kv_cache import PADDING, KVCache, kv_cache_for
from pipeline.models.model import LanguageModel

_MOVED = -1  # In place of a row that has gone to another cache.


class LongRopeKVCache(KVCache):
    """A batch that is split among KV caches, none of which holds both short and long sequences."""

    def __init__(self, model: LanguageModel, original_context: int) -> None:
        super().__init__(model)
        self._original_context = original_context
        self._tokens: list[list[int]] = []
        self._caches: dict[KVCache, list[int]] = {}  # Each with the batch's rows that it holds.
        self._steps_left = 0  # Until the next `keep_rows`.

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._tokens = list(map(list, prompts))
        logits: dict[int, Tensor] = {}
        for is_long in (False, True):
            rows = [row for row in range(len(prompts)) if self._is_long(row) == is_long]
            if rows:
                _, prefilled = self._add_cache(rows)
                logits.update(zip(rows, prefilled, strict=True))
        return self._in_order(logits)

    def decode(self, ids: Tensor) -> Tensor:
        new_tokens = {row: token for row, token in enumerate(ids.tolist()) if token != PADDING}
        outgrown = [row for row in new_tokens if len(self._tokens[row]) == self._original_context]
        for row, token in new_tokens.items():
            self._tokens[row].append(token)
        self._steps_left -= 1
        logits: dict[int, Tensor] = {}
        for cache, rows in self._caches.items():
            rows[:] = [_MOVED if row in outgrown else row for row in rows]
            cache_ids = self._indices([new_tokens.get(row, PADDING) for row in rows])
            logits.update(zip(rows, cache.decode(cache_ids), strict=True))
        if outgrown:
            cache, prefilled = self._add_cache(outgrown)
            cache.keep_rows(range(len(outgrown)), self._original_context + 1, self._steps_left)
            logits.update(zip(outgrown, prefilled, strict=True))
        return self._in_order(logits)

    def keep_rows(self, rows: Sequence[int], longest: int, steps: int) -> None:
        old_caches = self._caches
        self._caches = {}
        self._tokens = [self._tokens[row].copy() for row in rows]
        self._steps_left = steps
        for cache, cache_rows in old_caches.items():
            # For each kept row that this cache holds: its new index in the batch, and its index in the cache.
            kept = {index: cache_rows.index(row) for index, row in enumerate(rows) if row in cache_rows}
            if kept:
                cache.keep_rows(list(kept.values()), max(len(self._tokens[index]) for index in kept), steps)
                self._caches[cache] = list(kept)

    def merge(self, other: KVCache) -> bool:
        """Only batches of short sequences are merged."""
        assert isinstance(other, LongRopeKVCache)
        if any(len(tokens) > self._original_context for tokens in (*self._tokens, *other._tokens)):
            return False
        [cache] = self._caches
        [other_cache] = other._caches
        if not cache.merge(other_cache):
            return False
        self._tokens += other._tokens
        self._caches[cache] = list(range(len(self._tokens)))
        return True

    def _is_long(self, row: int) -> bool:
        return len(self._tokens[row]) > self._original_context

    def _add_cache(self, rows: list[int]) -> tuple[KVCache, Tensor]:
        """Prefill these rows in a new cache, and return it with their logits."""
        cache = kv_cache_for(self._model)
        self._caches[cache] = rows
        return cache, cache.prefill([self._tokens[row] for row in rows])

    def _in_order(self, logits: dict[int, Tensor]) -> Tensor:
        return torch.stack([logits[row] for row in range(len(self._tokens))])
