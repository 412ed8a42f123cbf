"""Comparing two stored models on every evaluation that either has had, measuring on this machine what is missing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from jobs.run.evaluate import load_for_evaluation
from pipeline.config.evaluation import Evaluation
from pipeline.config.evaluation_tasks import EVALUATIONS
from pipeline.config.sources import EvaluationSource
from pipeline.config.values import Problems
from pipeline.core.errors import BatonError, UsageError
from pipeline.evaluation.baselines import Baseline
from pipeline.evaluation.measurements import Measurement, measurements_of
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.planning.evaluation_checks import check_evaluation
from pipeline.store import Store
from pipeline.store.inputs import Input, Stored, find_input
from pipeline.store.manifest import InputRef
from pipeline.store.results import EvalResult

Log = Callable[[str], None]


@dataclass(frozen=True)
class Comparison:
    """Two models' results on the same data, with the same options, judge and reference."""

    measured_on: str
    first: EvalResult
    second: EvalResult


def compare_models(first: Stored, second: Stored, store: Store, log: Log) -> tuple[list[Comparison], list[str]]:
    """Return the comparisons, and why each of the other evaluations could not be compared."""
    of_first = _measurements_by_key(first, store)
    of_second = _measurements_by_key(second, store)
    comparisons = {}
    reasons = []
    for key, measurement in (of_first | of_second).items():
        if key in of_first and key in of_second and of_first[key].result.precision == of_second[key].result.precision:
            comparisons[key] = Comparison(measurement.label, of_first[key].result, of_second[key].result)
            continue
        task = EVALUATIONS[measurement.task]
        if first.product() not in task.fits or second.product() not in task.fits:
            continue
        try:
            pinned = _pin_again(measurement, store)
            results = [_result(model, pinned, store, log) for model in (first, second)]
        except BatonError as error:
            reasons.append(f"{measurement.task} on {measurement.label}: {error}")
        else:
            # The files may have changed since, and both models are then measured on what they hold today.
            comparisons[pinned.key] = Comparison(Measurement(pinned.key, results[0]).label, *results)
    return list(comparisons.values()), reasons


def _measurements_by_key(model: Stored, store: Store) -> dict[str, Measurement]:
    return {measurement.key: measurement for measurement in measurements_of(store, model.snapshot.manifest.digest)}


def _pin_again(measurement: Measurement, store: Store) -> PinnedEvaluation:
    """Rebuild the evaluation that gave a result."""
    provenance = measurement.result.provenance
    if not EVALUATIONS[measurement.task].has_baseline:
        raise UsageError("It depends on each model's own corpus.")
    if not provenance or (provenance.data and not provenance.sources):
        raise UsageError("An earlier release did not record how the data was read. Run `baton eval` on both models.")
    problems = Problems("Its data cannot be read")
    data = [problems.validate(EvaluationSource, source, "") for source in provenance.sources]
    problems.raise_any()
    inputs = {role: _find_again(input_ref, store) for role, input_ref in provenance.inputs.items()}
    roles = {role: role for role in inputs}
    evaluation = Evaluation(measurement.task, list(filter(None, data)), provenance.options, roles)
    return replace(PinnedEvaluation.of(evaluation, store, inputs), needs_pairing=True)


def _find_again(input_ref: InputRef, store: Store) -> Input:
    if not input_ref.fingerprint:
        return find_input(input_ref.name, store, pin=True)
    snapshot = store.open_input(input_ref)
    if not snapshot:
        raise UsageError(f"{input_ref.name} has gone from the store.")
    return Stored(input_ref.name, snapshot)


def _result(model: Stored, pinned: PinnedEvaluation, store: Store, log: Log) -> EvalResult:
    baseline = Baseline(model, model.snapshot.manifest.digest, [pinned])
    result = baseline.result(pinned, store)
    if result:
        return result

    from jobs.run.stage_evaluation import without_foreign_reference
    from pipeline.evaluation.evaluate import evaluate

    check_evaluation(pinned.evaluation)
    log(f"{pinned.evaluation.name}: measuring {model.name}")
    eval_model = load_for_evaluation(model, None)
    measured = baseline.to_measure(pinned)
    result = evaluate(without_foreign_reference(measured, eval_model.spec), eval_model)
    with suppress(OSError):  # The store may be read-only.
        measured.save(result, store, baseline.digest)
    return result.model_copy(update={"provenance": measured.provenance(store)})
