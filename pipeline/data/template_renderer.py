"""Running a chat template: the messages are put in the form that it takes, and the user's text is escaped.

Few templates declare what form they take. So that is found out by rendering probes: conversations whose texts are
markers. `TemplateRenderer.render` is the one place where a template runs.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import UsageError
from pipeline.data.rows import THINK_BLOCK, FunctionCall, Message, TemplateArgs, ToolCall, think_block
from pipeline.data.stats import Dropped
from pipeline.data.template_variables import with_fixed_date

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Internal markers. They are lone surrogates, which valid text never contains, so user text cannot collide with them.
ESCAPE = "\ud801"  # Breaks up a special token that a message spells out, so that it is tokenized as text.
_HIDE = "\ud802"  # Breaks up a think tag while the template runs, so that the template does not cut the text there.
MARK = "\ud800"

THINK_TAG = re.compile(r"</?think>")

PROBE_USER = Message(role="user", content="Hello")
_ARGUMENTS = {"key": MARK}
PROBE_CALL = Message(
    role="assistant",
    content="",
    tool_calls=[ToolCall(id="call00001", type="function", function=FunctionCall(name="probe", arguments=_ARGUMENTS))],
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "ProbeToolEnd", "description": "A tool", "parameters": _PARAMETERS},
}

Turn = dict[str, Any]  # A message as the template is given it.


class TemplateRenderer:
    """The text that it returns has `ESCAPE` in any special token that a user wrote."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, special: re.Pattern[str], defaults: TemplateArgs) -> None:
        self.special = special  # Matches any special token.
        self.defaults = dict(defaults)
        self.tells_real_date = False
        self._tokenizer = tokenizer
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}

    def render(self, turns: Sequence[Turn], args: TemplateArgs, add_generation_prompt: bool = False) -> str:
        """Nothing is escaped here, so a user's text must come through `turns` and `variables`."""
        if not self._tokenizer.chat_template:
            raise UsageError("The model has no chat template, so it cannot be given a conversation.")
        try:
            template = self._tokenizer.get_chat_template(tools=args.get("tools"))
            if not self.tells_real_date:
                template = with_fixed_date(template)
            # As a batch of one, since transformers cannot tell that an empty conversation is not an empty batch.
            [text] = self._tokenizer.apply_chat_template(
                [turns], chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt, **args
            )
        except Exception as error:  # A template is a program, and fails on what it does not expect in any way.
            raise Dropped(f"the chat template refuses it: {error!s:.200}") from None
        return text.replace(_HIDE, "")

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """The messages as this template takes them, escaped."""
        turns = []
        for message in messages:
            turn = self.escape(_as_turn(message, *self._call_format) if message.get("tool_calls") else dict(message))
            block = message["role"] == "assistant" and THINK_BLOCK.fullmatch(turn["content"] or "")
            if block and not turn.get("reasoning_content") and self._needs_reasoning_field:
                turn |= {"reasoning_content": block[1].strip(), "content": block[2]}
            turns.append(turn)
        return turns

    def variables(self, args: TemplateArgs) -> TemplateArgs:
        """A row's own variables over the defaults, escaped."""
        reserved = self._reserved.intersection(args) - {"tools"}
        if reserved:
            raise Dropped(f"`chat_template_kwargs` cannot set `{min(reserved)}`")
        return self.escape({**self.defaults, **args})

    def escape(self, value: Any) -> Any:
        """Break up the special tokens in all the value's text, so that only the template's own are special."""
        if isinstance(value, str):
            return self.special.sub(self._escape_token, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def mentions(self, text: str) -> bool:
        """Whether the template's source has this text."""
        return text in str(self._tokenizer.chat_template)

    def probe(self, *turns: Any) -> str:
        """Render a user's turn and then these, or return nothing if the template refuses them."""
        with suppress(Dropped):
            return self.render([dict(PROBE_USER), *turns], self.call_args if "tool_calls" in turns[0] else {})
        return ""

    @property
    def call_args(self) -> TemplateArgs:
        """A tokenizer with several named templates chooses the one for tool use only if it is given tools."""
        return {"tools": [PROBE_TOOL]} if isinstance(self._tokenizer.chat_template, dict) else {}

    @cached_property
    def _call_format(self) -> tuple[bool, str | None]:
        """Whether the template takes a call's arguments as a JSON string, and what content it needs beside a call."""
        for content, as_string in product(("", None), (False, True)):
            text = self.probe(_as_turn(PROBE_CALL, as_string, content))
            if MARK in text and str(_ARGUMENTS) not in text:
                return as_string, content
        return False, ""

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether the template has its own form for reasoning, and does not take a think block in the content as it."""
        as_field = self.probe({"role": "assistant", "content": "Hi", "reasoning_content": MARK})
        as_block = self.probe({"role": "assistant", "content": think_block(MARK) + "Hi"})
        return MARK in as_field and as_field != as_block

    def _escape_token(self, token: re.Match[str]) -> str:
        """Think tags are left as they are, because that is how data marks reasoning."""
        return token[0] if THINK_TAG.fullmatch(token[0]) else token[0][0] + ESCAPE + self.escape(token[0][1:])


def _as_turn(message: Message, arguments_as_string: bool, empty_content: str | None) -> Turn:
    """Put a message's tool calls in the form that a template takes."""
    calls: list[Any] = message["tool_calls"]
    if arguments_as_string:
        encoded = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        pairs = zip(calls, encoded, strict=True)
        calls = [call | {"function": call["function"] | {"arguments": arguments}} for call, arguments in pairs]
    return {**message, "content": message["content"] or empty_content, "tool_calls": calls}


def hide_think_tags(text: str) -> str:
    return THINK_TAG.sub(lambda tag: f"<{_HIDE}{tag[0][1:]}", text)
