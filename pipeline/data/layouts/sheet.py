"""Groups a rating sheet, which has one rated response in each record, into rankings by prompt."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from pipeline.data.layouts.fields import Fields, as_text
from pipeline.data.layouts.ranked import rating_field, score_of
from pipeline.data.layouts.turns import leading_turns
from pipeline.data.rows import Message, Ranking
from pipeline.data.stats import Dropped, Malformed

# A group must fit in one micro-batch, so a prompt with more responses is split into several groups.
MAX_GROUP_SIZE = 32

_SPLIT_BY_SYSTEM = (
    "there is only one response for each value of the `system` column. "
    "If that is not a system prompt, ignore it with `columns: {system: null}`"
)


def is_sheet_row(fields: Fields) -> bool:
    """Whether a record is one rated response, which must be grouped with the others for its prompt."""
    if fields.get("chosen") is not None or fields.get("responses") is not None:
        return False
    return fields.has_column("completion") and (fields.has_column("score") or fields.has_column("rank"))


class _GroupKey(NamedTuple):
    prompt: tuple[str, ...]  # The text of each turn.
    rater: str | None
    group: str

    def without_system_prompt(self) -> "_GroupKey":
        return self._replace(prompt=self.prompt[1:])


@dataclass
class _Group:
    prompt: list[Message]
    fields: Fields  # Its first record.
    ratings: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # By response.


class Sheet:
    """Scores for the same response are averaged over raters. Ranks compare only within a rater, so each has a group."""

    def __init__(self) -> None:
        self._groups: dict[_GroupKey, _Group] = {}

    def add(self, fields: Fields) -> None:
        prompt = leading_turns(fields)
        if not prompt and not fields.has_column("prompt"):
            raise fields.missing_columns("`prompt`")
        if not prompt:
            raise Malformed(
                "the prompt is blank. If cells are merged, or a blank means the same as above, fill them in"
            )
        kind = rating_field(fields)
        if fields.get(kind) is None:
            raise Dropped("the response is not rated")
        response = as_text(fields.get("completion"), "the response")
        if not response.strip():
            raise Dropped("a response is empty")
        score = score_of(fields, kind)
        key = _GroupKey(
            prompt=tuple(" ".join(turn["content"].split()) for turn in prompt),
            rater=as_text(fields.get("rater"), "the rater").strip().lower() if kind == "rank" else None,
            group=as_text(fields.get("group"), "the group"),
        )
        group = self._groups.setdefault(key, _Group(prompt, fields))
        group.ratings[response].append(score)

    def rankings(self) -> Iterator[tuple[Ranking | Dropped, Fields, int]]:
        """Yield each ranking, with its first record and the number of records that went into it."""
        system_prompts = Counter(
            key.without_system_prompt() for key, group in self._groups.items() if group.fields.get("system")
        )
        for key, group in self._groups.items():
            responses = list(group.ratings)
            if len(responses) == 1 and system_prompts[key.without_system_prompt()] > 1:
                yield Dropped(_SPLIT_BY_SYSTEM), group.fields, len(group.ratings[responses[0]])
                continue
            has_scores = rating_field(group.fields) == "score"
            parts = math.ceil(len(responses) / MAX_GROUP_SIZE)
            for part in range(parts):
                subset = responses[part::parts]
                ratings = [group.ratings[response] for response in subset]
                scores = list(map(fmean, ratings))
                ranking = Ranking(group.prompt, subset, scores, ratings=scores if has_scores else None)
                yield ranking, group.fields, sum(map(len, ratings))
