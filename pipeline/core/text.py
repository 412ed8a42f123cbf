"""Bytes to text, however it was compressed and whatever saved it."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.core import limits
from pipeline.core.errors import UsageError
from pipeline.core.limits import Unreadable

PIECE = 2**16
_MAGIC = {
    "gzip": re.compile(b"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(b"BZh[1-9]1AY&SY"),
}
# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Where Python's `surrogateescape` puts bytes that are not UTF-8.
_STRAY = re.compile("[\udc80-\udcff]")
_WIDE = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text never has so many accented letters in a row. Cyrillic, Greek and Asian code pages always do.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{5}|(?:[\udc81-\udc83][\udc9f-\udcfc]){3}")


def decompressed(raw: BinaryIO) -> Any:
    """By content, as a server may have unpacked a `.gz` on the way."""
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)  # type: ignore[type-var]
    head = stream.peek(10)
    for name, magic in _MAGIC.items():
        if magic.match(head):
            from fsspec.compression import compr

            return compr[name](stream, mode="rb")
    return stream


def pieces(raw: BinaryIO) -> Iterator[str]:
    """The text, with plain newlines. A piece is a line, or a part of a long one.

    A line that is not UTF-8 is read as Windows-1252, unless the file has shown itself to be UTF-8. Then the bad bytes
    stay in it as lone surrogates, for which its row is refused.
    """
    stream = decompressed(raw)
    encoding = _encoding(stream.peek(256)[:256])
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    line, is_utf8 = 1, False
    try:
        piece = text.readline(PIECE).removeprefix("\ufeff")
        while piece:
            if "\0" in piece and (line == 1 or piece.count("\0") > len(piece) / 4):
                raise Unreadable(f"line {line}: it has NUL bytes, so it is not a text file, or it is damaged")
            if not piece.isascii():
                stray = len(_STRAY.findall(piece)) if _STRAY.search(piece) else 0
                is_utf8 = is_utf8 or not stray or len(_WIDE.findall(piece)) >= stray
                piece = piece if is_utf8 else _as_windows_1252(piece, line)
            yield piece
            line += piece.endswith("\n")
            piece = text.readline(PIECE)
    except UnicodeDecodeError:
        raise Unreadable(f"after line {line}: it is not valid {encoding.upper()}. Save it as UTF-8") from None


def lines(text: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Whole lines, numbered from 1."""
    number, parts = 1, []
    for piece in text:
        parts.append(piece)
        if piece.endswith("\n"):
            yield number, "".join(parts)
            number, parts = number + 1, []
        elif len(parts) * PIECE > limits.ROW_CHARACTERS:
            raise limits.too_long(number)
    if parts:
        yield number, "".join(parts)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _as_windows_1252(piece: str, line: int) -> str:
    try:
        if not _NOT_WESTERN.search(piece):
            return piece.encode(errors="surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        pass
    raise Unreadable(f"line {line}: it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as raw:
            return "".join(line for _, line in lines(pieces(raw)))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise UsageError(f"{path}, {error}.") from None
