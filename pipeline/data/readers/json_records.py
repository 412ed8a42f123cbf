"""Streaming readers for JSON Lines, and for JSON that is a list, one object, or a list under one key.

The standard `json` decoder parses every row. Only the list or object around the rows is scanned here, because the
streaming libraries read ordinary files differently. ijson refuses the NaN that Python and pandas write, silently turns
half an emoji into "?", and either overflows at 2**63 or makes every float a Decimal. json-stream refuses a whole file
for half an emoji in one row. Neither gives line numbers.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pipeline.config.sources import FIELDS, is_known_column, is_turn, normalize_column
from pipeline.core import limits
from pipeline.core.errors import suggest
from pipeline.core.limits import Unreadable
from pipeline.data.stats import Malformed
from pipeline.io.files import DataFile
from pipeline.io.text import lines

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# Not strict, because hand-written files have literal tabs and newlines in strings, and those are unambiguous.
_DECODER = json.JSONDecoder(strict=False)


def json_records(text: Iterator[str], file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record). Files often have the wrong suffix, so the first line also helps to pick the format."""
    head = []
    for chunk in text:
        head.append(chunk)
        if not chunk.isspace():
            break
    first_line = head[-1].strip() if head else ""
    opens_one_value = first_line == "{" or (first_line.startswith("[") and not _is_a_conversation(first_line))
    text = chain(head, text)
    if file.container == "jsonl" and not opens_one_value:
        return _json_lines(text)
    return _StreamingParser(text, file).records()


def _is_a_conversation(line: str) -> bool:
    return bool(re.match(r'\[\s*\{\s*"(role|from|content|value)"', line))


def _json_lines(text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in lines(text):
        line = line.strip(" \t\n\ufeff\x1a")
        if not line:
            continue
        try:
            record = _DECODER.decode(line.removesuffix(","))
            _check_depth(record, line, number)
        except RecursionError:
            raise limits.too_deep(number) from None
        except json.JSONDecodeError as error:
            record = Malformed(f"not JSON ({error.msg}, at column {error.colno})")
        except ValueError as error:  # An integer has too many digits.
            record = Malformed(f"not JSON ({error})")
        yield f"line {number}", record


def _check_depth(value: Any, source: str, line: int) -> None:
    """Raise if a value is nested too deeply. Counting the brackets in its source skips the walk for most rows."""
    if source.count("[") + source.count("{") <= limits.NESTING:
        return
    level = [value]
    for _ in range(limits.NESTING + 1):
        level = [child for item in level for child in _children(item)]
        if not level:
            return
    raise limits.too_deep(line)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


class _StreamingParser:
    """Scans the outer list or object, and hands each row to the `json` decoder."""

    def __init__(self, text: Iterator[str], file: DataFile) -> None:
        self._text = text
        self._file = file
        self._buffer = ""
        self._position = 0  # In the buffer.
        self._line = 1  # Of that position, in the file.

    def records(self) -> Iterator[tuple[str, Any]]:
        while opening := self._peek():
            if opening == "[":
                yield from self._rows_or_conversation()
            elif opening == "{":
                yield from self._object()
            else:
                raise self._error("Expecting a list or an object")

    def _rows_or_conversation(self) -> Iterator[tuple[str, Any]]:
        """Read a top-level list, which holds either rows or the turns of one conversation."""
        if self._file.part is not None:
            raise Unreadable(f"which is one list, and has no split `{self._file.part}`. Remove `split`")
        items = self._items()
        first = next(items, None)
        if first is None:
            return
        where, value = first
        if is_turn(value):
            yield where, self._collect(value, items)
        else:
            yield first
            yield from items

    def _object(self) -> Iterator[tuple[str, Any]]:
        """Read a top-level object, which is either one row or a wrapper around a list of rows."""
        where = f"line {self._line}"
        split = self._file.part
        record: dict[str, Any] = {}
        list_keys: list[str] = []
        mapped = {normalize_column(column) for column in self._file.columns.values()}
        for _ in self._members("{", "}"):
            key = str(self._value())
            self._expect(":")
            if self._peek() != "[" or any(map(is_known_column, record)) or normalize_column(key) in mapped:
                record[key] = self._value()
                continue
            items = self._items()
            first = next(items, None)
            if first is None or not _starts_rows(key, first[1]):
                record[key] = self._collect(first[1], items) if first else []
                continue
            if list_keys and split is None:
                raise Unreadable(f"which has lists under both `{list_keys[0]}` and `{key}`. Pick one with `split`")
            list_keys.append(key)
            for item in chain([first], items):  # Another split's rows must be parsed too, to get past them.
                if split in (None, key):
                    yield item
        if split is not None and split not in list_keys:
            raise Unreadable(f"which has no list of rows under `{split}`. {suggest(split, list_keys)[:-1]}")
        if not list_keys:
            yield where, record

    def _items(self) -> Iterator[tuple[str, Any]]:
        for number in self._members("[", "]"):
            self._peek()
            yield f"line {self._line}, row {number}", self._value()

    def _collect(self, first: Any, rest: Iterator[tuple[str, Any]]) -> list[Any]:
        """Read the rest of a list that belongs to a single row, within the row size limit."""
        values = [first]
        size = 0
        line = self._line
        for _, value in rest:
            values.append(value)
            size += len(str(value)) + 1
            if size > limits.ROW_CHARACTERS:
                raise limits.too_long(line)
        return values

    def _members(self, opening: str, closing: str) -> Iterator[int]:
        """Consume a container's brackets and commas, and yield each member's number for the caller to parse it."""
        self._expect(opening)
        number = 0
        while self._peek() != closing:
            number += 1
            yield number
            if self._peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise limits.too_deep(self._line) from None
            except ValueError as error:
                position = getattr(error, "pos", self._position)
                message = getattr(error, "msg", str(error))
                may_continue = message.startswith("Unterminated string") or position >= len(self._buffer) - 16
                if may_continue and self._fill_buffer():
                    continue
                raise self._error(message, position) from None
            # A number at the end of the buffer may have more digits to come.
            may_continue = isinstance(value, int | float) and end >= len(self._buffer) - 2
            if may_continue and self._fill_buffer():
                continue
            _check_depth(value, self._buffer[self._position : end], self._line)
            self._advance(end)
            return value

    def _fill_buffer(self) -> bool:
        """Read more text, and return whether there was any. Doubling the buffer keeps reparsing a long row linear."""
        buffered = len(self._buffer) - self._position
        if buffered > limits.ROW_CHARACTERS:
            raise limits.too_long(self._line)
        wanted = min(max(buffered, 2**16), limits.ROW_CHARACTERS + 1 - buffered)
        added = []
        for chunk in self._text:
            added.append(chunk)
            wanted -= len(chunk)
            if wanted <= 0:
                break
        if added:
            self._buffer = self._buffer[self._position :] + "".join(added)
            self._position = 0
        return bool(added)

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._position : self._position + 1]

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._error(f"Expecting `{character}`")
        self._advance(self._position + 1)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._position, end)
        self._position = end

    def _error(self, message: str, position: int | None = None) -> Unreadable:
        line = self._line + self._buffer.count("\n", self._position, position or self._position)
        return Unreadable(f"line {line}: it is not JSON ({message})")


def _starts_rows(key: str, first: Any) -> bool:
    """Whether a list with this key and first item holds the file's rows, rather than one row's turns or responses."""
    if isinstance(first, list):
        return bool(first) and is_turn(first[0])
    if not isinstance(first, dict) or is_turn(first):
        return False
    has_prompt = any(normalize_column(column) in FIELDS["prompt"] + FIELDS["messages"] for column in first)
    return has_prompt or not is_known_column(key)
