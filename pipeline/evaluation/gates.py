"""Decisions on metrics: whether a stage passes its gates, and which of its steps is best."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.config.evaluation import Evaluation
from pipeline.config.gates import START, Criterion, Gate
from pipeline.core.secrets import redact_url
from pipeline.store.manifest import Metrics
from pipeline.store.results import Change

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def gate_failures(
    gate: Gate, evaluations: Sequence[Evaluation], metrics: Metrics, baseline: Mapping[str, Change]
) -> list[str]:
    """Return each way in which the gate fails. `no worse than` on a pooled metric must hold for every source too."""
    failures = [gate_failure(gate, metrics, baseline)]
    if gate.within_noise:
        for evaluation in evaluations:
            for metric, source in evaluation.by_source(gate.metric).items():
                failure = gate_failure(replace(gate, metric=metric, other=START + metric), metrics, baseline)
                if failure:
                    failures.append(f"{failure}, on {redact_url(source.source)}")
    return [failure for failure in failures if failure]


def gate_failure(gate: Gate, metrics: Metrics, baseline: Mapping[str, Change] | None = None) -> str | None:
    """Return why the gate fails, or None if it passes. A missing or NaN metric always fails."""
    baseline = baseline or {}
    metrics = {START + name: change.start for name, change in baseline.items()} | metrics
    value = metrics.get(gate.metric, math.nan)
    bound = gate.factor
    if gate.other:
        bound *= metrics.get(gate.other, math.nan)
    passes = _COMPARISONS[gate.sign]
    if passes(value, bound):
        return None

    failure = f"`{gate.text}` fails: {gate.metric} is {value:.4g}, and must be {gate.sign} {bound:.4g}"
    change = baseline.get(gate.metric)
    if gate.within_noise and change is None:
        return f"`{gate.text}` fails: {gate.metric} could not be measured on both models"
    if not gate.within_noise or change is None or change.low is None or change.high is None:
        return failure
    if passes(change.low, 0) or passes(change.high, 0):
        return None
    return f"{failure}, or within noise of it. The change is {change.low:+.3g} to {change.high:+.3g}"


def best_steps(criterion: Criterion, history: Sequence[Metrics]) -> list[int]:
    """Sort the steps from best to worst. Ties go to the later step, and a missing or NaN metric sorts last."""

    def score(metrics: Metrics) -> float:
        value = criterion.sign * metrics.get(criterion.metric, math.nan)
        return -math.inf if math.isnan(value) else value

    ranked = sorted(history, key=lambda metrics: (score(metrics), metrics["step"]), reverse=True)
    return [int(metrics["step"]) for metrics in ranked]
