"""The command that compares two versions."""

from typing import Any

from baton.artifacts import artifact_of
from baton.cli.console import echo, log, out, print_json, table
from baton.cli.options import ArtifactArgument, JsonOption, StoreOption
from baton.cli.store import OUTDATED_NOTE, existing_store
from baton.cli.tables import summary_metrics
from baton.formatting import format_change, format_number, mark_outdated, verdict
from jobs.run.compare import Comparison, compare_models
from pipeline.evaluation.comparisons import changes
from pipeline.evaluation.measurements import training_basis, without_evaluations
from pipeline.store import Store
from pipeline.store.inputs import Stored
from pipeline.store.lineage import differences
from pipeline.store.manifest import Manifest
from pipeline.store.names import ArtifactRef
from pipeline.store.results import EvalResult


def diff(a: ArtifactArgument, b: ArtifactArgument, store: StoreOption = None, as_json: JsonOption = False) -> None:
    """Compare two artifacts' settings, inputs and metrics. An evaluation that only one has had is run on the other.

    Example: baton diff demo/ppo:v1 demo/ppo:v2
    """
    opened = existing_store(store)
    first = _open(a, opened)
    second = _open(b, opened)
    settings = _differences(first.snapshot.manifest, second.snapshot.manifest)
    if not as_json:
        echo("\n".join(settings) or "Both have the same settings and inputs.")

    training, unlike = _training_metrics(first.snapshot.manifest, second.snapshot.manifest)
    evaluations, unmeasured = compare_models(first, second, opened, log)
    comparisons = [training, *evaluations]
    metrics = {
        name: [comparison.first.metrics[name], comparison.second.metrics[name]]
        for comparison in comparisons
        for name in summary_metrics(comparison.first.metrics)
        if name in comparison.second.metrics
    }
    outdated_in_either = _outdated(first, opened) + _outdated(second, opened)
    outdated = [name for name in metrics if name in outdated_in_either]
    if as_json:
        print_json(
            {
                "a": first.name,
                "b": second.name,
                "differences": settings,
                "metrics": metrics,
                "outdated_metrics": outdated,
                "evaluations": list(map(_as_json, evaluations)),
                "not_compared": unlike + unmeasured,
            }
        )
        return
    for comparison in comparisons:
        rows = _rows(comparison, outdated)
        if rows:
            echo(f"\nOn {comparison.measured_on}:")
            out.print(table(("metric", first.name, second.name, "change (95% interval)", ""), rows))
    for reason in unlike + unmeasured:
        echo(f"\nNot compared: {reason}", "yellow")
    if outdated:
        log(OUTDATED_NOTE)


def _open(name: str, store: Store) -> Stored:
    exact, snapshot = store.open(ArtifactRef.of(name))
    return Stored(str(exact), snapshot)


def _outdated(model: Stored, store: Store) -> tuple[str, ...]:
    return artifact_of(model.name, model.snapshot, store).outdated_metrics


def _differences(first: Manifest, second: Manifest) -> list[str]:
    lines = differences(first.origin, second.origin, first.details.settings, second.details.settings)
    if not lines and first.step != second.step:
        return [f"step: {first.step} -> {second.step}"]
    return lines


def _training_metrics(first: Manifest, second: Manifest) -> tuple[Comparison, list[str]]:
    """Return the training metrics that mean the same in both, and why the others do not."""
    shared = [name for name in summary_metrics(without_evaluations(first.metrics)) if name in second.metrics]
    like = [name for name in shared if training_basis(name, first) == training_basis(name, second)]
    unlike = [name for name in shared if name not in like]
    reasons = []
    if unlike:
        reasons.append(f"{', '.join(unlike)} in training, since the data, rewards, reference or tokenizer differ.")
    results = [EvalResult(metrics={name: manifest.metrics[name] for name in like}) for manifest in (first, second)]
    return Comparison("the last step of training", *results), reasons


def _as_json(comparison: Comparison) -> dict[str, Any]:
    metrics = {
        name: {"a": change.start, "b": comparison.second.metrics[name], **change.model_dump(exclude={"start"})}
        for name, change in changes(comparison.first, comparison.second).items()
    }
    return {"measured_on": comparison.measured_on, "metrics": metrics}


def _rows(comparison: Comparison, outdated: list[str]) -> list[list[str]]:
    shown = summary_metrics(comparison.second.metrics)
    rows = []
    for name, change in changes(comparison.first, comparison.second).items():
        if name in shown:
            values = [mark_outdated(format_number(value, 4), name in outdated) for value in (change.start, shown[name])]
            rows.append([name, *values, format_change(change), verdict(name, change)])
    return rows
