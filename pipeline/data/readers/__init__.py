"""A file as a stream of records, each with its place for messages.

These stand in for the readers of `datasets`, which guess one type for a whole column, hold a JSON list whole, and fail
a file for one bad row without naming its line. `datasets` finds a Hub dataset's files, and these stream them.
"""

import zlib
from collections.abc import Iterator
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.core.limits import Unreadable
from pipeline.core.text import lines, pieces
from pipeline.data.readers.json_records import json_records
from pipeline.data.readers.tables import csv_records, typed_records, xlsx_records

# A longer text file becomes several documents, split at the next blank line or, failing that, at twice this.
DOCUMENT_CHARACTERS = 2**16


def read_records(file: DataFile, by_line: bool = False) -> Iterator[tuple[str, Any]]:
    """A record that cannot be parsed comes as a Malformed, so that the rest can still be read."""
    try:
        with file.open() as raw:
            match file.container:
                case "text" if by_line:
                    filled = ((number, line.strip()) for number, line in lines(pieces(raw)) if line.strip())
                    yield from ((f"line {number}", line) for number, line in filled)
                case "text":
                    yield from _documents(pieces(raw))
                case "json" | "jsonl":
                    yield from json_records(pieces(raw), file)
                case "csv":
                    yield from csv_records(pieces(raw), file)
                case "xlsx":
                    yield from xlsx_records(raw, file)
                case "parquet" | "arrow":
                    yield from typed_records(raw, file)
    except Unreadable as error:
        raise UsageError(f"Cannot read {file.name}, {error}.") from None
    except UsageError:
        raise
    except Exception as error:
        if not isinstance(error, OSError | EOFError | zlib.error) and type(error).__name__ != "ZstdError":
            raise
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UsageError(f"Cannot read {file.name}: {reason}.") from None


def _documents(text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    parts: list[str] = []
    size, first, line = 0, 1, 1
    for piece in text:
        parts.append(piece)
        size, line = size + len(piece), line + piece.endswith("\n")
        if size >= DOCUMENT_CHARACTERS * (1 if piece.isspace() else 2):
            yield f"line {first}", {"text": "".join(parts)}
            parts, size, first = [], 0, line
    if parts:
        yield f"line {first}", {"text": "".join(parts)}
