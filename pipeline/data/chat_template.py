"""Applies a model's chat template to conversations, by one rule that needs no code for any family of models.

- A reply's completion follows exactly the prompt that generation would give it, and ends in a stop token.
- Every turn is rendered somewhere, or the conversation is dropped with the reason.

template_renderer.py runs the template, and template_probes.py finds out what it leaves out and how it ends a turn.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.data.rows import THINK_BLOCK, Message, TemplateArgs, is_trained, message_text, think_block
from pipeline.data.stats import Dropped
from pipeline.data.template_probes import Omissions, StopTokens
from pipeline.data.template_renderer import MARK, THINK_TAG, TemplateRenderer, Turn, hide_think_tags

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

NO_ARGS: TemplateArgs = MappingProxyType({})

_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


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
        self.renderer = TemplateRenderer(tokenizer, special, defaults)
        self.stops = StopTokens(self.renderer, stops)
        self._omissions = Omissions(self.renderer)

    @property
    def defaults(self) -> dict[str, Any]:
        """The variables that the model is trained with. A row's own take precedence."""
        return self.renderer.defaults

    def prompt(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS) -> str:
        """Render messages with the generation prompt, so that the assistant's completion comes next."""
        turns = self.renderer.turns(messages)
        return self.renderer.render(turns, self.renderer.variables(args), add_generation_prompt=True)

    def exchanges(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS) -> Iterator[Exchange]:
        """Yield each reply that is trained on. Raises `Dropped` if the template leaves out part of the conversation."""
        turns = self.renderer.turns(messages)
        escaped_args = self.renderer.variables(args)
        checked = 0  # How many messages are known to be rendered.
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            try:
                prompt = self.renderer.render(turns[:index], escaped_args, add_generation_prompt=True)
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
        turns = self.renderer.turns(messages)
        escaped_args = self.renderer.variables(args)
        text = self.renderer.render(turns, escaped_args)
        if messages[-1]["role"] != "assistant":
            return text
        left_out = self._omissions.left_out(messages, args, start=0, as_prompt=False)
        if not left_out and not self._missing_part(messages[-1], text):
            return text
        self.check_rendered(messages[:-1], args)
        prompt = self.renderer.render(turns[:-1], escaped_args, add_generation_prompt=True)
        exchange = self._exchange(prompt, turns[:-1], messages[-1], escaped_args)
        return prompt + exchange.completion + exchange.tail

    def check_rendered(self, messages: Sequence[Message], args: TemplateArgs = NO_ARGS, start: int = 0) -> None:
        """Raise `Dropped` unless the generation prompt has the tools, and every message from `start` on."""
        if not messages:
            return
        missing = self._omissions.left_out(messages, args, start, as_prompt=True)
        if missing:
            raise Dropped(f"the chat template leaves out {missing}")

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
        match = self.stops.pattern.search(text)
        if match:
            return Exchange(prompt, text[: match.end()], match[0], text[match.end() :])
        stop = self.stops.after_call if reply.get("tool_calls") else self.stops.after_reply
        stop = stop or self.stops.tokens[0]
        return Exchange(prompt, text + stop, stop, "")

    def _truncated_exchange(self, prompt: str, history: list[Turn], reply: Message, args: TemplateArgs) -> Exchange:
        """End where the reply breaks off. A stop token or a `</think>` there would teach the model to break off too."""
        content = reply["content"]
        if content.lstrip().startswith("<think>") and "</think>" not in content:
            reply = Message(**reply | {"content": f"{content}\n</think>"})  # Templates know only closed reasoning.
        exchange = self._exchange(prompt, history, reply, args)
        completion = exchange.completion.removesuffix(exchange.stop)
        block = THINK_BLOCK.fullmatch(message_text(reply))
        reasoning = self.renderer.escape(block[1].strip()) if block and not block[2] else ""
        if reasoning and reasoning in completion:
            completion = completion[: completion.rindex(reasoning)] + reasoning
        return exchange._replace(completion=completion, tail="")

    def _describe_missing(self, what: str, args: TemplateArgs) -> str:
        reason = f"the chat template leaves out {what}"
        can_switch_on = self.renderer.mentions("enable_thinking") and not args.get("enable_thinking")
        return f"{reason}, unless `enable_thinking` is true" if what == "the reasoning" and can_switch_on else reason

    def _forms(self, reply: Message, prompt: str) -> Iterator[Turn]:
        """Yield ways to give the template a reply: as it is, with think tags hidden, and with a think block added."""
        [turn] = self.renderer.turns([reply])
        yield turn
        content = self.renderer.escape(reply["content"])
        reasoning = self.renderer.escape(reply.get("reasoning_content", ""))
        if THINK_TAG.search(content):
            yield turn | {"content": hide_think_tags(content), "reasoning_content": reasoning or None}
        if opens_reasoning(prompt) or (reasoning and self.renderer.mentions("</think>")):
            content = hide_think_tags(think_block(reasoning.strip()) + content)
            yield turn | {"content": content, "reasoning_content": None}

    def _after_prompt(self, prompt: str, history: list[Turn], reply: Turn, args: TemplateArgs) -> tuple[str, str]:
        """Return the text that the reply adds to its prompt, and any prefill: an ending that only the prompt has."""
        text = self.renderer.render([*history, reply], args)
        if text.startswith(prompt):
            return text[len(prompt) :], ""
        # The template writes the history differently once a reply follows it, or its generation prompt begins the
        # reply. So compare only what comes after the last turn of the history.
        if history:
            marked = [*history[:-1], history[-1] | {"content": (history[-1].get("content") or "") + MARK}]
            prompt = self.renderer.render(marked, args, add_generation_prompt=True)
            text = self.renderer.render([*marked, reply], args)
            if MARK not in prompt or MARK not in text:
                raise Dropped("the chat template rewrites the replies")
            prompt = prompt.rpartition(MARK)[2]
            text = text.rpartition(MARK)[2]
        shared = _common_prefix_length(prompt, text)
        return text[shared:], prompt[shared:]

    def _missing_part(self, reply: Message, text: str) -> str | None:
        """Name a part of the reply that its rendered text lacks, if there is one."""

        def has(part: str) -> bool:
            return all(self.renderer.escape(piece.strip()) in text for piece in THINK_TAG.split(part))

        if not has(reply.get("reasoning_content", "")):
            return "the reasoning"
        if not has(reply["content"]):
            return "the text beside a tool call" if reply.get("tool_calls") else "part of a reply"
        names = [self.renderer.escape(call["function"]["name"]) for call in reply.get("tool_calls", ())]
        if names and self._omissions.calls_rendered(len(names)) < len(names):
            return "a tool call"
        return None if all(name in text for name in names) else "a tool call"


def _common_prefix_length(first: str, second: str) -> int:
    """How many characters two texts begin with alike, without ending inside a tag or a word."""
    length = 0
    for piece, other in zip(_TAG_OR_WORD.finditer(first), _TAG_OR_WORD.finditer(second), strict=False):
        if piece[0] != other[0]:
            break
        length += len(piece[0])
    return length


def _has_reasoning(reply: Message) -> bool:
    block = THINK_BLOCK.fullmatch(reply["content"])
    return bool(reply.get("reasoning_content") or (block and block[1].strip()))


def opens_reasoning(prompt: str) -> bool:
    """Whether a generation prompt ends by opening a think block, which the completion must then close."""
    return prompt.rstrip().endswith("<think>")
