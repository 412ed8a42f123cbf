"""What Baton reads in a file, and what it drops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

from baton.formatting import figure
from pipeline.config.sources import Layout
from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.data.layouts import read_outcomes, read_rows
from pipeline.data.rows import Conversation, Document, Ranking, row_as_json
from pipeline.data.stats import DataStats, Dropped, Malformed, Unrecognised
from pipeline.store.inputs import Input

# Runs of text, each with whether training would learn from it.
Marked = list[tuple[str, bool]]

_SAMPLES = 3
_GUESS_ROWS = 50

_SHOWN_CHARACTERS, _MARKED_CHARACTERS = 200, 600


def guess_layout(file: DataFile) -> Layout:
    """The richest that the file's first rows can be read as."""
    complaints = []
    for layout in ("ranked", "chat", "text", "prompts"):
        outcomes = list(islice(read_outcomes(file, layout), _GUESS_ROWS))
        bad = [outcome.result for outcome in outcomes if isinstance(outcome.result, Malformed)]
        if len(bad) < len(outcomes) / 2:
            return layout
        # Its columns are those of this layout, so a poorer one would hide what is wrong with their values.
        if bad and not isinstance(bad[0], Unrecognised):
            raise UsageError(str(bad[0]))
        complaints += bad[:1]
    raise UsageError(f"Baton cannot tell what this is. {complaints[1]}" if complaints else f"{file.name} has no rows.")


def characters(row: Any) -> int:
    """Of the longest sequence that the row makes."""
    if isinstance(row, Document):
        return len(row.text)
    turns = row.messages if isinstance(row, Conversation) else row.prompt
    return sum(len(turn["content"]) for turn in turns) + (
        max(map(len, row.responses)) if isinstance(row, Ranking) else 0
    )


@dataclass
class Inspection:
    layout: Layout
    stats: DataStats = field(default_factory=DataStats)
    lengths: dict[str, list[int]] = field(default_factory=lambda: {"characters": []})
    samples: list[Any] = field(default_factory=list)
    marked: Marked = field(default_factory=list)  # The first row, as a model would see it.

    def rows(self, files: list[DataFile], tokenizing: "Tokenizing | None" = None) -> Iterator[Any]:
        """The rows that are kept, noting all on the way."""
        for row in read_rows(files, self.layout, self.stats):
            if tokenizing:
                try:
                    tokens, cut, mark = tokenizing.measure(row)
                except Dropped as reason:
                    self.stats.drop_kept(str(reason))
                    continue
                self.stats.truncated += cut
                self.lengths.setdefault("tokens", []).append(tokens)
                self.marked = self.marked or mark()
            self.lengths["characters"].append(characters(row))
            self.samples += [row] if len(self.samples) < _SAMPLES else []
            yield row

    def statistics(self) -> dict[str, dict[str, int]]:
        points = {"min": 0.0, "median": 0.5, "p95": 0.95, "max": 1.0}
        return {
            unit: {name: ordered[round(point * (len(ordered) - 1))] for name, point in points.items()}
            for unit, lengths in self.lengths.items()
            if (ordered := sorted(lengths))
        }


class Tokenizing:
    """Rows through a model's tokenizer, by the very functions that the stages use."""

    def __init__(self, model: Input, layout: Layout, max_length: int | None) -> None:
        from pipeline.data.chat_template import CONTINUATION, TURNS
        from pipeline.models.spec import ModelSpec

        folder = model.folder(weights=False)
        spec = ModelSpec(folder, "chat", template={"text": None, "prompts": CONTINUATION}.get(layout, TURNS))
        self._chat = spec.chat
        self._max_length = max_length or (spec.context if (folder / "config.json").exists() else 2**62)

    def measure(self, row: Any) -> tuple[int, bool, Callable[[], Marked]]:
        """The row's length, whether it is cut short, and a way to mark it."""
        from pipeline.data.sequences import encode_conversation, encode_prompt, encode_ranking

        cut = False
        if isinstance(row, Document):
            ids = [*self._chat.text(row.text), self._chat.tokenizer.eos_token_id]
            learnt: Any = range(len(ids))
        elif isinstance(row, Conversation):
            encoded, cut = encode_conversation(self._chat, self._max_length, row)
            ids, learnt = encoded.ids.tolist(), encoded.loss_positions + 1
        elif isinstance(row, Ranking):
            group, cut = encode_ranking(self._chat, self._max_length, row)
            longest = max(group.rows, key=lambda each: len(each.ids))
            ids, learnt = longest.ids.tolist(), longest.loss_positions
        else:
            ids, learnt = list(encode_prompt(self._chat, row.prompt, self._max_length - 1)), ()
        return len(ids), cut, partial(self._mark, ids, learnt)

    def _mark(self, ids: list[int], learnt: Any) -> Marked:
        places = set(learnt)
        runs = groupby(range(len(ids)), places.__contains__)
        return [(self._chat.tokenizer.decode([ids[place] for place in run]), trained) for trained, run in runs]


def inspection_as_json(inspection: Inspection) -> dict[str, Any]:
    shown = {"layout": inspection.layout, **inspection.stats.as_json(), "lengths": inspection.statistics()}
    shown["samples"] = [row_as_json(row) for row in inspection.samples]
    if inspection.samples and isinstance(first := inspection.samples[0], Ranking):
        shown |= {side: response for side, (_, response) in _extremes(first).items()}
    if inspection.marked:
        shown["marked"] = [{"text": text, "trained": trained} for text, trained in inspection.marked]
    return shown


def print_inspection(inspection: Inspection, write: Callable[[str], None]) -> None:
    write(f"As {inspection.layout}: {inspection.stats}")
    for unit, points in inspection.statistics().items():
        write(f"Length in {unit}: " + ", ".join(f"{name} {value:,}" for name, value in points.items()))
    for row in inspection.samples:
        write("")
        for label, text in _parts(row):
            write(f"{label:>12}  {_shortened(text, _SHOWN_CHARACTERS)}")
    if inspection.marked:
        what = "where the score is read" if inspection.layout == "ranked" else "what is trained on"
        write(f"\nThe first row as the model sees it, with {what} in ⟦brackets⟧:")
        runs = ((_shortened(text, _MARKED_CHARACTERS), trained) for text, trained in inspection.marked)
        write("".join(f"⟦{text}⟧" if trained else text for text, trained in runs))


def _extremes(ranking: Ranking) -> dict[str, tuple[float, str]]:
    pairs = list(zip(ranking.scores, ranking.responses, strict=True))
    return {"winner": max(pairs, key=lambda pair: pair[0]), "loser": min(pairs, key=lambda pair: pair[0])}


def _parts(row: Any) -> list[tuple[str, str]]:
    if isinstance(row, Document):
        return [("text", row.text)]
    turns = [
        (turn["role"], turn["content"]) for turn in (row.messages if isinstance(row, Conversation) else row.prompt)
    ]
    if isinstance(row, Ranking):
        turns += [(f"{side} {figure(score)}", response) for side, (score, response) in _extremes(row).items()]
    return turns[-8:]


def _shortened(text: str, size: int) -> str:
    return (text if len(text) <= size else f"{text[: size * 3 // 4]} … {text[-size // 4 :]}").replace("\n", "\\n")
