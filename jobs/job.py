"""One run of a recipe: starting each stage, waiting for its lease, and finishing it, all through the store."""

from dataclasses import dataclass

from jobs.plan import Plan, files_for, origin_of
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.core.errors import Damaged, GateFailed, Stopped
from pipeline.evaluation.gates import gate_failure
from pipeline.evaluation.results import evaluation_path
from pipeline.store import Store
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import Metrics, Snapshot
from pipeline.store.results import stored_result
from pipeline.store.runs import Progress, Run, RunHeader
from pipeline.store.work import claim_lease
from pipeline.training.context import StageRun


@dataclass(frozen=True)
class Job:
    """A run in progress. It is pickled to the driver and the workers, and keeps all its state in the store."""

    recipe: Recipe
    outside: dict[str, Input]  # External inputs, which the recipe does not make, keyed by their names in it.
    store: Store
    run: Run
    tag: str | None = None

    def unfinished(self) -> list[StageSpec]:
        return [stage for stage in self.recipe.stages.values() if not self.run.stage(stage.name).finished]

    def start_stage(self, stage: StageSpec) -> StageRun:
        """Resolve the stage's inputs and mark it running. It is fingerprinted here, as data may change during a run."""
        if self.run.stop_requested():
            raise Stopped("Stopped.")
        sources = self._sources(stage)
        files = files_for(stage, sources, self.store, self.run)
        origin = origin_of(stage, self.recipe.seed, files, sources, self.store)
        progress = Progress(self.run, stage.name)
        progress.report(state="running", fingerprint=origin.fingerprint())
        return StageRun(stage, origin, sources, files, self.store, progress)

    def must_wait(self, stage_run: StageRun) -> bool:
        """Whether another run holds the lease. If not, the artifact exists, or this run now has the lease."""
        if stage_run.progress.stop_requested():
            raise Stopped("Stopped.")
        if stage_run.work.open() or (holder := claim_lease(stage_run.work, self.run)) == self.run:
            return False
        header = holder.header()
        stage_run.progress.notify(
            f"Waiting for run {holder.id} of {holder.name} (process {header.pid} on {header.host}) to make it."
        )
        return True

    def finish_stage(self, stage: StageSpec, artifact: Snapshot, seconds: float = 0.0) -> None:
        """Give an evaluated artifact its version and tag, and check its gates."""
        series = self.store.version_index(self.recipe.name, stage.name)
        number = series.add(artifact)
        if self.tag:
            series.tag(self.tag, number)
        metrics = self._metrics(stage, artifact)
        earlier = {
            f"{name}.{key}": value for name in self.recipe.stages for key, value in self.run.stage(name).metrics.items()
        }
        failures = [failure for gate in stage.gates if (failure := gate_failure(gate, earlier | metrics))]
        worked = self.run.stage(stage.name).step is not None
        self.run.report(
            stage.name,
            state="gated" if failures else "done" if worked else "cached",
            artifact=str(series.reference(number)),
            path=str(artifact.directory),
            step=artifact.manifest.step,
            steps=artifact.manifest.step,
            checkpoint_step=max(self.store.work(artifact.fingerprint).checkpoint_steps(), default=None),
            seconds=seconds,
            metrics=metrics,
            fingerprint=artifact.fingerprint,
        )
        if failures:
            raise GateFailed(f"{series.reference(number)} is kept, but the run stops there. {'; '.join(failures)}.")

    def _metrics(self, stage: StageSpec, artifact: Snapshot) -> Metrics:
        metrics = {key: value for key, value in artifact.manifest.metrics.items() if key != "step"}
        for evaluation in stage.evaluations:
            path = evaluation_path(evaluation, self.store, artifact.manifest.digest, self._sources(stage))
            if result := stored_result(path):
                metrics |= result.metrics
        return metrics

    def _sources(self, stage: StageSpec) -> dict[str, Input]:
        return {source: self._input(source) for source in stage.sources()}

    def _input(self, source: str) -> Input:
        if source in self.outside:
            return self.outside[source]
        status = self.run.stage(source)
        artifact = self.store.work(status.fingerprint).open() if status.fingerprint else None
        if not artifact or not status.artifact:
            raise Damaged(f"The artifact of {source} has gone from the store. Run the recipe again to rebuild it.")
        return Stored(status.artifact, artifact)


def start_job(
    plan: Plan, store: Store, until: str | None = None, tag: str | None = None, submission: str | None = None
) -> Job:
    """Record a new run of the plan in the store."""
    stored = {name: source for name, source in plan.outside.items() if isinstance(source, Stored)}
    header = RunHeader(
        recipe=plan.recipe.document,
        stages=list(plan.recipe.stages),
        outside=[source.input_ref(store) for source in stored.values()],
        versions={name: source.name for name, source in stored.items()},
        until=until,
        tag=tag,
        job=submission,
    )
    return Job(plan.recipe, plan.outside, store, store.begin_run(plan.recipe.name, header), tag)
