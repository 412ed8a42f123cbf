"""Decompressing a stream of bytes and decoding it to text."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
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
_AROUND_NON_ASCII = re.compile("[ -~]{0,40}[^\x00-\x7f][ -~]{0,40}")
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 2**13, 1000


def decompressed(raw: BinaryIO) -> Any:
    """Wrap a stream in a decompressor chosen by its magic bytes, since a server may have already unpacked a `.gz`."""
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)  # type: ignore[type-var]
    head = stream.peek(10)
    for name, magic in _MAGIC.items():
        if magic.match(head):
            from fsspec.compression import compr

            return compr[name](stream, mode="rb")
    return stream


def text_chunks(
    raw: BinaryIO, encoding: str | None = None, on_detected: Callable[[str], None] = lambda _: None
) -> Iterator[str]:
    """Yield the decoded text in chunks, with normalised newlines. A chunk is a line, or part of a long line.

    Without `encoding`, it is detected, and reported to `on_detected` unless it is UTF-8. Invalid bytes remain as lone
    surrogates, for which their row is rejected later.
    """
    stream = decompressed(raw)
    if wide := None if encoding else _wide_encoding(stream.peek(256)[:256]):
        on_detected(encoding := wide)
    text = io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape")
    chunks: Iterator[str] = iter(lambda: text.readline(CHUNK_CHARACTERS), "")
    line = 1
    try:
        for index, chunk in enumerate(chunks if encoding else _transcoded(chunks, on_detected)):
            if "\0" in chunk and (line == 1 or chunk.count("\0") > len(chunk) / 4):
                raise Unreadable(f"line {line}: it has NUL bytes, so it is not a text file, or it is damaged")
            if kept := chunk if index else chunk.removeprefix("\ufeff"):
                yield kept
            line += chunk.endswith("\n")
    except UnicodeError:
        raise Unreadable(f"after line {line}: it is not valid {text.encoding.upper()}. Save it as UTF-8") from None


def _transcoded(chunks: Iterator[str], on_detected: Callable[[str], None]) -> Iterator[str]:
    """Correct chunks that were decoded as UTF-8, if the first lines outside ASCII show another encoding."""
    for first in chunks:
        if not first.isascii():
            break
        yield first
    else:
        return
    ahead = [first, *islice(chunks, _SAMPLE_LINES)]
    sample = "".join(islice((chunk for chunk in ahead if not chunk.isascii()), 100))
    # chardet takes a short or slightly damaged UTF-8 file for a code page, so it sees only what is mostly not UTF-8.
    if len(_VALID_NON_ASCII.findall(sample)) >= len(_INVALID_BYTE.findall(sample)) or "\0" in first:
        yield from chain(ahead, chunks)
        return

    import chardet

    # Detection is slow, and ASCII tells it little, so it sees just the words around the other characters.
    sample = "".join(_AROUND_NON_ASCII.findall(sample))[:_SAMPLE_CHARACTERS]
    detected = chardet.detect(_as_bytes(sample), encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if not detected:
        raise Unreadable("it is not UTF-8, and its encoding is unclear. Save it as UTF-8, or set `encoding`")
    on_detected(detected)
    yield from codecs.iterdecode(map(_as_bytes, chain(ahead, chunks)), detected, "surrogateescape")


def _as_bytes(chunk: str) -> bytes:
    return chunk.encode(errors="surrogateescape")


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


def _wide_encoding(head: bytes) -> str | None:
    """Recognise UTF-16 and UTF-32 by the byte order mark, or UTF-16 without one by its alternating NUL bytes."""
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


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
