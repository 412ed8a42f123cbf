"""Finding the rows that people put around a table's data: a Markdown fence, units under the header, and totals.

A row of tasks may have any columns, and any text is a prompt, so no later check would notice them.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from pipeline.data.stats import Excluded

Located = tuple[str, Any]  # A location, with its record or the reason why it has none.

_FENCE = re.compile(r"\s*```\w*\s*")
_NUMBER = re.compile(r"[^\w\s]{0,2} ?\d[\d.,' ]*(?:[eE][-+]?\d+)?[^\w\s]?")
_UNIT = re.compile(r"(?!\W*\d).{1,24}")
_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum):?", re.IGNORECASE)
_PLACEHOLDERS = ("", "-", "\N{EN DASH}", "\N{EM DASH}")
_ROWS_BELOW_UNITS = 20


class NotData(Excluded):
    """A row that is no record of its table."""

    def __init__(self, reason: str, record: Any = None) -> None:
        super().__init__(reason)
        self.record = record


def is_fence(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_FENCE.fullmatch(cell))


def mark_fences(rows: Iterator[Located], columns: int = 1) -> Iterator[Located]:
    """Mark each fence among lines or rows of cells, and the remarks below one: rows with too few cells to be data."""
    is_below_fence = False
    for where, row in rows:
        cells = row if isinstance(row, list) else [row]
        if cells and is_fence(cells[0]) and not any(cells[1:]):
            is_below_fence = cells[0].strip() == "```"  # One that names a language opens a block.
            yield where, NotData("it is a Markdown fence", row)
        elif is_below_fence and isinstance(row, list) and any(cells) and len(cells) < columns:
            yield where, NotData("it is a remark below a Markdown fence", row)
        else:
            yield where, row


def mark_units(rows: Iterator[Located]) -> Iterator[Located]:
    """Mark the first row, if it has only short words, and those only above columns of numbers."""
    head = list(islice(rows, 1 + _ROWS_BELOW_UNITS))
    if head and isinstance(head[0][1], dict):
        where, first = head[0]
        below = [_texts(record) for _, record in head[1:] if isinstance(record, dict)]
        if any(below) and _are_units(_texts(first), below):
            head[0] = where, NotData("it gives the columns' units", first)
    return chain(head, rows)


def mark_totals(rows: Iterator[Located]) -> Iterator[Located]:
    """Mark the last record, if it has only numbers after a label such as "Total", and no earlier one is like that."""
    last = next(rows, None)
    if not last:
        return
    is_common = False  # As in a table of operations, of which `sum` is one.
    for row in rows:
        if isinstance(row[1], NotData):
            yield row
        else:
            is_common = is_common or _are_totals(last[1])
            yield last
            last = row
    where, record = last
    if _are_totals(record) and not is_common:
        record = NotData("it gives the columns' totals", record)
    yield where, record


def _are_units(row: dict[str, str], below: Sequence[dict[str, str]]) -> bool:
    """A row that has only dashes passes too."""
    columns = [[other[name] for other in below if name in other] for name in row]
    are_numeric = all(len(column) > 1 and all(map(_NUMBER.fullmatch, column)) for column in columns)
    return are_numeric and all(map(_UNIT.fullmatch, row.values()))


def _are_totals(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    cells = list(_texts(record).values())
    return len(cells) > 1 and bool(_TOTAL.fullmatch(cells[0])) and all(map(_NUMBER.fullmatch, cells[1:]))


def _texts(record: dict[str, Any]) -> dict[str, str]:
    """The text of each cell that says something."""
    texts = {name: str(cell).strip() for name, cell in record.items() if cell is not None}
    return {name: text for name, text in texts.items() if text not in _PLACEHOLDERS}
