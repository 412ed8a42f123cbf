"""Reads the data sheet of an xlsx workbook, which openpyxl streams row by row.

python-calamine is avoided because it holds a whole sheet in memory as a dense grid, which one stray cell far from the
data makes huge. It also reads a formula's error as an empty cell, and every integer as a float.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from pipeline.core import limits
from pipeline.core.errors import suggest
from pipeline.core.limits import Unreadable
from pipeline.data.readers.checked_archive import CheckedArchive
from pipeline.data.readers.tables import HEADER_SEARCH_ROWS, Cells, HeaderScore, find_header, rows_to_records
from pipeline.io.files import DataFile
from pipeline.io.text import decompressed

_HEADER_CHARACTERS = 1000  # Enough of a cell to tell whether it names a column.
# xlsx's escape for a character that XML cannot hold. openpyxl does not decode it.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")


class _Table(NamedTuple):
    sheet: Any
    header_row: int  # Counted from 1.
    score: HeaderScore


def xlsx_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record)."""
    try:
        book = _open_workbook(decompressed(raw))
        yield from rows_to_records(_rows(_data_table(book, file)))
    except (zipfile.BadZipFile, LookupError, SyntaxError, ValueError) as error:
        raise Unreadable(f"which is not a valid .xlsx workbook, or has a password ({error})") from None


def _open_workbook(stream: BinaryIO) -> Any:
    """Return a read-only openpyxl workbook, with formulas as their last values."""
    from openpyxl.reader.excel import ExcelReader

    archive = CheckedArchive(stream)
    # This is `load_workbook`, which cannot be given an open archive.
    reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
    reader.archive = archive
    with warnings.catch_warnings(action="ignore"):
        reader.read()
    return reader.wb


def _data_table(book: Any, file: DataFile) -> _Table:
    """Choose the sheet that `split` names, or else the visible sheet with the likeliest header."""
    if not file.part:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    elif file.part in book.sheetnames:
        sheets = [book[file.part]]
    else:
        raise Unreadable(f"which has no sheet `{file.part}`. {suggest(file.part, book.sheetnames)[:-1]}")
    tables = [_find_table(sheet, file) for sheet in sheets]
    tables = [table for table in tables if table.score.filled_cells]
    if not tables:
        raise Unreadable("which is empty")

    best = max(tables, key=lambda table: table.score)
    enough_columns = min(best.score.known_columns, 2)
    titles = [table.sheet.title for table in tables if table.score.known_columns >= enough_columns]
    if enough_columns and len(titles) > 1:
        raise Unreadable(f"whose sheets `{titles[0]}` and `{titles[1]}` both have data. Pick one with `split`")
    return best


def _find_table(sheet: Any, file: DataFile) -> _Table:
    sheet.reset_dimensions()  # Some programs write wrong dimensions, which would hide rows.
    rows = []
    for cells in sheet.iter_rows(max_row=HEADER_SEARCH_ROWS, values_only=True):
        rows.append([cell[:_HEADER_CHARACTERS] if isinstance(cell, str) else cell for cell in cells])
    score, index = find_header(rows or [[]], file)
    return _Table(sheet, index + 1, score)


def _rows(table: _Table) -> Iterator[tuple[str, Cells]]:
    title = table.sheet.title
    for number, cells in enumerate(table.sheet.iter_rows(min_row=table.header_row, values_only=True), table.header_row):
        if cells.count(None) == len(cells):
            continue
        # Many cells can refer to one shared string, so a row may be far longer than its XML.
        if sum(len(cell) for cell in cells if isinstance(cell, str)) > limits.ROW_CHARACTERS:
            raise limits.too_long(number, f"{title} row")
        yield f"{title} row {number}", list(map(_clean_cell, cells))


def _clean_cell(value: Any) -> Any:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    return value
