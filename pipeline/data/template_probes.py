"""What a chat template leaves out of a conversation, and the tokens with which it ends a turn.

No template declares either, so both are read off the text that it renders for probes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.data.rows import FunctionCall, Message, TemplateArgs, ToolCall
from pipeline.data.template_renderer import MARK, PROBE_CALL, PROBE_TOOL, PROBE_USER, TemplateRenderer

_PROBE_TEXT = re.compile(r"Probe(\w+?)End")
_REPLY = Message(role="assistant", content=MARK)
_RESULT = Message(role="tool", content="Done", tool_call_id="call00001", name="probe")


class Omissions:
    """Finds what a template does not render."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self._renderer = renderer
        self._rendered_markers = lru_cache(maxsize=128)(self._render_markers)

    def left_out(self, messages: Sequence[Message], args: TemplateArgs, start: int, as_prompt: bool) -> str | None:
        """Name something that the template does not render. Looking for the texts themselves would miss short ones."""
        probe = [_as_probe(message, index) for index, message in enumerate(messages)]
        tools = [PROBE_TOOL] if args.get("tools") else None
        rendered = self._rendered_markers(json.dumps([probe, {**args, "tools": tools}, as_prompt]))
        if tools and "Tool" not in rendered and not _lists_tools(messages[0], args["tools"]):
            return "the tools"
        for index, message in enumerate(messages[start:], start):
            calls = message.get("tool_calls")
            if calls:  # Text beside an earlier call is often dropped on purpose.
                if not all(f"Call{index}x{number}" in rendered for number in range(len(calls))):
                    return "a tool call"
            elif message["content"].strip() and f"Turn{index}" not in rendered:
                return {"system": "the system prompt", "tool": "a tool's result"}.get(message["role"], "a turn")
        return None

    def calls_rendered(self, count: int) -> int:
        """How many of a reply's `count` tool calls the template renders."""
        probe = _as_probe(Message(role="assistant", content="", tool_calls=PROBE_CALL["tool_calls"] * count), 1)
        rendered = self._rendered_markers(json.dumps([[PROBE_USER, probe], self._renderer.call_args, False]))
        return len(rendered - {"Tool"})

    def _render_markers(self, probe: str) -> frozenset[str]:
        """The probe is JSON, so that it can be a cache's key."""
        messages, args, as_prompt = json.loads(probe)
        renderer = self._renderer
        text = renderer.render(renderer.turns(messages), renderer.variables(args), as_prompt)
        return frozenset(_PROBE_TEXT.findall(text))


class StopTokens:
    """The tokens that end a completion. `declared` are those that the model's files name."""

    def __init__(self, renderer: TemplateRenderer, declared: Sequence[str]) -> None:
        self._renderer = renderer
        self._declared = list(declared)

    @cached_property
    def tokens(self) -> list[str]:
        """Those with which the template ends a turn, and the declared ones."""
        return list(dict.fromkeys(filter(None, [self.after_reply, *self._declared, self.after_call])))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        if not self.tokens:
            raise UsageError("The model has no EOS token, and its chat template ends a turn with no special token.")
        return re.compile("|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))))

    @cached_property
    def after_reply(self) -> str | None:
        """The special token that the template writes after a reply, or else a stop token that opens the next turn."""
        after = self._renderer.probe(_REPLY).partition(MARK)[2]
        end = self._renderer.special.match(after.lstrip())
        if end:
            return end[0]
        return _first_of(self._declared, after) or self._opening_stop(_REPLY, PROBE_USER)

    @cached_property
    def after_call(self) -> str | None:
        """The token that ends a reply with a tool call. It may differ from the one that ends a plain reply."""
        [call] = self._renderer.turns([PROBE_CALL])
        after = self._renderer.probe(call).partition(MARK)[2].rstrip()
        if not after:
            return None
        ending = next((token[0] for token in self._renderer.special.finditer(after) if token.end() == len(after)), None)
        if ending and self._renderer.probe(call | {"tool_calls": call["tool_calls"] * 2}).count(ending) > 1:
            ending = None  # It closes each call, and not the turn.
        stop = _first_of([*filter(None, [self.after_reply]), *self._declared], after)
        return stop or self._opening_stop(call, _RESULT) or ending

    def _opening_stop(self, reply: Any, next_turn: Message) -> str | None:
        """The declared stop token with which the template opens the next turn, if it does."""
        after = self._renderer.probe(reply).partition(MARK)[2]
        with_next = self._renderer.probe(reply, next_turn).partition(MARK)[2]
        added = with_next.removeprefix(after).lstrip()
        return next((stop for stop in self._declared if added.startswith(stop)), None)


def _as_probe(message: Message, index: int) -> Message:
    """Replace a message's texts with markers. Conversations of the same shape then share one rendering."""
    probe = Message(role=message["role"], content=f"ProbeTurn{index}End" if message["content"].strip() else "")
    calls = message.get("tool_calls")
    if calls:
        functions = [
            FunctionCall(name="probe", arguments={"key": f"ProbeCall{index}x{n}End"}) for n in range(len(calls))
        ]
        probe["tool_calls"] = [ToolCall(id="call00001", type="function", function=function) for function in functions]
    elif message["role"] == "tool":
        probe["tool_call_id"] = "call00001"
        probe["name"] = "probe"
    return probe


def _lists_tools(message: Message, tools: Sequence[Any]) -> bool:
    """Whether this is a system prompt that names every tool itself, as in datasets made for plain templates."""
    return message["role"] == "system" and all(tool["function"]["name"] in message["content"] for tool in tools)


def _first_of(tokens: Sequence[str], text: str) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)
