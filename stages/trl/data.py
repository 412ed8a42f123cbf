"""A `trl` stage's rows. Records in one of TRL's forms pass as they are, and Baton's layouts convert any others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.data.layouts import read_outcomes
from pipeline.data.layouts.fields import Fields
from pipeline.data.layouts.marks import OnRepair
from pipeline.data.readers import read_records
from pipeline.data.stats import DataStats, Dropped, Malformed, RowOutcome
from pipeline.io.files import DataFile
from stages.trl.config import TRLConfig
from stages.trl.rows import (
    COMPLETION,
    MESSAGES,
    PAIR,
    UNPAIRED,
    Form,
    NeedsConverting,
    Row,
    checked_row,
    converted_rows,
    is_in_form,
    unpaired_row,
)

_FORMS: dict[str, list[Form]] = {
    "chat": [("input_ids",), MESSAGES, COMPLETION, ("text",)],
    "ranked": [PAIR, ("chosen", "rejected")],
    "prompts": [("prompt",)],
}
_PLAIN_TEXT = (
    "The rows are plain text, to which TRL applies no chat template. "
    "To make them conversations, give the source `columns: {prompt: prompt}`."
)


@dataclass
class FileRows:
    """One file's rows, as the trainer gets them."""

    file: DataFile
    form: Form
    rows: list[Row]
    stats: DataStats

    @classmethod
    def of(cls, file: DataFile, form: Form, outcomes: Iterator[tuple[RowOutcome, list[Row]]]) -> Self:
        read = cls(file, form, [], DataStats())
        for outcome, rows in outcomes:
            read.stats.count(outcome)
            read.rows += rows
        return read

    @property
    def has_plain_text(self) -> bool:
        return any(map(is_plain_text, self.rows))


def read_dataset(config: TRLConfig, files: Sequence[DataFile]) -> tuple[list[Row], DataStats]:
    parts = [_read_file(config, file) for file in files]
    if len({(part.form, is_plain_text(row)) for part in parts for row in part.rows}) > 1:
        parts = _in_one_form(config, parts)
    stats = DataStats()
    for part in parts:
        stats.add(part.stats)
    stats.check(config.max_bad_rows)
    rows = [row for part in parts for row in part.rows]
    text_field = config.args.get("dataset_text_field")
    if text_field and text_field not in rows[0]:
        raise UsageError(f"`args.dataset_text_field` would have no effect, as the rows have no `{text_field}`.")
    if is_plain_text(rows[0]) and "text" not in rows[0]:
        stats.notices.append(_PLAIN_TEXT)
    if config.rows == "prompts" and any(_has_own_template_columns(config, row) for row in rows):
        stats.notices.append(
            f"Warning: {config.trainer_name} renders prompts without the rows' own `tools` and `chat_template_kwargs`."
        )
    return rows, stats


def is_plain_text(row: Row) -> bool:
    return isinstance(row.get("prompt", row.get("chosen", row.get("text"))), str)


def _read_file(config: TRLConfig, file: DataFile) -> FileRows:
    """A file's first readable record decides how all of them are read."""
    first = _first_record(file)
    forms = _FORMS[config.rows]
    if config.trainer_name == "KTOTrainer":
        forms = [UNPAIRED, *forms]
    if "dataset_text_field" in config.args:
        forms = [*forms, (str(config.args["dataset_text_field"]),)]
    columns = first.keys() if isinstance(first, dict) and not (file.columns or file.reward_columns) else set()
    form = next((form for form in forms if columns >= set(form)), None)
    if not form or not is_in_form(first, form):
        return _convert(config, file)
    try:
        return FileRows.of(file, form, _each_record(file, partial(checked_row, config, form)))
    except NeedsConverting as reason:
        return _convert(config, file, because=str(reason))


def _first_record(file: DataFile) -> Any:
    return next((record for _, record in read_records(file) if not isinstance(record, Malformed | Dropped)), None)


def _convert(config: TRLConfig, file: DataFile, because: str | None = None) -> FileRows:
    """Read the file as any other stage would."""
    if config.trainer_name == "KTOTrainer" and _is_labelled(_first_record(file), file):
        part = FileRows.of(file, UNPAIRED, _each_record(file, partial(unpaired_row, file)))
    else:
        outcomes = read_outcomes(file, config.rows, config.row_options())
        part = FileRows.of(file, _converted_form(config), (converted_rows(config, outcome) for outcome in outcomes))
    if because:
        loss = " Only its replies are trained on." if config.trainer_name == "SFTTrainer" else ""
        part.stats.notices.append(f"{file.name} {because}, so it is read as in any other stage.{loss}")
    return part


def _converted_form(config: TRLConfig) -> Form:
    if config.rows == "chat":
        return COMPLETION if config.trainer_name == "SFTTrainer" else MESSAGES
    return _FORMS[config.rows][0]


def _in_one_form(config: TRLConfig, parts: Sequence[FileRows]) -> list[FileRows]:
    """TRL takes the form of all its rows from the first."""
    uniform = []
    for part in parts:
        if part.form not in (MESSAGES, COMPLETION) and config.rows == "chat":
            raise UsageError(
                f"{part.file.name} has only `{part.form[0]}`, and TRL cannot train on that together with rows of "
                "another form. Give it a stage of its own."
            )
        if part.has_plain_text or part.form not in (_converted_form(config), UNPAIRED):
            part = _convert(config, part.file, because="is in another form than other rows")
        uniform.append(part)
    if any(part.form == UNPAIRED for part in uniform):
        for part in uniform:
            if part.form == PAIR:
                part.rows = [row for pair in part.rows for row in _split_pair(pair)]
    return uniform


def _split_pair(pair: Row) -> list[Row]:
    shared = {name: value for name, value in pair.items() if name not in ("chosen", "rejected")}
    return [shared | {"completion": pair[side], "label": side == "chosen"} for side in ("chosen", "rejected")]


def _has_own_template_columns(config: TRLConfig, row: Row) -> bool:
    stage_kwargs = dict(config.chat_template_kwargs)
    stage_tools = stage_kwargs.pop("tools", None)
    row_kwargs = row.get("chat_template_kwargs") or stage_kwargs
    return row_kwargs != stage_kwargs or bool(row.get("tools") and not stage_tools and not config.tools)


def _each_record(file: DataFile, to_row: Callable[[Any, OnRepair], Row]) -> Iterator[tuple[RowOutcome, list[Row]]]:
    notices: list[str] = []
    for where, record in read_records(file, on_notice=notices.append):
        activity.tick()
        repaired: list[str] = []
        try:
            if isinstance(record, Malformed | Dropped):
                raise record
            result: Any = to_row(record, repaired.append)
        except Malformed as error:
            result = Malformed(f"{file.name}, {where}: {error}")
        except Dropped as reason:
            result = reason
        outcome = RowOutcome(result, 1, repaired, tuple(notices))
        yield outcome, [result] if outcome.kept else []
        notices.clear()


def _is_labelled(record: Any, file: DataFile) -> bool:
    fields = Fields(record, file.columns) if isinstance(record, dict) else Fields({})
    has_completion = fields.has_column("completion") or fields.has_column("messages")
    return has_completion and (fields.has_column("winner") or "kto_tag" in fields.values)
