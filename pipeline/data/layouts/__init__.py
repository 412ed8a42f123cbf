"""Parses records into typed rows. Each record's format is detected from its columns."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pipeline.config.sources import Layout
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.core.limits import Unreadable
from pipeline.data.layouts import chat, ranked
from pipeline.data.layouts.fields import Fields
from pipeline.data.layouts.ranked import Sheet, from_arena, is_sheet_row
from pipeline.data.readers import read_records
from pipeline.data.stats import DataStats, Dropped, Malformed, Outcome

_PARSERS: dict[Layout, Callable[[Fields, chat.OnRepair], Iterator[Any]]] = {
    "text": chat.document,
    "chat": chat.conversation,
    "ranked": ranked.ranking,
    "prompts": chat.prompt,
    "answers": chat.question,
    "choices": chat.multiple_choice,
}


def read_rows(files: Iterable[DataFile], layout: Layout, stats: DataStats) -> Iterator[Any]:
    """Yield the usable rows, and count every row, usable or not, in `stats`."""
    for file in files:
        for outcome in read_outcomes(file, layout):
            stats.count(outcome)
            if outcome.kept:
                yield outcome.result


def read_outcomes(file: DataFile, layout: Layout) -> Iterator[Outcome]:
    """Yield the outcome of each row. A sheet's rankings come last, as their records may be anywhere in the file."""
    notices: list[str] = []
    for outcome in _parse_records(read_records(file, layout == "prompts", notices.append), file, layout):
        yield outcome._replace(notices=tuple(notices)) if notices else outcome
        notices.clear()


def _parse_records(records: Iterator[tuple[str, Any]], file: DataFile, layout: Layout) -> Iterator[Outcome]:
    sheet, seen_prompts = Sheet(), set()
    for where, record in records:
        activity.tick()
        repaired: list[str] = []
        try:
            if isinstance(record, Malformed):
                raise record
            fields = from_arena(Fields(record, file.columns))
            if layout == "ranked" and is_sheet_row(fields):
                sheet.add(fields)
                continue
            results = list(_PARSERS[layout](fields, repaired.append))
            if layout == "prompts" and is_sheet_row(fields):
                if (prompt := repr(results)) in seen_prompts:
                    raise Dropped("the sheet repeats a prompt")
                seen_prompts.add(prompt)
        except Malformed as error:
            results = [type(error)(f"{file.name}, {where}: {error}")]
        except Dropped as reason:
            results = [reason]
        except Unreadable as error:
            raise UsageError(f"Cannot read {file.name}, {where}: {error}.") from None
        for index, result in enumerate(results):
            yield Outcome(result, records=int(index == 0), repaired=repaired if index == 0 else [])
    for ranking, count in sheet.rankings():
        repaired = []
        yield Outcome(ranked.validate_ranking(ranking, repaired.append), count, repaired)
