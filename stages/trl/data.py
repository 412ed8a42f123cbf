"""A `trl` stage's rows. Records in one of TRL's forms pass as they are, and Baton's layouts convert any others."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from typing import Any

from pipeline.config.sources import is_turn
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.files import DataFile
from pipeline.data.layouts import chat, read_outcomes
from pipeline.data.layouts.fields import Fields, as_flag, brief, parse_embedded
from pipeline.data.readers import read_records
from pipeline.data.rows import ChatRow, Conversation, Message, Prompt, Ranking
from pipeline.data.stats import DataStats, Dropped, Malformed, Outcome
from stages.trl.config import TRLConfig

Row = dict[str, Any]
Form = tuple[str, ...]  # The columns that it needs.

_UNPAIRED = ("prompt", "completion", "label")
_FORMS: dict[str, list[Form]] = {
    "chat": [("input_ids",), ("messages",), ("prompt", "completion"), ("text",)],
    "ranked": [("prompt", "chosen", "rejected"), ("chosen", "rejected")],
    "prompts": [("prompt",)],
}
_PLAIN_TEXT = (
    "The rows are plain text, to which TRL applies no chat template. "
    "To make them conversations, give the source `columns: {prompt: prompt}`."
)


def read_dataset(config: TRLConfig, files: Sequence[DataFile]) -> tuple[list[Row], DataStats]:
    rows, stats = [], DataStats()
    for file in files:
        for outcome, converted in _read_file(config, file):
            stats.count(outcome)
            rows += converted
    stats.check(config.max_bad_rows)
    is_text = set(map(is_plain_text, rows))
    if len(is_text) > 1:
        raise UsageError("Some rows are plain text and some are conversations, and TRL needs them all to be alike.")
    if is_text == {True} and "text" not in rows[0]:
        stats.notices.append(_PLAIN_TEXT)
    return rows, stats


def is_plain_text(row: Row) -> bool:
    return isinstance(row.get("prompt", row.get("chosen", row.get("text"))), str)


def _read_file(config: TRLConfig, file: DataFile) -> Iterator[tuple[Outcome, list[Row]]]:
    """A file's first readable record decides how all of them are read."""
    first: Any = next((record for _, record in read_records(file) if not isinstance(record, Malformed)), None)
    takes_labels = config.trainer_name == "KTOTrainer"
    forms = [_UNPAIRED] * takes_labels + _FORMS[config.rows]
    columns = first.keys() if isinstance(first, dict) and not file.columns else set()
    form = next((form for form in forms if columns >= set(form)), None)
    if form and _is_in_form(first, form):
        return _each_record(file, lambda record: _in_form(record, form))
    if takes_labels and _is_labelled(first, file):
        return _each_record(file, lambda record: _unpaired(Fields(record, file.columns)))
    return (_converted(config, outcome) for outcome in read_outcomes(file, config.rows, config.row_options()))


def _each_record(file: DataFile, to_row: Callable[[Any], Row]) -> Iterator[tuple[Outcome, list[Row]]]:
    notices: list[str] = []
    for where, record in read_records(file, on_notice=notices.append):
        activity.tick()
        try:
            if isinstance(record, Malformed):
                raise record
            result: Any = to_row(record)
        except Malformed as error:
            result = Malformed(f"{file.name}, {where}: {error}")
        except Dropped as reason:
            result = reason
        yield (outcome := Outcome(result, 1, [], tuple(notices))), [result] * outcome.kept
        notices.clear()


def _is_in_form(record: Row, form: Form) -> bool:
    """Whether its texts are all strings, or all lists of messages as TRL writes them."""
    values: list[Any] = [record.get(name) for name in form if name not in ("label", "input_ids")]
    if all(isinstance(value, str) and not _is_conversation(parse_embedded(value)) for value in values):
        return form != ("messages",)
    return all(_is_conversation(value) and all("role" in turn for turn in value) for value in values)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _in_form(record: Any, form: Form) -> Row:
    if not isinstance(record, dict):
        raise Malformed(f"expected an object with named columns, and found {brief(record)}")
    # A spreadsheet holds an answer such as 42 as a number.
    record = record | {name: str(record[name]) for name in form if type(record.get(name)) is int}
    if not record.keys() >= set(form) or not _is_in_form(record, form):
        raise Malformed(f"expected {', '.join(form)}, as in the file's first row, and found {brief(record)}")
    return record | {"label": _label(record["label"])} if "label" in form else record


def _label(value: Any) -> bool:
    """In a CSV file `False` is text, which TRL would take to be true."""
    if (flag := as_flag(value)) is None:
        raise Malformed(f"the label should be true or false, and is {brief(value)}")
    return flag


def _is_labelled(record: Any, file: DataFile) -> bool:
    fields = Fields(record, file.columns) if isinstance(record, dict) else Fields({})
    has_reply = fields.has_column("completion") or fields.has_column("messages")
    return has_reply and (fields.has_column("winner") or "kto_tag" in fields.values)


def _unpaired(fields: Fields) -> Row:
    *prompt, completion = map(_plain, chat.answered(fields, lambda _: None).messages)
    label = _label(fields.values.get("kto_tag", fields.get("winner")))
    return {"prompt": prompt, "completion": [completion], "label": label}


def _converted(config: TRLConfig, outcome: Outcome) -> tuple[Outcome, list[Row]]:
    row, rows = outcome.result, list[Row]()
    if isinstance(row, Conversation) and config.trainer_name == "SFTTrainer":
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
