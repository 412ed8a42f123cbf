"""Evaluating one model on this machine, outside any run."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jobs.plan import check_evaluation
from pipeline.config.evaluation import (
    EVALUATIONS,
    NAMED_ROLES,
    ROLES,
    Evaluate,
    Evaluation,
    check_harness,
    evaluations_for,
)
from pipeline.config.inputs import InputSpec
from pipeline.config.values import Problems
from pipeline.core.errors import UsageError
from pipeline.data.stats import DataStats
from pipeline.evaluation.results import evaluation_path
from pipeline.store import Store
from pipeline.store.inputs import Input, Stored, find_input, made_from
from pipeline.store.manifest import Metrics
from pipeline.store.results import stored_result
from stages import KINDS

if TYPE_CHECKING:
    from pipeline.evaluation.context import EvalModel


def evaluate_model(
    name: str, asked: dict[str, Any], store: Store, precision: str | None, say: Callable[[str], None]
) -> Metrics:
    """`asked` is an `evaluate` block."""
    problems = Problems("Cannot evaluate")
    wanted = problems.validate(Evaluate, asked, "")
    problems.raise_any()
    assert wanted
    model = find_input(name, store)
    evaluations, sources = _plan(model, wanted, store)
    digest = model.input_ref(store).digest
    # The store has what the automatic precision gave.
    places = [None if precision else evaluation_path(each, store, digest, sources) for each in evaluations]
    results = [stored_result(place) if place else None for place in places]
    for evaluation in (each for each, result in zip(evaluations, results, strict=True) if not result):
        check_evaluation(evaluation)

    metrics, eval_model = Metrics(), None
    for evaluation, place, result in zip(evaluations, places, results, strict=True):
        if not result:
            from pipeline.evaluation.evaluate import evaluate

            say(f"{evaluation.name}: measuring")
            result = evaluate(evaluation, eval_model := eval_model or _load(model, precision), sources)
            with suppress(OSError):  # The store may be read-only.
                if place:
                    result.replace(place)
        if result.account["read"]:
            say(f"{evaluation.name}: {DataStats.from_json(result.account)}")
        metrics |= result.metrics
    return metrics


def _load(source: Input, precision: str | None) -> "EvalModel":
    from pipeline.core.devices import default_device, inference_dtype
    from pipeline.core.distributed import ProcessGroup
    from pipeline.evaluation.context import EvalModel
    from pipeline.models.frozen import spec_of

    device = default_device()
    return EvalModel(spec_of(source), ProcessGroup(device=device), inference_dtype(device, precision))


def _plan(model: Input, wanted: Evaluate, store: Store) -> tuple[list[Evaluation], dict[str, Input]]:
    if not (names := [name for name in EVALUATIONS if getattr(wanted, name)]):
        raise UsageError("Say what to measure, as with `--text FILE`. `baton eval --help` lists the choices.")
    check_harness(wanted)
    for name in names:
        InputSpec(None, EVALUATIONS[name].fits).check(model.name, model.product(), f"`{name}`")
    by_role = _from_lineage(model, store)
    for role in NAMED_ROLES:
        if named := getattr(wanted, role):
            if not wanted.prompts:
                raise UsageError(f"`--{role}` bears on replies, so it needs `--prompts`.")
            by_role[role] = find_input(named, store)
            ROLES[role].check(named, by_role[role].product(), f"`--{role}`")
    if wanted.versus and "judge" not in by_role:
        raise UsageError("`--versus` needs a `--judge`, to say which reply wins.")
    return evaluations_for(model.product(), wanted, {role: role for role in by_role}), by_role


def _from_lineage(model: Input, store: Store) -> dict[str, Input]:
    """What a recipe would take for the judge, the reference and the corpus, as far as the store still has it."""
    if not isinstance(model, Stored):
        return {}
    made = made_from(model, store)
    stand_ins = kind.config.stand_ins if (kind := KINDS.get(model.snapshot.manifest.origin.kind)) else {}
    found: dict[str, Input] = {role: made[own] for role, own in stand_ins.items() if own in made}
    while "corpus" not in made and "from" in made:
        made = made_from(made["from"], store)
    return found | ({"corpus": made["corpus"]} if "corpus" in made else {})
