"""Looks up a record's values by canonical field name, and coerces them to text, numbers or lists."""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import date, time
from typing import Any

from pipeline.config.sources import FIELDS, is_turn, normalize_column
from pipeline.data.stats import Malformed, Unrecognised
from pipeline.io.text import ENCODING_ADVICE

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_MAX_LITERAL_CHARACTERS = 2**20
# Mapping a column to one of these fields decides how responses are ordered, and hides the columns of the others.
_ORDERING_FIELDS = {"score", "scores", "rank", "ranks"}
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM_END = re.compile(rf"""({_STRING}|}})(\s+(?=['"{{]))?""")
_PROMPT_COLUMNS = (*FIELDS["prompt"], *FIELDS["messages"])

Columns = dict[str, str | None]


class Fields:
    """One record, accessed by field. A field matches any of its aliases in `FIELDS`, or the column mapped to it."""

    def __init__(self, record: Any, columns: Columns | None = None, reward_columns: Columns | None = None) -> None:
        if isinstance(record, str):
            record = {"text": record}
        elif isinstance(record, list) and record and is_turn(record[0]):
            record = {"messages": record}
        elif not isinstance(record, dict):
            raise Malformed(f"expected an object with named columns, and found {brief(record)}")
        self.record: dict[str, Any] = record
        self.values = {normalize_column(name): value for name, value in record.items()}
        self._for_rewards = {
            name: column and self.at_path(column)
            for name, column in (reward_columns or {}).items()
            if name not in _PROMPT_COLUMNS
        }
        columns = columns or {}
        mapped = {field: column for field, column in columns.items() if column is not None}
        mapped_values = {field: self.at_path(column) for field, column in mapped.items()}
        # A column that is mapped to one field does not also stand for another.
        hidden = set(map(normalize_column, mapped.values()))
        overridden = set(columns)
        if _ORDERING_FIELDS & mapped.keys():
            overridden |= _ORDERING_FIELDS
        for field in overridden:
            hidden.update(FIELDS[field])
        self.values = {name: value for name, value in self.values.items() if name not in hidden} | mapped_values

    def with_mapped_columns(self) -> dict[str, Any]:
        """The record as rewards see it: a mapped column is also there under the name that `columns` gives it."""
        unmapped = (name for name in self.record if normalize_column(name) not in self._for_rewards)
        return {name: self.record[name] for name in unmapped} | self._for_rewards

    def at_path(self, path: str) -> Any:
        """Return a column's value, or the value at a dotted path such as `response.choices.0.message`."""
        column = normalize_column(path)
        if column in self.values:
            return self.values[column]
        value: Any = self.record
        for key in map(normalize_column, path.split(".")):
            value = parse_embedded(value)
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            if value is None:
                return None
            children = {normalize_column(name): value[name] for name in value} if isinstance(value, dict) else {}
            if key not in children:
                raise Malformed(f"`columns` names `{path:.80}`, and the row has {self.column_names}")
            value = children[key]
        return value

    @property
    def column_names(self) -> str:
        return ", ".join(f"`{name:.40}`" for name in list(self.values)[:12]) or "no columns"

    def has_column(self, field: str) -> bool:
        return any(name in self.values for name in FIELDS[field])

    def get(self, field: str) -> Any:
        """Return the field's value, or None if it is missing."""
        for name in FIELDS[field]:
            value = self.values.get(name)
            if not is_missing(value):
                return value
        return None

    def texts(self, field: str) -> list[str]:
        """Return the non-blank text of each of the field's columns, skipping any that an earlier one contains."""
        texts: list[str] = []
        for name in FIELDS[field]:
            value = self.values.get(name)
            if is_missing(value):
                continue
            text = as_text(value, f"the {field}")
            if text.strip() and not any(text in earlier for earlier in texts):
                texts.append(text)
        return texts

    def missing_columns(self, expected: str) -> Unrecognised:
        """Build the error for a record that lacks the expected columns."""
        return Unrecognised(f"expected {expected}, and found {self.column_names}. Map other names with `columns`")


def is_missing(value: Any) -> bool:
    """Tables store a missing value as null or as NaN, which differs from itself."""
    return value is None or value != value


def brief(value: Any) -> str:
    """Return a short ASCII repr for an error message."""
    return ascii(value if not isinstance(value, str) else value[:60])[:80]


def as_text(value: Any, what: str) -> str:
    """Coerce a value to text. Numbers are accepted, because a spreadsheet stores an answer such as 42 as one."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Malformed(
                    f"{what} has bytes that are not valid in the file's encoding. {ENCODING_ADVICE}"
                ) from None
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if isinstance(value, date | time):
        raise Malformed(f"{what} is stored as a date or time ({value}), so its wording is lost. Format it as text")
    raise Malformed(f"{what} should be text, and is {brief(value)}")


def as_number(value: Any, what: str) -> float:
    """Coerce a value to a finite float. Text may use a decimal comma or a percent sign."""
    if isinstance(value, str):
        text = value.strip().removeprefix("'").replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
        if _THOUSANDS_OR_DECIMAL.fullmatch(text):
            as_thousands = text.replace(",", "")
            as_decimal = text.replace(",", ".")
            raise Malformed(f"{what} is {text}, which may mean {as_thousands} or {as_decimal}. Write one of those")
        if _NUMBER.fullmatch(text):
            value = float(text.replace(",", ".")) / (100 if value.strip().endswith("%") else 1)
    with suppress(TypeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise Malformed(f"{what} should be a number, and is {'empty' if value is None else brief(value)}")


def as_flag(value: Any) -> bool | None:
    """Coerce a value to a boolean, as files write one. Returns None if it is not one."""
    return _FLAGS.get(str(value).strip().lower())


def parse_embedded(value: Any) -> Any:
    """Parse a list or object stored in a cell as JSON or as a Python repr. Any other value is returned unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        if len(value) < _MAX_LITERAL_CHARACTERS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                # NumPy prints no commas between items, and Python would silently join strings.
                with_commas = _ITEM_END.sub(lambda item: item[1] + ("," if item[2] else ""), value.strip())
                return ast.literal_eval(with_commas)
    return value


def as_list(value: Any, what: str) -> list[Any]:
    value = parse_embedded(value)
    if not isinstance(value, list):
        raise Malformed(f"{what} should be a list, and is {brief(value)}")
    return value
