"""Evaluating one model on this machine, outside any run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.evaluate_block import Evaluate
from pipeline.config.evaluation import NAMED_ROLES, ROLES, Evaluation, check_harness, evaluations_for
from pipeline.config.evaluation_tasks import EVALUATIONS, GENERATIVE
from pipeline.config.inputs import InputSpec
from pipeline.config.values import Problems
from pipeline.core.errors import UsageError
from pipeline.data.preferences import to_jsonl
from pipeline.data.stats import DataStats
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.io.integrity import Watch
from pipeline.io.outputs import check_writable
from pipeline.planning.evaluation_checks import check_evaluation
from pipeline.planning.reward_checks import check_judge
from pipeline.store import Store
from pipeline.store.classifiers import is_pair_model
from pipeline.store.inputs import Input, Stored, find_input, stored_inputs, unverified_paths
from pipeline.store.manifest import Metrics
from stages import KINDS

if TYPE_CHECKING:
    from pipeline.evaluation.context import EvalModel


def evaluate_model(
    name: str,
    block: dict[str, Any],
    store: Store,
    precision: str | None,
    log: Callable[[str], None],
    output: Path | None = None,
) -> Metrics:
    """Run the evaluations in `block`, a recipe's `evaluate` block, reusing any results that the store has.

    The store keeps no samples, so with an `output` for them the generative evaluations run again.
    """
    problems = Problems("Cannot evaluate")
    config = problems.validate(Evaluate, block, "")
    problems.raise_any()
    assert config
    model = find_input(name, store)
    evaluations, sources = _plan(model, config, store)
    watch = Watch.of(unverified_paths([model]))
    digest = model.input_ref(store).digest
    pins = [PinnedEvaluation.of(evaluation, store, sources, precision) for evaluation in evaluations]
    if is_pair_model(model):  # Under the plain keys are the results of giving it no prompts.
        pins = [replace(pinned, key=f"{pinned.key}-pairs") for pinned in pins]
    rerun = GENERATIVE if output else ()
    results = [None if pinned.evaluation.name in rerun else pinned.cached_result(store, digest) for pinned in pins]
    if output:
        _check_output(output, pins)
    for evaluation, result in zip(evaluations, results, strict=True):
        if not result:
            check_evaluation(evaluation)
            for warning in check_judge(evaluation, sources):
                log(warning)

    metrics: Metrics = {}
    samples = []
    eval_model = None
    for evaluation, pinned, result in zip(evaluations, pins, results, strict=True):
        if not result:
            from pipeline.evaluation.evaluate import evaluate

            log(f"{evaluation.name}: measuring")
            if not eval_model:
                eval_model = load_for_evaluation(model, precision)
            result = evaluate(pinned, eval_model)
            watch.check()
        if not result.provenance:  # Saving adds it. The model card needs it, to name the data.
            with suppress(OSError):  # The store may be read-only.
                pinned.save(result, store, digest)
        if result.account.read:
            log(f"{evaluation.name}: {DataStats.from_stored(result.account)}")
        if "reference" in pinned.inputs:
            log(f"{evaluation.name}: the KL is measured from {pinned.inputs['reference'].name}")
        metrics |= result.metrics
        samples += [{"evaluation": evaluation.name, **sample} for sample in result.samples]
    if output:
        output.write_bytes(to_jsonl(samples))
    return metrics


def _check_output(output: Path, pins: list[PinnedEvaluation]) -> None:
    if not any(pinned.evaluation.name in GENERATIVE for pinned in pins):
        raise UsageError("`--output` writes completions, so it needs `--answers` or `--prompts`.")
    check_writable(output)
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"`--output` must be a file in a folder that exists, and is {output}.")
    if any(Path(file.location).resolve() == output.resolve() for pinned in pins for file in pinned.files):
        raise UsageError(f"`--output` would overwrite {output}, which is being evaluated on.")


def load_for_evaluation(source: Input, precision: str | None) -> "EvalModel":
    from pipeline.core.devices import default_device, inference_dtype
    from pipeline.core.distributed import ProcessGroup
    from pipeline.evaluation.context import EvalModel
    from pipeline.models.frozen import spec_of

    device = default_device()
    return EvalModel(spec_of(source), ProcessGroup(device=device), inference_dtype(device, precision))


def _plan(model: Input, config: Evaluate, store: Store) -> tuple[list[Evaluation], dict[str, Input]]:
    """Return the evaluations to run, and the other models, data and code, by the names that they use."""
    names = [name for name in EVALUATIONS if getattr(config, name)]
    if not names:
        raise UsageError("Say what to measure, as with `--text FILE`. `baton eval --help` lists the choices.")
    check_harness(config)
    for name in names:
        InputSpec(None, EVALUATIONS[name].fits).check(model.name, model.product(), f"`{name}`")
    by_role = _from_lineage(model, store)
    for role in NAMED_ROLES:
        named = getattr(config, role)
        if named:
            if not config.prompts:
                raise UsageError(f"`--{role}` applies to completions, so it needs `--prompts`.")
            by_role[role] = find_input(named, store)
            ROLES[role].check(named, by_role[role].product(), f"`--{role}`")
    if config.versus and "judge" not in by_role:
        raise UsageError("`--versus` needs a `--judge`, to say which completion wins.")
    if config.has_tools and not (config.answers or config.prompts):
        raise UsageError("`--environment` and `--tool` apply to completions, so they need `--answers` or `--prompts`.")
    if not config.has_tools and config.model_fields_set & config.idle_tool_keys().keys():
        raise UsageError("`--max-turns` and `--tool-timeout` need `--environment` or `--tool`.")
    tools = {name: find_input(name, store) for name in config.tool_inputs().values()}
    return evaluations_for(model.product(), config, {role: role for role in by_role}), by_role | tools


def _from_lineage(model: Input, store: Store) -> dict[str, Input]:
    """Find the default judge, reference and corpus in the model's lineage, as far as the store still has them."""
    if not isinstance(model, Stored):
        return {}
    parents = stored_inputs(model, store)
    kind = KINDS.get(model.snapshot.manifest.origin.kind)
    placeholders = kind.config.placeholders if kind else {}
    if "reference" in model.snapshot.manifest.origin.inputs:
        placeholders = {**placeholders, "reference": "reference"}
    defaults: dict[str, Input] = {
        role: parents[input_role] for role, input_role in placeholders.items() if input_role in parents
    }
    while "corpus" not in parents and "from" in parents:
        parents = stored_inputs(parents["from"], store)
    if "corpus" in parents:
        defaults["corpus"] = parents["corpus"]
    return defaults
