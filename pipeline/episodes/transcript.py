"""One episode's conversation, as messages for the chat template and as the token ids that the policy sees.

Sampled ids are never tokenized again: text has many tokenizations, and the policy must be trained on the one that it
chose. So the next prompt is the last one, then the sampled ids, then the ids of whatever text the template adds after
that turn. Only if the template rewrites what came before is the whole conversation encoded anew, as context.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from pipeline.core.errors import UsageError
from pipeline.data.rows import Message, Prompt, Question, ToolCall
from pipeline.data.stats import Dropped
from pipeline.data.tokenizer import Encoded, TooLong
from pipeline.episodes.session import ToolResult
from pipeline.episodes.trajectory import Trajectory
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.generator import Completion
from pipeline.generation.replies import ReplyFormat
from pipeline.generation.text import EncodedPrompt, PromptTooLong, encode_chat
from pipeline.models.spec import ModelSpec

_TAG = re.compile(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]")
_THINK_TAGS = ("<think>", "</think>")  # The template escapes them in no message, even where they are special.
_MIN_RESULT_TOKENS = 32
_MAX_TOKEN_CHARACTERS = 32  # On average. No more of a result than this allows is tokenized.


class Transcript:
    """Builds an episode's trajectory, turn by turn."""

    def __init__(
        self, spec: ModelSpec, reply_format: ReplyFormat, row: Prompt | Question, prompt: EncodedPrompt, max_length: int
    ) -> None:
        self.trajectory = Trajectory(messages=list(row.prompt), prompt_messages=len(row.prompt), tools=row.tools)
        self.prompt: tuple[int, ...] | None = prompt.ids  # Of the next turn. None if it is too long to encode.
        self._spec = spec
        self._chat = spec.chat
        self._reply_format = reply_format
        self._has_prompt_column = "prompt" in row.columns
        self._args = row.template_args
        self._stops = prompt.stops
        self._max_length = max_length
        self._sampled: list[int] = []  # In the last turn.

    @property
    def room(self) -> int:
        """How many tokens the next turn may have before the context is full."""
        return max(self._max_length - len(self.prompt), 0) if self.prompt else 0

    def extend_prompt(self, text: str) -> None:
        """Append an environment's opening text to the prompt's last message, as TRL does.

        In TRL a column such as `question` is no prompt, so `reset` may quote it. It is then not said twice.
        """
        messages = self.trajectory.messages
        content = messages[-1]["content"]
        if content.strip() in text and not self._has_prompt_column:
            content = ""
        messages[-1] = Message(**messages[-1] | {"content": content + _valid_unicode(text)})
        try:
            self.prompt = encode_chat(self._spec, messages, self._max_length, self._args).ids
        except PromptTooLong:
            self.prompt = None

    def add_turn(self, completion: Completion) -> bool:
        """Record the policy's turn, and return whether it was finished."""
        assert self.prompt
        trajectory = self.trajectory
        length = len(completion.ids)
        if self._stops:
            detokenizer = Detokenizer(completion, self._chat.decode, self._stops)
            trajectory.text = detokenizer.next_text()
            if completion.stopped:
                length = detokenizer.length
        else:
            trajectory.text = self._reply_format.text(self.prompt, completion.content_ids, trajectory.tools)
        rows = trajectory.rows
        if not rows or rows[-1].ids != list(self.prompt[: len(rows[-1].ids)]):
            rows.append(Encoded())
        rows[-1].extend(list(self.prompt[len(rows[-1].ids) :]), trained=False)
        rows[-1].extend(completion.ids[:length], trained=True)
        trajectory.logprobs += completion.logprobs[:length]
        trajectory.entropies += completion.entropies[:length]
        trajectory.turns += 1
        self._sampled = completion.ids

        finished = completion.finished or completion.stopped
        reply = Message(role="assistant", content=trajectory.text)
        if not finished:
            reply["truncated"] = True
        trajectory.messages.append(reply)
        return finished

    def parse_calls(self) -> list[ToolCall] | None:
        """Return the tool calls of the last turn, which must be finished, or None if one of them is malformed."""
        assert self.prompt
        trajectory = self.trajectory
        parser = self._reply_format.parser(self.prompt, trajectory.tools)
        parsed = parser.feed(self._chat.decode(self._sampled[:-1], skip_special_tokens=False), "stop")
        if parser.malformed:
            return None
        calls = parsed.tool_calls
        if calls:
            for number, call in enumerate(calls, trajectory.calls + 1):
                call.setdefault("id", f"call{number:05}")  # Mistral's templates need nine characters.
            reply = Message(role="assistant", content=parsed.content, tool_calls=calls)
            if parsed.reasoning:
                reply["reasoning_content"] = parsed.reasoning
            trajectory.messages[-1] = reply
        return calls

    def add_results(self, results: Sequence[ToolResult]) -> None:
        """Answer the last turn's calls, in order, and make the next turn's prompt."""
        trajectory = self.trajectory
        *history, reply = trajectory.messages
        results = [self._bounded(result) for result in results]
        trajectory.calls += len(results)
        trajectory.errors += sum(result.is_error for result in results)
        answers = [Message(role="tool", content=self._as_plain_text(result.text)) for result in results]
        for answer, call in zip(answers, reply.get("tool_calls", ()), strict=False):
            answer["tool_call_id"] = call["id"]
            answer["name"] = call["function"]["name"]
        try:
            self._continue(history, reply, answers)
        except Dropped:  # Some templates take only one call in a turn, or no result without a well-formed call.
            as_user = Message(role="user", content="\n".join(answer["content"] for answer in answers))
            try:
                self._continue(history, Message(role="assistant", content=trajectory.text), [as_user])
            except Dropped as reason:
                raise UsageError(f"An episode cannot go on after a tool call: {reason}.") from None
        # A call's arguments are no answer, should the episode end here.
        trajectory.text = reply["content"] if "tool_calls" in reply else ""

    def _continue(self, history: list[Message], reply: Message, answers: list[Message]) -> None:
        assert self.prompt
        template = self._chat.template
        messages = [*history, reply, *answers]
        text = template.prompt(messages, self._args)
        template.check_rendered(messages, self._args, start=len(history))
        self.trajectory.messages = messages
        stop = self._chat.decode(self._sampled[-1:], skip_special_tokens=False)
        added = self._text_after_turn(text, history, reply, stop)
        try:
            if added is None:
                self.prompt = tuple(self._chat.after_token("", text, self._max_length))
            else:
                self.prompt = (*self.prompt, *self._sampled, *self._chat.after_token(stop, added, self._max_length))
        except TooLong:
            self.prompt = None

    def _text_after_turn(self, text: str, history: list[Message], reply: Message, stop: str) -> str | None:
        """Return what follows the last turn in the conversation's text, or None if the template has rewritten it."""
        template = self._chat.template
        as_sampled = template.prompt(history, self._args) + self._chat.decode(self._sampled, skip_special_tokens=False)
        if text.startswith(as_sampled):
            return text.removeprefix(as_sampled)
        # The policy's turn may differ from the template's only in formatting, such as the spaces in JSON.
        context = [Message(**message | {"train": False}) for message in history]
        with suppress(Dropped):
            [exchange] = template.exchanges([*context, reply], self._args)
            as_rendered = exchange.prompt + exchange.completion
            if exchange.stop == stop and text.startswith(as_rendered):
                return text.removeprefix(as_rendered)
        return None

    def _bounded(self, result: ToolResult) -> ToolResult:
        """Cut a result that would take over half of the context that the episode's prompt leaves."""
        first_prompt_length = self.trajectory.rows[0].loss_mask.index(True)
        limit = max((self._max_length - first_prompt_length) // 2, _MIN_RESULT_TOKENS)
        head = _valid_unicode(result.text[: limit * _MAX_TOKEN_CHARACTERS])
        ids = self._chat.text(head)
        if len(ids) <= limit and len(head) == len(result.text):
            return replace(result, text=head)
        kept = self._chat.decode(ids[:limit], skip_special_tokens=False)
        return replace(result, text=f"{kept}\n[cut from {len(result.text)} characters]", is_error=True)

    def _as_plain_text(self, text: str) -> str:
        """Break up the template's tags that are no special tokens, such as `</tool_response>`, with a zero-width space.

        Special tokens need nothing here, since the template's escaping has them tokenized as text.
        """

        def broken(match: re.Match[str]) -> str:
            tag = match[0]
            is_escaped = tag not in _THINK_TAGS and not self._chat.without_special_tokens(tag)
            return tag if is_escaped else f"{tag[0]}\N{ZERO WIDTH SPACE}{tag[1:]}"

        return _tags_of(str(self._chat.tokenizer.chat_template)).sub(broken, text)


@cache
def _tags_of(chat_template: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted({*_TAG.findall(chat_template), *_THINK_TAGS}))))


def _valid_unicode(text: str) -> str:
    """Replace lone surrogates, which no tokenizer takes, and which the chat template uses as its own markers."""
    return text.encode(errors="replace").decode()
