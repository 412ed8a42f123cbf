"""Applies a model's chat template to conversations, by one rule that needs no code for any family of models.

- A reply's completion follows exactly the prompt that generation would give it, and ends in a stop token.
- Every turn is rendered somewhere, or the conversation is dropped with the reason.

Few templates declare how they treat reasoning, tool calls or the end of a turn. So that is found out by rendering
probes: conversations whose texts are markers. `ChatTemplate._apply` is where the template is applied.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.core.errors import UsageError
from pipeline.data.rows import (
    THINK_BLOCK,
    FunctionCall,
    Message,
    TemplateArgs,
    ToolCall,
    is_trained,
    message_text,
    think_block,
)
from pipeline.data.stats import Dropped
from pipeline.data.template_variables import with_fixed_date

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

NO_ARGS: TemplateArgs = MappingProxyType({})

# Internal markers. They are lone surrogates, which valid text never contains, so user text cannot collide with them.
ESCAPE = "\ud801"  # Breaks up a special token that a message spells out, so that it is tokenized as text.
_HIDE = "\ud802"  # Breaks up a think tag while the template runs, so that the template does not cut the text there.
_MARK = "\ud800"

_THINK_TAG = re.compile(r"</?think>")
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)
_PROBE_TEXT = re.compile(r"Probe(\w+?)End")

_USER = Message(role="user", content="Hello")
_REPLY = Message(role="assistant", content=_MARK)
_ARGUMENTS = {"key": _MARK}
_CALL = Message(
    role="assistant",
    content="",
    tool_calls=[ToolCall(id="call00001", type="function", function=FunctionCall(name="probe", arguments=_ARGUMENTS))],
)
_RESULT = Message(role="tool", content="Done", tool_call_id="call00001", name="probe")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {"type": "function", "function": {"name": "ProbeToolEnd", "description": "A tool", "parameters": _PARAMETERS}}

Turn = dict[str, Any]  # A message as the template is given it.


class Exchange(NamedTuple):
    """One reply as text, with the generation prompt that precedes it."""

    prompt: str
    completion: str  # It ends with `stop`, unless the reply is truncated.
    stop: str
    tail: str  # What the template writes after the stop token, if the conversation ends here.


class ChatTemplate:
    """A tokenizer's chat template. The text that it returns has `ESCAPE` in any special token that a user wrote."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, special: re.Pattern[str], stops: Sequence[str], defaults: TemplateArgs
    ) -> None:
        """`special` matches any special token, and `stops` are the tokens that the model declares to end generation."""
        self.defaults = dict(defaults)  # The variables that the model is trained with. A row's own take precedence.
        self.tells_real_date = False
        self._tokenizer = tokenizer
        self._special = special
        self._declared_stops = list(stops)
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._rendered_markers = lru_cache(maxsize=128)(self._render_markers)

    def prompt(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS) -> str:
        """Render messages with the generation prompt, so that the assistant's completion comes next."""
        return self._apply(self._turns(messages), self._args(args), add_generation_prompt=True)

    def exchanges(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS) -> Iterator[Exchange]:
        """Yield each reply that is trained on. Raises `Dropped` if the template leaves out part of the conversation."""
        turns = self._turns(messages)
        escaped_args = self._args(args)
        checked = 0  # How many messages are known to be rendered.
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            try:
                prompt = self._apply(turns[:index], escaped_args, add_generation_prompt=True)
            except Dropped:
                if index or len(messages) == 1:
                    raise
                continue  # The template has no prompt for an opening greeting, so that is only context.
            self.check_rendered(messages[:index], args, start=checked)
            if prompt.rstrip().endswith("</think>") and _has_reasoning(message):
                raise Dropped(self._describe_missing("the reasoning", args))
            render = self._truncated_exchange if message.get("truncated") else self._exchange
            yield render(prompt, turns[:index], message, escaped_args)
            checked = index + 1

    def conversation(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS) -> str:
        """Render a whole conversation for a reward model, as transformers would.

        Some templates then leave out the system prompt or the last reply's reasoning. In that case this is the last
        reply's prompt and completion, which have them.
        """
        turns = self._turns(messages)
        escaped_args = self._args(args)
        text = self._apply(turns, escaped_args)
        if messages[-1]["role"] != "assistant":
            return text
        missing = self._left_out(messages, args, start=0, as_prompt=False) or self._missing_part(messages[-1], text)
        if not missing:
            return text
        self.check_rendered(messages[:-1], args)
        prompt = self._apply(turns[:-1], escaped_args, add_generation_prompt=True)
        exchange = self._exchange(prompt, turns[:-1], messages[-1], escaped_args)
        return prompt + exchange.completion + exchange.tail

    def check_rendered(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS, start: int = 0) -> None:
        """Raise `Dropped` unless the generation prompt has the tools, and every message from `start` on."""
        if not messages:
            return
        missing = self._left_out(messages, args, start, as_prompt=True)
        if missing:
            raise Dropped(f"the chat template leaves out {missing}")

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a completion: those with which the template ends a turn, and the declared ones."""
        return list(dict.fromkeys(filter(None, [self._reply_stop, *self._declared_stops, self.call_stop])))

    # A reply's completion.

    def _exchange(self, prompt: str, history: list[Turn], reply: Message, args: TemplateArgs) -> Exchange:
        missing = None
        for turn in self._forms(reply, prompt):
            text, prefill = self._after_prompt(prompt, history, turn, args)
            exchange = self._cut_at_stop(prompt, text, reply)
            part = self._missing_part(reply, exchange.completion)
            if part:
                missing = missing or part
            elif opens_reasoning(prompt):
                if "</think>" in exchange.completion:
                    return exchange
            elif not (prefill.strip() and _has_reasoning(reply)):  # Such a prefill skips the reasoning.
                return exchange
        raise Dropped(self._describe_missing(missing or "the reasoning", args))

    def _cut_at_stop(self, prompt: str, text: str, reply: Message) -> Exchange:
        """End the completion at the first stop token in a reply's rendered text. If it has none, add one."""
        match = self._stop_pattern.search(text)
        if match:
            return Exchange(prompt, text[: match.end()], match[0], text[match.end() :])
        stop = self.call_stop if reply.get("tool_calls") else self._reply_stop
        stop = stop or self.stops[0]
        return Exchange(prompt, text + stop, stop, "")

    def _truncated_exchange(self, prompt: str, history: list[Turn], reply: Message, args: TemplateArgs) -> Exchange:
        """End where the reply breaks off. A stop token or a `</think>` there would teach the model to break off too."""
        content = reply["content"]
        if content.lstrip().startswith("<think>") and "</think>" not in content:
            reply = Message(**reply | {"content": f"{content}\n</think>"})  # Templates know only closed reasoning.
        exchange = self._exchange(prompt, history, reply, args)
        completion = exchange.completion.removesuffix(exchange.stop)
        block = THINK_BLOCK.fullmatch(message_text(reply))
        reasoning = self._escape(block[1].strip()) if block and not block[2] else ""
        if reasoning and reasoning in completion:
            completion = completion[: completion.rindex(reasoning)] + reasoning
        return exchange._replace(completion=completion, tail="")

    def _describe_missing(self, what: str, args: TemplateArgs) -> str:
        reason = f"the chat template leaves out {what}"
        can_switch_on = "enable_thinking" in str(self._tokenizer.chat_template) and not args.get("enable_thinking")
        return f"{reason}, unless `enable_thinking` is true" if what == "the reasoning" and can_switch_on else reason

    def _forms(self, reply: Message, prompt: str) -> Iterator[Turn]:
        """Yield ways to give the template a reply: as it is, with think tags hidden, and with a think block added."""
        [turn] = self._turns([reply])
        yield turn
        content = self._escape(reply["content"])
        reasoning = self._escape(reply.get("reasoning_content", ""))
        if _THINK_TAG.search(content):
            yield turn | {"content": _hide_think_tags(content), "reasoning_content": reasoning or None}
        if opens_reasoning(prompt) or (reasoning and "</think>" in str(self._tokenizer.chat_template)):
            content = _hide_think_tags(think_block(reasoning.strip()) + content)
            yield turn | {"content": content, "reasoning_content": None}

    def _after_prompt(self, prompt: str, history: list[Turn], reply: Turn, args: TemplateArgs) -> tuple[str, str]:
        """Return the text that the reply adds to its prompt, and any prefill: an ending that only the prompt has."""
        text = self._apply([*history, reply], args)
        if text.startswith(prompt):
            return text[len(prompt) :], ""
        # The template writes the history differently once a reply follows it, or its generation prompt begins the
        # reply. So compare only what comes after the last turn of the history.
        if history:
            marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + _MARK}]
            prompt = self._apply(marked, args, add_generation_prompt=True)
            text = self._apply([*marked, reply], args)
            if _MARK not in prompt or _MARK not in text:
                raise Dropped("the chat template rewrites the replies")
            prompt = prompt.rpartition(_MARK)[2]
            text = text.rpartition(_MARK)[2]
        shared = _common_prefix_length(prompt, text)
        return text[shared:], prompt[shared:]

    def _missing_part(self, reply: Message, text: str) -> str | None:
        """Name a part of the reply that its rendered text lacks, if there is one."""

        def has(part: str) -> bool:
            return all(self._escape(piece.strip()) in text for piece in _THINK_TAG.split(part))

        if not has(reply.get("reasoning_content", "")):
            return "the reasoning"
        if not has(reply["content"]):
            return "the text beside a tool call" if reply.get("tool_calls") else "part of a reply"
        names = [self._escape(call["function"]["name"]) for call in reply.get("tool_calls", ())]
        if names and self._calls_rendered(len(names)) < len(names):
            return "a tool call"
        return None if all(name in text for name in names) else "a tool call"

    # What the template renders, found by probes.

    def _left_out(self, messages: Sequence[Message], args: TemplateArgs, start: int, as_prompt: bool) -> str | None:
        """Name something that the template does not render. Looking for the texts themselves would miss short ones."""
        probe = [_as_probe(message, index) for index, message in enumerate(messages)]
        tools = [_TOOL] if args.get("tools") else None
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

    def _render_markers(self, probe: str) -> frozenset[str]:
        messages, args, as_prompt = json.loads(probe)
        return frozenset(_PROBE_TEXT.findall(self._apply(self._turns(messages), self._args(args), as_prompt)))

    def _calls_rendered(self, count: int) -> int:
        """How many of a reply's `count` tool calls the template renders."""
        probe = _as_probe(Message(role="assistant", content="", tool_calls=_CALL["tool_calls"] * count), 1)
        return len(self._rendered_markers(json.dumps([[_USER, probe], self.call_args, False])) - {"Tool"})

    def _probe(self, *turns: Any) -> str:
        """Render a user's turn and then these, or return nothing if the template refuses them."""
        with suppress(Dropped):
            return self._apply([dict(_USER), *turns], self.call_args if "tool_calls" in turns[0] else {})
        return ""

    @property
    def call_args(self) -> TemplateArgs:
        """A tokenizer with several named templates chooses the one for tool use only if it is given tools."""
        return {"tools": [_TOOL]} if isinstance(self._tokenizer.chat_template, dict) else {}

    @cached_property
    def _call_format(self) -> tuple[bool, str | None]:
        """Whether the template takes a call's arguments as a JSON string, and what content it needs beside a call."""
        for content, as_string in product(("", None), (False, True)):
            text = self._probe(_as_turn(_CALL, as_string, content))
            if _MARK in text and str(_ARGUMENTS) not in text:
                return as_string, content
        return False, ""

    @cached_property
    def _needs_reasoning_field(self) -> bool:
        """Whether the template has its own form for reasoning, and does not take a think block in the content as it."""
        as_field = self._probe({"role": "assistant", "content": "Hi", "reasoning_content": _MARK})
        as_block = self._probe({"role": "assistant", "content": think_block(_MARK) + "Hi"})
        return _MARK in as_field and as_field != as_block

    @cached_property
    def _reply_stop(self) -> str | None:
        """The special token that the template writes after a reply, or else a stop token that opens the next turn."""
        after = self._probe(_REPLY).partition(_MARK)[2]
        end = self._special.match(after.lstrip())
        if end:
            return end[0]
        return _first_of(self._declared_stops, after) or self._opening_stop(_REPLY, _USER)

    @cached_property
    def call_stop(self) -> str | None:
        """The token that ends a reply with a tool call. It may differ from the one that ends a plain reply."""
        [call] = self._turns([_CALL])
        after = self._probe(call).partition(_MARK)[2].rstrip()
        if not after:
            return None
        ending = next((token[0] for token in self._special.finditer(after) if token.end() == len(after)), None)
        if ending and self._probe(call | {"tool_calls": call["tool_calls"] * 2}).count(ending) > 1:
            ending = None  # It closes each call, and not the turn.
        stop = _first_of([*filter(None, [self._reply_stop]), *self._declared_stops], after)
        return stop or self._opening_stop(call, _RESULT) or ending

    def _opening_stop(self, reply: Any, next_turn: Message) -> str | None:
        """The declared stop token with which the template opens the next turn, if it does."""
        after = self._probe(reply).partition(_MARK)[2]
        with_next = self._probe(reply, next_turn).partition(_MARK)[2]
        added = with_next.removeprefix(after).lstrip()
        return next((stop for stop in self._declared_stops if added.startswith(stop)), None)

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        if not self.stops:
            raise UsageError("The model has no EOS token, and its chat template ends a turn with no special token.")
        return re.compile("|".join(map(re.escape, sorted(self.stops, key=len, reverse=True))))

    # Applying the template.

    def _turns(self, messages: Sequence[Message]) -> list[Turn]:
        turns = []
        for message in messages:
            turn = self._escape(_as_turn(message, *self._call_format) if message.get("tool_calls") else dict(message))
            block = message["role"] == "assistant" and THINK_BLOCK.fullmatch(turn["content"] or "")
            if block and not turn.get("reasoning_content") and self._needs_reasoning_field:
                turn |= {"reasoning_content": block[1].strip(), "content": block[2]}
            turns.append(turn)
        return turns

    def _args(self, args: TemplateArgs) -> TemplateArgs:
        reserved = self._reserved.intersection(args) - {"tools"}
        if reserved:
            raise Dropped(f"`chat_template_kwargs` cannot set `{min(reserved)}`")
        return self._escape({**self.defaults, **args})

    def _escape(self, value: Any) -> Any:
        """Break up the special tokens in all the value's text, so that only the template's own are special."""
        if isinstance(value, str):
            return self._special.sub(self._escape_token, value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list) else value

    def _escape_token(self, token: re.Match[str]) -> str:
        """Think tags are left as they are, because that is how data marks reasoning."""
        return token[0] if _THINK_TAG.fullmatch(token[0]) else token[0][0] + ESCAPE + self._escape(token[0][1:])

    def _apply(self, turns: Sequence[Turn], args: TemplateArgs, add_generation_prompt: bool = False) -> str:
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


def _as_turn(message: Message, arguments_as_string: bool, empty_content: str | None) -> Turn:
    """Put a message's tool calls in the form that a template takes."""
    calls: list[Any] = message["tool_calls"]
    if arguments_as_string:
        encoded = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        pairs = zip(calls, encoded, strict=True)
        calls = [call | {"function": call["function"] | {"arguments": arguments}} for call, arguments in pairs]
    return {**message, "content": message["content"] or empty_content, "tool_calls": calls}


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


def _common_prefix_length(first: str, second: str) -> int:
    """How many characters two texts begin with alike, without ending inside a tag or a word."""
    length = 0
    for piece, other in zip(_TAG_OR_WORD.finditer(first), _TAG_OR_WORD.finditer(second), strict=False):
        if piece[0] != other[0]:
            break
        length += len(piece[0])
    return length


def _hide_think_tags(text: str) -> str:
    return _THINK_TAG.sub(lambda tag: f"<{_HIDE}{tag[0][1:]}", text)


def _has_reasoning(reply: Message) -> bool:
    block = THINK_BLOCK.fullmatch(reply["content"])
    return bool(reply.get("reasoning_content") or (block and block[1].strip()))


def opens_reasoning(prompt: str) -> bool:
    """Whether a generation prompt ends by opening a think block, which the completion must then close."""
    return prompt.rstrip().endswith("<think>")


def _first_of(tokens: Sequence[str], text: str) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)
