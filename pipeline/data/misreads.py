"""Finding the rows that the first reader misread. What was trained or evaluated on them is not reused."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pipeline.config.sources import Layout, is_turn, normalize_column
from pipeline.core.errors import Outage, UsageError
from pipeline.data.layouts import check_marks, parse_records, rows_to_check
from pipeline.data.layouts.fields import Fields, as_text, parse_embedded
from pipeline.data.layouts.marks import Weighted, check_label, has_media, is_marked_to_train, winning_side
from pipeline.data.layouts.messages import ROLES, parse_turn
from pipeline.data.readers import read_records
from pipeline.data.readers.not_data import NotData
from pipeline.data.rows import is_trained
from pipeline.data.stats import Dropped, Malformed
from pipeline.io import cache
from pipeline.io.files import DataFile
from pipeline.store.details import StoredStats
from pipeline.store.digests import data_ref
from pipeline.store.migrations import is_from_first_reader
from pipeline.store.records import digest_of

_GUESSED_ENCODING = re.compile(r"Read (.+) as (?!utf)(\S+)\. If that is wrong")
_TURN_FIELDS = ("messages", "history", "prompt", "completion", "chosen", "rejected", "responses", "response_a")
_TRL_COLUMNS = ("messages", "prompt", "chosen")
_HONOURED_MARKS = {"train", "training", "trainable", "weight", "loss_weight", "loss_mask", "masked"}


def reading_fault(stats: StoredStats, files: Sequence[DataFile], layout: Layout, for_trl: bool = False) -> str | None:
    """Say what was misread in these pinned files, by the reader that left these stats of them.

    Rows `for_trl` that were in its own forms were passed on unparsed, so all their marks were ignored.
    """
    if not is_from_first_reader(stats):
        return None
    for notice in stats.notices:
        guess = _GUESSED_ENCODING.match(notice)
        if guess:
            return f"the encoding of {guess[1]} was guessed to be {guess[2]}, and must be named with `encoding`"
    key = [[data_ref(file).digest for file in files], layout, for_trl]
    return unless_cleared(key, lambda: next(_misread_rows(files, layout, for_trl), None))


def unless_cleared(key: object, find_fault: Callable[[], str | None]) -> str | None:
    """Look for a fault, unless this machine has already found none for `key`. So a cached run stays quick."""
    folder = cache.local_folder() / "cleared" / digest_of(key)[:32]
    if folder.exists():
        return None
    fault = find_fault()
    if not fault:
        with suppress(OSError):  # The cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
    return fault


def _misread_rows(files: Sequence[DataFile], layout: Layout, for_trl: bool) -> Iterator[str]:
    for file, limit in rows_to_check(files, layout):
        for where, record in islice(_readable_records(file, layout), limit):
            if isinstance(record, NotData) and _parses(record.record, file, layout):
                yield f"it took {file.name}, {where} for data, though {record}"
            with suppress(Malformed):
                fields = Fields(record, file.columns)
                was_unparsed = for_trl and not file.columns and any(name in fields.record for name in _TRL_COLUMNS)
                ignored = _ignored_part(fields, layout, was_unparsed)
                if ignored:
                    yield f"it ignored {ignored}, as in {file.name}, {where}"


def _parses(record: Any, file: DataFile, layout: Layout) -> bool:
    return any(outcome.kept for outcome in parse_records(iter([("", record)]), file, layout))


def _readable_records(file: DataFile, layout: Layout) -> Iterator[tuple[str, Any]]:
    try:
        yield from read_records(file, by_line=layout == "prompts")
    except Outage:
        raise
    except UsageError:  # It needs a key such as `encoding: utf-16-le`, which does not show that it was misread.
        return


def _ignored_part(fields: Fields, layout: Layout, was_unparsed: bool) -> str | None:
    try:
        check_marks(fields, layout)
        if was_unparsed and layout == "chat":
            check_label(fields)
    except (Dropped, Weighted):
        return "a row's marks or images"
    if layout == "text":
        return None
    turns = [turn for field in _TURN_FIELDS for turn in _turns_in(fields.get(field))]
    if any(map(has_media, turns)):
        return "a turn's images"
    if layout == "chat" and any(_has_ignored_mark(turn, was_unparsed) for turn in turns):
        return "a reply's mask"
    if layout == "chat" and turns and winning_side(fields) == "response_b" and fields.get("response_b"):
        return "which conversation won"
    if _lacked_system_column(fields, turns, was_unparsed):
        return "the `system` column"
    return None


def _turns_in(value: Any) -> Iterator[dict[str, Any]]:
    value = parse_embedded(value)
    if is_turn(value):
        yield {normalize_column(key): item for key, item in value.items()}
    elif isinstance(value, list):
        for item in value:
            yield from _turns_in(item)


def _role(turn: Mapping[str, Any]) -> str | None:
    return ROLES.get(normalize_column(str(turn.get("role") or turn.get("from"))))


def _has_ignored_mark(turn: dict[str, Any], was_unparsed: bool) -> bool:
    if _role(turn) != "assistant":
        return False
    honoured = {key: turn[key] for key in turn.keys() & _HONOURED_MARKS}
    was_trained = False
    with suppress(Dropped):
        was_trained = was_unparsed or (is_marked_to_train(honoured) and turn.get("loss") is not False)
        return was_trained and not is_trained(parse_turn(turn)[0])
    return was_trained


def _lacked_system_column(fields: Fields, turns: list[dict[str, Any]], was_unparsed: bool) -> bool:
    column = as_text(fields.get("system"), "the system prompt").strip()
    if not column:
        return False
    system_turns = [turn for turn in turns if _role(turn) == "system"]
    if not system_turns:
        has_prompt = any(map(fields.has_column, ("prompt", "input", "messages")))
        return was_unparsed or (fields.has_column("chosen") and not has_prompt and not turns)
    with suppress(Dropped):
        return column not in parse_turn(system_turns[0])[0]["content"]
    return False
