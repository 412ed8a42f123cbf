"""What CSV files and workbooks have in common: finding the header below any title rows, and pairing cells with it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from pipeline.config.sources import is_known_column, normalize_column
from pipeline.core.limits import Unreadable
from pipeline.data.readers.not_data import NotData, is_fence, mark_fences, mark_totals, mark_units
from pipeline.data.stats import Malformed
from pipeline.io.files import DataFile

Cells = Sequence[Any] | Malformed

HEADER_SEARCH_ROWS = 30


class HeaderScore(NamedTuple):
    """How much a row looks like a header. Scores are compared as tuples."""

    known_columns: int
    filled_cells: int  # At most 2, which is enough to tell a header from a title.


def find_header(rows: Sequence[Sequence[Any]], file: DataFile) -> tuple[HeaderScore, int]:
    """Return the score and the index of the likeliest header row."""
    mapped = {normalize_column(column) for column in file.columns.values()}
    filled = [[normalize_column(cell) for cell in row if not _is_blank(cell) and not is_fence(cell)] for row in rows]
    scores = []
    for names in filled:
        known = {name for name in names if is_known_column(name) or name in mapped}
        scores.append(HeaderScore(len(known), min(len(names), 2)))
    best = scores.index(max(scores))
    if scores[best].known_columns == 1 and mapped.isdisjoint(filled[best]):
        # A single known name may be a coincidence. An earlier row with as many cells is then the header, not a title.
        width = max(2, len(filled[best]))
        best = next((index for index in range(best) if len(filled[index]) >= width), best)
    return scores[best], best


def rows_to_records(rows: Iterator[tuple[str, Cells]]) -> Iterator[tuple[str, Any]]:
    """Treat the first row as the header, and turn each later row into a dict, or into why it is none."""
    return mark_totals(mark_units(_pair_with_header(rows)))


def _pair_with_header(rows: Iterator[tuple[str, Cells]]) -> Iterator[tuple[str, Any]]:
    where, first = next(rows, ("", ()))
    if isinstance(first, Malformed):
        raise Unreadable(f"{where}: in the header, {first}")
    header = ["" if _is_blank(cell) else normalize_column(cell) for cell in first]
    duplicates = [name for name in header if is_known_column(name) and header.count(name) > 1]
    if duplicates:
        raise Unreadable(f"{where}: two columns are called `{duplicates[0]}`. Rename one")

    def pair(cells: Sequence[Any]) -> dict[str, Any]:
        return {name: None if _is_blank(cell) else cell for name, cell in zip_longest(header, cells) if name}

    for where, cells in mark_fences(rows, len(header)):
        if isinstance(cells, Malformed):
            yield where, cells
        elif isinstance(cells, NotData):
            yield where, NotData(str(cells), pair(cells.record))
        elif not all(map(_is_blank, cells[len(header) :])):
            problem = f"{len(cells)} cells under {len(header)} columns. Check for a stray delimiter or quote"
            yield where, Malformed(problem)
        elif not all(map(_is_blank, cells)) and list(cells) != list(first):  # Concatenated files repeat the header.
            yield where, pair(cells)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
