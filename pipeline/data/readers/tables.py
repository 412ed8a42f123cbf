"""Rows under a header: CSV, TSV and xlsx as people save them, and Parquet and Arrow."""

import csv
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from pipeline.config.sources import is_known_column, normalize_column
from pipeline.core import limits
from pipeline.core.errors import suggest
from pipeline.core.files import DataFile
from pipeline.core.limits import Unreadable
from pipeline.core.text import decompressed, lines
from pipeline.data.stats import Malformed

Line = tuple[int, str]
Cells = Sequence[Any] | Malformed

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 30
_TYPED_BATCH = 256
# How a workbook spells a character that XML cannot hold. openpyxl leaves these in.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f])_")


def csv_records(text: Iterator[str], file: DataFile) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(limits.ROW_CHARACTERS + 1)
    numbered = lines(text)
    head = list(islice(numbered, _TITLE_ROWS))
    candidates = []
    for delimiter in _DELIMITERS if head else ():
        top = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)) for _, line in head]
        likeness, index = _find_header(top, file)
        candidates.append((likeness, -index, len(top[index]), delimiter))
    if candidates:
        _, index, width, delimiter = max(candidates, key=lambda candidate: candidate[:3])
        # With one column, a program that writes semicolons leaves commas unquoted.
        spaced = f"{delimiter} " in head[-index][1]
        rows = _split(chain(head[-index:], numbered), delimiter if width > 1 else _NO_DELIMITER, spaced)
        yield from _under_header((f"line {number}", cells) for number, cells in rows)


def _find_header(rows: Sequence[Sequence[Any]], file: DataFile) -> tuple[tuple[int, int], int]:
    """How much the likeliest row looks like a header, and which it is. It has the most names, or else two cells."""
    mapped = {normalize_column(column) for column in file.columns.values()}
    filled = [[normalize_column(cell) for cell in row if not _blank(cell)] for row in rows]
    likeness = [
        (len({name for name in row if is_known_column(name) or name in mapped}), min(len(row), 2)) for row in filled
    ]
    best = likeness.index(max(likeness))
    if likeness[best][0] == 1 and not mapped & set(filled[best]):
        # One name may be chance. A row above that is as full is no title.
        best = next((index for index in range(best) if len(filled[index]) >= max(2, len(filled[best]))), best)
    return likeness[best], best


def _split(numbered: Iterator[Line], delimiter: str, spaced: bool) -> Iterator[tuple[int, Cells]]:
    """A quote that is never closed spoils its own line, and does not swallow those after it."""
    again: list[Line] = []
    taken: list[Line] = []

    def source() -> Iterator[str]:
        size = 0
        while line := (again.pop() if again else next(numbered, None)):
            size = len(line[1]) + (size if taken else 0)
            taken.append(line)
            if size > limits.ROW_CHARACTERS:
                raise limits.too_long(taken[0][0])
            yield line[1].removesuffix("\x1a")

    reader = None
    while True:
        taken.clear()
        reader = reader or csv.reader(source(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
        try:
            cells: Cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            again.extend(reversed(taken[1:]))
            reader = None
            # Most TSV has no quoting at all, so there a quote is just a character.
            bare = delimiter in ("\t", _NO_DELIMITER)
            cells = (
                taken[0][1].rstrip("\n").split(delimiter) if bare else Malformed(f"a quote is out of place ({error})")
            )
        yield taken[0][0], cells


def _blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _under_header(rows: Iterator[tuple[str, Cells]]) -> Iterator[tuple[str, Any]]:
    where, first = next(rows)
    if isinstance(first, Malformed):
        raise Unreadable(f"{where}: in the header, {first}")
    header = ["" if _blank(cell) else normalize_column(cell) for cell in first]
    if twice := next((name for name in header if name and is_known_column(name) and header.count(name) > 1), None):
        raise Unreadable(f"{where}: two columns are called `{twice}`. Rename one")
    for where, cells in rows:
        if isinstance(cells, Malformed):
            yield where, cells
        elif not all(map(_blank, cells[len(header) :])):
            yield where, Malformed(f"{len(cells)} cells under {len(header)} columns. Is a delimiter or a quote astray?")
        elif not all(map(_blank, cells)) and list(cells) != list(first):  # Joined files repeat their header.
            pairs = zip(header, chain(cells, [None] * len(header)), strict=False)
            yield where, {name: None if _blank(cell) else cell for name, cell in pairs if name}


def xlsx_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    import openpyxl

    stream = decompressed(raw)
    try:
        texts = [part for part in zipfile.ZipFile(stream).infolist() if "worksheets/" not in part.filename]
        if any(part.file_size > limits.WORKBOOK_TEXT_BYTES for part in texts):
            raise Unreadable(f"whose text unpacks to over {limits.WORKBOOK_TEXT_BYTES:,} bytes. Save it as CSV")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet, start = _sheet_with_data(book, file)
        rows = enumerate(sheet.iter_rows(min_row=start, values_only=True), start)
        yield from _under_header((f"{sheet.title} row {number}", list(map(_cell, cells))) for number, cells in rows)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise Unreadable(f"which is not a sound .xlsx workbook, or has a password ({error})") from None


def _sheet_with_data(book: Any, file: DataFile) -> tuple[Any, int]:
    if file.part and file.part not in book.sheetnames:
        raise Unreadable(f"which has no sheet `{file.part}`. {suggest(file.part, book.sheetnames)[:-1]}")
    found = []
    for sheet in (
        [book[file.part]] if file.part else [each for each in book.worksheets if each.sheet_state == "visible"]
    ):
        sheet.reset_dimensions()  # Some programs write the wrong ones, which would hide rows.
        likeness, index = _find_header([*sheet.iter_rows(max_row=_TITLE_ROWS, values_only=True), ()], file)
        if likeness[1]:
            found.append((likeness, sheet, index + 1))
    if not found:
        raise Unreadable("which is empty")
    best = max(score for score, _, _ in found)
    if best[0] and len(rivals := [sheet.title for score, sheet, _ in found if score[0] >= min(best[0], 2)]) > 1:
        raise Unreadable(f"whose sheets `{rivals[0]}` and `{rivals[1]}` both have data. Pick one with `split`")
    return next((sheet, start) for score, sheet, start in found if score == best)


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    return value


def typed_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stream = decompressed(raw)
    try:
        if file.container == "parquet":
            batches = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_TYPED_BATCH)
        elif stream.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        parts = (batch.slice(start, _TYPED_BATCH) for batch in batches for start in range(0, len(batch), _TYPED_BATCH))
        number = 0
        for part in parts:
            if part.nbytes > limits.ROW_CHARACTERS:
                for index in range(len(part)):
                    if part.slice(index, 1).nbytes > 4 * limits.ROW_CHARACTERS:
                        raise Unreadable(str(limits.too_long(number + index + 1)).replace("line", "row", 1))
            for record in part.to_pylist():
                yield f"row {(number := number + 1)}", record
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise Unreadable(f"which is not a sound {file.container} file ({error})") from None
