"""Cached evaluation results, keyed by model and data, so that adding an evaluation retrains nothing."""

from typing import Any

from pydantic import Field

from pipeline.io.paths import AnyPath, modified, sorted_glob
from pipeline.store.details import StoredStats
from pipeline.store.manifest import InputRef, Metrics
from pipeline.store.records import Record, RedactedSettings

BASELINE_SUFFIX = "-baseline"  # Ends the key of a result that was measured only for another model to be compared with.


class Provenance(Record):
    """What a result was measured on, and with what."""

    data: list[InputRef]
    sources: list[RedactedSettings] = Field(default_factory=list)  # As in a recipe. Earlier releases kept none.
    options: RedactedSettings
    inputs: dict[str, InputRef]  # The judge and the other models, by role.
    versions: dict[str, str]  # Of the grader and the libraries that scored it.
    rows: str | None  # A digest of the rows that the data was parsed to.
    readers: str  # A digest of the code that parsed them.


class EvalResult(Record):
    """One evaluation's metrics, with its data stats (`account`) and its completions (`replies`)."""

    metrics: Metrics
    account: StoredStats = Field(default_factory=StoredStats)
    replies: list[str] = Field(default_factory=list)
    # For each metric that is `sum(values) / sum(weights)` over the examples: their values, and their weights.
    by_example: dict[str, tuple[list[float], list[float]]] = Field(default_factory=dict)
    # Early releases kept neither of these.
    precision: str | None = None
    provenance: Provenance | None = None
    on_gpu: bool | None = None  # An automatic precision is fp32 on a CPU, and also on a GPU that has no bf16.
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
    return EvalResult.read_if_intact(path)


def results_by_key(store_root: AnyPath, model_digest: str) -> dict[str, EvalResult]:
    """Return all of a model's cached results, oldest first."""
    paths = sorted(sorted_glob(result_path(store_root, model_digest, "any").parent, "*.json"), key=modified)
    results = {path.stem: stored_result(path) for path in paths if not path.stem.endswith(BASELINE_SUFFIX)}
    return {key: result for key, result in results.items() if result}


def stored_results(store_root: AnyPath, model_digest: str) -> list[EvalResult]:
    return list(results_by_key(store_root, model_digest).values())


def stored_metrics(store_root: AnyPath, model_digest: str) -> Metrics:
    """Return all of a model's cached metrics. Where one was measured on several datasets, the latest wins."""
    return {key: value for result in stored_results(store_root, model_digest) for key, value in result.metrics.items()}
