"""Pieces of replies, put in the shapes of OpenAI's two completion routes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pipeline.generation.detokenizer import TokenBytes
from pipeline.generation.scheduler import Delta

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class ResponseBuilder(ABC):
    """The answer to one request, as one object or as a stream of chunks."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # What it is called whole, and what a chunk is.

    def __init__(self, model: str, fragments: TokenBytes, prompt_tokens: int, openings: Sequence[str]) -> None:
        """`openings` is the text that each choice begins with."""
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._fragments, self._prompt_tokens, self._tokens = fragments, prompt_tokens, 0
        self._openings = openings

    def whole(self, pieces: Sequence[Delta]) -> Json:
        self._tokens, choices = len(pieces), []
        for line, opening in enumerate(self._openings):
            own = [piece for piece in pieces if piece.line == line]
            token_logprobs = (
                None
                if own[0].token_logprobs is None
                else [each for piece in own for each in piece.token_logprobs or ()]
            )
            text = opening + "".join(piece.text for piece in own)
            choices.append(self._choice(Delta(line, text, token_logprobs, own[-1].finish_reason), streamed=False))
        return {**self._head, "object": self.objects[0], "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        return (self._chunk(Delta(line, text, None, None)) for line, text in enumerate(self._openings) if text)

    def chunks(self, piece: Delta) -> Iterator[Json]:
        self._tokens += 1
        if piece.text or piece.token_logprobs or piece.finish_reason:
            yield self._chunk(piece)

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.objects[1], "choices": [], "usage": self._usage()}

    def _chunk(self, piece: Delta) -> Json:
        return {**self._head, "object": self.objects[1], "choices": [self._choice(piece, streamed=True)]}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return counts | {"total_tokens": sum(counts.values())}

    def _choice(self, piece: Delta, streamed: bool) -> Json:
        logprobs = None if piece.token_logprobs is None else self._logprobs(piece)
        return {
            "index": piece.line,
            **self._text(piece, streamed),
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    @abstractmethod
    def _text(self, piece: Delta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Delta) -> Json: ...


class CompletionResponse(ResponseBuilder):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, fragments: TokenBytes, prompt_tokens: int, openings: Sequence[str]) -> None:
        super().__init__(model, fragments, prompt_tokens, openings)
        self._offsets = [0] * len(openings)

    def _text(self, piece: Delta, streamed: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Delta) -> Json:
        spelt, listed, offsets = self._fragments.text, piece.token_logprobs or [], []
        for token_logprobs in listed:
            offsets.append(self._offsets[piece.line])
            # UTF-8 has one byte in each character that does not begin with the bits 10.
            self._offsets[piece.line] += sum(byte >> 6 != 2 for byte in self._fragments.bytes(token_logprobs.token))
        tops = [[*token_logprobs.top, (token_logprobs.token, token_logprobs.logprob)] for token_logprobs in listed]
        return {
            "tokens": [spelt(token_logprobs.token) for token_logprobs in listed],
            "token_logprobs": [token_logprobs.logprob for token_logprobs in listed],
            "top_logprobs": [{spelt(token): max(value, _LEAST_LOGPROB) for token, value in top} for top in tops],
            "text_offset": offsets,
        }


class ChatResponse(ResponseBuilder):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def first_chunks(self) -> Iterator[Json]:
        for line in range(len(self._openings)):
            chunk = self._chunk(Delta(line, "", None, None))
            chunk["choices"][0]["delta"] = {"role": "assistant", "content": ""}
            yield chunk

    def _text(self, piece: Delta, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": piece.text} if piece.text else {}}
        return {"message": {"role": "assistant", "content": piece.text, "refusal": None}}

    def _logprobs(self, piece: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, spelling = self._fragments.text(token), self._fragments.bytes(token)
            return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}

        content = [
            entry(token_logprobs.token, token_logprobs.logprob)
            | {"top_logprobs": [entry(*each) for each in token_logprobs.top]}
            for token_logprobs in piece.token_logprobs or ()
        ]
        return {"content": content, "refusal": None}
