"""The difference between two models on one evaluation, with a 95% confidence interval. It imports no numpy."""

import math
from collections.abc import Sequence

from pipeline.store.results import Change, EvalResult

Z_95 = 1.959964  # The normal quantile for a 95% interval.


def changes(before: EvalResult, after: EvalResult) -> dict[str, Change]:
    """Compare every metric that both results have."""
    shared = [name for name in after.metrics if name in before.metrics and not name.endswith((".low", ".high"))]
    return {name: _change(name, before, after) for name in shared}


def _change(metric: str, before: EvalResult, after: EvalResult) -> Change:
    start = before.metrics[metric]
    change = after.metrics[metric] - start
    margin = _margin_of_change(metric, before, after)
    if not math.isfinite(margin):
        return Change(start=start, change=change, low=None, high=None)
    return Change(start=start, change=change, low=change - margin, high=change + margin)


def _margin_of_change(metric: str, before: EvalResult, after: EvalResult) -> float:
    """The examples are paired, unless the two models dropped different ones. Infinite without per-example values."""
    if metric not in before.by_example or metric not in after.by_example:
        return math.inf
    first = _influences(*before.by_example[metric])
    second = _influences(*after.by_example[metric])
    is_paired = len(first) == len(second) and before.account.dropped == after.account.dropped
    if is_paired:
        return _margin([b - a for a, b in zip(first, second, strict=True)])
    return math.hypot(_margin(first), _margin(second))


def _influences(values: Sequence[float], weights: Sequence[float]) -> list[float]:
    """How far each example moves `sum(values) / sum(weights)`, by the delta method."""
    total = math.fsum(weights) or 1
    mean = math.fsum(values) / total
    return [(value - mean * weight) / total for value, weight in zip(values, weights, strict=True)]


def _margin(influences: Sequence[float]) -> float:
    """Half of the interval's width. Student's t is approximated by a series, which needs three examples or more."""
    dof = len(influences) - 1
    if dof < 2:
        return math.inf
    t = Z_95 + 2.3723 / dof + 2.8225 / dof**2 + 2.5558 / dof**3 + 1.5895 / dof**4
    return t * math.sqrt(math.fsum(influence**2 for influence in influences) * (dof + 1) / dof)
