"""Rows that hold a whole ranking. Whatever the file says, a higher score is better here."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pipeline.config.sources import NUMBERED_RESPONSE, is_known_column, is_turn, normalize_column
from pipeline.core import limits
from pipeline.core.limits import Unreadable
from pipeline.data.layouts.chat import OnRepair, without_spelled_end
from pipeline.data.layouts.fields import Fields, as_list, as_number, as_text, brief, unpacked
from pipeline.data.layouts.turns import (
    check_prompt,
    implicit_prompt,
    is_tree,
    opening,
    rankings_in,
    turns_in,
    with_system,
)
from pipeline.data.rows import Message, Ranking
from pipeline.data.stats import Dropped, Malformed

_TIES = re.compile(r"tied?(_?\(.*\))?|draw|equal|same|both(_?(are_)?(equally_)?(good|bad|equal))?|neither|none|=")
_SIDE_WORDS = re.compile(r"(response|answer|reply|output|completion|option|model)_?")
# Columns that look as if they ordered the responses. Ignoring one would silently take the list as best first.
_ORDERING = re.compile(r"score|rank|rating|order|grade|vote|label|prefer|best|winner|quality|reward|cho[is]|correct")
_IDENTIFYING = re.compile(r"(.*_)?(id|idx|index|number|seed|temperature|tokens|length)")

_VERDICTS = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}

# A group goes through the model in one pass, so a prompt with more responses is dealt into several.
GROUP_SIZE = 32


def ranking(fields: Fields, on_repair: OnRepair) -> Iterator[Ranking | Dropped]:
    if is_tree(fields):
        if not (found := list(rankings_in(fields))):
            raise Dropped("no message has two ranked replies")
    elif fields.get("chosen") is not None or fields.get("rejected") is not None:
        found = [_pair(fields)]
    elif fields.get("responses") is not None:
        found = [_listed(fields)]
    elif sides := _sides(fields):
        found = [_contest(fields, sides)]
    else:
        raise fields.lacking(
            "`chosen` and `rejected`; `responses`; `response` with `score` or `rank`; or two responses and a `winner`"
        )
    yield from (usable(each, on_repair) for each in found)


def usable(group: Ranking, on_repair: OnRepair) -> Ranking | Dropped:
    if len(group.responses) > limits.RESPONSES:
        raise Malformed(f"{len(group.responses)} responses, and the most that Baton reads is {limits.RESPONSES}")
    replies = (without_spelled_end(response, on_repair) for response in group.responses)
    kept = [(reply, score) for reply, score in zip(replies, group.scores, strict=True) if reply.strip()]
    try:
        check_prompt(group.prompt)
        if len(kept) < 2:
            raise Dropped("a response is empty" if len(kept) < len(group.responses) else "there is only one response")
        if len({reply.strip() for reply, _ in kept}) == 1:
            raise Dropped("the responses are identical")
        if len({score for _, score in kept}) == 1:
            raise Dropped("the responses are tied")
    except Dropped as reason:
        return reason
    if len(kept) < len(group.responses):
        on_repair("an empty response is removed")
    return Ranking(group.prompt, [reply for reply, _ in kept], [score for _, score in kept])


def _split(fields: Fields, responses: list[Any]) -> tuple[list[Message], list[str]]:
    """The prompt and the replies, where each response is a reply, or a conversation that ends in one."""
    given = opening(fields)
    sides = [turns_in(response, "assistant", "a response") for response in responses]
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise Dropped("a response does not end with the assistant")
    if any(side[:-1] != sides[0][:-1] for side in sides):
        raise Dropped("the conversations differ before the last reply")
    before, replies = sides[0][:-1] if sides else [], [side[-1]["content"] for side in sides]
    if len(before) == 1 and before[0]["role"] == "system":
        return before + [turn for turn in given if turn["role"] != "system"], replies
    if before and before[0]["role"] != "assistant":
        return with_system(before, fields), replies
    if not given and not fields.has_column("prompt"):
        prose = (name for name, value in fields.values.items() if isinstance(value, str) and " " in value.strip())
        if unread := next((name for name in prose if not is_known_column(name)), None):
            raise Malformed(f"there is no `prompt`. If `{unread}` is it, map that with `columns`, or else remove it")
        return implicit_prompt(replies)
    # Some files have the chosen conversation in `messages` as well.
    return (given[:-1] if given and given[-1]["role"] == "assistant" else given) + before, replies


def _pair(fields: Fields) -> Ranking:
    if not (fields.has_column("chosen") and fields.has_column("rejected")):
        raise fields.lacking("both `chosen` and `rejected`")
    return Ranking(*_split(fields, [fields.get("chosen"), fields.get("rejected")]), [1.0, 0.0])


def _listed(fields: Fields) -> Ranking:
    responses = as_list(fields.get("responses"), "`responses`")
    if responses and all(isinstance(each, dict) and not is_turn(each) for each in responses):
        responses, scores = _scored_objects([Fields(each) for each in responses])
    elif fields.has_column("scores") or fields.has_column("ranks") or isinstance(unpacked(fields.get("score")), list):
        scores = _numbers(fields, len(responses))
    elif unread := next((name for name, value in fields.values.items() if _may_order(name, value)), None):
        raise Malformed(_unknown_order(unread))
    elif "answers" in fields.values:
        raise Malformed("`answers` may all be right. If they are listed best first, map them to `responses`")
    else:
        scores = [float(len(responses) - place) for place in range(1, len(responses) + 1)]
    return Ranking(*_split(fields, responses), scores)


def _may_order(column: str, value: Any) -> bool:
    numbers = (
        isinstance(value := unpacked(value), list) and value and all(isinstance(each, int | float) for each in value)
    )
    return bool(numbers or _ORDERING.search(column))


def _unknown_order(column: str) -> str:
    return (
        f"`{column}` may order the responses, but not in a way that Baton knows. Map it with `columns` to "
        "`scores` (higher is better) or `ranks` (lower is better), or remove it if the best is listed first"
    )


def _numbers(fields: Fields, count: int) -> list[float]:
    field = next((field for field in ("scores", "ranks", "score") if fields.get(field) is not None), "scores")
    numbers = [as_number(each, f"one of `{field}`") for each in as_list(fields.get(field), f"`{field}`")]
    if len(numbers) != count:
        raise Malformed(f"{count} responses and {len(numbers)} {field}")
    return [0 - number for number in numbers] if field == "ranks" else numbers


def _scored_objects(objects: list[Fields]) -> tuple[list[Any], list[float]]:
    """As in UltraFeedback."""
    texts = [each.get("completion") if each.has_column("completion") else each.get("text") for each in objects]
    if not any(each.has_column("completion") or each.has_column("text") for each in objects):
        raise objects[0].lacking("each response to have `response` or `text`")
    if any(each.has_column("score") or each.has_column("rank") for each in objects):
        field = merit_field(*objects)
        return texts, [merit(each, field) for each in objects]
    columns = ((name, value) for each in objects for name, value in each.values.items())
    if unread := next((name for name, value in columns if _may_rate(name, value)), None):
        raise Malformed(f"each response has `{unread}`. Call it `score` (higher is better) or `rank` (lower is better)")
    return texts, [float(len(objects) - place) for place in range(1, len(objects) + 1)]


def _may_rate(column: str, value: Any) -> bool:
    return bool(_ORDERING.search(column) or (isinstance(value, int | float) and not _IDENTIFYING.fullmatch(column)))


def merit_field(*rated: Fields) -> str:
    """Scores say more than ranks, where they are filled in."""
    scored = any(each.get("score") is not None for each in rated)
    return "score" if scored or not any(each.has_column("rank") for each in rated) else "rank"


def merit(fields: Fields, field: str) -> float:
    number = as_number(fields.get(field), f"the {field}")
    return number if field == "score" else 0 - number


def _sides(fields: Fields) -> dict[str, Any]:
    """The responses of a row with a winner, by what the winner may call them."""
    if not fields.has_column("winner"):
        return {}
    if fields.has_column("response_a") and fields.has_column("response_b"):
        return {"a": fields.get("response_a"), "b": fields.get("response_b")}
    if {"a", "b"} <= fields.values.keys():
        return {side: fields.values[side] for side in "ab"}
    numbered = {
        found[1]: value for name, value in fields.values.items() if (found := NUMBERED_RESPONSE.fullmatch(name))
    }
    return dict(sorted(numbered.items())) if len(numbered) > 1 else {}


def _contest(fields: Fields, sides: dict[str, Any]) -> Ranking:
    verdict, labels = as_text(fields.get("winner"), "the winner"), list(sides)
    if not verdict.strip():
        raise Dropped("no winner is given")
    said = re.sub(r"\.0$", "", _SIDE_WORDS.sub("", normalize_column(verdict)))
    places = {"a": 0, "b": 1, "left": 0, "right": 1, "first": 0, "second": 1}
    places |= {} if labels[0].isdigit() else {"1": 0, "2": 1}
    places |= {label: place for place, label in enumerate(labels)}
    if said == "0" and said not in places:
        # Then a 1 elsewhere in the file may mean the second response, and not the first.
        raise Unreadable(f"a winner is 0, so it is unclear which response 1 means. Write {' or '.join(labels).upper()}")
    quoted = [place for place, response in enumerate(sides.values()) if response == verdict]
    if said not in places and not quoted and not _TIES.fullmatch(said):
        raise Malformed(f"the winner should be {', '.join(labels).upper()} or tie, and is {brief(verdict)}")
    if quoted and places.get(said, quoted[0]) not in quoted:
        raise Malformed(
            f"the winner {brief(verdict)} names one response and quotes another. Write `response {labels[0]}`, say"
        )
    winner = places.get(said, quoted[0] if quoted else None)
    return Ranking(*_split(fields, list(sides.values())), [float(place == winner) for place in range(len(sides))])


def from_arena(fields: Fields) -> Fields:
    """Two conversations and a winner. Any other row comes back as it is."""
    if not _VERDICTS.keys() <= fields.values.keys():
        return fields
    won = [verdict for column, verdict in _VERDICTS.items() if as_number(fields.values[column], f"`{column}`")]
    if len(won) != 1:
        raise Malformed(f"exactly one of {', '.join(_VERDICTS)} should be 1")
    prompts = as_list(fields.get("prompt"), "the prompt")
    sides = {
        side: [
            {"role": role, "content": content}
            for exchange in zip(prompts, as_list(fields.get(side), f"`{side}`"), strict=False)
            for role, content in zip(("user", "assistant"), exchange, strict=True)
        ]
        for side in ("response_a", "response_b")
    }
    return Fields(sides | {"winner": won[0]})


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
