"""Cached evaluation results, keyed by model and data, so that adding an evaluation retrains nothing."""

from contextlib import suppress
from typing import Any

from pydantic import Field

from pipeline.core.errors import Damaged
from pipeline.core.paths import AnyPath, modified, sorted_glob
from pipeline.store.manifest import Metrics
from pipeline.store.records import Record

BASELINE_SUFFIX = "-baseline"  # Ends the key of a result that was measured only for a later stage to be compared with.


class EvalResult(Record):
    """One evaluation's metrics, with its data stats (`account`) and its completions (`replies`)."""

    metrics: Metrics
    account: dict[str, Any] = Field(default_factory=dict)
    replies: list[str] = Field(default_factory=list)
    # For each metric that is `sum(values) / sum(weights)` over the examples: their values, and their weights.
    by_example: dict[str, tuple[list[float], list[float]]] = Field(default_factory=dict)
    samples: list[dict[str, Any]] = Field(default_factory=list, exclude=True)  # For `eval --output`, and not stored.


class Change(Record):
    """How a metric differs from its value at the `start`. `low` and `high` bound the change's 95% interval."""

    start: float
    change: float
    low: float | None = None
    high: float | None = None


def result_path(store_root: AnyPath, model_digest: str, evaluation_key: str) -> AnyPath:
    return store_root / "results" / model_digest[:32] / f"{evaluation_key}.json"


def stored_result(path: AnyPath) -> EvalResult | None:
    """Read a cached result. A damaged one counts as missing, so it is recomputed."""
    with suppress(Damaged):
        return EvalResult.read(path)
    return None


def stored_metrics(store_root: AnyPath, model_digest: str) -> Metrics:
    """Return all of a model's cached metrics. Where one was measured on several datasets, the latest wins."""
    paths = sorted(sorted_glob(result_path(store_root, model_digest, "any").parent, "*.json"), key=modified)
    paths = [path for path in paths if not path.stem.endswith(BASELINE_SUFFIX)]
    return {key: value for path in paths if (result := stored_result(path)) for key, value in result.metrics.items()}
