"""Gates, such as `text.bits_per_byte < 1.05 * sft.text.bits_per_byte`. They are parsed, never evaluated as code."""

import math
import operator
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pipeline.errors import UsageError, suggest

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_GATE = re.compile(
    rf"\s*(?P<metric>[\w.-]+)\s*(?P<sign>[<>]=?)\s*"
    rf"(?:(?P<number>{_NUMBER})|(?:(?P<factor>{_NUMBER})\s*\*\s*)?(?P<other>[\w.-]+))\s*"
)


@dataclass(frozen=True)
class Gate:
    text: str
    metric: str
    sign: str
    factor: float
    other: str | None  # The bound is `factor` times this metric, or else `factor` itself.

    def shortfall(self, metrics: Mapping[str, float]) -> str | None:
        """What fell short, if anything. A figure that is missing or not a number passes no gate."""
        value = metrics.get(self.metric, math.nan)
        bound = self.factor * (metrics.get(self.other, math.nan) if self.other else 1)
        if _COMPARISONS[self.sign](value, bound):
            return None
        return f"`{self.text}` fails: {self.metric} is {value:.4g}, and must be {self.sign} {bound:.4g}"


def parse_gate(text: str, known: Collection[str]) -> Gate:
    if not (match := _GATE.fullmatch(text)):
        raise UsageError(
            f"`{text}` is not a gate. Write one like `rankings.accuracy > 0.6` or "
            "`text.bits_per_byte < 1.05 * sft.text.bits_per_byte`."
        )
    for metric in (match["metric"], match["other"]):
        if metric and metric not in known:
            raise UsageError(f"neither this stage nor its `evaluate` reports `{metric}`. {suggest(metric, known)}")
    factor = float(match["number"] or match["factor"] or 1)
    return Gate(text.strip(), match["metric"], match["sign"], factor, match["other"])
