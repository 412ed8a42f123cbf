"""JSON Lines, and JSON that is a list, one object, or a list under one key. Neither is ever held whole."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pipeline.config.sources import FIELDS, is_known_column, is_turn, normalize_column
from pipeline.core import limits
from pipeline.core.errors import suggest
from pipeline.core.files import DataFile
from pipeline.core.limits import Unreadable
from pipeline.core.text import lines
from pipeline.data.stats import Malformed

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# Not strict, as people leave real tabs and newlines inside strings, which can mean nothing else.
_DECODER = json.JSONDecoder(strict=False)


def json_records(text: Iterator[str], file: DataFile) -> Iterator[tuple[str, Any]]:
    """People give either form either suffix, so the first line has a say."""
    head = []
    for piece in text:
        head.append(piece)
        if not piece.isspace():
            break
    first, text = (head[-1].strip() if head else ""), chain(head, text)
    if file.container == "jsonl" and first != "{" and not (first.startswith("[") and not _is_a_conversation(first)):
        return _json_lines(text)
    return _Document(text, file).records()


def _is_a_conversation(line: str) -> bool:
    return bool(re.match(r'\[\s*\{\s*"(role|from|content|value)"', line))


def _json_lines(text: Iterator[str]) -> Iterator[tuple[str, Any]]:
    for number, line in lines(text):
        if line := line.strip(" \t\n\ufeff\x1a"):
            try:
                yield f"line {number}", _shallow(_DECODER.decode(line.removesuffix(",")), line, number)
            except RecursionError:
                raise limits.too_deep(number) from None
            except ValueError as error:
                reason = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield f"line {number}", Malformed(f"not JSON ({reason})")


def _shallow(value: Any, source: str, line: int) -> Any:
    if source.count("[") + source.count("{") > limits.NESTING:
        level = [value]
        for _ in range(limits.NESTING + 1):
            nested = (
                each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
            )
            if not (level := list(chain.from_iterable(nested))):
                return value
        raise limits.too_deep(line)
    return value


class _Document:
    """Steps through the outer list or object by hand, and leaves each row to the standard parser.

    Not ijson, which gives no line numbers, refuses the NaN that Python and pandas write, and silently turns a lone
    surrogate into "?". Working around those takes more code than this, and is slower.
    """

    def __init__(self, text: Iterator[str], file: DataFile) -> None:
        self._text, self._file = text, file
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[str, Any]]:
        while opening := self._peek():
            if opening == "[":
                yield from self._rows_or_conversation()
            elif opening == "{":
                yield from self._object()
            else:
                raise self._error("Expecting a list or an object")

    def _rows_or_conversation(self) -> Iterator[tuple[str, Any]]:
        items = self._items()
        if first := next(items, None):
            yield from [(first[0], self._whole(first[1], items))] if is_turn(first[1]) else chain([first], items)

    def _object(self) -> Iterator[tuple[str, Any]]:
        """Either one row, or a wrapper around the list of them."""
        where, wanted = f"line {self._line}", self._file.part
        record: dict[str, Any] = {}
        lists: list[str] = []
        mapped = {normalize_column(column) for column in self._file.columns.values()}
        for _ in self._members("{", "}"):
            key = str(self._value())
            self._take(":")
            if self._peek() != "[" or any(map(is_known_column, record)) or normalize_column(key) in mapped:
                record[key] = self._value()
                continue
            items = self._items()
            first = next(items, None)
            if first is None or not _starts_rows(key, first[1]):
                record[key] = self._whole(first[1], items) if first else []
                continue
            if lists and wanted is None:
                raise Unreadable(f"which has lists under both `{lists[0]}` and `{key}`. Pick one with `split`")
            lists.append(key)
            yield from (item for item in chain([first], items) if wanted in (None, key))
        if wanted is not None and wanted not in lists:
            raise Unreadable(f"which has no list of rows under `{wanted}`. {suggest(wanted, lists)[:-1]}")
        if not lists:
            yield where, record

    def _items(self) -> Iterator[tuple[str, Any]]:
        for number in self._members("[", "]"):
            self._peek()
            yield f"line {self._line}, row {number}", self._value()

    def _whole(self, first: Any, rest: Iterator[tuple[str, Any]]) -> list[Any]:
        values, size, line = [first], 0, self._line
        for _, value in rest:
            values.append(value)
            if (size := size + len(str(value)) + 1) > limits.ROW_CHARACTERS:
                raise limits.too_long(line)
        return values

    def _members(self, opening: str, closing: str) -> Iterator[int]:
        self._take(opening)
        number = 0
        while self._peek() != closing:
            yield (number := number + 1)
            if self._peek() != closing:
                self._take(",")
        self._take(closing)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise limits.too_deep(self._line) from None
            except ValueError as error:
                place, message = getattr(error, "pos", self._at), getattr(error, "msg", str(error))
                cut_short = message.startswith("Unterminated string") or place >= len(self._buffer) - 16
                if not (cut_short and self._more()):
                    raise self._error(message, place) from None
                continue
            # A number at the end of the buffer may have more digits to come.
            if end < len(self._buffer) - 2 or not isinstance(value, int | float) or not self._more():
                value = _shallow(value, self._buffer[self._at : end], self._line)
                self._advance(end)
                return value

    def _more(self) -> bool:
        """Doubles what is at hand, so that parsing a long row again and again stays linear."""
        held = len(self._buffer) - self._at
        if held > limits.ROW_CHARACTERS:
            raise limits.too_long(self._line)
        added, size = [], 0
        while size < min(max(held, 2**16), limits.ROW_CHARACTERS + 1 - held) and (piece := next(self._text, "")):
            added.append(piece)
            size += len(piece)
        if added:
            self._buffer, self._at = self._buffer[self._at :] + "".join(added), 0
        return bool(added)

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._error(f"Expecting `{mark}`")
        self._advance(self._at + 1)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _error(self, message: str, place: int | None = None) -> Unreadable:
        line = self._line + self._buffer.count("\n", self._at, place or self._at)
        return Unreadable(f"line {line}: it is not JSON ({message})")


def _starts_rows(key: str, first: Any) -> bool:
    """Whether a list that begins so is the file's rows, and not the turns or responses of its one row."""
    if isinstance(first, list):
        return bool(first) and is_turn(first[0])
    if not isinstance(first, dict) or is_turn(first):
        return False
    has_prompt = any(normalize_column(column) in FIELDS["prompt"] + FIELDS["messages"] for column in first)
    return has_prompt or not is_known_column(key)
