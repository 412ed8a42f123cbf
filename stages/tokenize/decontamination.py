"""Finding the documents that share a long n-gram of words with evaluation data, as for GPT-3 (Brown et al., 2020)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.core.files import DataFile
from pipeline.data.layouts.fields import parse_embedded
from pipeline.data.readers import read_records
from pipeline.data.stats import Dropped, Outcome
from stages.tokenize.ngrams import hashes_per_word, ngrams, ngrams_up_to, word_hashes

# An evaluation text of fewer than `_LONGEST` words must occur whole. One of fewer than `_SHORTEST` proves nothing.
_SHORTEST, _LONGEST = 8, 13
_FILTER_SHIFT = np.uint64(64 - 24)


class Decontaminator:
    """Holds the n-grams of each task. Every text of every record counts, whatever its column."""

    def __init__(self, tasks: Mapping[str, Sequence[DataFile]]) -> None:
        self._hashes: dict[str, np.ndarray] = {}
        self._lengths: set[int] = set()
        # A one-hash Bloom filter rejects nearly all of the corpus's n-grams before the slower binary search.
        self._bloom = np.zeros(2 ** (64 - int(_FILTER_SHIFT)), bool)
        found = defaultdict(list)
        for task, files in tasks.items():
            # A text file of prompts has one on each line.
            readings = (
                (file, by_line) for file in files for by_line in {False, file.container == "text" and task != "text"}
            )
            for text in (text for reading in readings for _, row in read_records(*reading) for text in _texts(row)):
                scale = hashes_per_word(text, len(words := word_hashes(text)))
                if len(words) >= _SHORTEST * scale:
                    found[task].append(ngrams(words, length := min(len(words), round(_LONGEST * scale))))
                    self._lengths.add(length)
        for task, hashes in found.items():
            self._hashes[task] = np.unique(np.concatenate(hashes))
            self._bloom[self._hashes[task] >> _FILTER_SHIFT] = True

    def __call__(self, outcome: Outcome) -> Outcome:
        if outcome.kept and (tasks := self._tasks_hit(outcome.result.text)):
            return outcome._replace(result=Dropped("overlaps " + " and ".join(f"`{task}`" for task in tasks)))
        return outcome

    def _tasks_hit(self, text: str) -> list[str]:
        by_length = enumerate(ngrams_up_to(word_hashes(text), max(self._lengths, default=0)), 1)
        suspects = [hashes[self._bloom[hashes >> _FILTER_SHIFT]] for n, hashes in by_length if n in self._lengths]
        if not any(map(len, suspects)):
            return []
        hashes = np.concatenate(suspects)
        return [
            task
            for task, known in self._hashes.items()
            if (known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes).any()
        ]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value := parse_embedded(value), str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
