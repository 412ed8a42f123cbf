"""Streams a file as records, each with its location (such as "line 3") for error messages.

These readers replace those of `datasets`, which infer one type for a whole column, load a JSON list into memory, and
fail a file for one bad row without naming its line. `datasets` only lists a Hub dataset's files.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.core.limits import Unreadable
from pipeline.data.readers.arrow import arrow_records
from pipeline.data.readers.delimited import csv_records, find_dialect
from pipeline.data.readers.json_records import json_records
from pipeline.data.readers.not_data import mark_fences
from pipeline.data.readers.workbook import xlsx_records
from pipeline.io.files import DataFile
from pipeline.io.text import lines, text_chunks

# A longer text file is split into documents at the next blank line or, failing that, at twice this length.
DOCUMENT_CHARACTERS = 2**16


def read_records(
    file: DataFile, by_line: bool = False, on_notice: Callable[[str], None] = lambda _: None
) -> Iterator[tuple[str, Any]]:
    """Yield (location, record). In place of a record there may be a `Malformed` or a `NotData`, and reading goes on."""
    if file.skipped:
        on_notice(f"Skipped {len(file.skipped):,} of the files, whose format is unknown: {_first_few(file.skipped)}")
    if file.left_out:
        on_notice(
            f"Left out {len(file.left_out):,} of the files, which are not in this split: {_first_few(file.left_out)}. "
            "`split: all` reads them too."
        )
    if file.named_held_out:
        on_notice(
            f"Files that are named as held-out data are read with the others: {_first_few(file.named_held_out)}. "
            "If they are held out, move them, or set `split: train`."
        )
    try:
        with file.open() as raw:
            text = text_chunks(raw, file.encoding)
            match file.container:
                case "text" if by_line:
                    yield from mark_fences(_nonblank_lines(text))
                case "text":
                    yield from _documents(text)
                case "json" | "jsonl":
                    yield from json_records(text, file)
                case "csv":
                    yield from csv_records(text, file)
                case "xlsx":
                    yield from xlsx_records(raw, file)
                case "parquet" | "arrow":
                    yield from arrow_records(raw, file)
    except Unreadable as error:
        raise UsageError(f"Cannot read {file.name}, {error}.") from None
    except MemoryError:
        raise UsageError(f"Cannot read {file.name}: it unpacks to more than fits in memory.") from None
    except UsageError:
        raise
    except Exception as error:
        if not isinstance(error, OSError | EOFError | zlib.error) and type(error).__name__ != "ZstdError":
            raise
        reason = getattr(error, "strerror", None) or f"it is corrupt or truncated ({error})"
        raise UsageError(f"Cannot read {file.name}: {reason}.") from None


def csv_delimiter(file: DataFile) -> str | None:
    """Return the delimiter of a CSV file that `read_records` can read, or None for any other format."""
    if file.container != "csv":
        return None
    with file.open() as raw:
        return find_dialect(lines(text_chunks(raw, file.encoding)), file).delimiter


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", …" if len(names) > 3 else "")


def _nonblank_lines(text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in lines(text):
        if line.strip():
            yield f"line {number}", line.strip()


def _documents(text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    parts: list[str] = []
    size = 0
    first_line = line = 1
    for chunk in text:
        parts.append(chunk)
        size += len(chunk)
        line += chunk.endswith("\n")
        limit = DOCUMENT_CHARACTERS if chunk.isspace() else 2 * DOCUMENT_CHARACTERS
        if size >= limit:
            yield f"line {first_line}", {"text": "".join(parts)}
            parts = []
            size = 0
            first_line = line
    if parts:
        yield f"line {first_line}", {"text": "".join(parts)}
