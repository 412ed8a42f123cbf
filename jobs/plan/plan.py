"""Planning a recipe: which stages would run, which are cached, and why."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from jobs.plan.answer_checks import check_answers
from jobs.plan.checks import Checks
from jobs.plan.data_checks import check_data, check_decontamination, check_stage_data
from jobs.plan.fingerprints import fingerprint_stage, mixture_of, revision_notices, with_corpus_sources
from jobs.plan.model_checks import check_starting_model
from jobs.plan.regrading import misread_by
from jobs.plan.reward_checks import check_reward_columns
from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.resources import Resources
from pipeline.config.sources import MAX_BAD_ROWS, Source
from pipeline.config.stage import DataConfig, TrainingConfig
from pipeline.config.values import Problems
from pipeline.core.errors import Damaged, Outage, UsageError
from pipeline.data.preferences import Unranked
from pipeline.data.sources import files_of, pin_source
from pipeline.evaluation.results import Baseline, PinnedEvaluation
from pipeline.grading.grader import is_right
from pipeline.io.files import DataFile
from pipeline.io.paths import AnyPath
from pipeline.io.urls import is_remote
from pipeline.models.corrections import Faulty, fault_of
from pipeline.store import Store
from pipeline.store.folders import check_labels
from pipeline.store.inputs import AnyFunction, Folder, HubModel, Input, Judge, Stored, find_input
from pipeline.store.lineage import differences
from pipeline.store.manifest import InputRef, Manifest, Origin, Snapshot, raise_if_damaged
from pipeline.store.names import ArtifactRef
from pipeline.store.runs import Run
from pipeline.store.work import checkpoint_slot
from stages.trl.arguments import check_stage
from stages.trl.config import TRLConfig
from stages.trl.data import read_dataset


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
        return "run" if not self.artifact else "evaluate" if self.unevaluated else "skip"


@dataclass(frozen=True)
class Plan:
    """A recipe with its external inputs resolved, and what would be done for each stage."""

    recipe: Recipe
    outside: dict[str, Input]  # External inputs, which the recipe does not make, keyed by their names in it.
    stages: list[PlannedStage]
    warnings: list[str] = field(default_factory=list)
    upgrade: bool = False  # Whether to make anew what an earlier revision of a stage made.
    resumes: Run | None = None  # An interrupted run, whose human rankings this plan keeps.


def make_plan(
    recipe: Recipe,
    store: Store,
    refresh: bool = False,
    versions: Mapping[str, str] | None = None,
    lenient: bool = False,
    upgrade: bool = False,
    resumes: Run | None = None,
    checks: Checks | None = None,
) -> Plan:
    """Plan the recipe, and validate the data of all that would run, so that a bad file fails before any training.

    `versions` pins the artifacts to use for names that may mean other versions by now. A `lenient` plan is for display
    only, and tolerates remote data that is unreachable. Plans that share their `checks` read the same data once.
    """
    checks = checks or Checks()
    problems, unreachable = Problems(f"{recipe.name} cannot run"), dict[str, str]()

    def pinned(source: Source) -> Source:
        try:
            return source if source.source in unreachable else checks.once(pin_source, source, store.root, refresh)
        except UsageError as error:
            if isinstance(error, Outage) and not lenient:
                raise
            unreachable[source.source] = str(error)
            return source

    recipe = recipe.with_sources(pinned)
    for reason in () if lenient else unreachable.values():
        problems.add("data", reason)
    outside = _find_external_inputs(recipe, store, refresh, versions or {}, problems)
    problems.raise_any()
    ready, stages = dict(outside), []
    rankings = resumes.rankings_folder() if resumes else None
    for stage in recipe.stages.values():
        if any(source.source in unreachable for source in stage.data()):
            stages.append(PlannedStage(stage, "its data is out of reach", unreachable_data=True))
            continue
        try:
            mixture_of(with_corpus_sources(stage, ready), ready)
        except UsageError as error:
            problems.add(f"stages.{stage.name}.mixture", str(error))
            continue
        planned = _plan_stage(stage, recipe, store, ready, rankings, upgrade)
        stages.append(planned)
        if planned.artifact:
            ready[stage.name] = Stored(planned.version or f"{recipe.name}/{stage.name}", planned.artifact)
        elif isinstance(stage.config, TRLConfig):
            with problems.at(f"stages.{stage.name}"):
                _check_trl(stage.config, stage.resources, checks)
        elif isinstance(stage.config, DataConfig) and stage.config.layout:
            with problems.at(f"stages.{stage.name}.data"):
                check_stage_data(stage, recipe, ready, checks)
            with problems.at(f"stages.{stage.name}.decontaminate"):
                check_decontamination(stage, checks)
    pending = [planned.stage for planned in stages if planned.action != "skip" and not planned.unreachable_data]
    evaluations = [evaluation for stage in pending for evaluation in stage.evaluations]
    for index, evaluation in enumerate(evaluations):
        if evaluation not in evaluations[:index]:
            with problems.at(f"evaluate.{evaluation.name}"):
                checks.once(check_evaluation, evaluation)
    problems.raise_any()
    warnings = [f"A run would be refused: {reason:.200}." for reason in unreachable.values()]
    data = [stage.config.sources() for stage in recipe.stages.values()]
    for stage in pending:
        with problems.at(f"stages.{stage.name}.reward"):
            rewards_and_data = stage.name, stage.inputs, stage.evaluations, data
            warnings += checks.once(check_reward_columns, stage, recipe, outside, depends_on=rewards_and_data)
    for planned in stages:
        if planned.action == "run":
            with problems.at(f"stages.{planned.stage.name}.from"):
                check_starting_model(planned.stage, recipe, outside, checks)
    problems.raise_any()
    return Plan(recipe, outside, stages, list(dict.fromkeys(warnings)), upgrade, resumes)


def _find_external_inputs(
    recipe: Recipe, store: Store, refresh: bool, versions: Mapping[str, str], problems: Problems
) -> dict[str, Input]:
    outside: dict[str, Input] = {}
    for stage in recipe.stages.values():
        for key, source, spec in stage.uses():
            if source in recipe.stages:
                continue
            with problems.at(f"stages.{stage.name}.{key}"):
                name = versions.get(source, source)
                known = outside.get(source) or recipe.judges.get(source)
                found = outside[source] = known or find_input(name, store, pin=True, refresh=refresh)
                if isinstance(found, Stored):
                    _check_unless_pinned(source, found, store)
                if spec.accepts:
                    spec.check(source, found.product())
                    if found.product() == "reward" and not isinstance(found, AnyFunction | Judge):
                        check_labels(found.folder(weights=False))
    return outside


def _check_unless_pinned(name: str, found: Stored, store: Store) -> None:
    """A model that was trained wrongly, or from one that was, is used only if the recipe names its version."""
    reference = ArtifactRef.parse(name)
    if not reference or reference.label not in (None, "latest") or reference.step is not None:
        return
    model: Snapshot | None = found.snapshot
    described = name
    while model and "from" in model.manifest.origin.inputs:
        start = model.manifest.origin.inputs["from"]
        fault = fault_of(model, None if start.fingerprint else _published_source(start))
        fault = fault or misread_by(model.manifest.origin, store)
        if fault:
            raise Faulty(
                f"An earlier version of Baton trained {described} wrongly: {fault}. Run its recipe with `--upgrade`, "
                f"or name `{found.name}` to build on it as it is."
            )
        model = store.open_input(start)
        described = f"{start.name}, which {name} descends from,"


def _published_source(start: InputRef) -> Input:
    is_folder = Path(start.name).is_absolute() or is_remote(start.name)
    return Folder(start.name) if is_folder else HubModel(start.name, start.digest)


def _plan_stage(
    stage: StageSpec, recipe: Recipe, store: Store, ready: Mapping[str, Input], rankings: AnyPath | None, upgrade: bool
) -> PlannedStage:
    versions = store.version_index(recipe.name, stage.name)
    if waiting := [source for source in stage.sources() if source not in ready]:
        return PlannedStage(stage, f"follows {' and '.join(waiting)}" if versions.numbers() else "never run")
    try:
        found = fingerprint_stage(stage, recipe, ready, store, rankings, upgrade)
    except Unranked as error:
        return PlannedStage(stage, "waits for people's rankings", blocker=str(error))
    except Faulty as error:
        return PlannedStage(stage, "was trained wrongly", notices=[str(error)], blocker=str(error))
    work, notices = store.work(found.origin.fingerprint()), revision_notices(found.stage, recipe)
    if artifact := work.open():
        number = versions.find(artifact)
        version = str(versions.reference(number)) if number else None
        raise_if_damaged(version or f"The stored {stage.name}", artifact.faults(checksums=False))
        digest = artifact.manifest.digest
        missing = [pinned.evaluation.name for pinned in found.evaluations if not pinned.cached_result(store, digest)]
        if any(gate.uses_baseline for gate in stage.gates):
            baseline = Baseline.of(stage, found.evaluations, ready, store)
            missing += ["a baseline"] * bool(baseline and baseline.missing(store))
        reason = f"needs {', '.join(missing)}" if missing else "in the store"
        return PlannedStage(found.stage, reason, artifact, version, found.evaluations, bool(missing), notices)
    if steps := work.checkpoint_steps():
        return PlannedStage(found.stage, f"resumes from step {steps[-1]}", notices=notices)
    notices += _abandoned_progress(stage, recipe, store, found.origin)
    current = store.current_version(versions)
    for number in sorted(versions.numbers(), key=lambda number: (number == current, number), reverse=True):
        with suppress(Damaged):
            if last := store.artifact(versions, number):
                reason = f"differs from v{number} in {_changes(last.manifest, stage, found.origin)}"
                return PlannedStage(found.stage, reason, notices=notices)
    return PlannedStage(found.stage, "never run", notices=notices)


def _changes(last: Manifest, stage: StageSpec, origin: Origin) -> str:
    used, config = stage.config.resolved_settings(), stage.config
    # The default depends on the model, so it is known here only if that is the last one's.
    is_same_model = "model" not in used and last.origin.inputs == origin.inputs and "parameters" in last.details
    if isinstance(config, TrainingConfig) and is_same_model:
        used["lr"] = config.learning_rate(last.details["parameters"])
    return "; ".join(differences(last.origin, origin, last.details.get("settings", {}), used))


def _abandoned_progress(stage: StageSpec, recipe: Recipe, store: Store, origin: Origin) -> list[str]:
    """Say so if the last run left this stage unfinished, and this one cannot go on from there."""
    for run in islice(store.plain_runs(recipe.name), 1):
        with suppress(Damaged):
            work = store.work(run.stage(stage.name).fingerprint or origin.fingerprint())
            step = max(work.checkpoint_steps(), default=0)
            if not work.open() and (checkpoint := work.open(checkpoint_slot(step))):
                changes = _changes(checkpoint.manifest, stage, origin)
                return [f"Gives up the last run's progress to step {step:,}, as this one differs in {changes}."]
    return []


def check_evaluation(evaluation: Evaluation) -> None:
    """Raise if the evaluation's data is invalid, or one of its benchmarks cannot run."""
    check_data(files_of(evaluation.data), evaluation.task.layout, MAX_BAD_ROWS)
    if evaluation.name == "answers":
        check_answers("`answers`", is_right, files_of(evaluation.data), "answers")
    if evaluation.benchmarks:
        from pipeline.evaluation.harness_tasks import task_index  # lm-evaluation-harness is an extra.

        task_index(evaluation.benchmarks)


def _check_trl(config: TRLConfig, resources: Resources, checks: Checks) -> None:
    """This imports TRL, and so torch."""
    check_stage(config, resources)
    if files := files_of(config.sources()):
        row_options = [config.args.get(key) for key in ("dataset_text_field", "completion_only_loss")]
        reading = config.trainer, row_options, config.max_bad_rows, files
        checks.once(_check_trl_data, config, files, depends_on=reading)


def _check_trl_data(config: TRLConfig, files: list[DataFile]) -> None:
    read_dataset(config, files)
