"""What a row or a turn says about its own use: whether it is to be trained on, and whether it has more than text."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.config.sources import FIELDS, normalize_column
from pipeline.data.layouts.fields import Fields, as_flag, as_number, is_missing, parse_embedded
from pipeline.data.stats import Dropped, Excluded, Malformed

OnRepair = Callable[[str], None]  # Called with a description of each repair made to a row.

# Each key that says whether a turn is trained on, with the value that says that it is.
_TRAIN_FLAGS = {
    **dict.fromkeys(("train", "training", "trainable", "learn", "compute_loss", "calculate_loss"), True),
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("mask", "masked", "is_masked", "no_loss", "ignore"), False),
}
# These are flags only if they are booleans. A number may be a logged loss, or a class.
_TRAIN_BOOLEANS = ("loss", "label")
_SIDE_WORDS = re.compile(r"(response|answer|reply|output|completion|option|model)_?")


class Weighted(Malformed):
    """A row with a loss weight other than 0 or 1."""


def is_marked_to_train(turn: Mapping[str, Any]) -> bool:
    """Whether the marks of a turn, or of one of its parts, let it be trained on. Raises `Dropped` if unclear."""
    flags = {key: as_flag(turn[key]) for key in _TRAIN_FLAGS.keys() & turn.keys() if _is_filled(turn[key])}
    if "mask" in flags and _as_boolean(turn["mask"]) is None:
        raise Dropped("a reply's `mask` is not true or false, so it may mean either. Call it `loss_mask` or `masked`")
    if None in flags.values():
        raise Dropped("a reply has a loss weight other than 0 or 1")
    if any(_as_boolean(turn.get(key)) is False for key in _TRAIN_BOOLEANS):
        return False
    return all(flag == _TRAIN_FLAGS[key] for key, flag in flags.items())


def check_weight(fields: Fields) -> None:
    """Drop a row whose columns say that all or part of it is not to be trained on."""
    for name in (*FIELDS["weight"], *FIELDS["mask"]):
        value = fields.values.get(name)
        if value is None or not _is_filled(value):
            continue
        advice = f"If it means something else, set `columns: {{{name}: null}}`"
        flag = as_flag(value)
        if isinstance(parse_embedded(value), list):
            raise Dropped(f"its `{name}` is a list, and Baton reads such marks only on the messages. {advice}")
        if name == "mask" and flag is not None and _as_boolean(value) is None:
            raise Dropped(f"its `mask` is not true or false, so it may mean either. {advice}")
        excluding_flag = name in FIELDS["mask"]  # A mask excludes a row if it is true, and a weight if it is false.
        if flag is excluding_flag:
            raise Excluded(f"its `{name}` says not to train on it. {advice}")
        if flag is not None:
            continue
        try:
            weight = as_number(value, name)
        except Malformed:  # Such as "12 kg", which is no loss weight.
            continue
        if weight <= 0:
            raise Excluded(f"its `{name}` says not to train on it. {advice}")
        if weight == 1:
            continue
        raise Weighted(
            f"its `{name}` is {weight:g}, and a row can only weigh 0 or 1. To train on all rows alike, set "
            f"`columns: {{{name}: null}}`. To weight some, put them in a source of their own, and give that a `weight`"
        )


def check_label(fields: Fields) -> None:
    """Drop a row whose reply is labelled as bad, as in KTO datasets."""
    label = fields.values.get("label") if fields.get("chosen") is None else None
    if as_flag(fields.values.get("kto_tag")) is False or _as_boolean(label) is False:
        raise Excluded("the reply is labelled as bad")
    if as_flag(label) is False or str(label) in ("-1", "-1.0"):
        raise Excluded("the reply is labelled as bad. If `label` is a class, ignore it with `columns: {label: null}`")


def check_no_media(fields: Fields) -> None:
    """Drop a row that has an image, a video or a sound in a column, since its text would make no sense without."""
    if has_media(fields.values):
        raise Dropped("it has an image, video or audio. To use its text alone, set `columns: {images: null}`")


def has_media(values: Mapping[str, Any]) -> bool:
    media = (values[name] for name in FIELDS["images"] if name in values)
    return any(_is_filled(value) and _as_boolean(value) is not False for value in media)


def is_unfinished(fields: Fields) -> bool:
    """Whether a row says that its reply was cut short."""
    return as_flag(fields.values.get("finished")) is False or fields.values.get("finish_reason") == "length"


def winner_label(verdict: str) -> str:
    """Reduce a verdict such as `Model B` or `2.0` to `b` or `2`."""
    return re.sub(r"\.0$", "", _SIDE_WORDS.sub("", normalize_column(verdict)))


def winning_side(fields: Fields) -> str:
    """The field of a row of two conversations that is to be imitated."""
    label = winner_label(str(fields.get("winner")))
    return "response_b" if label in ("b", "2", "right", "second") else "response_a"


def _as_boolean(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower())


def _is_filled(value: Any) -> bool:
    """Tables store a missing value as null, as NaN, as text, or as a list or object of those."""
    value = parse_embedded(value)
    if isinstance(value, list | dict):
        return any(map(_is_filled, value.values() if isinstance(value, dict) else value))
    return not is_missing(value) and value not in ("", b"", "null", "None")
