"""Decisions on metrics: whether a stage passes its gates, and which of its steps is best."""

import math
import operator
from collections.abc import Sequence

from pipeline.config.gates import Criterion, Gate
from pipeline.store.manifest import Metrics

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def gate_failure(gate: Gate, metrics: Metrics) -> str | None:
    """Return why the gate fails, or None if it passes. A missing or NaN metric always fails."""
    value = metrics.get(gate.metric, math.nan)
    bound = gate.factor * (metrics.get(gate.other, math.nan) if gate.other else 1)
    if _COMPARISONS[gate.sign](value, bound):
        return None
    return f"`{gate.text}` fails: {gate.metric} is {value:.4g}, and must be {gate.sign} {bound:.4g}"


def best_steps(criterion: Criterion, history: Sequence[Metrics]) -> list[int]:
    """Sort the steps from best to worst. Ties go to the later step, and a missing or NaN metric sorts last."""

    def score(metrics: Metrics) -> float:
        value = criterion.sign * metrics.get(criterion.metric, math.nan)
        return -math.inf if math.isnan(value) else value

    return [step for _, step in sorted(((score(metrics), int(metrics["step"])) for metrics in history), reverse=True)]
