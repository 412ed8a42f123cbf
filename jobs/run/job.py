"""One run of a recipe: starting each stage, waiting for its lease, and finishing it, all through the store."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace

from jobs.plan.fingerprints import fingerprint_stage, stored_rankings
from jobs.plan.plan import Plan, PlannedStage
from jobs.plan.stage_recipes import record_stage
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.core.errors import Damaged, GateFailed, Stopped
from pipeline.evaluation.baselines import baselines_of, version_key
from pipeline.evaluation.gates import gate_failures
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.store import Store
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import Metrics, Snapshot
from pipeline.store.migrations import index_earlier_work
from pipeline.store.progress import Progress
from pipeline.store.results import Change
from pipeline.store.runs import Run, RunHeader, SweepPoint
from pipeline.store.work import claim_lease
from pipeline.training.context import StageRun
from pipeline.training.ladder import LayoutTooLarge
from stages import kind_of

# How each metric has changed from a baseline, by `Gate.version`, which is None for the starting model.
_Comparisons = dict[str | None, dict[str, Change]]


@dataclass(frozen=True)
class Job:
    """A run in progress. It is pickled to the driver and the workers, and keeps its progress in the store."""

    recipe: Recipe
    external_inputs: dict[str, Input]  # Those that the recipe does not make, by their names in it.
    store: Store
    run: Run
    tag: str | None = None
    upgrade: bool = False
    out_of_memory: Mapping[str, LayoutTooLarge] = field(default_factory=dict)  # Each stage's last failure.
    profile: bool = False

    def unfinished(self) -> list[StageSpec]:
        return [stage for stage in self.recipe.stages.values() if not self.run.stage(stage.name).finished]

    def after_out_of_memory(self, stage: StageSpec, failure: LayoutTooLarge) -> "Job":
        # A copy, since the traceback of the original holds the failed attempt's models.
        return replace(self, out_of_memory={**self.out_of_memory, stage.name: copy(failure)})

    def start_stage(self, stage: StageSpec) -> StageRun:
        """Resolve the stage's inputs and mark it running. It is fingerprinted here, as data may change during a run."""
        if self.run.stop_requested():
            raise Stopped("Stopped.")
        sources = self._sources(stage)
        versions = self.store.version_index(self.recipe.name, stage.name)
        index_earlier_work(versions, self.store)
        pinned = fingerprint_stage(stage, self.recipe, sources, self.store, self.run.rankings_folder(), self.upgrade)
        fingerprint = pinned.origin.fingerprint()
        versions.entries.add_work(fingerprint, pinned.origin)
        progress = Progress(self.run, stage.name)
        progress.report(state="running", fingerprint=fingerprint)
        for notice in pinned.notices:
            progress.notify(notice)
        recipe = record_stage(self.recipe, pinned, self.store)
        return StageRun(
            stage=pinned.stage,
            origin=pinned.origin,
            sources=sources,
            files=pinned.files,
            evaluations=pinned.evaluations,
            store=self.store,
            work=replace(self.store.work(fingerprint), watch=pinned.watch, recipe=recipe),
            progress=progress,
            out_of_memory=self.out_of_memory.get(stage.name),
            profile=self.profile,
            test_sets=pinned.test_sets,
        )

    def skip_stage(self, planned: PlannedStage) -> None:
        """Finish a stage that the plan found cached."""
        assert planned.artifact
        stored_rankings(planned.stage, self._sources(planned.stage), self.store, self.run.rankings_folder())
        with closing(Progress(self.run, planned.stage.name)) as progress:
            self.finish_stage(planned.stage, planned.artifact, planned.evaluations, progress, seconds=0.0)

    def must_wait(self, stage_run: StageRun) -> bool:
        """Whether another run holds the lease. If not, the artifact exists, or this run now has the lease."""
        if stage_run.progress.stop_requested():
            raise Stopped("Stopped.")
        if stage_run.work.open():
            return False
        holder = claim_lease(stage_run.work, self.run)
        if holder == self.run:
            return False
        header = holder.header()
        stage_run.progress.notify(
            f"Waiting for run {holder.id} of {holder.name} (process {header.pid} on {header.host}) to make it."
        )
        return True

    def finish_stage(
        self,
        stage: StageSpec,
        artifact: Snapshot,
        evaluations: Sequence[PinnedEvaluation],
        progress: Progress,
        **status_changes: float,
    ) -> None:
        """Name an evaluated artifact, report it, and check its gates."""
        for warning in kind_of(stage).check_artifact(stage, artifact):
            progress.notify(warning)
        name = self._name_artifact(stage, artifact)
        metrics = self._metrics_of(artifact, evaluations)
        comparisons = self._compare_with_baselines(stage, artifact, evaluations, progress)
        failures = self._gate_failures(stage, metrics, comparisons)
        state = "cached" if progress.status.step is None else "done"
        progress.report(
            state="gated" if failures else state,
            phase=None,
            artifact=name,
            path=str(artifact.directory),
            step=artifact.manifest.step,
            steps=artifact.manifest.step,
            checkpoint_step=max(self.store.work(artifact.fingerprint).checkpoint_steps(), default=None),
            metrics=metrics,
            baseline=comparisons.get(None, {}),
            evaluations=[pinned.key for pinned in evaluations],
            fingerprint=artifact.fingerprint,
            **status_changes,
        )
        if failures:
            raise GateFailed(f"{name} is kept, but the run stops there. {'; '.join(failures)}.")

    def _metrics_of(self, artifact: Snapshot, evaluations: Sequence[PinnedEvaluation]) -> Metrics:
        """Those of its training and of its evaluations."""
        metrics = {key: value for key, value in artifact.manifest.metrics.items() if key != "step"}
        for pinned in evaluations:
            result = pinned.cached_result(self.store, artifact.manifest.digest)
            if result:
                metrics |= result.metrics
        return metrics

    def _compare_with_baselines(
        self, stage: StageSpec, artifact: Snapshot, evaluations: Sequence[PinnedEvaluation], progress: Progress
    ) -> _Comparisons:
        digest = artifact.manifest.digest
        comparisons = {}
        for version, baseline in baselines_of(stage, evaluations, self._sources(stage), self.store).items():
            comparisons[version] = baseline.changes(self.store, digest)
            if version and baseline.digest == digest:
                progress.notify(f"Warning: {version} is this very model, so `no worse than {version}` checks nothing.")
            elif version and version != baseline.model.name:
                progress.notify(f"`no worse than {version}` compares it with {baseline.model.name}.")
        return comparisons

    def _gate_failures(self, stage: StageSpec, metrics: Metrics, comparisons: _Comparisons) -> list[str]:
        """A gate may also name an earlier stage's metric, as `STAGE.METRIC`."""
        known: Metrics = {}
        for name in self.recipe.stages:
            known |= {f"{name}.{key}": value for key, value in self.run.stage(name).metrics.items()}
        known |= metrics
        failures = []
        for gate in stage.gates:
            failures += gate_failures(gate, stage.evaluations, known, comparisons.get(gate.version, {}))
        return failures

    def _name_artifact(self, stage: StageSpec, artifact: Snapshot) -> str:
        """Give it a version and the run's tag. Unless the run is a point of a sweep, the bare name moves to it."""
        versions = self.store.version_index(self.recipe.name, stage.name)
        index_earlier_work(versions, self.store)
        if self.run.header().sweep:
            self.store.hold_current_version(versions)
            number = versions.add(artifact)
        else:
            number = versions.add(artifact)
            versions.make_current(number)
        if self.tag:
            versions.tag(self.tag, number)
        return str(versions.reference(number))

    def _sources(self, stage: StageSpec) -> dict[str, Input]:
        """The stage's inputs, and the models that its gates compare it with."""
        names = stage.sources()
        for gate in stage.gates:
            if gate.version:
                key = version_key(stage, gate.version)
                names.append(key if key in self.external_inputs else gate.version)
        return {name: self._input(name) for name in names}

    def _input(self, source: str) -> Input:
        if source in self.external_inputs:
            return self.external_inputs[source]
        status = self.run.stage(source)
        artifact = self.store.work(status.fingerprint).open() if status.fingerprint else None
        if not artifact or not status.artifact:
            raise Damaged(f"The artifact of {source} has gone from the store. Run the recipe again to rebuild it.")
        return Stored(status.artifact, artifact)


def start_job(
    plan: Plan,
    store: Store,
    until: str | None = None,
    tag: str | None = None,
    submission: str | None = None,
    sweep: SweepPoint | None = None,
) -> Job:
    """Record a new run of the plan in the store."""
    stored = {name: source for name, source in plan.external_inputs.items() if isinstance(source, Stored)}
    header = RunHeader(
        recipe=plan.recipe.document,
        stages=list(plan.recipe.stages),
        outside=[source.input_ref(store) for source in stored.values()],
        versions={name: source.name for name, source in stored.items()},
        until=until,
        tag=tag,
        job=submission,
        upgrade=plan.upgrade,
        sweep=sweep,
        notices={planned.stage.name: list(planned.notices) for planned in plan.stages if planned.notices},
        rankings_of=plan.resumes.rankings_folder().parent.name if plan.resumes else None,
    )
    return Job(plan.recipe, plan.external_inputs, store, store.begin_run(plan.recipe.name, header), tag, plan.upgrade)
