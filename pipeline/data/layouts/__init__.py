"""Parses records into typed rows. Each record's format is detected from its columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pipeline.config.sources import DEFAULT_ROW_OPTIONS, Layout, RowOptions
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.limits import Unreadable
from pipeline.data.layouts import chat, ranked
from pipeline.data.layouts.best import best_completion, is_from_rank_stage
from pipeline.data.layouts.fields import Fields
from pipeline.data.layouts.marks import OnRepair, check_no_media, check_weight
from pipeline.data.layouts.messages import parse_template_kwargs, parse_tools
from pipeline.data.layouts.sheet import Sheet, is_sheet_row
from pipeline.data.readers import read_records
from pipeline.data.rows import ChatRow, EnvironmentPrompt, Prompt, Ranking
from pipeline.data.stats import DataStats, Dropped, Excluded, Malformed, RowOutcome
from pipeline.io.files import DataFile

_PARSERS: dict[Layout, Callable[[Fields, OnRepair], Iterator[Any]]] = {
    "text": chat.document,
    "chat": chat.conversation,
    "ranked": ranked.ranking,
    "prompts": chat.prompt,
    "answers": chat.question,
    "choices": chat.multiple_choice,
}
_CHECKED_DOCUMENTS = 1000
_CHECKED_FILES = 8


def read_rows(
    files: Iterable[DataFile], layout: Layout, stats: DataStats, options: RowOptions = DEFAULT_ROW_OPTIONS
) -> Iterator[Any]:
    """Yield the usable rows, and count every row, usable or not, in `stats`."""
    for file in files:
        for outcome in read_outcomes(file, layout, options):
            stats.count(outcome)
            if outcome.kept:
                yield outcome.result


def rows_to_check(files: Sequence[DataFile], layout: Layout) -> list[tuple[DataFile, int | None]]:
    """Which files to check, and how many rows of each. A corpus is too large to read twice, so it is sampled."""
    if layout != "text":
        return [(file, None) for file in files]
    return [(file, _CHECKED_DOCUMENTS) for file in files[:: len(files) // _CHECKED_FILES + 1]]


def read_outcomes(file: DataFile, layout: Layout, options: RowOptions = DEFAULT_ROW_OPTIONS) -> Iterator[RowOutcome]:
    """Yield the outcome of each row. A sheet's rankings come last, as their records may be anywhere in the file."""
    notices: list[str] = []
    records = read_records(file, by_line=layout == "prompts", on_notice=notices.append)
    for outcome in parse_records(records, file, layout, options):
        yield outcome._replace(notices=tuple(notices)) if notices else outcome
        notices.clear()


def parse_records(
    records: Iterator[tuple[str, Any]], file: DataFile, layout: Layout, options: RowOptions = DEFAULT_ROW_OPTIONS
) -> Iterator[RowOutcome]:
    sheet = Sheet()
    seen_prompts = set()
    for where, record in records:
        activity.tick()
        repaired: list[str] = []
        try:
            if isinstance(record, Malformed | Dropped):
                raise record
            fields = Fields(record, file.columns, file.reward_columns)
            check_marks(fields, layout)
            fields = ranked.from_arena(fields)
            if layout == "chat" and is_from_rank_stage(fields):
                fields = best_completion(fields, options.min_score)
            if layout == "ranked" and is_sheet_row(fields):
                parse_template_kwargs(fields)  # To report a malformed value with its line.
                sheet.add(fields)
                continue
            promptless = chat.for_environment(fields, layout) if options.has_environment else None
            rows = [promptless] if promptless else _PARSERS[layout](fields, repaired.append)
            results = [_with_options(row, fields, options, repaired.append) for row in rows]
            if layout == "prompts" and is_sheet_row(fields):
                prompt = repr(results)
                if prompt in seen_prompts:
                    raise Excluded("the sheet repeats a prompt")
                seen_prompts.add(prompt)
        except Malformed as error:
            results = [type(error)(f"{file.name}, {where}: {error}")]
        except Dropped as reason:
            results = [reason]
        except Unreadable as error:
            raise UsageError(f"Cannot read {file.name}, {where}: {error}.") from None
        for index, result in enumerate(results):
            yield RowOutcome(result, records=int(index == 0), repaired=repaired if index == 0 else [])
    for ranking, fields, count in sheet.rankings():
        repaired = []
        result = ranking if isinstance(ranking, Dropped) else ranked.validate_ranking(ranking, repaired.append)
        yield RowOutcome(_with_options(result, fields, options, repaired.append), count, repaired)


def check_marks(fields: Fields, layout: Layout) -> None:
    """A prompt's weight is for its reward to use, and a document is whole without its images."""
    if layout in ("text", "chat", "ranked"):
        check_weight(fields)
    if layout != "text":
        check_no_media(fields)


def _with_options(row: Any, fields: Fields, options: RowOptions, on_repair: OnRepair) -> Any:
    """Give a chat row its tools and chat template kwargs, and drop a disputed pair unless such are kept."""
    if not isinstance(row, ChatRow):
        return row
    if isinstance(row, Ranking) and row.dispute:
        if not options.keep_disputed_pairs:
            raise Dropped(row.dispute)
        on_repair(f"kept, though {row.dispute}")
    if isinstance(row, Prompt) and options.has_environment:
        row = EnvironmentPrompt(row.prompt, row.columns)
    kwargs = {**options.chat_template_kwargs, **parse_template_kwargs(fields)}
    default_tools = kwargs.pop("tools", None)
    tools = parse_tools(fields.get("tools")) or parse_tools(default_tools)
    return replace(row, tools=tools, chat_template_kwargs=kwargs) if tools or kwargs else row
