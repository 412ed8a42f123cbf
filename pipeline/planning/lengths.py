"""Measures the lengths of a fine-tuning stage's rows for `baton plan`, without loading a model.

Every row is measured in bytes, as its data is checked. Only the first few, which give the tokens in a byte, and the
longest few, which decide the memory, are tokenized.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from pipeline.config.sources import Layout, RowOptions
from pipeline.data.layouts import read_rows
from pipeline.data.layouts.messages import as_json
from pipeline.data.rows import ChatRow, Conversation, Ranking, is_trained, message_text
from pipeline.data.stats import DataStats
from pipeline.io.files import DataFile
from pipeline.planning.multi_turn import MultiTurnRows, keep_highest

BYTES_PER_TOKEN = 4

_FIRST_ROWS = 200
_FIRST_CHARACTERS = 2000  # Of each of their turns.
_LONGEST_ROWS = 16
_TEMPLATE_TOKENS_PER_TURN = 3


class _LongRow(NamedTuple):
    size: int  # In bytes.
    sequences: list[list[str]]  # The texts of each one's turns. A ranking has a sequence for each response.
    prompt_turns: int  # How many of those come before the first reply.


class RowSizes:
    """The sizes of one source's rows, in bytes. Conversations with several replies go to any `multi_turn`."""

    def __init__(self, multi_turn: MultiTurnRows | None = None) -> None:
        self.rows = 0
        self.multi_turn = multi_turn
        self.sequence_bytes = array("L")
        self.sequence_turns = array("L")
        self.first_texts: list[str] = []
        self.longest: list[_LongRow] = []  # A heap.

    def add(self, row: ChatRow) -> None:
        tools = list(map(as_json, row.tools))
        conversations = [[*row.prompt, reply] for reply in row.replies] if isinstance(row, Ranking) else [row.turns]
        sequences = [[*tools, *map(message_text, turns)] for turns in conversations]
        self.rows += 1
        if self.multi_turn and isinstance(row, Conversation) and sum(map(is_trained, row.messages)) > 1:
            self.multi_turn.add(row, [len(text.encode()) for text in sequences[0]])
            return
        sizes = list(map(_size, sequences))
        self.sequence_bytes.extend(sizes)
        self.sequence_turns.extend(map(len, sequences))
        if self.rows <= _FIRST_ROWS or not self.first_texts:
            self.first_texts += [text[:_FIRST_CHARACTERS] for text in sequences[0]]
        if len(self.longest) < _LONGEST_ROWS or sum(sizes) > self.longest[0].size:
            prompt = list(takewhile(lambda turn: turn["role"] != "assistant", row.turns))
            keep_highest(self.longest, _LongRow(sum(sizes), sequences, len(tools) + len(prompt)), _LONGEST_ROWS)


def read_sizes(files: Sequence[DataFile], layout: Layout, options: RowOptions, max_rows: int | None) -> RowSizes:
    sizes = RowSizes()
    for row in islice(read_rows(files, layout, DataStats(), options), max_rows):
        sizes.add(row)
    return sizes


@dataclass(frozen=True)
class RowLengths:
    """A stage's rows in tokens, with any completion at its full length, and after truncation."""

    mean_row: float
    longest_row: int
    longest_sequence: int


def measure_rows(
    sources: Sequence[RowSizes], tokenizer_file: Path | None, max_length: int, generated: int, shares_prefixes: bool
) -> RowLengths:
    """`generated` tokens are added to each sequence. A row whose prompt leaves no room for them is dropped."""
    counter = _TokenCounter(tokenizer_file)
    tokens = sum(sum(_sequence_tokens(sizes, counter, max_length, generated)) for sizes in sources)
    longest_rows = []
    for sizes in sources:
        if sizes.multi_turn:
            tokens += sizes.multi_turn.tokens(max_length * BYTES_PER_TOKEN, shares_prefixes)
            longest = sizes.multi_turn.longest_sequence(BYTES_PER_TOKEN)
            if longest:
                longest_rows.append([min(longest, max_length)])
        for row in sizes.longest:
            prompt = counter.in_turns(row.sequences[0][: row.prompt_turns])
            # If it is the shortest of those kept, the rows that were not kept may be nearly as long.
            stands_for_rest = row is sizes.longest[0] and sizes.rows > len(sizes.longest)
            if prompt + generated <= max_length or stands_for_rest:
                longest_rows.append([min(counter.in_turns(texts) + generated, max_length) for texts in row.sequences])
    return RowLengths(
        mean_row=tokens / sum(sizes.rows for sizes in sources),
        longest_row=max(map(sum, longest_rows), default=max_length),
        longest_sequence=max(map(max, longest_rows), default=max_length),
    )


class _TokenCounter:
    """Counts by the stage's tokenizer or, if that does not exist yet, by bytes."""

    def __init__(self, file: Path | None) -> None:
        self._tokenizer = None
        if file and file.exists():
            self._tokenizer = Tokenizer.from_file(str(file))
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()

    def in_texts(self, texts: list[str]) -> float:
        if not self._tokenizer:
            return _size(texts) / BYTES_PER_TOKEN
        return sum(map(len, self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)))

    def in_turns(self, texts: list[str]) -> int:
        return round(self.in_texts(texts)) + len(texts) * _TEMPLATE_TOKENS_PER_TURN


def _sequence_tokens(sizes: RowSizes, counter: _TokenCounter, max_length: int, generated: int) -> Iterator[float]:
    first_bytes = _size(sizes.first_texts)
    rate = counter.in_texts(sizes.first_texts) / first_bytes if first_bytes else 1 / BYTES_PER_TOKEN
    for size, turns in zip(sizes.sequence_bytes, sizes.sequence_turns, strict=True):
        yield min(size * rate + turns * _TEMPLATE_TOKENS_PER_TURN + generated, max_length)


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)
