"""A file as a stream of records, each with its place for messages."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import fsspec

from pipeline.data.account import Malformed
from pipeline.data.files import DataFile
from pipeline.errors import UsageError

Located = tuple[str, Any]

# A longer text file becomes several documents, split at the next blank line.
_DOCUMENT_CHARACTERS = 65_536


def read_records(file: DataFile) -> Iterator[Located]:
    """A record that cannot be parsed comes as a Malformed, so that the rest can still be read."""
    try:
        if file.container in ("parquet", "arrow"):
            yield from _table(file)
            return
        with file.path.open("rb") as raw:
            stream = fsspec.compression.compr[file.compression](raw, mode="rb")
            import io

            text = io.TextIOWrapper(stream, encoding="utf-8-sig")
            yield from {"text": _documents, "jsonl": _json_lines, "json": _json}[str(file.container)](text)
    except (OSError, EOFError, ValueError) as error:
        raise UsageError(f"Cannot read {file.path}: {error}") from None


def _documents(text: TextIO) -> Iterator[Located]:
    lines: list[str] = []
    size, first = 0, 1
    for number, line in enumerate(text, 1):
        lines.append(line)
        size += len(line)
        if size >= _DOCUMENT_CHARACTERS * (1 if line.isspace() else 2):
            yield f"line {first}", {"text": "".join(lines)}
            lines, size, first = [], 0, number + 1
    if lines:
        yield f"line {first}", {"text": "".join(lines)}


def _json_lines(text: TextIO) -> Iterator[Located]:
    for number, line in enumerate(text, 1):
        if not line.isspace():
            try:
                yield f"line {number}", json.loads(line)
            except ValueError as error:
                yield f"line {number}", Malformed(f"not JSON ({error})")


def _json(text: TextIO) -> Iterator[Located]:
    value = json.load(text)
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        yield f"row {number}", record


def _table(file: DataFile) -> Iterator[Located]:
    import datasets

    rows = datasets.load_dataset(file.container, data_files=str(file.path), split="train", streaming=True)
    for number, record in enumerate(rows, 1):
        yield f"row {number}", record
