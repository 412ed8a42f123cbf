"""The difference between two models on one evaluation, with a 95% interval. It imports no numpy."""

import math
from collections.abc import Sequence

from pipeline.store.results import Change, EvalResult

_Z = 1.959964


def changes(before: EvalResult, after: EvalResult) -> dict[str, Change]:
    """Compare every metric that both have. The interval is paired, unless a model had to drop some of the examples."""
    found = {}
    for name, value in after.metrics.items():
        if name in before.metrics and not name.endswith((".low", ".high")):
            change, low, high = value - before.metrics[name], None, None
            if name in before.by_example and name in after.by_example:
                first, second = _influences(*before.by_example[name]), _influences(*after.by_example[name])
                if len(first) == len(second) and before.account.get("dropped") == after.account.get("dropped"):
                    margin = _margin([b - a for a, b in zip(first, second, strict=True)])
                else:
                    margin = math.hypot(_margin(first), _margin(second))
                low, high = (change - margin, change + margin) if math.isfinite(margin) else (None, None)
            found[name] = Change(start=before.metrics[name], change=change, low=low, high=high)
    return found


def _influences(values: Sequence[float], weights: Sequence[float]) -> list[float]:
    """How far each example moves `sum(values) / sum(weights)`, by the delta method."""
    total = math.fsum(weights) or 1
    mean = math.fsum(values) / total
    return [(value - mean * weight) / total for value, weight in zip(values, weights, strict=True)]


def _margin(influences: Sequence[float]) -> float:
    """Half of the interval's width. Student's t is approximated by a series, which needs three examples or more."""
    if (freedom := len(influences) - 1) < 2:
        return math.inf
    t = _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.5895 / freedom**4
    return t * math.sqrt(math.fsum(each**2 for each in influences) * (freedom + 1) / freedom)
