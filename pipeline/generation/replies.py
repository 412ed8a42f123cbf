"""Parses a completion, as it streams, into reasoning, content and tool calls.

transformers does the parsing, by a response template: the tokenizer's own, the one that TRL knows for its chat
template, or else one for the template's reasoning delimiters and for `<tool_call>` tags.

A completion is the text that a model generates. A reply is the assistant's message that is parsed from it.
"""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from pipeline.core.errors import UsageError
from pipeline.data.chat_template import opens_reasoning
from pipeline.data.layouts.messages import parse_tool_call
from pipeline.data.rows import FunctionCall, Message, Tool, ToolCall, message_text
from pipeline.data.stats import Dropped, Malformed
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.spec import ModelSpec

# The parts of an assistant's message.
_CALLS = "tool_calls"
_CONTENT = "content"
_REASONING = "reasoning"

_TAGGED_CALLS = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
_ANCHOR = "\0"  # Stands for the start of the assistant's turn, in a response template that is made here.
_TAG_EDGE = re.compile(r"(?=<)|(?<=>)")
_HARMONY_CALL = (
    r"(?:<\|channel\|>(?:commentary|analysis) )?to=functions\.(?P<name>[^\s<]+)(?:<\|channel\|>commentary)?"
    r"\s*(?:<\|constrain\|>)?(?:json)?<\|message\|>"
)
_USER = Message(role="user", content="Hello")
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
        self._chat = spec.chat
        self._chat_template = str(spec.chat.tokenizer.chat_template or "") if spec.product == "chat" else ""

    def parser(self, prompt_ids: Sequence[int], tools: list[Tool]) -> "ReplyParser":
        """Start to parse a completion of this prompt. Without tools, anything like a tool call is only text."""
        if tools and not self._parses_calls:
            raise UsageError("This model's tool calls cannot be parsed. Give its tokenizer a `response_template`.")
        return self._parser(self._chat.decode(prompt_ids[-_PREFIX_TOKENS:], skip_special_tokens=False), tools)

    def text(self, prompt_ids: Sequence[int], completion_ids: Sequence[int], tools: list[Tool]) -> str:
        """Decode a completion for a reward or a rater. Parts that special tokens mark are rewritten with tags."""
        text = self._chat.decode(completion_ids, skip_special_tokens=True)
        raw = self._chat.decode(completion_ids, skip_special_tokens=False)
        has_special_tokens = text != raw
        prompt = self._chat.decode(prompt_ids[-_PREFIX_TOKENS:], skip_special_tokens=True)
        if opens_reasoning(prompt):
            text = "<think>\n" + text
        if not has_special_tokens or not self._chat_template:
            return text
        parsed_tools = tools if tools and self._parses_calls else []
        reply = self.parser(prompt_ids, parsed_tools).feed(raw, "stop")
        # A format such as gpt-oss's has plain words in what opens the content, which are no part of it.
        opens_content = {"open", "open_pattern"} & self._response_template["fields"][_CONTENT].keys()
        if not (reply.reasoning or reply.tool_calls or (reply.content and opens_content)):
            return text
        parts = {"reasoning_content": reply.reasoning, "tool_calls": reply.tool_calls}
        return message_text(cast(Message, {"role": "assistant", "content": reply.content, **parts}))

    def _parser(self, prompt: str, tools: list[Tool]) -> "ReplyParser":
        template = self._response_template
        fields = {name: rule for name, rule in template["fields"].items() if tools or name != _CALLS}
        if template.get("start_anchor") != _ANCHOR:
            prefix = prompt
        elif opens_reasoning(prompt):
            prefix = _ANCHOR + "<think>"
        else:
            prefix = _ANCHOR
        return ReplyParser(self._chat, template | {"fields": fields}, prefix, tools)

    @cached_property
    def _response_template(self) -> dict[str, Any]:
        """The response template, in transformers' format."""
        if self._chat_template:
            tokenizer = self._chat.tokenizer
            known = tokenizer.response_template or _known_to_trl(tokenizer)
            if known:
                rules = known["fields"]
                for amended in (_at_start_only, _keeping_whitespace, _with_any_harmony_header):
                    rules = {name: amended(rule) for name, rule in rules.items()}
                return known | {"fields": rules}
        fields: dict[str, Any] = {_CONTENT: {"content": "text"}}
        if "<tool_call>" in self._chat_template:
            fields[_CALLS] = _TAGGED_CALLS
        delimiters = self._reasoning_delimiters()
        if delimiters:
            opening, closing = delimiters
            fields[_REASONING] = {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing, "content": "text"}
        return {"start_anchor": _ANCHOR, "fields": fields}

    def _reasoning_delimiters(self) -> Sequence[str]:
        """The texts that the chat template writes before and after a reply's reasoning, if it has any."""
        if not self._chat_template:
            return ()
        if "<think>" in self._chat_template or "</think>" in self._chat_template:
            return "<think>", "</think>"
        reply = Message(role="assistant", content="ProbeText", reasoning_content="ProbeText")
        try:
            exchange = next(self._chat.template.exchanges([_USER, reply]), None)
        except Dropped:
            return ()
        if exchange is None:
            return ()
        delimiters = [text.strip() for text in exchange.completion.split("ProbeText")[:-1]]
        return delimiters if len(delimiters) == 2 and all(delimiters) else ()

    @cached_property
    def _parses_calls(self) -> bool:
        """Whether a tool call that the chat template writes is parsed back to the same call."""
        function = FunctionCall(name="probe", arguments={"key": "value"})
        call = ToolCall(id="call00001", type="function", function=function)
        tools = [{"type": "function", "function": {"name": "probe"}}]
        with suppress(Dropped):
            reply = Message(role="assistant", content="", tool_calls=[call])
            [exchange] = self._chat.template.exchanges([_USER, reply], self._chat.template.renderer.call_args)
            parsed = self._parser(exchange.prompt, tools).feed(exchange.completion.removesuffix(exchange.stop), "stop")
            return [parsed_call["function"] for parsed_call in parsed.tool_calls] == [function]
        return False


def _at_start_only(rule: dict[str, Any]) -> dict[str, Any]:
    """Keep a reply that merely mentions `<think>` from being taken for reasoning."""
    if rule.get("open") != "<think>":
        return rule
    return {key: value for key, value in rule.items() if key != "open"} | {"open_pattern": r"\A\s*<think>"}


def _keeping_whitespace(rule: dict[str, Any]) -> dict[str, Any]:
    """Keep the whitespace around an argument that is written as XML, such as the indentation of code.

    TRL's rules strip it all. Only the newline after the opening tag and that before the closing tag are the format's.
    """
    args = rule.get("content_args", {})
    if rule.get("content") != "xml-inline" or args.get("value_parser") != {"name": "text"}:
        return rule
    pattern = args["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    return rule | {"content_args": args | {"tag_pattern": pattern, "value_parser": None}}


def _with_any_harmony_header(rule: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss names a call's recipient after its channel. TRL's rule takes only the chat template's order."""
    if not rule.get("open_pattern", "").startswith(r"to=functions\."):
        return rule
    return rule | {"open_pattern": _HARMONY_CALL}


def _known_to_trl(tokenizer: Any) -> dict[str, Any] | None:
    from trl.chat_template_utils import add_response_schema

    with suppress(ValueError):
        return add_response_schema(copy.copy(tokenizer)).response_template
    return None


class ReplyParser:
    """Parses one completion. From a tool call that is malformed or cut short, the rest of it is content."""

    def __init__(self, chat: ChatTokenizer, template: dict[str, Any], prefix: str, tools: list[Tool]) -> None:
        self._chat = chat
        self._response_template = load_response_template(template)
        self._parser = ResponseParser(self._response_template, prefix, tools=tools)
        self._completion = ""
        self._call_start: int | None = None  # Where in the completion a call that is still open began.
        self._whitespace = {_CONTENT: "", _REASONING: ""}  # Held back, since it may only separate the parts.
        self._started: set[str] = set()  # The parts that have begun.
        self.malformed = False  # Whether a tool call could not be parsed.

    def feed(self, text: str, finish_reason: str | None = None) -> ReplyDelta:
        """Parse more text, which must have been decoded with its special tokens."""
        delta = ReplyDelta()
        completion = self._completion + text
        if not self.malformed:
            try:
                self._parse(text, finish_reason, delta)
            except (ValueError, KeyError, TypeError, RecursionError, Malformed, Dropped):
                self.malformed = True
                text = "" if self._call_start is None else completion[self._call_start :]
        if self.malformed:
            delta.content += self._safe_text(_CONTENT, text)
        if finish_reason and _CALLS not in self._started:
            delta.content += self._whitespace[_CONTENT]
        return delta

    def _parse(self, text: str, finish_reason: str | None, delta: ReplyDelta) -> None:
        for piece in _TAG_EDGE.split(text):  # A tag at a time, since an error loses the other events of its piece.
            self._completion += piece
            self._apply_events(self._parser.feed(piece), delta)
        if finish_reason and self._call_start is not None:
            if finish_reason == "length":
                raise Malformed("the tool call is cut short")
            # A completion lacks its stop token, which in some formats is part of what closes a call.
            self._apply_events(self._parser.feed(self._chat.template.stops.after_call or ""), delta)
        if finish_reason:
            self._apply_events(self._parser.finalize()[1], delta)

    def _apply_events(self, events: list[dict[str, Any]], delta: ReplyDelta) -> None:
        for event in events:
            part = event["field"] if event["field"] in (_CALLS, _CONTENT) else _REASONING
            if (part, event["type"]) == (_CALLS, "region_open"):
                openings = self._response_template.fields[_CALLS].open_re.finditer(self._completion)
                self._call_start = max((opening.start() for opening in openings), default=0)
            elif (part, event["type"]) == (_CALLS, "region_close"):
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                delta.tool_calls += list(map(parse_tool_call, calls))
                self._call_start = None
            elif (part, event["type"]) == (_CONTENT, "region_chunk"):
                delta.content += self._safe_text(_CONTENT, event["text"])
            elif (part, event["type"]) == (_REASONING, "region_chunk"):
                delta.reasoning += self._safe_text(_REASONING, event["text"])
            if event["type"] == "region_close" and part != _CONTENT:
                self._started.add(part)

    def _safe_text(self, part: str, text: str) -> str:
        """Return the text that is safe to emit: without special tokens, or the whitespace between the reply's parts."""
        text = self._whitespace[part] + self._chat.without_special_tokens(text)
        if part not in self._started and (part == _REASONING or self._started):
            text = text.lstrip()
        kept = text.rstrip()
        if kept:
            self._started.add(part)
        self._whitespace[part] = text[len(kept) :]
        return kept
