"""Parses a completion, as it streams, into reasoning, content and tool calls.

transformers does the parsing, by a response template: the tokenizer's own, the one that TRL knows for its chat
template, or else one for `<think>` and `<tool_call>` tags.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from pipeline.core.errors import UsageError
from pipeline.data.chat_template import opens_reasoning
from pipeline.data.layouts.messages import parse_tool_call
from pipeline.data.rows import Function, Message, Tool, ToolCall
from pipeline.data.stats import Dropped, Malformed
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.spec import ModelSpec

_CALLS, _CONTENT, _REASONING = "tool_calls", "content", "reasoning"
_TAGGED_FIELDS: dict[str, dict[str, Any]] = {
    "</think>": {"reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>", "content": "text"}},
    "<tool_call>": {_CALLS: {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}},
}
_PREFIX_TOKENS = 64  # Enough of a prompt's end to hold the start of the assistant's turn.


@dataclass
class ReplyDelta:
    """What a piece of a completion adds to the reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyFormat:
    """How a model writes its replies."""

    def __init__(self, spec: ModelSpec) -> None:
        self._chat, tokenizer = spec.chat, spec.chat.tokenizer
        source = str(tokenizer.chat_template) if spec.product == "chat" else ""
        self._known = source and (tokenizer.response_template or _known_to_trl(tokenizer))
        tagged = {name: rule for tag, rules in _TAGGED_FIELDS.items() if tag in source for name, rule in rules.items()}
        self._template = self._known or {"start_anchor": "\0", "fields": tagged | {_CONTENT: {"content": "text"}}}

    def parser(self, prompt_ids: tuple[int, ...], tools: list[Tool]) -> "ReplyParser":
        """Start to parse a completion of this prompt. Without tools, anything like a tool call is only text."""
        if tools and not self._parses_calls:
            raise UsageError("This model's tool calls cannot be parsed. Give its tokenizer a `response_template`.")
        return self._parser(self._chat.decode(prompt_ids[-_PREFIX_TOKENS:], skip_special_tokens=False), tools)

    def _parser(self, prompt: str, tools: list[Tool]) -> "ReplyParser":
        fields = {name: rule for name, rule in self._template["fields"].items() if tools or name != _CALLS}
        prefix = prompt if self._known else "\0" + "<think>" * opens_reasoning(prompt)
        return ReplyParser(self._chat, ResponseParser(self._template | {"fields": fields}, prefix, tools=tools))

    @cached_property
    def _parses_calls(self) -> bool:
        """Whether a tool call that the chat template writes is parsed back to the same call."""
        function = Function(name="probe", arguments={"key": "value"})
        call = ToolCall(id="call00001", type="function", function=function)
        messages = [Message(role="user", content="Hello"), Message(role="assistant", content="", tool_calls=[call])]
        with suppress(Dropped):
            [exchange] = self._chat.template.exchanges(messages)
            parser = self._parser(exchange.prompt, [{"type": "function", "function": {"name": "probe"}}])
            reply = parser.feed(exchange.completion.removesuffix(exchange.stop), "stop")
            return [parsed["function"] for parsed in reply.tool_calls] == [function]
        return False


def _known_to_trl(tokenizer: Any) -> dict[str, Any] | None:
    from trl.chat_template_utils import add_response_schema

    with suppress(ValueError):
        return add_response_schema(copy.copy(tokenizer)).response_template
    return None


class ReplyParser:
    """Parses one completion. From a tool call that is malformed or cut short, the rest of it is content."""

    def __init__(self, chat: ChatTokenizer, parser: ResponseParser) -> None:
        self._chat, self._parser = chat, parser
        self._unparsed = ""  # The text since the last piece that was returned.
        self._whitespace = {_CONTENT: "", _REASONING: ""}  # Held back, since it may only separate the parts.
        self._started: set[str] = set()
        self._in_call = self._failed = False

    def feed(self, text: str, finish_reason: str | None = None) -> ReplyDelta:
        """Parse more text, which must have been decoded with its special tokens."""
        delta = ReplyDelta()
        self._unparsed += text
        try:
            if not self._failed:
                self._take(self._parser.feed(text), delta)
            self._failed |= self._in_call and finish_reason == "length"
            if finish_reason and not self._failed:
                # A completion lacks its stop token, which in some formats is part of what closes a call.
                ending = self._parser.feed(self._chat.template.call_stop or "") if self._in_call else []
                self._take(ending + self._parser.finalize()[1], delta)
        except (ValueError, KeyError, TypeError, Malformed, Dropped):
            self._failed = True
        if self._failed:
            delta.content, self._unparsed = delta.content + self._text(_CONTENT, self._unparsed), ""
        if finish_reason and _CALLS not in self._started:
            delta.content += self._whitespace[_CONTENT]
        return delta

    def _take(self, events: list[dict[str, Any]], delta: ReplyDelta) -> None:
        for event in events:
            self._in_call = event["field"] == _CALLS and event["type"] != "region_close"
            if event["type"] == "region_chunk" and event["field"] != _CALLS:
                self._unparsed = self._unparsed.partition(event["text"])[2] if event["text"] else self._unparsed
                if event["field"] == _CONTENT:
                    delta.content += self._text(_CONTENT, event["text"])
                else:
                    delta.reasoning += self._text(_REASONING, event["text"])
            elif event["type"] == "region_close" and event["field"] != _CONTENT:
                if event["field"] == _CALLS:
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    delta.tool_calls += list(map(parse_tool_call, calls))
                self._started.add(_CALLS if event["field"] == _CALLS else _REASONING)
                self._unparsed = ""

    def _text(self, part: str, text: str) -> str:
        """Return the text that is safe to emit: without special tokens, or the whitespace between the reply's parts."""
        text = self._whitespace[part] + self._chat.without_special_tokens(text)
        if part not in self._started and (part == _REASONING or self._started):
            text = text.lstrip()
        if kept := text.rstrip():
            self._started.add(part)
        self._whitespace[part] = text[len(kept) :]
        return kept
