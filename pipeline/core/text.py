"""Decoding bytes to text, with automatic detection of compression and encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.core import limits
from pipeline.core.errors import UsageError
from pipeline.core.limits import Unreadable

CHUNK_CHARACTERS = 2**16
_MAGIC = {
    "gzip": re.compile(b"\x1f\x8b"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(b"BZh[1-9]1AY&SY"),
}
# UTF-32's little-endian byte order mark starts with UTF-16's, so UTF-32 is checked first.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The code points to which `surrogateescape` maps bytes that are not valid UTF-8.
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_VALID_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text never has so many accented letters in a row. Cyrillic, Greek and Asian code pages always do.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{5}|(?:[\udc81-\udc83][\udc9f-\udcfc]){3}")


def decompressed(raw: BinaryIO) -> Any:
    """Wrap a stream in a decompressor chosen by its magic bytes, since a server may have already unpacked a `.gz`."""
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)  # type: ignore[type-var]
    head = stream.peek(10)
    for name, magic in _MAGIC.items():
        if magic.match(head):
            from fsspec.compression import compr

            return compr[name](stream, mode="rb")
    return stream


def text_chunks(raw: BinaryIO) -> Iterator[str]:
    """Yield the decoded text in chunks, with normalised newlines. A chunk is a line, or part of a long line.

    A line that is not valid UTF-8 is decoded as Windows-1252, unless the file has already proved to be UTF-8. In that
    case the invalid bytes remain as lone surrogates, and their row is rejected later.
    """
    stream = decompressed(raw)
    encoding = _detect_encoding(stream.peek(256)[:256])
    text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict")
    line, is_utf8 = 1, False
    try:
        chunk = text.readline(CHUNK_CHARACTERS).removeprefix("\ufeff")
        while chunk:
            if "\0" in chunk and (line == 1 or chunk.count("\0") > len(chunk) / 4):
                raise Unreadable(f"line {line}: it has NUL bytes, so it is not a text file, or it is damaged")
            if not chunk.isascii():
                invalid = len(_INVALID_BYTE.findall(chunk)) if _INVALID_BYTE.search(chunk) else 0
                is_utf8 = is_utf8 or not invalid or len(_VALID_NON_ASCII.findall(chunk)) >= invalid
                chunk = chunk if is_utf8 else _as_windows_1252(chunk, line)
            yield chunk
            line += chunk.endswith("\n")
            chunk = text.readline(CHUNK_CHARACTERS)
    except UnicodeDecodeError:
        raise Unreadable(f"after line {line}: it is not valid {encoding.upper()}. Save it as UTF-8") from None


def lines(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Join chunks into complete lines, and yield each with its line number, counting from 1."""
    number, parts = 1, []
    for chunk in chunks:
        parts.append(chunk)
        if chunk.endswith("\n"):
            yield number, "".join(parts)
            number, parts = number + 1, []
        elif len(parts) * CHUNK_CHARACTERS > limits.ROW_CHARACTERS:
            raise limits.too_long(number)
    if parts:
        yield number, "".join(parts)


def _detect_encoding(head: bytes) -> str:
    """Detect the encoding by its byte order mark, or UTF-16 without one by its alternating NUL bytes."""
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _as_windows_1252(chunk: str, line: int) -> str:
    try:
        if not _NOT_WESTERN.search(chunk):
            return chunk.encode(errors="surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        pass
    raise Unreadable(f"line {line}: it is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")


def read_text(path: Path) -> str:
    """Read a whole text file, such as a recipe, detecting its compression and encoding."""
    try:
        with path.open("rb") as raw, io.StringIO() as text:
            for chunk in text_chunks(raw):
                text.write(chunk)
                if text.tell() > limits.RECIPE_CHARACTERS:
                    raise UsageError(f"{path} is over {limits.RECIPE_CHARACTERS:,} characters, too long for a recipe.")
            return text.getvalue()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise UsageError(f"{path}, {error}.") from None
