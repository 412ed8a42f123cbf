"""The grammar of `require` and `best`, as in `text.bits_per_byte < 1.05 * sft.text.bits_per_byte`.

These expressions are parsed, never evaluated as code.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from pipeline.core.errors import UsageError, suggest

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_GATE = re.compile(
    rf"\s*(?P<metric>[\w.@/-]+)\s*(?P<sign>[<>]=?)\s*"
    rf"(?:(?P<number>{_NUMBER})|(?:(?P<factor>{_NUMBER})\s*\*\s*)?(?P<other>[\w.@/-]+))\s*"
)
_CRITERION = re.compile(r"\s*(?:(?P<direction>min|max)\s+)?(?P<metric>[\w.@/-]+)\s*")
_DEFAULT_DIRECTIONS = {
    "min": ("loss", "bits_per_byte", "perplexity", "word_perplexity", "wrong", "calibration_error", "repetition"),
    "max": ("accuracy", "accuracy_norm", "right", "rank_correlation", "score", "reward", "win_rate", "diversity"),
}


@dataclass(frozen=True)
class Gate:
    """A threshold that a stage's metric must pass."""

    text: str
    metric: str
    sign: str
    factor: float
    other: str | None  # The threshold is `factor * other`, or just `factor` if this is None.


def parse_gate(text: str, known: Collection[str], any_metric: bool = False) -> Gate:
    """With `any_metric`, a name without a dot need not be known."""
    if not (match := _GATE.fullmatch(text)):
        raise UsageError(
            f"`{text}` is not a gate. Write one like `rankings.accuracy > 0.6` or "
            "`text.bits_per_byte < 1.05 * sft.text.bits_per_byte`."
        )
    for metric in filter(None, (match["metric"], match["other"])):
        if "." in metric or not any_metric:
            _check_known(metric, known)
    factor = float(match["number"] or match["factor"] or 1)
    return Gate(text.strip(), match["metric"], match["sign"], factor, match["other"])


@dataclass(frozen=True)
class Criterion:
    """The metric that selects the best checkpoint."""

    metric: str
    sign: int  # 1 to maximise, -1 to minimise.


def parse_criterion(text: str, known: Collection[str]) -> Criterion:
    if not (match := _CRITERION.fullmatch(text)):
        raise UsageError(f"`{text}` is not a metric. Write one like `rankings.accuracy` or `min text.bits_per_byte`.")
    _check_known(metric := match["metric"], known)
    base_name = metric.removeprefix("held_out_").removesuffix(".low").removesuffix(".high").rpartition(".")[2]
    base_name = "loss" if metric.startswith("held_out_loss.") else base_name
    base_name = "reward" if metric.startswith("rewards.") else "right" if base_name.startswith("pass@") else base_name
    if not (
        direction := match["direction"]
        or next((key for key, names in _DEFAULT_DIRECTIONS.items() if base_name in names), None)
    ):
        raise UsageError(f"`{metric}` has no default direction. Write `min {metric}` or `max {metric}`.")
    return Criterion(metric, 1 if direction == "max" else -1)


def _check_known(metric: str, known: Collection[str]) -> None:
    if metric not in known:
        raise UsageError(f"neither this stage nor its `evaluate` reports `{metric}`. {suggest(metric, known)}")
