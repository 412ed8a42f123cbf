"""Decisions on metrics: whether a stage passes its gates, and which of its steps is best."""

import math
import operator
from collections.abc import Mapping, Sequence

from pipeline.config.gates import START, Criterion, Gate
from pipeline.store.manifest import Metrics
from pipeline.store.results import Change

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def gate_failure(gate: Gate, metrics: Metrics, baseline: Mapping[str, Change] | None = None) -> str | None:
    """Return why the gate fails, or None if it passes. A missing or NaN metric always fails."""
    baseline = baseline or {}
    metrics = {START + name: each.start for name, each in baseline.items()} | metrics
    value = metrics.get(gate.metric, math.nan)
    bound = gate.factor * (metrics.get(gate.other, math.nan) if gate.other else 1)
    passes, change = _COMPARISONS[gate.sign], baseline.get(gate.metric) if gate.within_noise else None
    interval = [end for end in (change.low, change.high) if end is not None] if change else []
    if passes(value, bound) or any(passes(end, 0) for end in interval):
        return None
    noise = f", or within noise of it. The change is {interval[0]:+.3g} to {interval[1]:+.3g}" if interval else ""
    return f"`{gate.text}` fails: {gate.metric} is {value:.4g}, and must be {gate.sign} {bound:.4g}{noise}"


def best_steps(criterion: Criterion, history: Sequence[Metrics]) -> list[int]:
    """Sort the steps from best to worst. Ties go to the later step, and a missing or NaN metric sorts last."""

    def score(metrics: Metrics) -> float:
        value = criterion.sign * metrics.get(criterion.metric, math.nan)
        return -math.inf if math.isnan(value) else value

    return [step for _, step in sorted(((score(metrics), int(metrics["step"])) for metrics in history), reverse=True)]
