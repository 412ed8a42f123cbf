"""Planning a recipe: which stages would run, which are cached, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.sources import MAX_BAD_ROWS, Layout, Source, data_role
from pipeline.config.stage import DataConfig
from pipeline.config.values import Problems
from pipeline.core.errors import Outage, UsageError
from pipeline.core.files import DataFile, by_source
from pipeline.data.layouts import read_outcomes
from pipeline.data.preferences import Unranked, rankings_file
from pipeline.data.sources import files_of, pin_source
from pipeline.data.stats import DataStats
from pipeline.evaluation.results import evaluation_key, missing_evaluations
from pipeline.store import Store
from pipeline.store.digests import data_ref
from pipeline.store.folders import check_labels
from pipeline.store.inputs import Function, Input, Stored, find_input
from pipeline.store.lineage import differences
from pipeline.store.manifest import Origin, Snapshot, raise_if_damaged
from pipeline.store.runs import Run

# A corpus is too large to read twice, so only its start is checked beforehand.
_CORPUS_ROWS, _CORPUS_FILES = 1000, 8


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a plan, with its cached artifact if there is one."""

    stage: StageSpec
    reason: str
    artifact: Snapshot | None = None
    version: str | None = None
    unevaluated: tuple[Evaluation, ...] = ()
    unreachable_data: bool = False  # Whether any of its data, or its evaluations' data, is unreachable.
    obstacle: str | None = None  # What the user must do before it can run.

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


def files_for(stage: StageSpec, sources: Mapping[str, Input], store: Store, run: Run | None = None) -> list[DataFile]:
    """List the stage's data files, including rankings that are in the store."""
    files = files_of(stage.config.sources())
    for index in range(len(stage.config.sources())):
        if isinstance(source := sources.get(stage.inputs.get(data_role(index), "")), Stored):
            files.append(replace(rankings_file(source, store, run), source=index))
    return sorted(files, key=lambda file: file.source)


def origin_of(stage: StageSpec, seed: int, files: list[DataFile], sources: Mapping[str, Input], store: Store) -> Origin:
    """Collect all that the stage's fingerprint depends on. `sources` holds its inputs, by their names in the recipe."""
    settings = stage.config.decisive() | ({"weights": weights} if (weights := stage.weights()) else {})
    if stage.best:  # An evaluation then picks the checkpoint that becomes the artifact.
        deciding = [
            evaluation_key(evaluation, store, sources)
            for evaluation in stage.evaluations
            if stage.best.metric in evaluation.metrics
        ]
        settings["best_by"] = {"every": stage.every, "evaluation": deciding}
    if code := stage.config.code:
        settings["code"] = code.digest
    return Origin(
        kind=f"own:{code.name}" if code else stage.config.kind,
        revision=stage.config.revision,
        seed=seed,
        settings=settings,
        data=[data_ref(file, store.root) for file in files],
        inputs={role: sources[source].input_ref(store) for role, source in stage.inputs.items()},
    )


def make_plan(
    recipe: Recipe,
    store: Store,
    refresh: bool = False,
    versions: Mapping[str, str] | None = None,
    lenient: bool = False,
) -> Plan:
    """Plan the recipe, and validate the data of all that would run, so that a bad file fails before any training.

    `versions` pins the artifacts to use for names that may have newer versions by now. A `lenient` plan is for display
    only, and tolerates remote data that is unreachable.
    """
    problems, unreachable = Problems(f"{recipe.name} cannot run"), dict[str, str]()

    def pinned(source: Source) -> Source:
        try:
            return source if source.source in unreachable else pin_source(source, store.root, refresh)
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
    for stage in recipe.stages.values():
        if any(source.source in unreachable for source in stage.data()):
            stages.append(PlannedStage(stage, "its data is out of reach", unreachable_data=True))
            continue
        planned = _plan_stage(stage, recipe, store, ready)
        stages.append(planned)
        if planned.artifact:
            ready[stage.name] = Stored(planned.version or f"{recipe.name}/{stage.name}", planned.artifact)
        elif isinstance(stage.config, DataConfig) and stage.config.layout:
            with problems.at(f"stages.{stage.name}.data"):
                _check_data(files_of(stage.config.sources()), stage.config.layout, stage.config.max_bad_rows)
    pending = [planned.stage for planned in stages if planned.action != "skip" and not planned.unreachable_data]
    evaluations = [evaluation for stage in pending for evaluation in stage.evaluations]
    for index, evaluation in enumerate(evaluations):
        if evaluation not in evaluations[:index]:
            with problems.at(f"evaluate.{evaluation.name}"):
                check_evaluation(evaluation)
    problems.raise_any()
    return Plan(recipe, outside, stages, [f"A run would be refused: {reason:.200}." for reason in unreachable.values()])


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
                found = outside[source] = outside.get(source) or find_input(name, store, pin=True, refresh=refresh)
                if spec.accepts:
                    spec.check(source, found.product())
                    if found.product() == "reward" and not isinstance(found, Function):
                        check_labels(found.folder(weights=False))
    return outside


def _plan_stage(stage: StageSpec, recipe: Recipe, store: Store, ready: Mapping[str, Input]) -> PlannedStage:
    series = store.version_index(recipe.name, stage.name)
    if waiting := [source for source in stage.sources() if source not in ready]:
        return PlannedStage(stage, f"follows {' and '.join(waiting)}" if series.numbers() else "never run")
    try:
        origin = origin_of(stage, recipe.seed, files_for(stage, ready, store), ready, store)
    except Unranked as error:
        return PlannedStage(stage, "waits for people's rankings", obstacle=str(error))
    work = store.work(origin.fingerprint())
    if artifact := work.open():
        number = series.find(artifact)
        version = str(series.reference(number)) if number else None
        raise_if_damaged(version or f"The stored {stage.name}", artifact.faults(checksums=False))
        missing = missing_evaluations(stage, artifact, store, ready)
        reason = f"needs {', '.join(evaluation.name for evaluation in missing)}" if missing else "in the store"
        return PlannedStage(stage, reason, artifact, version, tuple(missing))
    if steps := work.checkpoint_steps():
        return PlannedStage(stage, f"resumes from step {steps[-1]}")
    for number in reversed(series.numbers()):
        if last := store.artifact(series, number):
            return PlannedStage(
                stage, f"differs from v{number} in " + "; ".join(differences(last.manifest.origin, origin))
            )
    return PlannedStage(stage, "never run")


def check_evaluation(evaluation: Evaluation) -> None:
    """Raise if the evaluation's data is invalid, or one of its benchmarks is unknown."""
    _check_data(files_of(evaluation.data), evaluation.task.layout, MAX_BAD_ROWS)
    if evaluation.benchmarks:
        from pipeline.evaluation.harness import task_index  # lm-evaluation-harness is an extra.

        task_index(evaluation.benchmarks)


def _check_data(files: list[DataFile], layout: Layout, max_bad_rows: float) -> None:
    """Validate each source separately, so that a large one does not hide that a small one is being misread."""
    for source_files in by_source(files):
        stats = DataStats()
        for file in source_files[:: len(source_files) // _CORPUS_FILES + 1] if layout == "text" else source_files:
            for outcome in islice(read_outcomes(file, layout), _CORPUS_ROWS if layout == "text" else None):
                stats.count(outcome)
        stats.check(max_bad_rows)
