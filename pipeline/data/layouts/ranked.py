"""Parses preference data: chosen/rejected pairs, scored lists, winner columns, message trees and rating sheets.

Every format becomes a `Ranking`, in which a higher score is better.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pipeline.config.sources import NUMBERED_RESPONSE, is_known_column, is_turn
from pipeline.core import limits
from pipeline.core.limits import Unreadable
from pipeline.data.layouts.chat import strip_end_token
from pipeline.data.layouts.fields import Fields, as_flag, as_list, as_number, as_text, brief, parse_embedded
from pipeline.data.layouts.marks import OnRepair, winner_label
from pipeline.data.layouts.turns import (
    check_prompt,
    implicit_prompt,
    is_tree,
    leading_turns,
    parse_turns,
    tree_rankings,
    with_system,
)
from pipeline.data.rows import Message, Ranking, is_empty, message_text
from pipeline.data.stats import Dropped, Malformed

_TIES = re.compile(r"tied?(_?\(.*\))?|draw|equal|same|both(_?(are_)?(equally_)?(good|bad|equal))?|neither|none|=")
# Column names that suggest an ordering of the responses. Ignoring one would silently treat the list as best first.
_ORDERING = re.compile(r"score|rank|rating|order|grade|vote|label|prefer|best|winner|quality|reward|cho[is]|correct")
# Numeric columns that are known not to be ratings.
_IDENTIFYING = re.compile(r"(.*_)?(id|idx|index|number|seed|temperature|tokens|length)")

_ARENA_WINNERS = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}

_SPLIT_BY_SYSTEM = (
    "there is only one response for each value of the `system` column. "
    "If that is not a system prompt, ignore it with `columns: {system: null}`"
)

# A group must fit in one micro-batch, so a sheet's prompt with more responses is split into several groups.
MAX_GROUP_SIZE = 32


def ranking(fields: Fields, on_repair: OnRepair) -> Iterator[Ranking | Dropped]:
    """Parse a record in any preference format but a sheet's. A message tree may yield several rankings."""
    if is_tree(fields):
        if not (groups := list(tree_rankings(fields))):
            raise Dropped("no message has two ranked replies")
    elif fields.get("chosen") is not None or fields.get("rejected") is not None:
        groups = [_from_pair(fields)]
    elif fields.get("responses") is not None:
        groups = [_from_list(fields)]
    elif sides := _sides(fields):
        groups = [_from_winner(fields, sides)]
    else:
        raise fields.missing_columns(
            "`chosen` and `rejected`; `responses`; `response` with `score` or `rank`; or two responses and a `winner`"
        )
    yield from (validate_ranking(group, on_repair) for group in groups)


def validate_ranking(group: Ranking, on_repair: OnRepair) -> Ranking | Dropped:
    """Return the ranking without its empty responses, or a `Dropped` if it expresses no preference."""
    if len(group.responses) > limits.RESPONSES:
        raise Malformed(f"{len(group.responses)} responses, and the most that Baton reads is {limits.RESPONSES}")
    replies = [Message(**reply | {"content": strip_end_token(reply["content"], on_repair)}) for reply in group.replies]
    kept = [(reply, score) for reply, score in zip(replies, group.scores, strict=True) if not is_empty(reply)]
    try:
        check_prompt(group.prompt)
        if len(kept) < 2:
            raise Dropped("a response is empty" if len(kept) < len(group.responses) else "there is only one response")
        if len({message_text(reply).strip() for reply, _ in kept}) == 1:
            raise Dropped("the responses are identical")
        if len({score for _, score in kept}) == 1:
            raise Dropped("the responses are tied")
    except Dropped as reason:
        return reason
    if len(kept) < len(group.responses):
        on_repair("an empty response is removed")
    ratings = group.ratings and [r for reply, r in zip(replies, group.ratings, strict=True) if not is_empty(reply)]
    replies, scores = [reply for reply, _ in kept], [score for _, score in kept]
    return Ranking.of(group.prompt, replies, scores, dispute=group.dispute, ratings=ratings)


def _split_prompt(fields: Fields, responses: list[Any]) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the replies. Each response is a reply, or a conversation that ends in one."""
    leading = leading_turns(fields)
    sides = [parse_turns(response, "assistant", "a response") for response in responses]
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise Dropped("a response does not end with the assistant")
    if any(side[:-1] != sides[0][:-1] for side in sides):
        raise Dropped("the conversations differ before the last reply")
    prefix, replies = sides[0][:-1] if sides else [], [side[-1] for side in sides]
    if len(prefix) == 1 and prefix[0]["role"] == "system":
        return with_system(prefix + [turn for turn in leading if turn["role"] != "system"], fields), replies
    if prefix and prefix[0]["role"] != "assistant":
        return with_system(prefix, fields), replies
    if not leading and not fields.has_column("prompt"):
        prose = (name for name, value in fields.values.items() if isinstance(value, str) and " " in value.strip())
        if unmapped := next((name for name in prose if not is_known_column(name)), None):
            raise Malformed(f"there is no `prompt`. If `{unmapped}` is it, map that with `columns`, or else remove it")
        prompt, texts = implicit_prompt(list(map(message_text, replies)))
        return with_system(prompt, fields), [Message(role="assistant", content=text) for text in texts]
    # Some files have the chosen conversation in `messages` as well.
    return (leading[:-1] if leading and leading[-1]["role"] == "assistant" else leading) + prefix, replies


def _from_pair(fields: Fields) -> Ranking:
    if not (fields.has_column("chosen") and fields.has_column("rejected")):
        raise fields.missing_columns("both `chosen` and `rejected`")
    prompt, replies = _split_prompt(fields, [fields.get("chosen"), fields.get("rejected")])
    return Ranking.of(prompt, replies, [1.0, 0.0], dispute=_dispute(fields), ratings=_pair_ratings(fields))


def _pair_ratings(fields: Fields) -> list[float] | None:
    with suppress(Malformed):  # They are optional.
        return [as_number(fields.get(side), side) for side in ("score_chosen", "score_rejected")]
    return None


def _dispute(fields: Fields) -> str | None:
    """Say how a pair's own scores or margin deny that `chosen` is better, if they do."""
    if (ratings := _pair_ratings(fields)) and ratings[0] <= ratings[1]:
        return "chosen and rejected have the same score" if len(set(ratings)) == 1 else "rejected has the higher score"
    with suppress(Malformed):
        if (margin := as_number(fields.get("margin"), "the margin")) <= 0:
            return "the margin is negative" if margin else "the margin is 0"
    return None


def _from_list(fields: Fields) -> Ranking:
    """Parse a `responses` list. Without scores or ranks, it is taken to be ordered best first."""
    responses, rated = as_list(fields.get("responses"), "`responses`"), False
    if responses and all(isinstance(response, dict) and not is_turn(response) for response in responses):
        objects = [Fields(response) for response in responses]
        (responses, scores), rated = _scored_objects(objects), any(each.get("score") is not None for each in objects)
    elif (
        fields.has_column("scores")
        or fields.has_column("ranks")
        or isinstance(parse_embedded(fields.get("score")), list)
    ):
        scores, rated = _score_list(fields, len(responses)), _list_field(fields) != "ranks"
    elif unmapped := next((name for name, value in fields.values.items() if _may_order(name, value)), None):
        raise Malformed(_unknown_order(unmapped))
    elif "answers" in fields.values:
        raise Malformed("`answers` may all be right. If they are listed best first, map them to `responses`")
    else:
        scores = [float(len(responses) - index) for index in range(1, len(responses) + 1)]
    prompt, replies = _split_prompt(fields, responses)
    finished = parse_embedded(fields.values.get("finished"))
    if isinstance(finished, list) and len(finished) == len(replies):
        for reply, is_finished in zip(replies, finished, strict=True):
            if as_flag(is_finished) is False:
                reply["truncated"] = True
    return Ranking.of(prompt, replies, scores, ratings=scores if rated else None)


def _may_order(column: str, value: Any) -> bool:
    is_number_list = (
        isinstance(value := parse_embedded(value), list)
        and value
        and all(isinstance(item, int | float) for item in value)
    )
    return bool((is_number_list and column != "finished") or _ORDERING.search(column))


def _unknown_order(column: str) -> str:
    return (
        f"`{column}` may order the responses, but not in a way that Baton knows. Map it with `columns` to "
        "`scores` (higher is better) or `ranks` (lower is better), or remove it if the best is listed first"
    )


def _list_field(fields: Fields) -> str:
    return next((field for field in ("scores", "ranks", "score") if fields.get(field) is not None), "scores")


def _score_list(fields: Fields, count: int) -> list[float]:
    """Read one score per response. Ranks are negated, so that higher is better."""
    field = _list_field(fields)
    numbers = [as_number(item, f"one of `{field}`") for item in as_list(fields.get(field), f"`{field}`")]
    if len(numbers) != count:
        raise Malformed(f"{count} responses and {len(numbers)} {field}")
    return [0 - number for number in numbers] if field == "ranks" else numbers


def _scored_objects(objects: list[Fields]) -> tuple[list[Any], list[float]]:
    """Return the texts and scores of responses that are objects with their own ratings, as in UltraFeedback."""
    texts = [item.get("completion") if item.has_column("completion") else item.get("text") for item in objects]
    if not any(item.has_column("completion") or item.has_column("text") for item in objects):
        raise objects[0].missing_columns("each response to have `response` or `text`")
    if any(item.has_column("score") or item.has_column("rank") for item in objects):
        field = _rating_field(*objects)
        return texts, [_score_of(item, field) for item in objects]
    columns = ((name, value) for item in objects for name, value in item.values.items())
    if unmapped := next((name for name, value in columns if _may_rate(name, value)), None):
        raise Malformed(
            f"each response has `{unmapped}`. Call it `score` (higher is better) or `rank` (lower is better)"
        )
    return texts, [float(len(objects) - index) for index in range(1, len(objects) + 1)]


def _may_rate(column: str, value: Any) -> bool:
    return bool(_ORDERING.search(column) or (isinstance(value, int | float) and not _IDENTIFYING.fullmatch(column)))


def _rating_field(*rated: Fields) -> str:
    """Choose between the `score` and `rank` fields. Scores carry more information, so they win if any is filled in."""
    scored = any(fields.get("score") is not None for fields in rated)
    return "score" if scored or not any(fields.has_column("rank") for fields in rated) else "rank"


def _score_of(fields: Fields, field: str) -> float:
    """Read a score, or a rank negated so that higher is better."""
    number = as_number(fields.get(field), f"the {field}")
    return number if field == "score" else 0 - number


def _sides(fields: Fields) -> dict[str, Any]:
    """Return the responses of a row with a `winner` column, keyed by the label that the winner may use."""
    if not fields.has_column("winner"):
        return {}
    if fields.has_column("response_a") and fields.has_column("response_b"):
        return {"a": fields.get("response_a"), "b": fields.get("response_b")}
    if {"a", "b"} <= fields.values.keys():
        return {side: fields.values[side] for side in "ab"}
    numbered = {
        match[1]: value for name, value in fields.values.items() if (match := NUMBERED_RESPONSE.fullmatch(name))
    }
    return dict(sorted(numbered.items())) if len(numbered) > 1 else {}


def _from_winner(fields: Fields, sides: dict[str, Any]) -> Ranking:
    """Score the winner 1 and the rest 0. The `winner` column may hold a label, a response's text or a tie."""
    verdict, labels = as_text(fields.get("winner"), "the winner"), list(sides)
    if not verdict.strip():
        raise Dropped("no winner is given")
    named = winner_label(verdict)
    index_by_label = {"a": 0, "b": 1, "left": 0, "right": 1, "first": 0, "second": 1}
    index_by_label |= {} if labels[0].isdigit() else {"1": 0, "2": 1}
    index_by_label |= {label: index for index, label in enumerate(labels)}
    if named == "0" and named not in index_by_label:
        # The file may count from 0, so a 1 in another row could mean either response.
        raise Unreadable(f"a winner is 0, so it is unclear which response 1 means. Write {' or '.join(labels).upper()}")
    quoted = [index for index, response in enumerate(sides.values()) if response == verdict]
    if named not in index_by_label and not quoted and not _TIES.fullmatch(named):
        raise Malformed(f"the winner should be {', '.join(labels).upper()} or tie, and is {brief(verdict)}")
    if quoted and index_by_label.get(named, quoted[0]) not in quoted:
        raise Malformed(
            f"the winner {brief(verdict)} names one response and quotes another. Write `response {labels[0]}`, say"
        )
    winner = index_by_label.get(named, quoted[0] if quoted else None)
    return Ranking.of(
        *_split_prompt(fields, list(sides.values())), [float(index == winner) for index in range(len(sides))]
    )


def from_arena(fields: Fields) -> Fields:
    """Convert a Chatbot Arena row to two conversations and a winner. Any other row is returned unchanged."""
    if not _ARENA_WINNERS.keys() <= fields.values.keys():
        return fields
    won = [verdict for column, verdict in _ARENA_WINNERS.items() if as_number(fields.values[column], f"`{column}`")]
    if len(won) != 1:
        raise Malformed(f"exactly one of {', '.join(_ARENA_WINNERS)} should be 1")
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
    """Whether a record is one rated response, which must be grouped with the others for its prompt."""
    rated = fields.has_column("score") or fields.has_column("rank")
    return (
        rated and fields.has_column("completion") and fields.get("chosen") is None and fields.get("responses") is None
    )


@dataclass
class _Group:
    prompt: list[Message]
    fields: Fields  # Its first record.
    ratings: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Sheet:
    """Groups a rating sheet, which has one response per record, into rankings by prompt.

    Scores for the same response are averaged over raters. Ranks compare only within a rater, so each gets a group.
    """

    def __init__(self) -> None:
        self._groups: dict[tuple[tuple[str, ...], str | None, str], _Group] = {}  # By prompt, rater and group.

    def add(self, fields: Fields) -> None:
        if not (prompt := leading_turns(fields)):
            if not fields.has_column("prompt"):
                raise fields.missing_columns("`prompt`")
            raise Malformed(
                "the prompt is blank. If cells are merged, or a blank means the same as above, fill them in"
            )
        if fields.get(kind := _rating_field(fields)) is None:
            raise Dropped("the response is not rated")
        if not (response := as_text(fields.get("completion"), "the response")).strip():
            raise Dropped("a response is empty")
        score = _score_of(fields, kind)
        rater = as_text(fields.get("rater"), "the rater").strip().lower() if kind == "rank" else None
        prompt_key = tuple(" ".join(turn["content"].split()) for turn in prompt)
        key = (prompt_key, rater, as_text(fields.get("group"), "the group"))
        group = self._groups.setdefault(key, _Group(prompt, fields))
        group.ratings[response].append(score)

    def rankings(self) -> Iterator[tuple[Ranking | Dropped, Fields, int]]:
        """Yield each ranking, with its first record and the number of records that went into it."""
        keys = (key for key, group in self._groups.items() if group.fields.get("system"))
        sharing_prompt = Counter((prompt[1:], *rest) for prompt, *rest in keys)  # But for the system prompt.
        for (prompt, *rest), group in self._groups.items():
            responses, parts = list(group.ratings), -(-len(group.ratings) // MAX_GROUP_SIZE)
            if len(responses) == 1 and sharing_prompt[prompt[1:], *rest] > 1:
                yield Dropped(_SPLIT_BY_SYSTEM), group.fields, len(group.ratings[responses[0]])
                continue
            for subset in (responses[part::parts] for part in range(parts)):
                ratings = [group.ratings[response] for response in subset]
                scores, rated = list(map(fmean, ratings)), _rating_field(group.fields) == "score"
                ranking = Ranking(group.prompt, subset, scores, ratings=scores if rated else None)
                yield ranking, group.fields, sum(map(len, ratings))
