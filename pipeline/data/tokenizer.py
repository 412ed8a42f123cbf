"""Turns text and conversations into token ids and a loss mask. Every stage and command encodes here."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from pipeline.core import limits
from pipeline.data.chat_template import NO_ARGS, ChatTemplate
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Message, TemplateArgs
from pipeline.data.stats import Dropped
from pipeline.data.template_renderer import ESCAPE

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


# Cutting a text changes the tokens next to the cut, so none within this many characters of it is used.
_CUT_MARGIN = 2**14
_LONG_TEXT = 2**14

Tokens = tuple[list[int], list[tuple[int, int]]]  # Token ids, and their character offsets.


class TooLong(Dropped):
    """A text is too long to tokenize in full, and its first tokens cannot be told from its start alone."""


@dataclass
class Encoded:
    """A token sequence and its loss mask."""

    ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)  # True on completions, each with its stop token.

    def extend(self, ids: list[int], trained: bool) -> None:
        self.ids += ids
        self.loss_mask += [trained] * len(ids)


class ChatTokenizer:
    """Wraps a Hugging Face tokenizer to encode text and, through its chat template, conversations.

    Given a `max_length`, a method may stop after `max_length + 1` tokens, which is enough to tell that there are more.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        stop_ids: Sequence[int] = (),
        template_defaults: TemplateArgs = NO_ARGS,
    ) -> None:
        """`stop_ids` are the tokens besides EOS that the model's generation config stops at."""
        self.tokenizer = tokenizer
        self._encoder = self._copy_encoder()
        added = self._encoder.get_added_tokens_decoder()
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        alternatives = "|".join(map(re.escape, sorted(self._special_ids, key=len, reverse=True)))
        self._special_pattern = re.compile(alternatives or r"(?!)")
        self._declared_stop_ids = [stop for stop in (tokenizer.eos_token_id, *stop_ids) if stop is not None]
        # Only an added token is sure to be one token wherever its text stands.
        stops = [added[stop].content for stop in self._declared_stop_ids if stop in added]
        self.template = ChatTemplate(tokenizer, self._special_pattern, stops, template_defaults)

    def text(self, text: str, max_length: int | None = None) -> list[int]:
        """Encode plain text. No special tokens are added, and any that the text spells out are treated as text."""
        return _first_tokens(partial(_tokenize, self._plain_encoder), text, max_length)

    def raw(self, text: str, add_special_tokens: bool = True, max_length: int | None = None) -> list[int]:
        """Encode as the tokenizer itself does: special tokens in the text are parsed, and BOS is added by default."""
        tokenize = partial(_tokenize, self._encoder, add_special_tokens=add_special_tokens)
        return _first_tokens(tokenize, text, max_length)

    def prompt(
        self, messages: Sequence[Message], max_length: int | None = None, args: TemplateArgs = NO_ARGS
    ) -> list[int]:
        """Encode messages with the generation prompt, so that the assistant's completion comes next."""
        return self._encode(self.template.prompt(messages, args), max_length)

    def conversation(
        self, messages: Sequence[Message], max_length: int | None = None, args: TemplateArgs = NO_ARGS
    ) -> list[int]:
        """Encode a complete conversation, for a reward model to score."""
        return self._encode(self.template.conversation(messages, args), max_length)

    def with_loss_mask(
        self, messages: Sequence[Message], max_length: int | None = None, args: TemplateArgs = NO_ARGS
    ) -> tuple[list[Encoded], bool]:
        """Encode a conversation for training, with each reply after exactly the ids of its generation prompt.

        A reply joins the sequence of the one before if its prompt continues that sequence. Otherwise the template has
        rewritten the history, and the reply starts a new sequence, in which the earlier replies are only context.
        Encoding ends at the first prompt that is longer than `max_length`. Also returns whether it ended so.
        """
        sequences: list[Encoded] = []
        continued = None  # The text of the last sequence, if it may be continued.
        stop = tail = ""  # Those of the last exchange.
        for exchange in self.template.exchanges(messages, args):
            if continued and exchange.prompt.startswith(continued):
                anchor = stop
                prompt = exchange.prompt[len(continued) :]
            else:
                anchor = ""
                prompt = exchange.prompt
                sequences.append(Encoded())
            sequence = sequences[-1]
            stop = exchange.stop
            tail = exchange.tail

            prompt_ids = self.after_token(anchor, prompt, max_length)
            sequence.extend(prompt_ids, trained=False)
            if max_length and len(sequence.ids) > max_length:
                return sequences, True

            ids = self.after_token(anchor, prompt + exchange.completion, max_length)
            if ids[: len(prompt_ids)] == prompt_ids:
                completion_ids = ids[len(prompt_ids) :]
                continued = exchange.prompt + exchange.completion
            else:  # A token spans the prompt's end, which in generation none can. Later prompts will have that token.
                completion_ids = self.after_token(stop, exchange.completion, max_length)
                continued = None
            sequence.extend(completion_ids, trained=True)
        if tail:
            sequences[-1].extend(self.after_token(stop, tail, max_length), trained=False)
        return sequences, False

    def after_token(self, token: str, text: str, max_length: int | None) -> list[int]:
        """Encode a template's output as it follows a special token, if any. At the very start it might gain a space."""
        ids = self._encode(token + text, max_length + 1 if max_length else max_length)
        return ids[1:] if token else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._encoder.decode(ids, skip_special_tokens=skip_special_tokens)

    def without_special_tokens(self, text: str) -> str:
        return self._special_pattern.sub("", text)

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
        """The stop tokens of a completion: those that end a turn in the chat template, EOS, and the declared ones."""
        tokens = self.template.stops.tokens if self.tokenizer.chat_template else []
        stops = self.tokenizer.convert_tokens_to_ids(tokens)
        return list(dict.fromkeys([*stops, *self._declared_stop_ids]))

    def _encode(self, text: str, max_length: int | None) -> list[int]:
        """Encode a template's output. Only the template adds special tokens, so BOS appears once."""
        tokenize = self._tokenize_escaped if ESCAPE in text else partial(_tokenize, self._encoder)
        return _first_tokens(tokenize, text, max_length)

    def _tokenize_escaped(self, text: str) -> Tokens:
        """Tokenize the template's special tokens as such, and the segments between them as plain text."""
        ids = []
        offsets = []
        edges = [0, *(edge for match in self._special_pattern.finditer(text) for edge in match.span()), len(text)]
        for start, end in pairwise(edges):
            segment = text[start:end]
            if segment in self._special_ids:
                ids.append(self._special_ids[segment])
                offsets.append((start, end))
                continue
            positions = [position for position in range(start, end) if text[position] != ESCAPE] + [end]
            segment_ids, segment_offsets = _tokenize(self._plain_encoder, segment.replace(ESCAPE, ""))
            ids += segment_ids
            offsets += [(positions[first], positions[last]) for first, last in segment_offsets]
        return ids, offsets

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


def _first_tokens(tokenize: Callable[[str], Tokens], text: str, max_length: int | None) -> list[int]:
    """Tokenize a text. Of a very long one, return `max_length + 1` tokens, as a tokenizer needs 500 bytes for each."""
    if max_length is None or len(text) <= limits.tokenized_characters(max_length):
        return tokenize(text)[0]

    def cut_at(end: int) -> list[int] | None:
        # How a run of whitespace is split can depend on what follows it, however long it is.
        head = text[:end].rstrip()
        ids, offsets = tokenize(head)
        if len(ids) <= max_length + 1 or offsets[max_length][1] > len(head) - _CUT_MARGIN:
            return None
        return ids[: max_length + 1]

    limit = limits.tokenized_characters(max_length)
    ids = cut_at(limit)
    # Some tokenizers split a long run, such as of digits, from its end. Then moving the cut moves every token.
    if ids is None or ids != cut_at(limit - 1):
        raise TooLong(f"it is longer than {limit:,} characters, and cannot be truncated at a token")
    return ids
