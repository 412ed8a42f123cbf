"""OpenAssistant's message trees, in which a message's replies are ranked from 0, the best."""

import math
from collections.abc import Iterator
from typing import Any

from pipeline.data.account import Malformed
from pipeline.data.layouts.fields import Fields, as_list, as_number
from pipeline.data.layouts.turns import turns_in
from pipeline.data.rows import Message, Ranking

Node = dict[str, Any]


def is_tree(fields: Fields) -> bool:
    return isinstance(root := fields.get("prompt"), dict) and "replies" in root


def _turn(node: Node) -> Message:
    return turns_in({"role": node.get("role"), "content": node.get("text")}, "user", "a message")[0]


def _replies(node: Node) -> list[Node]:
    """Without those that were deleted, or that reviewers took for spam."""
    replies = as_list(node.get("replies") or [], "`replies`")
    if not all(isinstance(reply, dict) for reply in replies):
        raise Malformed("`replies` should be a list of messages")
    return [reply for reply in replies if not reply.get("deleted") and reply.get("review_result") is not False]


def _rank(node: Node) -> float:
    return math.inf if node.get("rank") is None else as_number(node["rank"], "a rank")


def best_conversation(fields: Fields) -> list[Message]:
    turns = [_turn(node := fields.get("prompt"))]
    while replies := _replies(node):
        turns.append(_turn(node := min(replies, key=_rank)))
    return turns


def rankings_in(fields: Fields) -> Iterator[Ranking]:
    """One for each message, at any depth, that has two or more ranked replies from the assistant."""
    waiting: list[tuple[list[Message], Node]] = [([], fields.get("prompt"))]
    while waiting:
        before, node = waiting.pop()
        turns, replies = [*before, _turn(node)], _replies(node)
        ranked = [reply for reply in replies if _turn(reply)["role"] == "assistant" and _rank(reply) < math.inf]
        if len(ranked) > 1:
            yield Ranking(turns, [_turn(reply)["content"] for reply in ranked], [0 - _rank(reply) for reply in ranked])
        waiting += [(turns, reply) for reply in reversed(replies)]
