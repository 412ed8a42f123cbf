"""Decompressing a stream of bytes and decoding it to text."""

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
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The code points to which `surrogateescape` maps bytes that are not valid UTF-8.
_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_SAVE_AS_UTF8 = "Save it as UTF-8"
ENCODING_ADVICE = f"{_SAVE_AS_UTF8}, or name its encoding in the source, as in `encoding: cp1252`"


def decompressed(raw: BinaryIO) -> Any:
    """Wrap a stream in a decompressor chosen by its magic bytes, since a server may have already unpacked a `.gz`."""
    stream = raw if hasattr(raw, "peek") else io.BufferedReader(raw)  # type: ignore[type-var]
    head = stream.peek(10)
    for name, magic in _MAGIC.items():
        if magic.match(head):
            from fsspec.compression import compr

            return compr[name](stream, mode="rb")
    return stream


def text_chunks(raw: BinaryIO, encoding: str | None = None, advice: str = ENCODING_ADVICE) -> Iterator[str]:
    """Yield the decoded text in chunks, with normalised newlines. A chunk is a line, or part of a long line.

    The encoding is that of a byte order mark, or else `encoding`, or else UTF-8. A file whose first text outside ASCII
    is not UTF-8 is refused. Other invalid bytes remain as lone surrogates, for which their row is rejected later.
    """
    stream = decompressed(raw)
    head = stream.peek(4)
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), encoding)
    text = io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape")
    is_encoding_known = encoding is not None
    line = 1
    try:
        while chunk := text.readline(CHUNK_CHARACTERS):
            if "\0" in chunk and (line == 1 or chunk.count("\0") > len(chunk) / 4):
                raise Unreadable(f"line {line}: it has NUL bytes, so it is not text, or is damaged or UTF-16. {advice}")
            if not is_encoding_known and not chunk.isascii():
                if _INVALID_BYTE.search(chunk):
                    raise Unreadable(f"line {line}: it is not UTF-8. {advice}")
                is_encoding_known = True
            yield chunk
            line += chunk.endswith("\n")
    except UnicodeError:
        raise Unreadable(f"after line {line}: it is not valid {text.encoding.upper()}. {advice}") from None


def lines(chunks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Join chunks into complete lines, and yield each with its line number, counting from 1."""
    number = 1
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if chunk.endswith("\n"):
            yield number, "".join(parts)
            number += 1
            parts = []
        elif len(parts) * CHUNK_CHARACTERS > limits.ROW_CHARACTERS:
            raise limits.too_long(number)
    if parts:
        yield number, "".join(parts)


def read_text(path: Path) -> str:
    """Read a whole text file, such as a recipe or a chat template. It has no rows to reject, so all must be valid."""
    try:
        with path.open("rb") as raw, io.StringIO() as text:
            for chunk in text_chunks(raw, advice=_SAVE_AS_UTF8):
                if _INVALID_BYTE.search(chunk):
                    line = text.getvalue().count("\n") + 1
                    raise Unreadable(f"line {line}: it is not UTF-8. {_SAVE_AS_UTF8}")
                text.write(chunk)
                if text.tell() > limits.RECIPE_CHARACTERS:
                    raise UsageError(f"{path} is over {limits.RECIPE_CHARACTERS:,} characters, too long for a recipe.")
            return text.getvalue()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise UsageError(f"{path}, {error}.") from None
