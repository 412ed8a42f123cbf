"""Conversations, in every way that people write them down."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from pipeline.config.sources import is_turn, normalize_column
from pipeline.data.layouts.fields import Fields, as_list, as_number, as_text, brief, unpacked
from pipeline.data.rows import Message, Ranking
from pipeline.data.stats import Dropped, Malformed

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ONE_LINE_SPEAKER = re.compile(r"(?:\A\s*|\n)(Human|Assistant):")
_TRANSCRIPT = re.compile(r"\s*Human:.*\nAssistant:", re.DOTALL)


def turns_in(value: Any, role: str, what: str, *, literal: bool = False) -> list[Message]:
    """A list of turns, one turn, a transcript, or text that `role` says. If `literal`, text is never more than text."""
    if isinstance(value, str) and not literal and _is_turns(inner := unpacked(value)):
        value = inner
    if isinstance(value, dict) and not is_turn(value):  # OpenAI's preference layout nests the conversation.
        return opening(Fields(value))
    if is_turn(value) or _is_turns(value):
        return [_turn(each) for each in (value if isinstance(value, list) else [value])]
    text = _content(value, what)
    if literal or not _TRANSCRIPT.match(text):
        return [Message(role=role, content=text)]
    _, *parts = (_SPEAKER if "\n\nAssistant:" in text else _ONE_LINE_SPEAKER).split(text)
    spoken = [
        Message(role=_ROLES[who.lower()], content=said.strip())
        for who, said in zip(parts[::2], parts[1::2], strict=True)
    ]
    # A transcript that serves as a prompt ends by cueing the assistant.
    return spoken[:-1] if role == "user" and not spoken[-1]["content"] else spoken


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _turn(turn: Any) -> Message:
    if not is_turn(turn):
        raise Malformed(f"a turn should have `role` and `content`, or `from` and `value`, and is {brief(turn)}")
    turn = {normalize_column(key): value for key, value in turn.items() if value is not None}
    speaker = turn.get("role", turn.get("from"))
    if (role := _ROLES.get(normalize_column(str(speaker)))) is None:
        raise Malformed(f"the role {brief(speaker)} is not system, user, assistant or tool")
    if turn.get("weight") == 0 and role == "assistant":
        raise Dropped("a reply has weight 0")
    said = [_content(next((turn[key] for key in ("content", "value", "text") if key in turn), None), "a turn")]
    calls = as_list(turn.get("tool_calls") or [], "`tool_calls`") + [
        turn[key] for key in ("function_call",) if key in turn
    ]
    said += [_as_json(call.get("function", call) if isinstance(call, dict) else call) for call in calls]
    return Message(role=role, content="\n".join(filter(None, said)))


def _as_json(value: Any) -> str:
    return as_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), "a tool")


def _content(value: Any, what: str) -> str:
    if not isinstance(value, list):
        return as_text(value, what)
    if not all(isinstance(part, dict) and "type" in part for part in value):
        raise Malformed(f"{what} should be text or a list of turns, and is {brief(value)}")
    if any(part["type"] not in ("text", "input_text", "output_text") for part in value):
        raise Dropped("a turn has an image or another part that is not text")
    return "".join(as_text(part.get("text"), what) for part in value)


def opening(fields: Fields) -> list[Message]:
    """All that a row's columns give of the conversation, but for a completion, or responses that are ranked."""
    asked, given = fields.get("prompt"), fields.get("input")
    if (messages := fields.get("messages")) is not None:
        if not (isinstance(messages, str) and _TRANSCRIPT.match(messages)):
            messages = [*map(_turn, as_list(messages, "the conversation"))]
        turns = turns_in(messages, "user", "the conversation") if messages else []
        # Some files repeat the conversation's prompt and reply in columns, and others go on from it in them.
        said, reply = {turn["content"].strip() for turn in turns}, fields.get("completion")
        if isinstance(asked, str) and isinstance(reply, str) and not said & {asked.strip(), reply.strip()}:
            turns.append(Message(role="user", content=asked))
    elif asked is None and (fields.has_column("prompt") or given is None):
        turns = []
    else:
        turns = turns_in(given if asked is None else asked, "user", "the prompt")
        if asked is None:
            more = fields.texts("input") if isinstance(given, str) else []
        else:
            more = (fields.texts("prompt") if isinstance(asked, str) else []) + fields.texts("input")
        first = given if asked is None else asked
        more = more[1:] if more[:1] == [first] else more
        turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], *more]))
    own = int(bool(turns) and turns[0]["role"] == "system")
    return with_system(turns and turns[:own] + _history(fields.get("history")) + turns[own:], fields)


def _history(history: Any) -> list[Message]:
    earlier = as_list(history or [], "`history`")
    if all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        roles = ("user", "assistant")
        earlier = [{"role": role, "content": text} for pair in earlier for role, text in zip(roles, pair, strict=True)]
    return [_turn(turn) for turn in earlier]


def with_system(turns: list[Message], fields: Fields) -> list[Message]:
    """The tools go in the system turn. Without them, a model would learn to call functions it was never shown."""
    if not turns:
        return turns
    own = turns[0]["role"] == "system"
    parts = [turns[0]["content"] if own else as_text(fields.get("system"), "the system prompt")]
    if unpacked(tools := fields.get("tools")):
        parts.append(f"You may call these tools: {_as_json(tools)}")
    system = "\n\n".join(part for part in parts if part.strip())
    return ([Message(role="system", content=system)] if system else []) + turns[own:]


def check_prompt(turns: list[Message]) -> list[Message]:
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise Dropped("the prompt is empty")
    return turns


def implicit_prompt(texts: list[str]) -> tuple[list[Message], list[str]]:
    """The words with which all the texts begin, as TRL takes it."""
    shared = 0
    for words in zip(*(re.findall(r"\s*\S+", text) for text in texts), strict=False):
        if len(set(words)) > 1:
            break
        shared += len(words[0])
    if len(set(texts)) == 1:
        raise Dropped("the responses are identical")
    if not shared:
        raise Malformed("there is no `prompt`, and the responses do not begin with one. Map its name with `columns`")
    return [Message(role="user", content=texts[0][:shared])], [text[shared:].lstrip() for text in texts]


# OpenAssistant's message trees, in which a message's replies are ranked from 0, the best.
Node = dict[str, Any]


def is_tree(fields: Fields) -> bool:
    return isinstance(root := fields.get("prompt"), dict) and "replies" in root


def _tree_turn(node: Node) -> Message:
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
    turns = [_tree_turn(node := fields.get("prompt"))]
    while replies := _replies(node):
        turns.append(_tree_turn(node := min(replies, key=_rank)))
    return turns


def rankings_in(fields: Fields) -> Iterator[Ranking]:
    """One for each message, at any depth, that has two or more ranked replies from the assistant."""
    waiting: list[tuple[list[Message], Node]] = [([], fields.get("prompt"))]
    while waiting:
        before, node = waiting.pop()
        turns, replies = [*before, _tree_turn(node)], _replies(node)
        ranked = [reply for reply in replies if _tree_turn(reply)["role"] == "assistant" and _rank(reply) < math.inf]
        if len(ranked) > 1:
            yield Ranking(
                turns, [_tree_turn(reply)["content"] for reply in ranked], [0 - _rank(reply) for reply in ranked]
            )
        waiting += [(turns, reply) for reply in reversed(replies)]
