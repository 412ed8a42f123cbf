"""The data preview behind `baton data`: which rows of a file are kept or dropped, their lengths and the loss mask."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

from baton.formatting import format_number
from pipeline.config.sources import Layout, RowOptions
from pipeline.core.errors import UsageError
from pipeline.data.filters import FilterChain
from pipeline.data.layouts import read_outcomes, read_rows
from pipeline.data.rows import Conversation, Document, Message, Ranking, message_text, row_as_json
from pipeline.data.stats import DataStats, Dropped, Malformed, Unrecognised
from pipeline.io.files import DataFile
from pipeline.store.inputs import Input

# A sequence as spans, each with its `text` and whether it is `trained` on.
Spans = list[dict[str, Any]]

_SAMPLE_ROWS = 3
_GUESS_ROWS = 50

_MAX_SAMPLE_CHARACTERS = 200
_MAX_SPAN_CHARACTERS = 600
_MAX_TURNS_SHOWN = 8


def guess_layout(file: DataFile) -> Layout:
    """Return the most structured layout that can parse over half of the file's first rows."""
    errors = {}
    for layout in ("ranked", "chat", "text", "prompts"):
        outcomes = list(islice(read_outcomes(file, layout), _GUESS_ROWS))
        malformed = [outcome.result for outcome in outcomes if isinstance(outcome.result, Malformed)]
        if len(malformed) < len(outcomes) / 2:
            return layout
        # The columns match this layout, so falling back to a simpler one would hide the error in their values.
        if malformed and not isinstance(malformed[0], Unrecognised):
            raise UsageError(str(malformed[0]))
        if malformed:
            errors[layout] = malformed[0]
    if not errors:
        raise UsageError(f"{file.name} has no rows.")
    raise UsageError(f"Cannot detect the data's layout. {errors['chat']}")


def character_length(row: Any) -> int:
    """Return the length, in characters, of the row's longest sequence."""
    if isinstance(row, Document):
        return len(row.text)
    longest_completion = max(map(len, row.responses)) if isinstance(row, Ranking) else 0
    return sum(len(message_text(turn)) for turn in _turns(row)) + longest_completion


def _turns(row: Any) -> Sequence[Message]:
    return row.messages if isinstance(row, Conversation) else row.prompt


@dataclass(frozen=True)
class TokenizedRow:
    """A row's token sequences, each with the positions that are trained on or scored."""

    sequences: list[tuple[list[int], Sequence[int]]]
    truncated: bool
    decode: Callable[[list[int]], str]

    @property
    def longest(self) -> int:
        return max(len(ids) for ids, _ in self.sequences)

    def as_json(self) -> list[Spans]:
        return [self._spans(*sequence) for sequence in self.sequences]

    def _spans(self, ids: list[int], trained_positions: Sequence[int]) -> Spans:
        spans: Spans = []
        loss_positions = set(trained_positions)
        for trained, group in groupby(range(len(ids)), key=lambda position: position in loss_positions):
            positions = list(group)
            start = positions[0]
            end = positions[-1] + 1
            # Decode with a few preceding tokens, since some tokenizers drop a text's leading space.
            before = ids[max(0, start - 4) : start]
            text = self.decode(before + ids[start:end])[len(self.decode(before)) :]
            spans.append({"text": text, "trained": trained})
        return spans


@dataclass
class Inspection:
    """The data stats, lengths and sample rows that are collected while `rows` is iterated."""

    layout: Layout
    options: RowOptions = field(default_factory=RowOptions)
    stats: DataStats = field(default_factory=DataStats)
    lengths: dict[str, list[int]] = field(default_factory=lambda: {"characters": []})
    samples: list[Any] = field(default_factory=list)
    sequences: list[Spans] = field(default_factory=list)  # The first row as the model sees it.
    filters: FilterChain | None = None
    sample: int = 0  # With filters: how many documents to read.
    dropped: dict[str, list[str]] = field(default_factory=dict)  # The first texts that the filters drop, by reason.

    def _filtered(self, files: list[DataFile], filters: FilterChain) -> Iterator[Any]:
        """Filter the first documents of files that are spread across the source."""
        chosen = sorted(files[:: len(files) // self.sample + 1], key=lambda file: file.size)
        for index, file in enumerate(chosen):
            share = math.ceil((self.sample - self.stats.read) / (len(chosen) - index))
            for outcome in islice(read_outcomes(file, "text"), share):
                filtered = filters(outcome)
                self.stats.count(filtered)
                if filtered.kept:
                    yield filtered.result
                elif outcome.kept and isinstance(filtered.result, Dropped):
                    texts = self.dropped.setdefault(str(filtered.result), [])
                    if len(texts) < _SAMPLE_ROWS:
                        texts.append(_shortened(outcome.result.text, _MAX_SPAN_CHARACTERS))

    def rows(
        self, files: list[DataFile], row_tokenizer: "RowTokenizer | None" = None
    ) -> Iterator[tuple[Any, TokenizedRow | None]]:
        """Yield the rows that are kept, and record their stats."""
        if self.filters:
            rows = self._filtered(files, self.filters)
        else:
            rows = read_rows(files, self.layout, self.stats, self.options)
        for row in rows:
            tokenized = None
            if row_tokenizer:
                try:
                    tokenized = row_tokenizer.tokenize(row)
                except Dropped as reason:
                    self.stats.drop_kept(str(reason))
                    continue
                self.stats.truncated += tokenized.truncated
                self.lengths.setdefault("tokens", []).append(tokenized.longest)
                if not self.sequences:
                    self.sequences = tokenized.as_json()
            self.lengths["characters"].append(character_length(row))
            if len(self.samples) < _SAMPLE_ROWS:
                self.samples.append(row)
            yield row, tokenized

    def statistics(self) -> dict[str, dict[str, int]]:
        """The quantiles of the rows' lengths, in each unit."""
        return {unit: _quantiles(lengths) for unit, lengths in self.lengths.items() if lengths}


def _quantiles(lengths: list[int]) -> dict[str, int]:
    ordered = sorted(lengths)
    quantiles = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
    return {name: ordered[round(quantile * (len(ordered) - 1))] for name, quantile in quantiles.items()}


class RowTokenizer:
    """Tokenizes rows for a model, with the same functions that the training stages use."""

    def __init__(self, model: Input, layout: Layout, max_length: int | None) -> None:
        from pipeline.data.default_templates import CONTINUATION_TEMPLATE, DEFAULT_CHAT_TEMPLATE
        from pipeline.models.spec import ModelSpec

        folder = model.folder(weights=False)
        template = {"text": None, "prompts": CONTINUATION_TEMPLATE}.get(layout, DEFAULT_CHAT_TEMPLATE)
        spec = ModelSpec(folder, "chat", template=template)
        self._chat = spec.chat
        context = spec.context if (folder / "config.json").exists() else 2**62  # A bare tokenizer sets no limit.
        self._max_length = max_length or context

    def tokenize(self, row: Any) -> TokenizedRow:
        from pipeline.data.sequences import encode_conversation, encode_prompt, encode_ranking

        sequences: list[tuple[list[int], Sequence[int]]]
        truncated = False
        if isinstance(row, Document):
            ids = [*self._chat.text(row.text), self._chat.tokenizer.eos_token_id]
            sequences = [(ids, range(len(ids)))]
        elif isinstance(row, Conversation):
            encoded, truncated = encode_conversation(self._chat, self._max_length, row)
            sequences = [(sequence.ids.tolist(), (sequence.loss_positions + 1).tolist()) for sequence in encoded]
        elif isinstance(row, Ranking):
            group, truncated = encode_ranking(self._chat, self._max_length, row)
            sequences = [(sequence.ids.tolist(), sequence.loss_positions.tolist()) for sequence in group.rows]
        else:
            sequences = [(list(encode_prompt(self._chat, row, self._max_length - 1)), ())]
        return TokenizedRow(sequences, truncated, partial(self._chat.decode, skip_special_tokens=False))


def inspection_as_json(inspection: Inspection) -> dict[str, Any]:
    result = {"layout": inspection.layout, **inspection.stats.stored().model_dump(), "lengths": inspection.statistics()}
    result["samples"] = [row_as_json(row) for row in inspection.samples]
    if inspection.samples and isinstance(inspection.samples[0], Ranking):
        for side, (_, completion) in _winner_and_loser(inspection.samples[0]).items():
            result[side] = completion
    if inspection.filters:
        result["dropped_samples"] = inspection.dropped
    if inspection.sequences:
        result["marked"] = max(inspection.sequences, key=lambda spans: sum(len(span["text"]) for span in spans))
    return result


def print_inspection(inspection: Inspection, write: Callable[[str], None]) -> None:
    write(f"As {inspection.layout}: {inspection.stats}")
    for unit, quantiles in inspection.statistics().items():
        write(f"Length in {unit}: " + ", ".join(f"{name} {value:,}" for name, value in quantiles.items()))
    for row in inspection.samples:
        write("")
        for label, text in _labelled_texts(row):
            write(f"{label:>12}  {_shortened(text, _MAX_SAMPLE_CHARACTERS)}")
    for reason, texts in inspection.dropped.items():
        write(f"\nDropped ({reason}):")
        for text in texts:
            write(f"{'text':>12}  {text}")
    if inspection.sequences:
        highlighted = "where the score is read" if inspection.layout == "ranked" else "what is trained on"
        write(f"\nThe first row as the model sees it, with {highlighted} in ⟦brackets⟧:")
        for sequence in inspection.sequences[:_SAMPLE_ROWS]:
            spans = ((_shortened(span["text"], _MAX_SPAN_CHARACTERS), span["trained"]) for span in sequence)
            write("".join(f"⟦{text}⟧" if trained else text for text, trained in spans))


def _winner_and_loser(ranking: Ranking) -> dict[str, tuple[float, str]]:
    pairs = list(zip(ranking.scores, ranking.responses, strict=True))
    return {"winner": max(pairs, key=lambda pair: pair[0]), "loser": min(pairs, key=lambda pair: pair[0])}


def _labelled_texts(row: Any) -> list[tuple[str, str]]:
    if isinstance(row, Document):
        return [("text", row.text)]
    texts = [(turn["role"], message_text(turn)) for turn in _turns(row)]
    if isinstance(row, Ranking):
        for side, (score, completion) in _winner_and_loser(row).items():
            texts.append((f"{side} {format_number(score)}", completion))
    return texts[-_MAX_TURNS_SHOWN:]


def _shortened(text: str, limit: int) -> str:
    """Elide the middle of a long text, and escape its newlines."""
    if len(text) > limit:
        text = f"{text[: limit * 3 // 4]} … {text[-limit // 4 :]}"
    return text.replace("\n", "\\n")
