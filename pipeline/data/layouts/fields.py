"""A record's values by Baton's names for them, whatever types the file gave them."""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import date, time
from typing import Any

from pipeline.config.sources import FIELDS, is_turn, normalize_column
from pipeline.data.stats import Malformed, Unrecognised

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_LITERAL_CHARACTERS = 2**20
# Mapping a column to one of these says how responses are ordered, whatever other columns there are.
_MERITS = {"score", "scores", "rank", "ranks"}
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM_END = re.compile(rf"""({_STRING}|}})(\s+(?=['"{{]))?""")


class Fields:
    def __init__(self, record: Any, columns: dict[str, str] | None = None) -> None:
        if isinstance(record, str):
            record = {"text": record}
        elif isinstance(record, list) and record and is_turn(record[0]):
            record = {"messages": record}
        elif not isinstance(record, dict):
            raise Malformed(f"expected an object with named columns, and found {brief(record)}")
        self.record: dict[str, Any] = record
        self.values = {normalize_column(name): value for name, value in record.items()}
        mapped = {ours: normalize_column(theirs) for ours, theirs in (columns or {}).items()}
        if lacking := [theirs for theirs in mapped.values() if theirs not in self.values]:
            raise Malformed(f"`columns` names `{lacking[0]}`, and the row has {self.listed}")
        # A column that is mapped to one field does not also stand for another.
        taken = {ours: self.values[theirs] for ours, theirs in mapped.items()}
        overruled = {*mapped, *(_MERITS if _MERITS & mapped.keys() else ())}
        hidden = {*mapped.values(), *(name for ours in overruled for name in FIELDS[ours])}
        self.values = {name: value for name, value in self.values.items() if name not in hidden} | taken

    @property
    def listed(self) -> str:
        return ", ".join(f"`{name:.40}`" for name in list(self.values)[:12]) or "no columns"

    def has_column(self, field: str) -> bool:
        return any(name in self.values for name in FIELDS[field])

    def get(self, field: str) -> Any:
        """None where it is absent. Tables give absent values as null or NaN."""
        for name in FIELDS[field]:
            if (value := self.values.get(name)) is not None and value == value:
                return value
        return None

    def texts(self, field: str) -> list[str]:
        """What every column for the field says, unless an earlier one has said it."""
        found: list[str] = []
        for name in FIELDS[field]:
            value = self.values.get(name)
            text = as_text(value, f"the {field}") if value == value else ""
            found += [text] if text.strip() and not any(text in earlier for earlier in found) else []
        return found

    def lacking(self, wanted: str) -> Unrecognised:
        return Unrecognised(f"expected {wanted}, and found {self.listed}. Map other names with `columns`")


def brief(value: Any) -> str:
    return ascii(value if not isinstance(value, str) else value[:60])[:80]


def as_text(value: Any, what: str) -> str:
    """A spreadsheet turns an answer such as 42 into a number."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise Malformed(f"{what} has bytes that are not valid UTF-8") from None
        return value
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if isinstance(value, date | time):
        raise Malformed(f"{what} is stored as a date or time ({value}), so its wording is lost. Format it as text")
    raise Malformed(f"{what} should be text, and is {brief(value)}")


def as_number(value: Any, what: str) -> float:
    if isinstance(value, str):
        text = value.strip().removeprefix("'").replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
        if _THOUSANDS_OR_DECIMAL.fullmatch(text):
            whole, point = text.replace(",", ""), text.replace(",", ".")
            raise Malformed(f"{what} is {text}, which may mean {whole} or {point}. Write one of those")
        if _NUMBER.fullmatch(text):
            value = float(text.replace(",", ".")) / (100 if value.strip().endswith("%") else 1)
    with suppress(TypeError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise Malformed(f"{what} should be a number, and is {'empty' if value is None else brief(value)}")


def unpacked(value: Any) -> Any:
    """A list or an object that was put in a cell as JSON, or as pandas prints it. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        if len(value) < _LITERAL_CHARACTERS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                # NumPy prints no commas between items, and Python would silently join strings.
                return ast.literal_eval(_ITEM_END.sub(lambda item: item[1] + "," * bool(item[2]), value.strip()))
    return value


def as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := unpacked(value), list):
        raise Malformed(f"{what} should be a list, and is {brief(value)}")
    return value
