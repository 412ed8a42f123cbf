"""Applies the tokenizer's chat template to turn conversations into token ids and a loss mask.

Every stage and command encodes conversations here. `ChatTokenizer._apply_chat_template` applies the template.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer

from pipeline.core import limits
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message
from pipeline.data.stats import Dropped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


EOS, PAD, END_OF_TURN = "<|endoftext|>", "<|pad|>", "<|end|>"
TURN_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", END_OF_TURN]
# Baton's default chat template, for a tokenizer that has none.
DEFAULT_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
# The chat template for a base model that just continues its prompt. It needs no new special tokens.
CONTINUATION_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['content'] + (eos_token if message['role'] == 'assistant' else '') }}"
    "{% endfor %}"
)

# Internal markers. They are lone surrogates, which valid text never contains, so user text cannot collide with them.
_PLACEHOLDER, _ESCAPE = "\ud800", "\ud801"
# Cutting a text changes the tokens next to the cut, so none within this many characters of it is used.
_CUT_MARGIN = 2**14
_LONG_TEXT = 2**14

Tokens = tuple[list[int], list[tuple[int, int]]]  # Token ids, and their character offsets.


class TooLong(Dropped):
    """A text is too long to tokenize in full, and its first tokens cannot be told from its start alone."""


@dataclass(frozen=True)
class Encoded:
    """A tokenized conversation and its loss mask."""

    ids: np.ndarray
    loss_mask: np.ndarray  # True on the assistant's tokens, including its end-of-turn token.


class ChatTokenizer:
    """Wraps a Hugging Face tokenizer to encode text and, through its chat template, conversations.

    Given a `max_length`, a method may stop after `max_length + 1` tokens, which is enough to tell that there are more.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self._encoder = self._copy_encoder()
        added = self._encoder.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        alternatives = "|".join(map(re.escape, sorted(self._special_ids, key=len, reverse=True)))
        self._special_pattern = re.compile(alternatives or r"(?!)")
        self._end_of_turn_pattern = re.compile(rf"\s*({self._special_pattern.pattern})")

    def text(self, text: str, max_length: int | None = None) -> list[int]:
        """Encode plain text. No special tokens are added, and any that the text spells out are treated as text."""
        return _first_tokens(partial(_tokenize, self._plain_encoder), text, max_length)[0]

    def raw(self, text: str, add_special_tokens: bool = True, max_length: int | None = None) -> list[int]:
        """Encode as the tokenizer itself does: special tokens in the text are parsed, and BOS is added by default."""
        tokenize = partial(_tokenize, self._encoder, add_special_tokens=add_special_tokens)
        return _first_tokens(tokenize, text, max_length)[0]

    def prompt(self, messages: Sequence[Message], max_length: int | None = None) -> list[int]:
        """Encode messages with the generation prompt, so that the assistant's completion comes next."""
        text = self._apply_chat_template(self._escape_special_tokens(messages), add_generation_prompt=True)
        return self._encode(text, max_length)[0]

    def conversation(self, messages: Sequence[Message], max_length: int | None = None) -> list[int]:
        """Encode a complete conversation, without a generation prompt."""
        return self._encode(self._apply_chat_template(self._escape_special_tokens(messages)), max_length)[0]

    def with_loss_mask(self, messages: Sequence[Message], max_length: int | None = None) -> Encoded:
        """Encode a complete conversation, with a loss mask that selects the assistant's tokens."""
        messages = self._escape_special_tokens(messages)
        text = self._apply_chat_template(messages)
        ids, offsets = self._encode(text, max_length)
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        # Offsets may exclude a token's leading space, which leaves a whitespace token with an empty span.
        ends = np.maximum(ends, starts + 1)
        mask = np.zeros(len(ids), dtype=bool)
        for start, end in self._assistant_spans(messages, text):
            mask |= (ends > start) & (starts < end)
        return Encoded(np.array(ids, dtype=np.int32), mask)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids, skip_special_tokens=True)

    @cached_property
    def adds_bos(self) -> bool:
        return self.raw("")[:1] == [self.tokenizer.bos_token_id]

    @property
    def continues(self) -> bool:
        """Whether the chat template is the base-model one, which just continues the prompt."""
        return str(self.tokenizer.chat_template).endswith(CONTINUATION_TEMPLATE)

    @property
    def start_id(self) -> int:
        """The token that precedes a document: BOS if the tokenizer adds one, otherwise the previous document's EOS."""
        return self.tokenizer.bos_token_id if self.adds_bos else self.tokenizer.eos_token_id

    @cached_property
    def stop_ids(self) -> list[int]:
        """The stop tokens of a completion: the chat template's end-of-turn token, and EOS."""
        stops = [self.tokenizer.eos_token_id]
        if self.tokenizer.chat_template:
            turns = [Message(role="user", content="Hello"), Message(role="assistant", content=_PLACEHOLDER)]
            if end := self._end_of_turn_pattern.match(self._apply_chat_template(turns).partition(_PLACEHOLDER)[2]):
                stops.insert(0, self._special_ids[end[1]])
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    def _escape_special_tokens(self, messages: Sequence[Message]) -> list[Message]:
        """Break up any special tokens in the messages' text, so that only the template's own are parsed as special."""

        def escape(text: str) -> str:
            return self._special_pattern.sub(lambda match: match[0][0] + _ESCAPE + escape(match[0][1:]), text)

        return [Message(role=message["role"], content=escape(message["content"])) for message in messages]

    def _apply_chat_template(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError("The model has no chat template, so it cannot be given a conversation.")
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise Dropped(f"the chat template refuses it: {error}") from None

    def _encode(self, text: str, max_length: int | None) -> Tokens:
        """Return token ids and their offsets in `text`. Only the template adds special tokens, so BOS appears once."""
        tokenize = self._tokenize_escaped if _ESCAPE in text else partial(_tokenize, self._encoder)
        return _first_tokens(tokenize, text, max_length)

    def _tokenize_escaped(self, text: str) -> Tokens:
        ids, offsets = [], []
        edges = [0, *(edge for match in self._special_pattern.finditer(text) for edge in match.span()), len(text)]
        for start, end in pairwise(edges):
            if (segment := text[start:end]) in self._special_ids:
                ids.append(self._special_ids[segment])
                offsets.append((start, end))
                continue
            positions = [position for position in range(start, end) if text[position] != _ESCAPE] + [end]
            segment_ids, segment_offsets = _tokenize(self._plain_encoder, segment.replace(_ESCAPE, ""))
            ids += segment_ids
            offsets += [(positions[first], positions[last]) for first, last in segment_offsets]
        return ids, offsets

    def _assistant_spans(self, messages: Sequence[Message], text: str) -> list[tuple[int, int]]:
        """Return the character spans of the assistant's turns in `text`, each including its end-of-turn token.

        Few published chat templates mark these spans. So the conversation is rendered again with a placeholder for each
        assistant message. The text between placeholders is the template's frame, and the rest of `text` is the content.
        """
        marked = [m if m["role"] != "assistant" else Message(role="assistant", content=_PLACEHOLDER) for m in messages]
        prefix, *frames = self._apply_chat_template(marked).split(_PLACEHOLDER)
        contents = [message["content"] for message in messages if message["role"] == "assistant"]
        if len(frames) != len(contents) or not text.startswith(prefix):
            raise Dropped("the chat template rewrites the replies")
        spans, cursor = [], len(prefix)
        for content, frame in zip(contents, frames, strict=True):
            variants = (content, content.strip(), content.lstrip(), content.rstrip())
            rendered = next((variant for variant in variants if text.startswith(variant + frame, cursor)), None)
            if rendered is None:
                raise Dropped("the chat template rewrites the replies")
            end = self._end_of_turn_pattern.match(frame)
            spans.append((cursor, cursor + len(rendered) + (end.end() if end else 0)))
            cursor += len(rendered) + len(frame)
        return spans

    @cached_property
    def _plain_encoder(self) -> Tokenizer:
        """An encoder that treats spelled-out special tokens as ordinary text."""
        encoder = self._copy_encoder()
        encoder.encode_special_tokens = True
        return encoder

    def _copy_encoder(self) -> Tokenizer:
        encoder = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        encoder.no_padding()
        encoder.no_truncation()
        return encoder


def _tokenize(encoder: Tokenizer, text: str, add_special_tokens: bool = False) -> Tokens:
    if len(text) < _LONG_TEXT:
        encoding = encoder.encode(text, add_special_tokens=add_special_tokens)
    else:  # Only `encode_batch` releases the GIL, which a server's other threads need.
        [encoding] = encoder.encode_batch([text], add_special_tokens=add_special_tokens)
    return encoding.ids, encoding.offsets


def _first_tokens(tokenize: Callable[[str], Tokens], text: str, max_length: int | None) -> Tokens:
    """Tokenize a text or, if it is very long, only its start, since a tokenizer needs about 500 bytes a token.

    The start gives `max_length + 1` tokens, and the offsets of the last one span all the rest of the text.
    """
    if max_length is None or len(text) <= (limit := limits.tokenized_characters(max_length)):
        return tokenize(text)

    def cut_at(end: int) -> Tokens | None:
        # How a run of whitespace is split can depend on what follows it, however long it is.
        ids, offsets = tokenize(head := text[:end].rstrip())
        if len(ids) <= max_length + 1 or offsets[max_length][1] > len(head) - _CUT_MARGIN:
            return None
        return ids[: max_length + 1], [*offsets[:max_length], (offsets[max_length][0], len(text))]

    # Some tokenizers split a long run, such as of digits, from its end. Then moving the cut moves every token.
    if (tokens := cut_at(limit)) is None or tokens != cut_at(limit - 1):
        raise TooLong(f"it is longer than {limit:,} characters, and cannot be truncated at a token")
    return tokens
