"""Measures conversations with several replies for `baton plan`, by encoding a few of them as the stage will.

Their bytes say little. A template such as Qwen3's drops the reasoning of earlier replies, so each reply becomes a
sequence of its own, with the history again as its prompt.
"""

import heapq
import random
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.data.packing import packed_tokens
from pipeline.data.rows import Conversation
from pipeline.data.stats import Dropped

LoadEncoder = Callable[[], Callable[[Conversation], Any]]

_SAMPLED_ROWS = 32
_LONGEST_ROWS = 8


@dataclass(frozen=True, order=True)
class _Candidate:
    key: float
    size: int = field(compare=False)  # In bytes.
    row: Conversation = field(compare=False)


class MultiTurnRows:
    """Those of one source. The encoder imports torch, so it is loaded only if there are any."""

    def __init__(self, load_encoder: LoadEncoder) -> None:
        self._load_encoder = load_encoder
        self._rng = random.Random(0)
        self._sizes = array("L")
        self._sample: list[_Candidate] = []
        self._longest: list[_Candidate] = []
        self._with_longest_turn: list[_Candidate] = []

    def add(self, row: Conversation, turn_sizes: Sequence[int]) -> None:
        size = sum(turn_sizes)
        self._sizes.append(size)
        keep_highest(self._sample, _Candidate(self._rng.random(), size, row), _SAMPLED_ROWS)
        keep_highest(self._longest, _Candidate(size, size, row), _LONGEST_ROWS)
        keep_highest(self._with_longest_turn, _Candidate(max(turn_sizes), size, row), _LONGEST_ROWS)

    def tokens(self, max_bytes: int, shares_prefixes: bool) -> float:
        """The tokens that the model computes for all the rows. A row is truncated at about `max_bytes`."""
        sampled_bytes = sum(min(candidate.size, max_bytes) for candidate in self._sample)
        if not sampled_bytes:
            return 0
        tokens = 0
        for sequences in self._encode(self._sample):
            tokens += packed_tokens(sequences) if shares_prefixes else sum(map(len, sequences))
        return tokens / sampled_bytes * sum(min(size, max_bytes) for size in self._sizes)

    def longest_sequence(self, bytes_per_token: float) -> int:
        """If the longest rows are all dropped, the next is judged by its bytes, and may exceed `max_length`."""
        longest = self._encode(self._longest)
        rows = longest + self._encode(self._with_longest_turn)
        lengths = [len(ids) for sequences in rows for ids in sequences]
        if not longest and len(self._sizes) > _LONGEST_ROWS:
            next_size = heapq.nlargest(_LONGEST_ROWS + 1, self._sizes)[-1]
            lengths.append(round(next_size / bytes_per_token))
        return max(lengths, default=0)

    def _encode(self, candidates: Sequence[_Candidate]) -> list[list[np.ndarray]]:
        """Return the sequences of each row that is not dropped."""
        rows = []
        for candidate in candidates:
            try:
                sequences, _ = self._load_encoder()(candidate.row)
            except Dropped:
                continue
            rows.append([sequence.ids for sequence in sequences])
        return rows


def keep_highest(heap: list[Any], candidate: Any, count: int) -> None:
    heapq.heappush(heap, candidate)
    if len(heap) > count:
        heapq.heappop(heap)
