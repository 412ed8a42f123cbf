"""Saving a task's learners as checkpoints and as the artifact.

Saving has two halves. In `_stage`, each rank copies its own shards to host memory while training waits. `_commit`
gathers and writes the files, and commits their manifest to the store. For a checkpoint, that is in the background.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import torch

from pipeline.config.branch import BEST_BEFORE, BRANCH
from pipeline.config.stage import TrainingConfig
from pipeline.core import fallbacks
from pipeline.core.background import BackgroundThread
from pipeline.core.devices import peak_bytes
from pipeline.core.distributed import ProcessGroup
from pipeline.store.details import Details, Environment, MemoryUse
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Manifest, Snapshot, Summary
from pipeline.store.migrations import index_earlier_trunks
from pipeline.store.trunks import trunks_like
from pipeline.store.work import ARTIFACT, checkpoint_slot, new_prefix
from pipeline.training import state
from pipeline.training.checkpoint_store import (
    Candidate,
    Pruner,
    commit_files,
    latest_checkpoint,
    open_verified,
)
from pipeline.training.context import StageRun
from pipeline.training.history import History
from pipeline.training.learner import MAIN, Learner, saved_weights, subfolder
from pipeline.training.task import SharedSteps, Task

# The host memory that a rank's shards may take until the background thread has written them. Any more are written
# while training waits.
_MAX_STAGED_BYTES = 16 * 2**30


@dataclass(frozen=True)
class _Staged:
    """One rank's part of a checkpoint or an artifact, copied out of the learners so that training can go on."""

    slot: str
    manifest: Manifest  # Without its files.
    written: list[Path]
    on_host: list[state.StateFile]
    pg: ProcessGroup


class Checkpointer:
    """Saves, finds and prunes one stage's checkpoints, and saves its artifact."""

    def __init__(self, stage_run: StageRun, pg: ProcessGroup, shared: SharedSteps) -> None:
        assert isinstance(stage_run.stage.config, TrainingConfig)
        self._run = stage_run
        self._config = stage_run.stage.config
        self._work = stage_run.work
        self._progress = stage_run.progress
        self._pg = pg
        self._shared = shared
        self._pruner = Pruner(stage_run, self._config.keep_checkpoints)
        self.steps_saved: set[int] = set()  # Replaced, never changed, as two threads use it.
        self.background = BackgroundThread()

    def latest(self) -> Snapshot | None:
        """The last intact checkpoint: this run's own, or one that another run saved within their shared steps.

        A branch that has neither goes on from its parent's.
        """
        checkpoint = latest_checkpoint(self._run, self._pg, self._shared_checkpoints) or self._input(BRANCH)
        if checkpoint:
            step = checkpoint.manifest.step or 0
            earlier = [saved for saved in self._pg.broadcast(self._work.checkpoint_steps) if saved < step]
            self.steps_saved = {step, *earlier}
        return checkpoint

    def save(self, task: Task, history: History, details: Details, shareable: bool) -> None:
        """Save everything that the next step depends on. It is written and committed in the background.

        A `shareable` checkpoint is one that a longer run may resume from. It is never pruned. While the loss is high,
        neither is `details.last_good_step`.
        """
        self.background.wait()
        appendix = history.cut()
        details.history = appendix.head
        details.updates = {learner.name: learner.engine.optimizer.updates for learner in task.learners}
        details.task = task.state_dict()
        loads = {learner.name: learner.balancer.load for learner in task.learners if learner.balancer}
        if loads:
            details.expert_load = {name: load.tolist() for name, load in loads.items() if load is not None}
        if self._config.best and history.best:
            details.best_step = int(history.best["step"])
        step = len(history)
        shared_fingerprint = self._fingerprint_until(step) if shareable else None
        staged = self._stage(checkpoint_slot(step), task, history, Summary(history[-1], details), shared_fingerprint)

        def prune() -> set[int]:
            return self._pruner.prune([details.best_step, details.last_good_step])

        def commit() -> None:
            if self._pg.is_main:
                appendix.write()
            self._commit(staged)
            self.steps_saved = self.steps_saved - staged.pg.broadcast(prune)
            if self._pg.is_main:
                self._progress.report(checkpoint_step=step)

        self.steps_saved = self.steps_saved | {step}
        self.background.start(commit)

    def save_artifact(self, task: Task, history: History, summary: Summary) -> Snapshot:
        """Save the main learner's weights, without optimizer state, as the stage's artifact."""
        self.background.wait()
        return self._commit(self._stage(ARTIFACT, task, history, summary))

    def load_best(self, learner: Learner, best_steps: Sequence[int], current: int) -> int:
        """Load the weights of the first of these steps whose checkpoint is intact, and return that step."""
        self.background.wait()
        chosen = current
        inherited = self._input(BEST_BEFORE)
        for step in best_steps[: best_steps.index(current)]:
            work = self._work
            if inherited and inherited.manifest.step == step:
                work = self._run.store.work(inherited.fingerprint)
            checkpoint, faults = open_verified(work, step, self._pg)
            if checkpoint and not faults:
                folder = checkpoint.folder_with(lambda name: state.OPTIMIZER not in name)
                state.load_weights(
                    learner.engine, replace(learner.engine.spec, checkpoint=saved_weights(checkpoint, folder))
                )
                chosen = step
                break
        if self._pg.is_main:
            lost = ""
            if chosen != best_steps[0]:
                lost = f" that is intact, as that of step {best_steps[0]} is damaged or gone"
            self._progress.notify(f"Keeping the checkpoint of step {chosen}, the best by `{self._config.best}`{lost}.")
        return chosen

    def _input(self, role: str) -> Snapshot | None:
        source = self._run.inputs.get(role)
        return source.snapshot if isinstance(source, Stored) else None

    def _fingerprint_until(self, step: int) -> str:
        """Equal for all runs that are the same up to this step. A manifest stores it as `trunk`."""
        origin = self._run.origin
        so_far = self._shared.settings(step)
        unset = [*self._config.lengths, *(key for key, value in so_far.items() if not value)]
        return origin.model_copy(update={"settings": {**origin.settings, **so_far}}).fingerprint(without=unset)

    def _shared_checkpoints(self) -> list[Candidate]:
        """List the shareable checkpoints of other runs, which this one would reach too."""
        if not self._shared.steps:
            return []
        store = self._run.store
        index_earlier_trunks(store)
        candidates = []
        for step, trunk, fingerprint in trunks_like(store.root, self._run.origin):
            is_other = fingerprint != self._work.fingerprint
            if is_other and step <= self._shared.steps and trunk == self._fingerprint_until(step):
                candidates.append((store.work(fingerprint), step))
        return candidates

    def _stage(
        self, slot: str, task: Task, history: History, summary: Summary, shared_fingerprint: str | None = None
    ) -> _Staged:
        is_artifact = slot == ARTIFACT
        learners = task.learners[:1] if is_artifact else task.learners
        background_pg = self._pg.on_host("checkpoints")
        with self._work.staging(self._pg.broadcast(new_prefix)) as staging:
            files: list[state.StateFile] = []
            for learner in learners:
                folder = staging.folder / subfolder(learner.name)
                files += state.weight_files(learner.engine, folder, loadable=learner.name == MAIN)
                if not is_artifact:
                    files += state.optimizer_files(learner.engine, folder)
            written = []
            if self._pg.is_main:  # It has written the config and the tokenizer.
                if not is_artifact:
                    task.write_files(staging.folder)
                written = [path for path in staging.folder.rglob("*") if path.is_file()]
                if is_artifact:
                    written.append(history.write_whole(staging.folder))
            state.check_finite(files, self._pg)
            fitting = sum(size <= _MAX_STAGED_BYTES * self._pg.size for size in accumulate(file.size for file in files))
            written += state.write_files(files[fitting:], background_pg)
            on_host = [file.on_host() for file in files[:fitting]]
        manifest = Manifest(
            origin=self._run.origin,
            product=self._config.product,
            prefix=staging.prefix,
            files={},
            step=len(history),
            trunk=shared_fingerprint,
            metrics=summary.metrics,
            details=self._with_provenance(summary.details, task),
        )
        return _Staged(slot, manifest, written, on_host, background_pg)

    def _commit(self, staged: _Staged) -> Snapshot:
        with self._work.staging(staged.manifest.prefix):
            written = staged.written + state.write_files(staged.on_host, staged.pg)
            staged.on_host.clear()
        return commit_files(self._work, staged.slot, staged.manifest, written, staged.pg)

    def _with_provenance(self, details: Details, task: Task) -> Details:
        engine = task.learners[0].engine
        device = self._pg.device
        fallbacks.share(self._pg)
        details = details.model_copy()
        details.setup = engine.setup.stored()
        details.memory = MemoryUse(peak_bytes=peak_bytes(device), estimated_bytes=engine.setup.estimated_bytes)
        details.settings = task.resolved_settings()
        details.environment = Environment.current(torch.cuda.get_device_name(device) if device.type == "cuda" else None)
        details.parameters = engine.spec.parameters
        details.whole_model = True
        details.fast_paths = fallbacks.in_use()
        details.fallbacks = fallbacks.faults()
        if task.data_stats:
            details.account = task.data_stats.stored()
        return details
