"""Sheets with one row for each prompt, response and score or rank. A prompt's rows may lie anywhere in the file."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from pipeline.data.account import Dropped, Malformed
from pipeline.data.layouts.fields import Fields, as_text
from pipeline.data.layouts.ranked import merit, merit_field
from pipeline.data.layouts.turns import opening
from pipeline.data.rows import Message, Ranking

# A group goes through the model in one pass, so a prompt with more responses is dealt into several.
GROUP_SIZE = 32


def is_sheet_row(fields: Fields) -> bool:
    rated = fields.has_column("score") or fields.has_column("rank")
    return (
        rated and fields.has_column("completion") and fields.get("chosen") is None and fields.get("responses") is None
    )


@dataclass
class _Group:
    prompt: list[Message]
    merits: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Sheet:
    """Raters' scores for a response are averaged. Ranks only compare within a rater, so each makes a group."""

    def __init__(self) -> None:
        self._groups: dict[object, _Group] = {}

    def add(self, fields: Fields) -> None:
        if not (prompt := opening(fields)):
            if not fields.has_column("prompt"):
                raise fields.lacking("`prompt`")
            raise Malformed(
                "the prompt is blank. If cells are merged, or a blank means the same as above, fill them in"
            )
        if fields.get(kind := merit_field(fields)) is None:
            raise Dropped("the response is not rated")
        if not (response := as_text(fields.get("completion"), "the response")).strip():
            raise Dropped("a response is empty")
        value = merit(fields, kind)
        rater = as_text(fields.get("rater"), "the rater").strip().lower() if kind == "rank" else None
        wording = tuple(" ".join(turn["content"].split()) for turn in prompt)
        group = self._groups.setdefault((wording, rater, as_text(fields.get("group"), "the group")), _Group(prompt))
        group.merits[response].append(value)

    def rankings(self) -> Iterator[tuple[Ranking, int]]:
        """Each with the number of rows that went into it."""
        for group in self._groups.values():
            responses, parts = list(group.merits), -(-len(group.merits) // GROUP_SIZE)
            for dealt in (responses[part::parts] for part in range(parts)):
                merits = [group.merits[response] for response in dealt]
                yield Ranking(group.prompt, dealt, list(map(fmean, merits))), sum(map(len, merits))
