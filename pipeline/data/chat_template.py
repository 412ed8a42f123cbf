"""Conversations as token ids, through the tokenizer's own template. Every stage and command encodes them here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from pipeline.core.errors import UsageError
from pipeline.data.rows import Message
from pipeline.data.stats import Dropped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


EOS, PAD, END_OF_TURN = "<|endoftext|>", "<|pad|>", "<|end|>"
TURN_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", END_OF_TURN]
TURNS = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
# For a base model that is to go on with its prompt. It needs no new token.
CONTINUATION = (
    "{% for message in messages %}"
    "{{ message['content'] + (eos_token if message['role'] == 'assistant' else '') }}"
    "{% endfor %}"
)

# Lone surrogates, which no valid text holds, so that nothing a user writes can be taken for one.
_REPLY, _BREAK = "\ud800", "\ud801"


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray
    assistant: np.ndarray  # True on what the assistant wrote, the token that ends its turn included.


class ChatTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self._encoder = self._copy()
        added = self._encoder.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._spelling = re.compile(spellings or r"(?!)")
        self._turn_end = re.compile(rf"\s*({self._spelling.pattern})")

    def text(self, text: str) -> list[int]:
        """Plain text, in which a special token's spelling is just more text."""
        return self._plain_encoder.encode(text, add_special_tokens=False).ids

    def raw(self, text: str, framed: bool = True) -> list[int]:
        """As the tokenizer itself encodes it: special tokens are found by spelling and, if `framed`, BOS is added."""
        return self._encoder.encode(text, add_special_tokens=framed).ids

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's next reply begins."""
        return self._encode(self._render(self._defused(messages), prompt=True))[0]

    def conversation(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._render(self._defused(messages)))[0]

    def with_loss_mask(self, messages: Sequence[Message]) -> Encoded:
        messages = self._defused(messages)
        text = self._render(messages)
        ids, offsets = self._encode(text)
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        # An offset may leave out a token's leading space, and so be empty.
        ends = np.maximum(ends, starts + 1)
        assistant = np.zeros(len(ids), dtype=bool)
        for start, end in self._replies(messages, text):
            assistant |= (ends > start) & (starts < end)
        return Encoded(np.array(ids, dtype=np.int32), assistant)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids, skip_special_tokens=True)

    @cached_property
    def adds_bos(self) -> bool:
        return self.raw("")[:1] == [self.tokenizer.bos_token_id]

    @property
    def continues(self) -> bool:
        return str(self.tokenizer.chat_template).endswith(CONTINUATION)

    @property
    def start_id(self) -> int:
        """What comes before a document: BOS if the tokenizer adds it, and otherwise the last one's EOS."""
        return self.tokenizer.bos_token_id if self.adds_bos else self.tokenizer.eos_token_id

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: the template's end of turn, and EOS."""
        stops = [self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:
            turns = [Message(role="user", content="Hello"), Message(role="assistant", content=_REPLY)]
            if end := self._turn_end.match(self._render(turns).partition(_REPLY)[2]):
                stops.insert(0, self._special[end[1]])
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    def _defused(self, messages: Sequence[Message]) -> list[Message]:
        """Break up special tokens that the messages spell out, so that only the template's own are found."""

        def defuse(text: str) -> str:
            return self._spelling.sub(lambda found: found[0][0] + _BREAK + defuse(found[0][1:]), text)

        return [Message(role=message["role"], content=defuse(message["content"])) for message in messages]

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError("The model has no chat template, so it cannot be given a conversation.")
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            raise Dropped(f"the chat template refuses it: {error}") from None

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and where each stands in `text`. The template alone adds special tokens, so BOS comes once."""
        if _BREAK not in text:
            encoding = self._encoder.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids, offsets = [], []
        edges = [0, *(edge for found in self._spelling.finditer(text) for edge in found.span()), len(text)]
        for start, end in pairwise(edges):
            if (piece := text[start:end]) in self._special:
                ids.append(self._special[piece])
                offsets.append((start, end))
                continue
            places = [place for place in range(start, end) if text[place] != _BREAK] + [end]
            encoding = self._plain_encoder.encode(piece.replace(_BREAK, ""), add_special_tokens=False)
            ids += encoding.ids
            offsets += [(places[first], places[last]) for first, last in encoding.offsets]
        return ids, offsets

    def _replies(self, messages: Sequence[Message], text: str) -> list[tuple[int, int]]:
        """Where the assistant's turns stand in `text`.

        Few stock templates mark them. So render the conversation again with a marker for each reply: what lies
        between the markers is the frame, and whatever else `text` has is the replies.
        """
        marked = [m if m["role"] != "assistant" else Message(role="assistant", content=_REPLY) for m in messages]
        first, *frames = self._render(marked).split(_REPLY)
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        if len(frames) != len(replies) or not text.startswith(first):
            raise Dropped("the chat template rewrites the replies")
        spans, cursor = [], len(first)
        for reply, frame in zip(replies, frames, strict=True):
            forms = (reply, reply.strip(), reply.lstrip(), reply.rstrip())
            shown = next((form for form in forms if text.startswith(form + frame, cursor)), None)
            if shown is None:
                raise Dropped("the chat template rewrites the replies")
            end = self._turn_end.match(frame)
            spans.append((cursor, cursor + len(shown) + (end.end() if end else 0)))
            cursor += len(shown) + len(frame)
        return spans

    @cached_property
    def _plain_encoder(self) -> Tokenizer:
        encoder = self._copy()
        encoder.encode_special_tokens = True
        return encoder

    def _copy(self) -> Tokenizer:
        encoder = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        encoder.no_padding()
        encoder.no_truncation()
        return encoder
