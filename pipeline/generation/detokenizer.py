"""A reply as text, while its tokens are still coming."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Literal

from tokenizers import Tokenizer

from pipeline.generation.engine import Completion

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What a character decodes to until its last byte has come.
_CONTEXT_TOKENS = 4

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + place): byte for place, byte in enumerate(_OTHERS)}
_SPELLED_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Detokenizer:
    def __init__(
        self,
        reply: Completion,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str] = (),
        after: Sequence[int] = (),
    ) -> None:
        """`after` is the text that it continues, without which some tokenizers would drop its first space."""
        self.reply, self.text = reply, ""
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        self._context, self._decoded = list(after[-_CONTEXT_TOKENS:]), 0
        self._held = ""

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return None if self.reply.active else "stop" if self.reply.stopped or self.reply.finished else "length"

    def next_text(self) -> str:
        """The text that has become certain: whole characters, and nothing that may yet turn out to be a stop string."""
        if self.reply.stopped:
            return ""
        held = self._held + self._whole_characters()
        if found := [place for stop in self._stops if (place := held.find(stop)) >= 0]:
            self.reply.stopped, self.reply.active = True, False
            certain = min(found)
        else:
            certain = self._start_of_possible_stop(held) if self.reply.active else len(held)
        self.text, self._held = self.text + held[:certain], held[certain:]
        return held[:certain]

    def _whole_characters(self) -> str:
        new = self.reply.content_ids[self._decoded :]
        text = self._decode(self._context + new)[len(self._decode(self._context)) :]
        if not text or (text.endswith(_UNFINISHED) and self.reply.active):
            return ""
        self._context, self._decoded = new, self._decoded + len(new)
        return text

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (place for place in range(len(text)) if any(stop.startswith(text[place:]) for stop in self._stops))
        return next(starts, len(text))


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._byte_level = '"ByteLevel"' in json.dumps(json.loads(tokenizer.to_str())["decoder"])

    def bytes(self, token: int) -> bytes:
        spelling = self._tokenizer.id_to_token(token) or ""  # A model may have more rows than there are tokens.
        if token in self._added:
            return spelling.encode()
        if self._byte_level and all(letter in _BYTES for letter in spelling):
            return bytes(_BYTES[letter] for letter in spelling)
        if spelled := _SPELLED_BYTE.fullmatch(spelling):
            return bytes.fromhex(spelled[1])
        return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def text(self, token: int) -> str:
        r"""Bytes that make no whole character are written as in `\xe2\x82`."""
        return self.bytes(token).decode(errors="backslashreplace")
