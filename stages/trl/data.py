"""A `trl` stage's rows. Records in one of TRL's forms pass as they are, and Baton's layouts convert any others."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any, Self

from pipeline.config.sources import is_turn, normalize_column
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.data.layouts import chat, check_marks, read_outcomes
from pipeline.data.layouts.fields import Fields, as_flag, brief, parse_embedded
from pipeline.data.layouts.marks import OnRepair, check_label, has_media, is_marked_to_train
from pipeline.data.layouts.messages import parse_template_kwargs
from pipeline.data.readers import read_records
from pipeline.data.rows import ChatRow, Conversation, Message, Prompt, Ranking
from pipeline.data.stats import DataStats, Dropped, Malformed, Outcome
from stages.trl.config import TRLConfig

Row = dict[str, Any]
Form = tuple[str, ...]  # The columns that it needs.

_MESSAGES, _COMPLETION = ("messages",), ("prompt", "completion")
_PAIR, _UNPAIRED = ("prompt", "chosen", "rejected"), ("prompt", "completion", "label")
_FORMS: dict[str, list[Form]] = {
    "chat": [("input_ids",), _MESSAGES, _COMPLETION, ("text",)],
    "ranked": [_PAIR, ("chosen", "rejected")],
    "prompts": [("prompt",)],
}
_IMAGE_COLUMNS = ("image", "images")  # Even if they are empty, TRL takes them for a vision dataset.
_PLAIN_TEXT = (
    "The rows are plain text, to which TRL applies no chat template. "
    "To make them conversations, give the source `columns: {prompt: prompt}`."
)


class _NeedsConverting(Exception):
    """A record says something that TRL would ignore. The message says what the file does."""


@dataclass
class FileRows:
    """One file's rows, as the trainer gets them."""

    file: DataFile
    form: Form
    rows: list[Row]
    stats: DataStats

    @classmethod
    def of(cls, file: DataFile, form: Form, outcomes: Iterator[tuple[Outcome, list[Row]]]) -> Self:
        read = cls(file, form, [], DataStats())
        for outcome, rows in outcomes:
            read.stats.count(outcome)
            read.rows += rows
        return read

    @property
    def has_plain_text(self) -> bool:
        return any(map(is_plain_text, self.rows))


def read_dataset(config: TRLConfig, files: Sequence[DataFile]) -> tuple[list[Row], DataStats]:
    parts = [read_file(config, file) for file in files]
    if len({(part.form, is_plain_text(row)) for part in parts for row in part.rows}) > 1:
        parts = _in_one_form(config, parts)
    stats = DataStats()
    for part in parts:
        stats.add(part.stats)
    stats.check(config.max_bad_rows)
    rows = [row for part in parts for row in part.rows]
    if is_plain_text(rows[0]) and "text" not in rows[0]:
        stats.notices.append(_PLAIN_TEXT)
    if config.rows == "prompts" and any(_has_own_template_columns(config, row) for row in rows):
        stats.notices.append(
            f"Warning: {config.trainer_name} renders prompts without the rows' own `tools` and `chat_template_kwargs`."
        )
    return rows, stats


def is_plain_text(row: Row) -> bool:
    return isinstance(row.get("prompt", row.get("chosen", row.get("text"))), str)


def read_file(config: TRLConfig, file: DataFile) -> FileRows:
    """A file's first readable record decides how all of them are read."""
    first = _first_record(file)
    forms = _FORMS[config.rows]
    if config.trainer_name == "KTOTrainer":
        forms = [_UNPAIRED, *forms]
    if "dataset_text_field" in config.args:
        forms = [*forms, (str(config.args["dataset_text_field"]),)]
    columns = first.keys() if isinstance(first, dict) and not (file.columns or file.reward_columns) else set()
    form = next((form for form in forms if columns >= set(form)), None)
    if not form or not _is_in_form(first, form):
        return _convert(config, file)
    try:
        return FileRows.of(file, form, _each_record(file, partial(_in_form, config, form)))
    except _NeedsConverting as reason:
        return _convert(config, file, because=str(reason))


def _first_record(file: DataFile) -> Any:
    return next((record for _, record in read_records(file) if not isinstance(record, Malformed)), None)


def _convert(config: TRLConfig, file: DataFile, because: str | None = None) -> FileRows:
    """Read the file as any other stage would."""
    if config.trainer_name == "KTOTrainer" and _is_labelled(_first_record(file), file):
        part = FileRows.of(file, _UNPAIRED, _each_record(file, partial(_unpaired, file)))
    else:
        outcomes = read_outcomes(file, config.rows, config.row_options())
        part = FileRows.of(file, _converted_form(config), (_converted(config, outcome) for outcome in outcomes))
    if because:
        loss = " Only its replies are trained on." if config.trainer_name == "SFTTrainer" else ""
        part.stats.notices.append(f"{file.name} {because}, so it is read as in any other stage.{loss}")
    return part


def _converted_form(config: TRLConfig) -> Form:
    if config.rows == "chat":
        return _COMPLETION if config.trainer_name == "SFTTrainer" else _MESSAGES
    return _FORMS[config.rows][0]


def _in_one_form(config: TRLConfig, parts: Sequence[FileRows]) -> list[FileRows]:
    """TRL takes the form of all its rows from the first."""
    alike = []
    for part in parts:
        if part.form not in (_MESSAGES, _COMPLETION) and config.rows == "chat":
            raise UsageError(
                f"{part.file.name} has only `{part.form[0]}`, and TRL cannot train on that together with rows of "
                "another form. Give it a stage of its own."
            )
        if part.has_plain_text or part.form not in (_converted_form(config), _UNPAIRED):
            part = _convert(config, part.file, because="is in another form than other rows")
        alike.append(part)
    if any(part.form == _UNPAIRED for part in alike):
        for part in alike:
            if part.form == _PAIR:
                part.rows = [row for pair in part.rows for row in _split_pair(pair)]
    return alike


def _split_pair(pair: Row) -> list[Row]:
    shared = {name: value for name, value in pair.items() if name not in ("chosen", "rejected")}
    return [shared | {"completion": pair[side], "label": side == "chosen"} for side in ("chosen", "rejected")]


def _has_own_template_columns(config: TRLConfig, row: Row) -> bool:
    stage_kwargs = dict(config.chat_template_kwargs)
    stage_tools = stage_kwargs.pop("tools", None)
    own_kwargs = row.get("chat_template_kwargs") or stage_kwargs
    return own_kwargs != stage_kwargs or bool(row.get("tools") and not stage_tools and not config.tools)


def _each_record(file: DataFile, to_row: Callable[[Any, OnRepair], Row]) -> Iterator[tuple[Outcome, list[Row]]]:
    notices: list[str] = []
    for where, record in read_records(file, on_notice=notices.append):
        activity.tick()
        repaired: list[str] = []
        try:
            if isinstance(record, Malformed):
                raise record
            result: Any = to_row(record, repaired.append)
        except Malformed as error:
            result = Malformed(f"{file.name}, {where}: {error}")
        except Dropped as reason:
            result = reason
        yield (outcome := Outcome(result, 1, repaired, tuple(notices))), [result] * outcome.kept
        notices.clear()


def _is_in_form(record: Row, form: Form) -> bool:
    """Whether its texts are all strings, or all lists of messages as TRL writes them."""
    values: list[Any] = [record.get(name) for name in form if name not in ("label", "input_ids")]
    if all(isinstance(value, str) and not _is_conversation(parse_embedded(value)) for value in values):
        return form != _MESSAGES
    return all(_is_conversation(value) and all("role" in turn for turn in value) for value in values)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _in_form(config: TRLConfig, form: Form, record: Any, on_repair: OnRepair) -> Row:
    if not isinstance(record, dict):
        raise Malformed(f"expected an object with named columns, and found {brief(record)}")
    # A spreadsheet holds an answer such as 42 as a number.
    record = record | {name: str(record[name]) for name in form if type(record.get(name)) is int}
    if not record.keys() >= set(form) or not _is_in_form(record, form):
        raise Malformed(f"expected {', '.join(form)}, as in the file's first row, and found {brief(record)}")
    fields = Fields(record)
    _check_marks(config, fields, form, on_repair)
    parse_template_kwargs(fields)  # To report a malformed value with its line.
    if form == _MESSAGES and "completion" not in record:  # Beside a `prompt`, TRL would look for its completion.
        record.pop("prompt", None)
    row = {name: value for name, value in record.items() if name not in _IMAGE_COLUMNS}
    return row | {"label": _label(row["label"])} if "label" in form else row


def _check_marks(config: TRLConfig, fields: Fields, form: Form, on_repair: OnRepair) -> None:
    """Raise if the record says anything about how it is to be trained on, since TRL reads only its texts."""
    if form == ("input_ids",):  # Its masks are TRL's own.
        return
    if config.rows == "chat" and form not in (_MESSAGES, _COMPLETION):
        check_marks(fields, "text", on_repair)
        return
    check_marks(fields, config.rows, on_repair)
    if any(map(_has_media, _turns_in(fields, form))):
        raise Dropped("a turn has an image or another part that is not text")
    if config.rows == "chat":
        check_label(fields)
        for turn in _turns_in(fields, form[-1:]):
            if not all(map(is_marked_to_train, [turn, *_parts_of(turn)])):
                raise _NeedsConverting("marks turns not to be trained on")
    system = fields.get("system")
    if isinstance(system, str) and system.strip() and not _has_system_prompt(fields.record[form[0]], system):
        raise _NeedsConverting("has a `system` column")


def _turns_in(fields: Fields, columns: Form) -> Iterator[Row]:
    for name in columns:
        if isinstance(fields.record[name], list):
            for turn in fields.record[name]:
                yield {normalize_column(key): value for key, value in turn.items()}


def _parts_of(turn: Row) -> list[Row]:
    content = turn.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def _has_media(turn: Row) -> bool:
    return has_media(turn) or any(re.search("image|video|audio", str(part.get("type"))) for part in _parts_of(turn))


def _has_system_prompt(prompt: str | list[Row], system: str) -> bool:
    return system.strip() in str(prompt if isinstance(prompt, str) else prompt[0].get("content"))


def _label(value: Any) -> bool:
    """In a CSV file `False` is text, which TRL would take to be true."""
    if (flag := as_flag(value)) is None:
        raise Malformed(f"the label should be true or false, and is {brief(value)}")
    return flag


def _is_labelled(record: Any, file: DataFile) -> bool:
    fields = Fields(record, file.columns) if isinstance(record, dict) else Fields({})
    has_reply = fields.has_column("completion") or fields.has_column("messages")
    return has_reply and (fields.has_column("winner") or "kto_tag" in fields.values)


def _unpaired(file: DataFile, record: Any, on_repair: OnRepair) -> Row:
    fields = Fields(record, file.columns)
    check_marks(fields, "chat", on_repair)
    *prompt, completion = map(_plain, chat.answered(fields, on_repair).messages)
    label = _label(fields.values.get("kto_tag", fields.get("winner")))
    return {"prompt": prompt, "completion": [completion], "label": label}


def _converted(config: TRLConfig, outcome: Outcome) -> tuple[Outcome, list[Row]]:
    row, rows = outcome.result, list[Row]()
    if isinstance(row, Conversation) and config.trainer_name == "SFTTrainer":
        if config.args.get("completion_only_loss") is False and any("train" in turn for turn in row.messages):
            raise UsageError(
                "`args.completion_only_loss: false` would train on the replies that the data marks not to be. Remove it"
            )
        turns = list(map(_plain, row.messages))  # Given `messages`, it would train on the prompts too.
        replies = (n for n, turn in enumerate(row.messages) if turn["role"] == "assistant" and turn.get("train", True))
        rows = [{"prompt": turns[:n], "completion": [turns[n]]} for n in replies if n]
    elif isinstance(row, Conversation):
        if any("train" in turn for turn in row.messages):
            return outcome._replace(result=Dropped("TRL cannot leave a marked reply out of the loss")), []
        rows = [{"messages": row.messages}]
    elif isinstance(row, Prompt):
        rows = [row.columns | {"prompt": list(map(_plain, row.prompt))}]
    elif isinstance(row, Ranking):
        rows = [
            {"prompt": list(map(_plain, row.prompt)), "chosen": [chosen], "rejected": [rejected]}
            for (high, chosen), (low, rejected) in permutations(zip(row.scores, row.replies, strict=True), 2)
            if high > low
        ]
        if config.trainer_name == "KTOTrainer":  # It unpairs them, so a middle reply would be both good and bad.
            best, worst = (row.replies[row.scores.index(pick(row.scores))] for pick in (max, min))
            rows = [each for each in rows if (each["chosen"], each["rejected"]) == ([best], [worst])][:1]
    return outcome, [each | _template_columns(row) for each in rows]


def _template_columns(row: ChatRow) -> Row:
    tools = {"tools": json.dumps(row.tools)} if row.tools else {}
    return tools | ({"chat_template_kwargs": row.chat_template_kwargs} if row.chat_template_kwargs else {})


def _plain(message: Message) -> Row:
    return {key: value for key, value in message.items() if key != "train"}
