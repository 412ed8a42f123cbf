"""Parses preference data: chosen/rejected pairs, scored lists, winner columns and message trees.

Every format becomes a `Ranking`, in which a higher score is better.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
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


def ranking(fields: Fields, on_repair: OnRepair) -> Iterator[Ranking | Dropped]:
    """Parse a record in any preference format but a sheet's. A message tree may yield several rankings."""
    if is_tree(fields):
        groups = list(tree_rankings(fields))
        if not groups:
            raise Dropped("no message has two ranked replies")
    elif fields.get("chosen") is not None or fields.get("rejected") is not None:
        groups = [_from_pair(fields)]
    elif fields.get("responses") is not None:
        groups = [_from_list(fields)]
    elif _sides(fields):
        groups = [_from_winner(fields)]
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
    kept = [index for index, reply in enumerate(replies) if not is_empty(reply)]
    replies = [replies[index] for index in kept]
    scores = [group.scores[index] for index in kept]
    ratings = [group.ratings[index] for index in kept] if group.ratings else None
    has_empty = len(kept) < len(group.responses)
    try:
        check_prompt(group.prompt)
        if len(kept) < 2:
            raise Dropped("a response is empty" if has_empty else "there is only one response")
        if len({message_text(reply).strip() for reply in replies}) == 1:
            raise Dropped("the responses are identical")
        if len(set(scores)) == 1:
            raise Dropped("the responses are tied")
    except Dropped as reason:
        return reason
    if has_empty:
        on_repair("an empty response is removed")
    return Ranking.of(group.prompt, replies, scores, dispute=group.dispute, ratings=ratings)


def _split_prompt(fields: Fields, responses: list[Any]) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the replies. Each response is a reply, or a conversation that ends in one."""
    leading = leading_turns(fields)
    sides = [parse_turns(response, "assistant", "a response") for response in responses]
    if not all(side and side[-1]["role"] == "assistant" for side in sides):
        raise Dropped("a response does not end with the assistant")
    if any(side[:-1] != sides[0][:-1] for side in sides):
        raise Dropped("the conversations differ before the last reply")
    prefix = sides[0][:-1] if sides else []
    replies = [side[-1] for side in sides]
    if len(prefix) == 1 and prefix[0]["role"] == "system":
        return with_system(prefix + [turn for turn in leading if turn["role"] != "system"], fields), replies
    if prefix and prefix[0]["role"] != "assistant":
        return with_system(prefix, fields), replies
    if not leading and not fields.has_column("prompt"):
        prose = (name for name, value in fields.values.items() if isinstance(value, str) and " " in value.strip())
        unmapped = next((name for name in prose if not is_known_column(name)), None)
        if unmapped:
            raise Malformed(f"there is no `prompt`. If `{unmapped}` is it, map that with `columns`, or else remove it")
        prompt, texts = implicit_prompt(list(map(message_text, replies)))
        return with_system(prompt, fields), [Message(role="assistant", content=text) for text in texts]
    if leading and leading[-1]["role"] == "assistant":  # Some files have the chosen conversation in `messages` too.
        leading = leading[:-1]
    return leading + prefix, replies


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
    ratings = _pair_ratings(fields)
    if ratings and ratings[0] <= ratings[1]:
        return "chosen and rejected have the same score" if len(set(ratings)) == 1 else "rejected has the higher score"
    with suppress(Malformed):
        margin = as_number(fields.get("margin"), "the margin")
        if margin <= 0:
            return "the margin is negative" if margin else "the margin is 0"
    return None


def _from_list(fields: Fields) -> Ranking:
    """Parse a `responses` list. Without scores or ranks, it is taken to be ordered best first."""
    responses = as_list(fields.get("responses"), "`responses`")
    if responses and all(isinstance(response, dict) and not is_turn(response) for response in responses):
        objects = [Fields(response) for response in responses]
        responses, scores = _scored_objects(objects)
        rated = any(item.get("score") is not None for item in objects)
    elif _has_score_list(fields):
        scores = _score_list(fields, len(responses))
        rated = _list_field(fields) != "ranks"
    else:
        _check_may_be_best_first(fields)
        scores = _best_first(len(responses))
        rated = False
    prompt, replies = _split_prompt(fields, responses)
    finished = parse_embedded(fields.values.get("finished"))
    if isinstance(finished, list) and len(finished) == len(replies):
        for reply, is_finished in zip(replies, finished, strict=True):
            if as_flag(is_finished) is False:
                reply["truncated"] = True
    return Ranking.of(prompt, replies, scores, ratings=scores if rated else None)


def _best_first(count: int) -> list[float]:
    return [float(score) for score in reversed(range(count))]


def _check_may_be_best_first(fields: Fields) -> None:
    unmapped = next((name for name, value in fields.values.items() if _may_order(name, value)), None)
    if unmapped:
        raise Malformed(
            f"`{unmapped}` may order the responses, but not in a way that Baton knows. Map it with `columns` to "
            "`scores` (higher is better) or `ranks` (lower is better), or remove it if the best is listed first"
        )
    if "answers" in fields.values:
        raise Malformed("`answers` may all be right. If they are listed best first, map them to `responses`")


def _may_order(column: str, value: Any) -> bool:
    if _ORDERING.search(column):
        return True
    value = parse_embedded(value)
    if column == "finished" or not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, int | float) for item in value)


def _has_score_list(fields: Fields) -> bool:
    if fields.has_column("scores") or fields.has_column("ranks"):
        return True
    return isinstance(parse_embedded(fields.get("score")), list)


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
        field = rating_field(*objects)
        return texts, [score_of(item, field) for item in objects]
    columns = ((name, value) for item in objects for name, value in item.values.items())
    unmapped = next((name for name, value in columns if _may_rate(name, value)), None)
    if unmapped:
        raise Malformed(
            f"each response has `{unmapped}`. Call it `score` (higher is better) or `rank` (lower is better)"
        )
    return texts, _best_first(len(objects))


def _may_rate(column: str, value: Any) -> bool:
    return bool(_ORDERING.search(column) or (isinstance(value, int | float) and not _IDENTIFYING.fullmatch(column)))


def rating_field(*rated: Fields) -> str:
    """Choose between the `score` and `rank` fields. Scores carry more information, so they win if any is filled in."""
    scored = any(fields.get("score") is not None for fields in rated)
    return "score" if scored or not any(fields.has_column("rank") for fields in rated) else "rank"


def score_of(fields: Fields, field: str) -> float:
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
    numbered = {}
    for name, value in fields.values.items():
        match = NUMBERED_RESPONSE.fullmatch(name)
        if match:
            numbered[match[1]] = value
    return dict(sorted(numbered.items())) if len(numbered) > 1 else {}


def _from_winner(fields: Fields) -> Ranking:
    """Score the winner 1 and the rest 0. The `winner` column may hold a label, a response's text or a tie."""
    sides = _sides(fields)
    labels = list(sides)
    verdict = as_text(fields.get("winner"), "the winner")
    if not verdict.strip():
        raise Dropped("no winner is given")
    named = winner_label(verdict)
    index_by_label = {"a": 0, "b": 1, "left": 0, "right": 1, "first": 0, "second": 1}
    if not labels[0].isdigit():
        index_by_label |= {"1": 0, "2": 1}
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
    prompt, replies = _split_prompt(fields, list(sides.values()))
    return Ranking.of(prompt, replies, [float(index == winner) for index in range(len(sides))])


def from_arena(fields: Fields) -> Fields:
    """Convert a Chatbot Arena row to two conversations and a winner. Any other row is returned unchanged."""
    if not _ARENA_WINNERS.keys() <= fields.values.keys():
        return fields
    won = [verdict for column, verdict in _ARENA_WINNERS.items() if as_number(fields.values[column], f"`{column}`")]
    if len(won) != 1:
        raise Malformed(f"exactly one of {', '.join(_ARENA_WINNERS)} should be 1")
    prompts = as_list(fields.get("prompt"), "the prompt")
    record: dict[str, Any] = {}
    for side in ("response_a", "response_b"):
        record[side] = []
        for prompt, response in zip(prompts, as_list(fields.get(side), f"`{side}`"), strict=False):
            record[side] += [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return Fields(record | {"winner": won[0]})
