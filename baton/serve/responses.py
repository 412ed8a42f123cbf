"""Builds OpenAI-format completion and chat completion responses from the scheduler's deltas."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pipeline.data.rows import ToolCall
from pipeline.generation.detokenizer import TokenBytes
from pipeline.generation.replies import ReplyParser
from pipeline.generation.scheduler import Delta

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class ResponseBuilder(ABC):
    """Builds the response to one request, either as a single object or as a stream of chunks."""

    id_prefix: ClassVar[str]
    object_names: ClassVar[tuple[str, str]]  # The `object` field of a full response, and of a chunk.

    def __init__(self, model: str, token_bytes: TokenBytes, prompt_tokens: int, prefixes: Sequence[str]) -> None:
        """`prefixes` holds the text that each choice starts with: its prompt with `echo`, and otherwise nothing."""
        self._common_fields = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._token_bytes, self._prompt_tokens, self._completion_tokens = token_bytes, prompt_tokens, 0
        self._prefixes = prefixes

    def full_response(self, deltas: Sequence[Delta]) -> Json:
        self._completion_tokens, choices = len(deltas), []
        for index, prefix in enumerate(self._prefixes):
            choice_deltas = [delta for delta in deltas if delta.index == index]
            token_logprobs = (
                None
                if choice_deltas[0].token_logprobs is None
                else [entry for delta in choice_deltas for entry in delta.token_logprobs or ()]
            )
            text = prefix + "".join(delta.text for delta in choice_deltas)
            choices.append(
                self._choice(Delta(index, text, token_logprobs, choice_deltas[-1].finish_reason), streamed=False)
            )
        return {**self._common_fields, "object": self.object_names[0], "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        return (self._chunk(Delta(index, text, None, None)) for index, text in enumerate(self._prefixes) if text)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        self._completion_tokens += 1
        if delta.text or delta.token_logprobs or delta.finish_reason:
            yield self._chunk(delta)

    def usage_chunk(self) -> Json:
        return {**self._common_fields, "object": self.object_names[1], "choices": [], "usage": self._usage()}

    def _chunk(self, delta: Delta) -> Json:
        return {**self._common_fields, "object": self.object_names[1], "choices": [self._choice(delta, streamed=True)]}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        logprobs = None if delta.token_logprobs is None else self._logprobs(delta)
        choice = {"index": delta.index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return choice | self._text(delta, streamed)

    @abstractmethod
    def _text(self, delta: Delta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionResponse(ResponseBuilder):
    id_prefix, object_names = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, token_bytes: TokenBytes, prompt_tokens: int, prefixes: Sequence[str]) -> None:
        super().__init__(model, token_bytes, prompt_tokens, prefixes)
        self._offsets = [0] * len(prefixes)

    def _text(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        token_text, entries, offsets = self._token_bytes.text, delta.token_logprobs or [], []
        for entry in entries:
            offsets.append(self._offsets[delta.index])
            # Offsets count characters, so UTF-8 continuation bytes (0b10xxxxxx) are skipped.
            self._offsets[delta.index] += sum(byte >> 6 != 2 for byte in self._token_bytes.bytes(entry.token))
        tops = [[*entry.top, (entry.token, entry.logprob)] for entry in entries]
        return {
            "tokens": [token_text(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{token_text(token): max(value, _MIN_LOGPROB) for token, value in top} for top in tops],
            "text_offset": offsets,
        }


class ChatResponse(ResponseBuilder):
    id_prefix, object_names = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, model: str, token_bytes: TokenBytes, prompt_tokens: int, parsers: list[ReplyParser], parallel_calls: bool
    ) -> None:
        super().__init__(model, token_bytes, prompt_tokens, [""] * len(parsers))
        self._parsers, self._parallel_calls, self._calls = parsers, parallel_calls, [0] * len(parsers)

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self._prefixes)):
            chunk = self._chunk(Delta(index, "", None, None))
            chunk["choices"][0]["delta"] = {"role": "assistant", "content": ""}
            yield chunk

    def _text(self, delta: Delta, streamed: bool) -> Json:
        reply, earlier = self._parsers[delta.index].feed(delta.text, delta.finish_reason), self._calls[delta.index]
        calls = [_call_as_json(call) for call in reply.tool_calls[: None if self._parallel_calls else 1 - earlier]]
        self._calls[delta.index] += len(calls)
        if streamed:
            calls = [{"index": index, **call} for index, call in enumerate(calls, earlier)]
        parts = {"content": reply.content, "reasoning_content": reply.reasoning, "tool_calls": calls}
        parts = {name: value for name, value in parts.items() if value}
        blank = {"role": "assistant", "content": None if calls else "", "refusal": None}
        ending = {"finish_reason": "tool_calls"} if delta.finish_reason == "stop" and self._calls[delta.index] else {}
        return ({"delta": parts} if streamed else {"message": blank | parts}) | ending

    def _logprobs(self, delta: Delta) -> Json:
        def as_json(token: int, logprob: float) -> Json:
            text, raw_bytes = self._token_bytes.text(token), self._token_bytes.bytes(token)
            return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(raw_bytes)}

        content = [
            as_json(entry.token, entry.logprob) | {"top_logprobs": [as_json(*pair) for pair in entry.top]}
            for entry in delta.token_logprobs or ()
        ]
        return {"content": content, "refusal": None}


def _call_as_json(call: ToolCall) -> Json:
    """The id has nine letters and digits, which the strictest chat templates require when it is sent back."""
    function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
