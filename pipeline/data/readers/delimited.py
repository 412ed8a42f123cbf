"""Reads CSV and TSV files, whatever their delimiter, and tolerates title rows and stray quotes."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.core import limits
from pipeline.data.readers.tables import HEADER_SEARCH_ROWS, Cells, find_header, rows_to_records
from pipeline.data.stats import Malformed
from pipeline.io.files import DataFile
from pipeline.io.text import lines

Line = tuple[int, str]  # Its number, and its text.

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class Dialect(NamedTuple):
    """How a CSV file is written."""

    delimiter: str
    is_spaced: bool  # Whether a space follows each delimiter.
    from_header: Iterator[Line]


def csv_records(text: Iterator[str], file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record)."""
    dialect = find_dialect(lines(text), file)
    return rows_to_records((f"line {number}", cells) for number, cells in _split_cells(dialect))


def find_dialect(numbered: Iterator[Line], file: DataFile) -> Dialect:
    """Detect the delimiter and the header row from the first lines."""
    csv.field_size_limit(limits.ROW_CHARACTERS + 1)
    head = list(islice(numbered, HEADER_SEARCH_ROWS))
    if not head:
        return Dialect(_NO_DELIMITER, False, numbered)
    candidates = []
    for delimiter in _DELIMITERS:
        rows = [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)) for _, line in head]
        score, index = find_header(rows, file)
        preference = (score, -index, len(rows[index]))  # The best header, then the earliest, then the widest.
        candidates.append((preference, delimiter, index))
    (_, _, width), delimiter, index = max(candidates, key=lambda candidate: candidate[0])
    is_spaced = f"{delimiter} " in head[index][1]
    if width <= 1:
        # A one-column file is not split, because a program that delimits with semicolons leaves commas unquoted.
        delimiter = _NO_DELIMITER
    return Dialect(delimiter, is_spaced, chain(head[index:], numbered))


def _split_cells(dialect: Dialect) -> Iterator[tuple[int, Cells]]:
    """Split lines into cells. An unclosed quote spoils only its own line, and the lines after it are parsed again."""
    pushed_back: list[Line] = []
    row_lines: list[Line] = []  # Those that the reader has taken for the current row.

    def feed() -> Iterator[str]:
        row_size = 0
        while True:
            line = pushed_back.pop() if pushed_back else next(dialect.from_header, None)
            if line is None:
                return
            if not row_lines:
                row_size = 0
            row_lines.append(line)
            row_size += len(line[1])
            if row_size > limits.ROW_CHARACTERS:
                raise limits.too_long(row_lines[0][0])
            yield line[1].removesuffix("\x1a")

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=dialect.delimiter, strict=True, skipinitialspace=dialect.is_spaced)

    reader = new_reader()
    while True:
        row_lines.clear()
        try:
            cells: Cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            pushed_back.extend(reversed(row_lines[1:]))
            reader = new_reader()
            if dialect.delimiter in ("\t", _NO_DELIMITER):  # Most TSV has no quoting, so a quote is just a character.
                cells = row_lines[0][1].rstrip("\n").split(dialect.delimiter)
            else:
                cells = Malformed(f"a quote is out of place ({error})")
        yield row_lines[0][0], cells
