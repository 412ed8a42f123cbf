"""Parses one turn into a whole message, and a row's tools, as OpenAI, ShareGPT and Anthropic files write them."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pipeline.config.sources import is_turn, normalize_column
from pipeline.data.layouts.fields import Fields, as_flag, as_list, as_text, brief, parse_embedded
from pipeline.data.layouts.marks import has_media, is_marked_to_train
from pipeline.data.rows import THINK_BLOCK, TOOL_CALL_BLOCK, FunctionCall, Message, Tool, ToolCall, is_empty, is_trained
from pipeline.data.stats import Dropped, Malformed

_CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
# The kind of each type of content part.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_content", "reasoning_text", "thinking", "think"), "reasoning"),
    **dict.fromkeys(("tool_use", *_CALL_ROLES), "call"),
    "tool_result": "result",
}
_NOT_TEXT = "a turn has an image or another part that is not text"
_TEXT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SPAN_KEYS = ("train_detail", "training_detail")  # Marks on ranges of characters.

Parts = dict[str, list[dict[str, Any]]]  # A turn's content parts, by kind.


def parse_turn(raw: Any) -> list[Message]:
    """Parse a turn. It is one message, unless tool results are among its parts: each of those is one too."""
    if not is_turn(raw):
        raise Malformed(f"a turn should have `role` and `content`, or `from` and `value`, and is {brief(raw)}")
    turn = {normalize_column(key): value for key, value in raw.items() if value is not None}
    speaker = turn.get("role", turn.get("from"))
    role = ROLES.get(normalize_column(str(speaker)))
    if role is None:
        raise Malformed(f"the role {brief(speaker)} is not system, user, assistant or tool")
    if has_media(turn):
        raise Dropped(_NOT_TEXT)
    content = _first(turn, _TEXT_KEYS)
    if role == "tool":
        return [_tool_result(turn)]
    if normalize_column(str(speaker)) in _CALL_ROLES:
        turn |= _call_turn(content)
        content = None
    parts = _parts(content, "a turn")
    message = Message(role=role, content=_joined(parts["text"]))
    results = list(map(_tool_result, parts["result"]))
    if role != "assistant":
        return results if results and not message["content"] else [*results, message]

    reasoning = _reasoning_of(turn, parts)
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    calls = _tool_calls_of(turn, parts)
    if calls:
        message["tool_calls"] = calls
    if not _is_trained_turn(turn, parts):
        message["train"] = False
    if as_flag(turn.get("truncated")):
        message["truncated"] = True
    return [message, *results]


def _reasoning_of(turn: Mapping[str, Any], parts: Parts) -> str:
    """Only text is reasoning. A value such as `thinking: false` is a setting of the request."""
    reasoning = next((turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str)), "")
    return as_text(reasoning, "the reasoning") or _joined(parts["reasoning"])


def _tool_calls_of(turn: Mapping[str, Any], parts: Parts) -> list[ToolCall]:
    calls = []
    if turn.get("tool_calls") not in (None, "null"):
        calls += as_list(turn["tool_calls"] or [], "`tool_calls`")
    calls += _calls_in(turn.get("function_call"))
    calls += [part.get("value") or part for part in parts["call"]]
    return list(map(parse_tool_call, calls))


def _is_trained_turn(turn: Mapping[str, Any], parts: Parts) -> bool:
    spans = as_list(_first(turn, _SPAN_KEYS) or [], "`train_detail`")
    marks = {is_marked_to_train(part) for part in spans or parts["text"] if isinstance(part, dict)}
    if len(marks) > 1:
        raise Dropped("only part of a reply is marked to be trained on")
    return is_marked_to_train(turn) and False not in marks


def join_replies(messages: list[Message]) -> list[Message]:
    """Make one reply of the turns in which some formats write its reasoning, its text and each of its calls."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else None
        if not (last and last["role"] == message["role"] == "assistant" and is_trained(last) == is_trained(message)):
            joined.append(message)
        elif is_empty(last) and "reasoning_content" in last and "reasoning_content" not in message:
            last.update(message)
        elif "tool_calls" in message and not message["content"] and "reasoning_content" not in message:
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        else:
            joined.append(message)
    return joined


def text_of(content: Any, what: str) -> str:
    """Return the text of a string, or of a list of content parts."""
    return _joined(_parts(content, what)["text"])


def _first(values: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def _parts(content: Any, what: str) -> Parts:
    """Sort content parts by kind. A string is one text part."""
    if not isinstance(content, list):
        content = [{"type": "text", "text": as_text(content, what)}]
    if not all(isinstance(part, dict) and "type" in part for part in content):
        raise Malformed(f"{what} should be text or a list of turns, and is {brief(content)}")
    parts: Parts = {kind: [] for kind in _PARTS.values()}
    for part in content:
        kind = _PARTS.get(str(part["type"]))
        if kind is None:
            raise Dropped(_NOT_TEXT)
        parts[kind].append(part)
    return parts


def _joined(parts: list[dict[str, Any]]) -> str:
    texts = (_first(part, ("text", *_TEXT_KEYS, *_REASONING_KEYS)) for part in parts)
    return "".join(text_of(text, "a turn") if isinstance(text, list) else as_text(text, "a turn") for text in texts)


def _tool_result(turn: Mapping[str, Any]) -> Message:
    content = _first(turn, _TEXT_KEYS)
    is_parts = isinstance(content, list) and content and all(_is_content_part(part) for part in content)
    is_json = isinstance(content, dict | list | bool) and not is_parts
    message = Message(role="tool", content=as_json(content) if is_json else text_of(content, "a tool's result"))
    call_id = as_text(_first(turn, ("tool_call_id", "tool_use_id")), "a tool call's id")
    if call_id:
        message["tool_call_id"] = call_id
    name = as_text(turn.get("name"), "a tool's name")
    if name:
        message["name"] = name
    return message


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "input_text", "output_text", "image", "image_url")


def _call_turn(content: Any) -> dict[str, Any]:
    """Parse a ShareGPT turn of calls. They are JSON, perhaps after a think block or between `<tool_call>` tags."""
    block = THINK_BLOCK.fullmatch(content) if isinstance(content, str) else None
    rest = block[2] if block else content
    tagged = TOOL_CALL_BLOCK.findall(rest) if isinstance(rest, str) else []
    calls = _calls_in(rest) or tagged
    if not calls:
        raise Dropped("a tool call is not JSON with a `name`")
    turn: dict[str, Any] = {"tool_calls": calls}
    if block:
        turn["reasoning_content"] = block[1].strip()
    return turn


def _one_or_many(value: Any) -> list[Any]:
    value = parse_embedded(value)
    return value if isinstance(value, list) else [value]


def _calls_in(value: Any) -> list[Any]:
    """Return the calls in a value that holds one or several, perhaps as JSON. Any other value has none."""
    calls = _one_or_many(value)
    return calls if all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls) else []


def parse_tool_call(raw: Any) -> ToolCall:
    """Parse a tool call. Its arguments become an object, though OpenAI's format has them as a JSON string."""
    call = parse_embedded(raw)
    function = parse_embedded(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or function.get("name") in (None, ""):
        raise Malformed(f"a tool call should have `name` and `arguments`, and is {brief(raw)}")
    name = as_text(function["name"], "a tool's name")
    arguments = parse_embedded(_first(function, ("arguments", "parameters", "input", "args")) or {})
    if not isinstance(arguments, dict):
        raise Dropped("a tool call's arguments are not a JSON object")
    parsed = ToolCall(type="function", function=FunctionCall(name=name, arguments=json.loads(as_json(arguments))))
    call_id = as_text(call.get("id"), "a tool call's id")
    if call_id:
        parsed["id"] = call_id
    return parsed


def reply_from_text(text: str, tools: list[Tool]) -> Message:
    """Turn a sampled completion's text into a message. If there are tools, the calls that end it become tool calls."""
    content, tag, calls = text.partition("<tool_call>")
    if tools and tag and not TOOL_CALL_BLOCK.sub("", tag + calls).strip():
        with suppress(Malformed, Dropped):
            parsed = list(map(parse_tool_call, TOOL_CALL_BLOCK.findall(tag + calls)))
            return Message(role="assistant", content=content.removesuffix("\n"), tool_calls=parsed)
    return Message(role="assistant", content=text)


def parse_tools(value: Any) -> list[Tool]:
    """Parse function definitions, with or without OpenAI's wrapper, perhaps as JSON. Any other value has none."""
    tools = [parse_embedded(tool) for tool in _one_or_many(value)]
    if not all(isinstance(tool, dict) for tool in tools):
        return []
    functions = [tool.get("function") or tool for tool in tools]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        return []
    return [{"type": "function", "function": _function(_without_nulls(function))} for function in functions]


def _function(definition: dict[str, Any]) -> dict[str, Any]:
    # Anthropic's name for the parameters is `input_schema`. Tables often store them as JSON.
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in definition.items()}
    parsed = {key: parse_embedded(value) if key == "parameters" else value for key, value in renamed.items()}
    return json.loads(as_json({key: value for key, value in parsed.items() if key != "type"}))


def parse_template_kwargs(fields: Fields) -> dict[str, Any]:
    kwargs = parse_embedded(fields.get("chat_template_kwargs") or {})
    if not isinstance(kwargs, dict):
        raise Malformed(f"`chat_template_kwargs` should be an object, and is {brief(kwargs)}")
    return json.loads(as_json(_without_nulls(kwargs))) if kwargs else {}


def _without_nulls(value: Any) -> Any:
    """Remove nulls, which a table that was exported as JSON has for every key that another of its rows has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def as_json(value: Any) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str), "a tool")
