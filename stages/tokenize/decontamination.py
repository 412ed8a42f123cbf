"""Finding the documents that share a long n-gram of words with evaluation data, as for GPT-3 (Brown et al., 2020)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.core.errors import UsageError
from pipeline.data.layouts.fields import as_text, parse_embedded
from pipeline.data.readers import read_records
from pipeline.data.stats import Dropped, Malformed, RowOutcome
from pipeline.io.files import DataFile
from stages.tokenize.ngrams import hashes_per_word, ngrams, ngrams_up_to, word_hashes

# An evaluation text of fewer than `_LONGEST` words must occur whole. One of fewer than `_SHORTEST` proves nothing.
_SHORTEST = 8
_LONGEST = 13
_FILTER_SHIFT = np.uint64(64 - 24)


class Decontaminator:
    """Holds the n-grams of each task. Every text of every record counts, whatever its column."""

    def __init__(self, tasks: Mapping[str, Sequence[DataFile]]) -> None:
        self._hashes: dict[str, np.ndarray] = {}
        self._lengths: set[int] = set()
        # A one-hash Bloom filter rejects nearly all of the corpus's n-grams before the slower binary search.
        self._bloom = np.zeros(2 ** (64 - int(_FILTER_SHIFT)), bool)
        by_task = defaultdict(list)
        for task, files in tasks.items():
            for text in texts_of(task, files):
                words = word_hashes(text)
                length = _overlap_needed(text, len(words))
                if length:
                    by_task[task].append(ngrams(words, length))
                    self._lengths.add(length)
        for task, hashes in by_task.items():
            self._hashes[task] = np.unique(np.concatenate(hashes))
            self._bloom[self._hashes[task] >> _FILTER_SHIFT] = True

    def __call__(self, outcome: RowOutcome) -> RowOutcome:
        tasks = self.tasks_hit(outcome.result.text) if outcome.kept else []
        if tasks:
            return outcome._replace(result=Dropped("overlaps " + " and ".join(f"`{task}`" for task in tasks)))
        return outcome

    def tasks_hit(self, text: str) -> list[str]:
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


def check_test_sets(tasks: Mapping[str, Sequence[DataFile]], are_named: bool, has_benchmarks: bool = False) -> None:
    """Raise if documents would be kept because a test set cannot be read, or has no text that could match.

    Unless they `are_named` in `decontaminate`, they are the evaluations' data. An evaluation skips a malformed row too,
    and may have only short texts.
    """
    if not are_named:
        can_match = [_can_match(task, files) for task, files in tasks.items()]  # Each, to see that it can be read.
        if not any(can_match) and not has_benchmarks:
            raise UsageError(
                f"no evaluation has a text of {_SHORTEST} words or more, so nothing could match. Remove it"
            )
        return
    for task, files in tasks.items():
        for file in files:
            for where, record in read_records(file):
                try:
                    list(_texts(record))
                except Malformed as error:
                    raise UsageError(f"{file.name}, {where}: {error}. Correct or remove that row") from None
        if not _can_match(task, files):
            raise UsageError(f"{files[0].name} has no text of {_SHORTEST} words or more, so nothing could match it")


def texts_of(task: str, files: Sequence[DataFile]) -> Iterator[str]:
    """Yield every text of a task's readable records."""
    for file in files:
        modes = [False]
        if file.container == "text" and task != "text":  # A text file of prompts has one on each line.
            modes.append(True)
        for by_line in modes:
            for _, record in read_records(file, by_line):
                with suppress(Malformed):
                    yield from _texts(record)


def _can_match(task: str, files: Sequence[DataFile]) -> bool:
    return any(_overlap_needed(text, len(word_hashes(text))) for text in texts_of(task, files))


def _overlap_needed(text: str, hashes: int) -> int:
    """How many consecutive word hashes a document must share with this text, or 0 if it is too short to count."""
    scale = hashes_per_word(text, hashes)
    return min(hashes, round(_LONGEST * scale)) if hashes >= _SHORTEST * scale else 0


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Malformed):
        raise value
    value = parse_embedded(value)
    if isinstance(value, str):
        yield as_text(value, "a text")
    elif isinstance(value, dict):
        # A table with no header has its first row as the columns' names, with underscores for spaces.
        yield from (name.replace("_", " ") for name in map(str, value) if name.count("_") >= _SHORTEST - 1)
        yield from _texts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
