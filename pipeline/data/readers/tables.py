"""Readers for tabular files: CSV, TSV and xlsx (tolerating title rows and stray quotes), Parquet and Arrow."""

import csv
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

from pipeline.config.sources import is_known_column, normalize_column
from pipeline.core import limits
from pipeline.core.errors import suggest
from pipeline.core.limits import Unreadable
from pipeline.data.readers.workbook import open_workbook
from pipeline.data.stats import Malformed
from pipeline.io.files import DataFile
from pipeline.io.text import decompressed, lines

Line = tuple[int, str]
Cells = Sequence[Any] | Malformed

_DELIMITERS = ",;\t|"
# Arrow pads an object with nulls for the keys of the others in its column. Under these keys, they would be trained on.
_UNPADDED = ("arguments", "tools", "functions", "tool_calls")
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_ROWS = 30
_HEADER_CHARACTERS = 1000  # Enough of a cell to tell whether it names a column.
_ARROW_BATCH = 256
# xlsx's escape for a character that XML cannot hold. openpyxl does not decode it.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")


class Dialect(NamedTuple):
    """How a CSV file is written."""

    delimiter: str
    is_spaced: bool  # Whether a space follows each delimiter.
    from_header: Iterator[Line]


def csv_records(text: Iterator[str], file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record)."""
    dialect = find_dialect(lines(text), file)
    rows = _split_cells(dialect.from_header, dialect.delimiter, dialect.is_spaced)
    return _rows_to_records((f"line {number}", cells) for number, cells in rows)


def find_dialect(numbered: Iterator[Line], file: DataFile) -> Dialect:
    """Detect the delimiter and the header row from the first lines."""
    csv.field_size_limit(limits.ROW_CHARACTERS + 1)
    head = list(islice(numbered, _HEADER_SEARCH_ROWS))
    if not head:
        return Dialect(_NO_DELIMITER, False, numbered)
    candidates = []
    for delimiter in _DELIMITERS:
        top = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)) for _, line in head]
        header_score, index = _find_header(top, file)
        candidates.append((header_score, -index, len(top[index]), delimiter))
    _, index, width, delimiter = max(candidates, key=lambda candidate: candidate[:3])
    is_spaced = f"{delimiter} " in head[-index][1]
    # A one-column file is not split, because a program that delimits with semicolons leaves commas unquoted.
    return Dialect(delimiter if width > 1 else _NO_DELIMITER, is_spaced, chain(head[-index:], numbered))


def _find_header(rows: Sequence[Sequence[Any]], file: DataFile) -> tuple[tuple[int, int], int]:
    """Return the score and index of the likeliest header row. A score is (known column names, min(filled cells, 2))."""
    mapped = {normalize_column(column) for column in file.columns.values()}
    filled = [[normalize_column(cell) for cell in row if not _is_blank(cell)] for row in rows]
    scores = [
        (len({name for name in row if is_known_column(name) or name in mapped}), min(len(row), 2)) for row in filled
    ]
    best = scores.index(max(scores))
    if scores[best][0] == 1 and not mapped & set(filled[best]):
        # A single known name may be a coincidence. An earlier row with as many cells is then the header, not a title.
        best = next((index for index in range(best) if len(filled[index]) >= max(2, len(filled[best]))), best)
    return scores[best], best


def _split_cells(numbered: Iterator[Line], delimiter: str, spaced: bool) -> Iterator[tuple[int, Cells]]:
    """Split lines into cells. An unclosed quote spoils only its own line, and the lines after it are parsed again."""
    pushed_back: list[Line] = []
    consumed: list[Line] = []

    def source() -> Iterator[str]:
        size = 0
        while line := (pushed_back.pop() if pushed_back else next(numbered, None)):
            size = len(line[1]) + (size if consumed else 0)
            consumed.append(line)
            if size > limits.ROW_CHARACTERS:
                raise limits.too_long(consumed[0][0])
            yield line[1].removesuffix("\x1a")

    reader = None
    while True:
        consumed.clear()
        reader = reader or csv.reader(source(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
        try:
            cells: Cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            pushed_back.extend(reversed(consumed[1:]))
            reader = None
            # Most TSV has no quoting at all, so there a quote is just a character.
            unquoted = delimiter in ("\t", _NO_DELIMITER)
            cells = (
                consumed[0][1].rstrip("\n").split(delimiter)
                if unquoted
                else Malformed(f"a quote is out of place ({error})")
            )
        yield consumed[0][0], cells


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _rows_to_records(rows: Iterator[tuple[str, Cells]]) -> Iterator[tuple[str, Any]]:
    """Treat the first row as the header, and turn each later row into a dict."""
    where, first = next(rows, ("", ()))
    if isinstance(first, Malformed):
        raise Unreadable(f"{where}: in the header, {first}")
    header = ["" if _is_blank(cell) else normalize_column(cell) for cell in first]
    if duplicate := next((name for name in header if name and is_known_column(name) and header.count(name) > 1), None):
        raise Unreadable(f"{where}: two columns are called `{duplicate}`. Rename one")
    for where, cells in rows:
        if isinstance(cells, Malformed):
            yield where, cells
        elif not all(map(_is_blank, cells[len(header) :])):
            yield (
                where,
                Malformed(f"{len(cells)} cells under {len(header)} columns. Check for a stray delimiter or quote"),
            )
        elif not all(map(_is_blank, cells)) and list(cells) != list(first):  # Concatenated files repeat the header.
            pairs = zip(header, chain(cells, [None] * len(header)), strict=False)
            yield where, {name: None if _is_blank(cell) else cell for name, cell in pairs if name}


def xlsx_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) from the workbook's data sheet."""
    try:
        sheet, start = _sheet_with_data(open_workbook(decompressed(raw)), file)
        yield from _rows_to_records(_sheet_rows(sheet, start))
    except (zipfile.BadZipFile, LookupError, SyntaxError, ValueError) as error:
        raise Unreadable(f"which is not a valid .xlsx workbook, or has a password ({error})") from None


def _sheet_rows(sheet: Any, start: int) -> Iterator[tuple[str, Cells]]:
    for number, cells in enumerate(sheet.iter_rows(min_row=start, values_only=True), start):
        if cells.count(None) < len(cells):
            # Many cells can refer to one shared string, so a row may be far longer than its XML.
            if sum(len(cell) for cell in cells if isinstance(cell, str)) > limits.ROW_CHARACTERS:
                raise limits.too_long(number, f"{sheet.title} row")
            yield f"{sheet.title} row {number}", list(map(_clean_cell, cells))


def _sheet_with_data(book: Any, file: DataFile) -> tuple[Any, int]:
    """Return the sheet that holds the data, and the number of its header row."""
    if file.part and file.part not in book.sheetnames:
        raise Unreadable(f"which has no sheet `{file.part}`. {suggest(file.part, book.sheetnames)[:-1]}")
    found = []
    for sheet in (
        [book[file.part]] if file.part else [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    ):
        sheet.reset_dimensions()  # Some programs write wrong dimensions, which would hide rows.
        top = [
            [cell[:_HEADER_CHARACTERS] if isinstance(cell, str) else cell for cell in row]
            for row in sheet.iter_rows(max_row=_HEADER_SEARCH_ROWS, values_only=True)
        ]
        header_score, index = _find_header([*top, ()], file)
        if header_score[1]:
            found.append((header_score, sheet, index + 1))
    if not found:
        raise Unreadable("which is empty")
    best = max(score for score, _, _ in found)
    if best[0] and len(candidates := [sheet.title for score, sheet, _ in found if score[0] >= min(best[0], 2)]) > 1:
        raise Unreadable(f"whose sheets `{candidates[0]}` and `{candidates[1]}` both have data. Pick one with `split`")
    return next((sheet, start) for score, sheet, start in found if score == best)


def _clean_cell(value: Any) -> Any:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    return value


def arrow_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) from a Parquet or Arrow file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    stream = decompressed(raw)
    try:
        if file.container == "parquet":
            batches = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_ARROW_BATCH)
        elif stream.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        parts = (batch.slice(start, _ARROW_BATCH) for batch in batches for start in range(0, len(batch), _ARROW_BATCH))
        number = 0
        for part in parts:
            if part.nbytes > limits.ROW_CHARACTERS:
                for index in range(len(part)):
                    if part.slice(index, 1).nbytes > 4 * limits.ROW_CHARACTERS:
                        raise limits.too_long(number + index + 1, "row")
            special = [column for column in part.schema if _needs_restoring(column.name, column.type)]
            for record in part.to_pylist():
                for column in special:
                    record[column.name] = _restore(record[column.name], column.type, column.name.lower() in _UNPADDED)
                yield f"row {(number := number + 1)}", record
    except MemoryError:  # Arrow's is also an ArrowException, but the file is valid.
        raise
    except (pa.ArrowException, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise Unreadable(f"which is not a valid {file.container} file ({error})") from None


def _needs_restoring(name: str, arrow_type: Any) -> bool:
    return any(word in f"{name.lower()} {arrow_type}" for word in ("arrow.json", *_UNPADDED))


def _restore(value: Any, arrow_type: Any, unpad: bool) -> Any:
    """Undo how Arrow stores objects whose keys differ: as JSON, which `datasets` chooses, or padded with nulls."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restore(item, arrow_type.value_type, unpad) for item in value]
    if isinstance(value, dict) and hasattr(arrow_type, "field"):
        kept = ((key, item) for key, item in value.items() if item is not None or not unpad)
        return {key: _restore(item, arrow_type.field(key).type, unpad or key in _UNPADDED) for key, item in kept}
    return value
