"""Planning a recipe: which stages would run, which are cached, and why."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jobs.plan.branches import resolve_branches
from jobs.plan.compared import compared_versions
from jobs.plan.fingerprints import fingerprint_stage, mixture_of, with_corpus_sources
from pipeline.config.branch import BRANCH, BRANCH_POINT
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.sources import Source
from pipeline.config.values import Problems
from pipeline.core.errors import Damaged, Outage, UsageError
from pipeline.data.preferences import Unranked
from pipeline.data.sources import pin_source
from pipeline.evaluation.baselines import lacks_baseline
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.io.paths import AnyPath
from pipeline.planning.branches import describe_branch
from pipeline.planning.checks import CheckContext, Checks
from pipeline.planning.evaluation_checks import check_evaluation
from pipeline.planning.import_checks import check_imports
from pipeline.planning.reward_checks import check_judge, check_reward_model
from pipeline.planning.source_mix import SourceMix
from pipeline.planning.tool_checks import check_evaluation_tools, check_stage_tools
from pipeline.store import Store
from pipeline.store.inputs import AnyFunction, Input, Judge, Stored, UserFunction, find_input
from pipeline.store.lineage import differences
from pipeline.store.manifest import Manifest, Origin, Snapshot, raise_if_damaged
from pipeline.store.names import VersionIndex
from pipeline.store.runs import Run
from pipeline.store.work import checkpoint_slot
from stages import kind_of
from stages.upgrades import Faulty, check_input


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a plan, with its cached artifact if there is one."""

    stage: StageSpec
    reason: str
    artifact: Snapshot | None = None
    version: str | None = None
    evaluations: Sequence[PinnedEvaluation] = ()
    unevaluated: bool = False  # Whether any of them has no cached result.
    notices: Sequence[str] = ()
    unreachable_data: bool = False  # Whether any of its data, or its evaluations' data, is unreachable.
    blocker: str | None = None  # What the user must do before it can run.

    @property
    def action(self) -> str:
        if not self.artifact:
            return "run"
        return "evaluate" if self.unevaluated else "skip"


@dataclass(frozen=True)
class Plan:
    """A recipe with its external inputs resolved, and what would be done for each stage."""

    recipe: Recipe
    external_inputs: dict[str, Input]  # Those that the recipe does not make, by their names in it.
    stages: list[PlannedStage]
    warnings: list[str] = field(default_factory=list)
    upgrade: bool = False  # Whether to retrain the stages that an older version of Baton trained.
    resumes: Run | None = None  # An interrupted run, whose human rankings this plan keeps.
    source_mixes: Mapping[str, SourceMix] = field(default_factory=dict)  # Of the fine-tuning stages that would run.


def make_plan(
    recipe: Recipe,
    store: Store,
    refresh: bool = False,
    versions: Mapping[str, str] | None = None,
    lenient: bool = False,
    upgrade: bool = False,
    resumes: Run | None = None,
    checks: Checks | None = None,
    submitted: bool = False,
) -> Plan:
    """Plan the recipe, and validate the data of all that would run, so that a bad file fails before any training.

    `versions` pins the artifacts to use for names that may mean other versions by now. A `lenient` plan is for display
    only, and tolerates remote data that is unreachable. Plans that share their `checks` read the same data once.
    One that will be `submitted` to a cluster may use modules that this machine lacks.
    """
    checks = checks or Checks()
    problems = Problems(f"{recipe.name} cannot run")
    recipe, inherited = resolve_branches(recipe, store, versions or {}, problems)
    recipe, unreachable = _pin_data(recipe, store, refresh, lenient, checks)
    if not lenient:
        for reason in unreachable.values():
            problems.add("data", reason)
    external = _find_external_inputs(recipe, store, refresh, versions or {}, inherited, problems)
    problems.raise_any()

    ready = dict(external)
    context = CheckContext(recipe, ready, checks, problems)
    context.warnings.extend(f"A run would be refused: {reason:.200}." for reason in unreachable.values())
    rankings = resumes.rankings_folder() if resumes else None
    stages = []
    for stage in recipe.stages.values():
        if any(source.source in unreachable for source in stage.data()):
            stages.append(PlannedStage(stage, "its data is out of reach", unreachable_data=True))
            context.failed.add(stage.name)
            kind_of(stage).check_model(stage, context)
            continue
        try:
            mixture_of(with_corpus_sources(stage, ready), ready)
        except UsageError as error:
            problems.add(f"stages.{stage.name}.mixture", str(error))
            continue
        planned = _plan_stage(stage, recipe, store, ready, rankings, upgrade)
        with problems.at(f"stages.{stage.name}.require"):
            external |= compared_versions(stage, recipe, store, versions or {}, planned.artifact)
        if planned.action == "skip" and lacks_baseline(stage, planned.evaluations, external | ready, store):
            planned = replace(planned, reason="needs a baseline", unevaluated=True)
        stages.append(planned)
        if planned.artifact:
            ready[stage.name] = Stored(planned.version or f"{recipe.name}/{stage.name}", planned.artifact)
        if planned.action != "skip" and not submitted:
            _check_user_functions(planned, context)
        if planned.action == "run" and stage.name not in context.failed:
            kind_of(stage).check(stage, context)
            if not submitted:
                check_stage_tools(stage, context)
    pending = [planned.stage for planned in stages if planned.action != "skip" and not planned.unreachable_data]
    _check_evaluations(pending, context, submitted)
    problems.raise_any()
    return Plan(recipe, external, stages, list(dict.fromkeys(context.warnings)), upgrade, resumes, context.source_mixes)


def _pin_data(
    recipe: Recipe, store: Store, refresh: bool, lenient: bool, checks: Checks
) -> tuple[Recipe, dict[str, str]]:
    """Pin each data source to its present content. Also return why each unreachable one could not be pinned."""
    unreachable: dict[str, str] = {}

    def pin(source: Source) -> Source:
        if source.source in unreachable:
            return source
        try:
            return checks.once(pin_source, source, store.root, refresh)
        except UsageError as error:
            if isinstance(error, Outage) and not lenient:
                raise
            unreachable[source.source] = str(error)
            return source

    return recipe.with_sources(pin), unreachable


def _check_user_functions(planned: PlannedStage, context: CheckContext) -> None:
    """Check the imports of the rewards, filters and tools that would run."""
    for key, name, _ in planned.stage.uses():
        function = context.ready.get(name)
        would_run = planned.action == "run" or key.startswith("evaluate.")
        if isinstance(function, UserFunction) and would_run:
            with context.at(planned.stage, key):
                context.checks.once(check_imports, function, depends_on=name)


def _check_evaluations(stages: Sequence[StageSpec], context: CheckContext, submitted: bool) -> None:
    for stage in stages:
        for evaluation in stage.evaluations:
            try:
                context.checks.once(check_evaluation, evaluation)
                if not submitted:
                    context.checks.once(check_evaluation_tools, evaluation, context.ready, depends_on=evaluation)
            except UsageError as error:
                context.problems.add(f"evaluate.{evaluation.name}", str(error))
                continue
            with context.at(stage, "reward"):
                warnings = context.checks.once(check_judge, evaluation, context.ready, depends_on=evaluation)
                context.warnings.extend(warnings)


def _find_external_inputs(
    recipe: Recipe,
    store: Store,
    refresh: bool,
    versions: Mapping[str, str],
    inherited: Mapping[str, Input],
    problems: Problems,
) -> dict[str, Input]:
    external = dict(inherited)
    for stage in recipe.stages.values():
        for key, name, spec in stage.uses():
            if name in recipe.stages:
                continue
            with problems.at(f"stages.{stage.name}.{key}"):
                source = external.get(name) or recipe.judges.get(name)
                if not source:
                    source = find_input(versions.get(name, name), store, pin=True, refresh=refresh)
                external[name] = source
                if isinstance(source, Stored):
                    check_input(name, source, store)
                if spec.accepts:
                    spec.check(name, source.product())
                    if source.product() == "reward" and not isinstance(source, AnyFunction | Judge):
                        check_reward_model(stage, name, source.folder(weights=False))
    return external


def _plan_stage(
    stage: StageSpec, recipe: Recipe, store: Store, ready: Mapping[str, Input], rankings: AnyPath | None, upgrade: bool
) -> PlannedStage:
    versions = store.version_index(recipe.name, stage.name)
    waiting = [source for source in stage.sources() if source not in ready]
    if waiting:
        return PlannedStage(stage, "never run" if versions.is_empty() else f"follows {' and '.join(waiting)}")
    try:
        found = fingerprint_stage(stage, recipe, ready, store, rankings, upgrade)
    except Unranked as error:
        return PlannedStage(stage, "waits for people's rankings", blocker=str(error))
    except Faulty as error:
        return PlannedStage(stage, "was trained wrongly", notices=[str(error)], blocker=str(error))
    work = store.work(found.origin.fingerprint())
    notices = list(found.notices)
    artifact = work.open()
    if artifact:
        number = versions.find(artifact)
        version = str(versions.reference(number)) if number else None
        raise_if_damaged(version or f"The stored {stage.name}", artifact.faults(checksums=False))
        digest = artifact.manifest.digest
        missing = [pinned.evaluation.name for pinned in found.evaluations if not pinned.cached_result(store, digest)]
        reason = f"needs {', '.join(missing)}" if missing else "in the store"
        return PlannedStage(found.stage, reason, artifact, version, found.evaluations, bool(missing), notices)
    steps = work.checkpoint_steps()
    if steps:
        return PlannedStage(found.stage, f"resumes from step {steps[-1]}", notices=notices)
    parent = ready.get(stage.inputs.get(BRANCH, ""))
    if isinstance(parent, Stored):
        return PlannedStage(found.stage, describe_branch(stage.config, found.origin, parent), notices=notices)
    notices += _abandoned_progress(stage, recipe, store, found.origin)
    for number in _current_then_newest(versions, store):
        with suppress(Damaged):
            last = store.artifact(versions, number)
            if last:
                reason = f"differs from v{number} in {_changes(last.manifest, stage, found.origin)}"
                return PlannedStage(found.stage, reason, notices=notices)
    return PlannedStage(found.stage, "never run", notices=notices)


def _current_then_newest(versions: VersionIndex, store: Store) -> Iterator[int]:
    current = store.current_version(versions)
    if current:
        yield current
    yield from reversed(versions.numbers())


def _changes(last: Manifest, stage: StageSpec, origin: Origin) -> str:
    # Some defaults depend on the model's size, which is known here only if the model is the same as last time.
    is_same_model = "model" not in stage.config.resolved_settings() and last.origin.inputs == origin.inputs
    parameters = last.details.parameters if is_same_model else None
    settings = kind_of(stage).resolved_settings(stage, parameters)
    changes = differences(last.origin, origin, last.details.settings, settings)
    return "; ".join(change for change in changes if not change.startswith(BRANCH_POINT))


def _abandoned_progress(stage: StageSpec, recipe: Recipe, store: Store, origin: Origin) -> list[str]:
    """Say so if the last run left this stage unfinished, and this one cannot go on from there."""
    last_run = next(iter(store.plain_runs(recipe.name)), None)
    if not last_run:
        return []
    with suppress(Damaged):
        work = store.work(last_run.stage(stage.name).fingerprint or origin.fingerprint())
        step = max(work.checkpoint_steps(), default=0)
        checkpoint = None if work.open() else work.open(checkpoint_slot(step))
        if checkpoint:
            changes = _changes(checkpoint.manifest, stage, origin)
            return [f"This run differs in {changes}, so it starts again. The last run had reached step {step:,}."]
    return []
