"""Making a TRL trainer's rows of one record: checking one that is in TRL's form, or converting a parsed one."""

import json
import re
from collections.abc import Iterator
from itertools import permutations
from operator import itemgetter
from typing import Any

from pipeline.config.sources import is_turn, normalize_column
from pipeline.core.errors import UsageError
from pipeline.data.layouts import chat, check_marks
from pipeline.data.layouts.fields import Fields, as_flag, brief, parse_embedded
from pipeline.data.layouts.marks import OnRepair, check_label, has_media, is_marked_to_train, is_unfinished
from pipeline.data.layouts.messages import parse_template_kwargs
from pipeline.data.rows import ChatRow, Conversation, Message, Prompt, Ranking, is_trained
from pipeline.data.stats import Dropped, Malformed, RowOutcome
from pipeline.io.files import DataFile
from stages.trl.config import TRLConfig

Row = dict[str, Any]
Form = tuple[str, ...]  # The columns that it needs.

MESSAGES = ("messages",)
COMPLETION = ("prompt", "completion")
PAIR = ("prompt", "chosen", "rejected")
UNPAIRED = ("prompt", "completion", "label")
_IMAGE_COLUMNS = ("image", "images")  # Even if they are empty, TRL takes them for a vision dataset.
_TRUNCATED = "TRL would end a truncated reply with a stop token"
_TRUNCATED_LEFT_OUT = "a truncated reply is left out"


class NeedsConverting(Exception):
    """A record says something that TRL would ignore. The message says what the file does."""


def is_in_form(record: Row, form: Form) -> bool:
    """Whether its texts are all strings, or all lists of messages as TRL writes them."""
    values: list[Any] = [record.get(name) for name in form if name not in ("label", "input_ids")]
    if all(isinstance(value, str) and not _is_conversation(parse_embedded(value)) for value in values):
        return form != MESSAGES
    return all(_is_conversation(value) and all("role" in turn for turn in value) for value in values)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def checked_row(config: TRLConfig, form: Form, record: Any, on_repair: OnRepair) -> Row:
    if not isinstance(record, dict):
        raise Malformed(f"expected an object with named columns, and found {brief(record)}")
    # A spreadsheet holds an answer such as 42 as a number.
    record = record | {name: str(record[name]) for name in form if type(record.get(name)) is int}
    if not record.keys() >= set(form) or not is_in_form(record, form):
        raise Malformed(f"expected {', '.join(form)}, as in the file's first row, and found {brief(record)}")
    fields = Fields(record)
    _check_marks(config, fields, form)
    parse_template_kwargs(fields)  # To report a malformed value with its line.
    if form == MESSAGES and "completion" not in record:  # Beside a `prompt`, TRL would look for its completion.
        record.pop("prompt", None)
    row = {name: value for name, value in record.items() if name not in _IMAGE_COLUMNS}
    return row | {"label": _label(row["label"])} if "label" in form else row


def _check_marks(config: TRLConfig, fields: Fields, form: Form) -> None:
    """Raise if the record says anything about how it is to be trained on, since TRL reads only its texts."""
    if form == ("input_ids",):  # Its masks are TRL's own.
        return
    if config.rows == "chat" and form not in (MESSAGES, COMPLETION):
        check_marks(fields, "text")
        return
    check_marks(fields, config.rows)
    if any(map(_has_media, _turns_in(fields, form))):
        raise Dropped("a turn has an image or another part that is not text")
    if config.rows == "chat":
        check_label(fields)
        for turn in _turns_in(fields, form[-1:]):
            if not all(map(is_marked_to_train, [turn, *_parts_of(turn)])):
                raise NeedsConverting("marks turns not to be trained on")
    is_truncated = is_unfinished(fields) or any(as_flag(turn.get("truncated")) for turn in _turns_in(fields, form))
    if is_truncated and config.rows != "prompts" and config.product != "reward":
        raise Dropped(_TRUNCATED)
    system = fields.get("system")
    if isinstance(system, str) and system.strip() and not _has_system_prompt(fields.record[form[0]], system):
        raise NeedsConverting("has a `system` column")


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
    flag = as_flag(value)
    if flag is None:
        raise Malformed(f"the label should be true or false, and is {brief(value)}")
    return flag


def unpaired_row(file: DataFile, record: Any, on_repair: OnRepair) -> Row:
    fields = Fields(record, file.columns)
    check_marks(fields, "chat")
    messages = chat.answered(fields, on_repair).messages
    if "truncated" in messages[-1]:
        raise Dropped(_TRUNCATED)
    *prompt, completion = map(_plain, messages)
    label = _label(fields.values.get("kto_tag", fields.get("winner")))
    return {"prompt": prompt, "completion": [completion], "label": label}


def converted_rows(config: TRLConfig, outcome: RowOutcome) -> tuple[RowOutcome, list[Row]]:
    row = outcome.result
    repaired = list(outcome.repaired)
    try:
        if isinstance(row, Conversation) and config.trainer_name == "SFTTrainer":
            rows = _completions(config, row, repaired.append)
        elif isinstance(row, Conversation):
            rows = [_whole_conversation(row)]
        elif isinstance(row, Ranking):
            rows = _pairs(config, row, repaired.append)
        elif isinstance(row, Prompt):
            rows = [row.columns | {"prompt": list(map(_plain, row.prompt))}]
        else:
            return outcome, []
    except Dropped as reason:
        return outcome._replace(result=reason), []
    return outcome._replace(repaired=repaired), [converted | _template_columns(row) for converted in rows]


def _completions(config: TRLConfig, conversation: Conversation, on_repair: OnRepair) -> list[Row]:
    """One row for each completion. Given `messages`, SFTTrainer would train on the prompts too."""
    messages = conversation.messages
    if config.args.get("completion_only_loss") is False and any("train" in turn for turn in messages):
        raise UsageError(
            "`args.completion_only_loss: false` would train on the replies that the data marks not to be. Remove it"
        )
    trained = [n for n, turn in enumerate(messages) if n > 0 and turn["role"] == "assistant" and is_trained(turn)]
    finished = [n for n in trained if "truncated" not in messages[n]]
    if not finished:
        raise Dropped(_TRUNCATED)
    if finished != trained:
        on_repair(_TRUNCATED_LEFT_OUT)
    turns = list(map(_plain, messages))
    return [{"prompt": turns[:n], "completion": [turns[n]]} for n in finished]


def _whole_conversation(conversation: Conversation) -> Row:
    if any("train" in turn for turn in conversation.messages):
        raise Dropped("TRL cannot leave a marked reply out of the loss")
    if any("truncated" in turn for turn in conversation.messages):
        raise Dropped(_TRUNCATED)
    return {"messages": conversation.messages}


def _pairs(config: TRLConfig, ranking: Ranking, on_repair: OnRepair) -> list[Row]:
    scored = list(zip(ranking.scores, ranking.replies, strict=True))
    if config.product != "reward":  # A reward model is to score truncated completions too.
        scored = [(score, turn) for score, turn in scored if "truncated" not in turn]
    if len({score for score, _ in scored}) < 2:
        raise Dropped(_TRUNCATED)
    if len(scored) < len(ranking.scores):
        on_repair(_TRUNCATED_LEFT_OUT)
    if config.trainer_name == "KTOTrainer":  # It unpairs them, so a middle completion would be both good and bad.
        scored = [max(scored, key=itemgetter(0)), min(scored, key=itemgetter(0))]
    return [
        {"prompt": list(map(_plain, ranking.prompt)), "chosen": [_plain(chosen)], "rejected": [_plain(rejected)]}
        for (high, chosen), (low, rejected) in permutations(scored, 2)
        if high > low
    ]


def _template_columns(row: ChatRow) -> Row:
    columns: Row = {}
    if row.tools:
        columns["tools"] = json.dumps(row.tools)
    if row.chat_template_kwargs:
        columns["chat_template_kwargs"] = row.chat_template_kwargs
    return columns


def _plain(message: Message) -> Row:
    return {key: value for key, value in message.items() if key not in ("train", "truncated")}
