"""Parses conversations: OpenAI and ShareGPT messages, Alpaca columns, HH transcripts and OpenAssistant trees."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pipeline.config.sources import is_turn
from pipeline.data.layouts.fields import Fields, as_list, as_number, as_text, parse_embedded
from pipeline.data.layouts.messages import ROLES, as_json, join_replies, parse_tools, parse_turn, text_of
from pipeline.data.rows import Message, Ranking
from pipeline.data.stats import Dropped, Malformed

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ONE_LINE_SPEAKER = re.compile(r"(?:\A\s*|\n)(Human|Assistant):")
_TRANSCRIPT = re.compile(r"\s*Human:.*\nAssistant:", re.DOTALL)


def parse_turns(value: Any, role: str, what: str, *, literal: bool = False) -> list[Message]:
    """Parse a list of turns, one turn, a transcript, or plain text, which becomes one message from `role`.

    If `literal`, a string is always plain text, and is never parsed as JSON or as a transcript.
    """
    if isinstance(value, str) and not literal:
        embedded = parse_embedded(value)
        if _is_turns(embedded):
            value = embedded
    if isinstance(value, dict) and not is_turn(value):  # OpenAI's preference layout nests the conversation.
        return leading_turns(Fields(value))
    if is_turn(value) or _is_turns(value):
        return _parse_all(value if isinstance(value, list) else [value])
    text = text_of(value, what)
    if literal or not _TRANSCRIPT.match(text):
        return [Message(role=role, content=text)]
    separator = _SPEAKER if "\n\nAssistant:" in text else _ONE_LINE_SPEAKER
    _, *parts = separator.split(text)
    messages = [
        Message(role=ROLES[speaker.lower()], content=body.strip())
        for speaker, body in zip(parts[::2], parts[1::2], strict=True)
    ]
    # A transcript used as a prompt ends with an empty "Assistant:", which is not a turn.
    return messages[:-1] if role == "user" and not messages[-1]["content"] else messages


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _parse_all(turns: list[Any]) -> list[Message]:
    return join_replies([message for turn in turns for message in parse_turn(turn)])


def leading_turns(fields: Fields) -> list[Message]:
    """Build the conversation from a row's columns, leaving out its completion column and any ranked responses."""
    turns = _from_prompt(fields) if fields.get("messages") is None else _from_messages(fields)
    if not turns:
        return []
    start = 1 if turns[0]["role"] == "system" else 0
    return with_system(turns[:start] + _history(fields.get("history")) + turns[start:], fields)


def _from_messages(fields: Fields) -> list[Message]:
    messages = fields.get("messages")
    if isinstance(messages, str) and _TRANSCRIPT.match(messages):
        turns = parse_turns(messages, "user", "the conversation")
    else:
        turns = _parse_all(as_list(messages, "the conversation"))
    # Some files repeat the conversation's prompt and completion in columns. In others the columns continue it.
    prompt = fields.get("prompt")
    completion = fields.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        contents = {turn["content"].strip() for turn in turns}
        if prompt.strip() not in contents and completion.strip() not in contents:
            turns.append(Message(role="user", content=prompt))
    return turns


def _from_prompt(fields: Fields) -> list[Message]:
    """Parse the prompt, and append the text of any further prompt or input column, as in Alpaca's format."""
    field = "prompt" if fields.has_column("prompt") else "input"
    value = fields.get(field)
    if value is None:
        return []
    turns = parse_turns(value, "user", "the prompt")
    texts = fields.texts(field) if isinstance(value, str) else []
    if field == "prompt":
        texts += fields.texts("input")
    if texts and texts[0] == value:
        del texts[0]
    turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], *texts]))
    return turns


def _history(history: Any) -> list[Message]:
    """Parse a `history` column, which holds turns or [user, assistant] pairs."""
    earlier = as_list(history or [], "`history`")
    if all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        roles = ("user", "assistant")
        earlier = [{"role": role, "content": text} for pair in earlier for role, text in zip(roles, pair, strict=True)]
    return _parse_all(earlier)


def with_system(turns: list[Message], fields: Fields) -> list[Message]:
    """Add the row's system prompt, before any that the turns have. Tools that are not definitions are listed in it."""
    if not turns:
        return turns
    has_system = turns[0]["role"] == "system"
    in_turns = turns[0]["content"] if has_system else ""
    in_column = as_text(fields.get("system"), "the system prompt")
    if in_column.strip() in in_turns:
        parts = [in_turns]
    elif in_turns.strip() in in_column:
        parts = [in_column]
    else:
        parts = [in_column, in_turns]
    tools = fields.get("tools")
    if parse_embedded(tools) and tools != "null" and not parse_tools(tools):
        parts.append(f"You may call these tools: {tools if isinstance(tools, str) else as_json(tools)}")

    system = "\n\n".join(part for part in parts if part.strip())
    rest = turns[1:] if has_system else turns[:]
    return [Message(role="system", content=system), *rest] if system else rest


def check_prompt(turns: list[Message]) -> list[Message]:
    """Return the turns, or drop the row if no user turn has any text."""
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise Dropped("the prompt is empty")
    return turns


def implicit_prompt(texts: list[str]) -> tuple[list[Message], list[str]]:
    """Split texts into their common leading words, which are the prompt as in TRL, and the remaining responses."""
    prefix_length = 0
    for words in zip(*(re.findall(r"\s*\S+", text) for text in texts), strict=False):
        if len(set(words)) > 1:
            break
        prefix_length += len(words[0])
    if len(set(texts)) == 1:
        raise Dropped("the responses are identical")
    if not prefix_length:
        raise Malformed("there is no `prompt`, and the responses do not begin with one. Map its name with `columns`")
    return [Message(role="user", content=texts[0][:prefix_length])], [text[prefix_length:].lstrip() for text in texts]


# A node of an OpenAssistant message tree. Its replies are ranked from 0, which is the best.
Node = dict[str, Any]


def is_tree(fields: Fields) -> bool:
    root = fields.get("prompt")
    return isinstance(root, dict) and "replies" in root


def _tree_turn(node: Node) -> Message:
    return parse_turns({"role": node.get("role"), "content": node.get("text")}, "user", "a message")[0]


def _replies(node: Node) -> list[Node]:
    """Return a node's replies, except those that were deleted or that reviewers marked as spam."""
    replies = as_list(node.get("replies") or [], "`replies`")
    if not all(isinstance(reply, dict) for reply in replies):
        raise Malformed("`replies` should be a list of messages")
    return [reply for reply in replies if not reply.get("deleted") and reply.get("review_result") is not False]


def _rank(node: Node) -> float:
    return math.inf if node.get("rank") is None else as_number(node["rank"], "a rank")


def best_conversation(fields: Fields) -> list[Message]:
    """Follow the best-ranked reply at each level of a message tree."""
    node = fields.get("prompt")
    turns = [_tree_turn(node)]
    while replies := _replies(node):
        node = min(replies, key=_rank)
        turns.append(_tree_turn(node))
    return turns


def tree_rankings(fields: Fields) -> Iterator[Ranking]:
    """Yield a ranking for each message, at any depth, that has two or more ranked assistant replies."""
    stack: list[tuple[list[Message], Node]] = [([], fields.get("prompt"))]
    while stack:
        ancestors, node = stack.pop()
        turns = [*ancestors, _tree_turn(node)]
        replies = _replies(node)
        ranked = [reply for reply in replies if _tree_turn(reply)["role"] == "assistant" and _rank(reply) < math.inf]
        if len(ranked) > 1:
            responses = [_tree_turn(reply)["content"] for reply in ranked]
            scores = [0 - _rank(reply) for reply in ranked]  # Negating would give -0.0.
            yield Ranking(turns, responses, scores)
        stack += [(turns, reply) for reply in reversed(replies)]
