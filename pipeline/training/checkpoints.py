"""Saving checkpoints and the artifact, and finding the checkpoint to resume from.

Saving has two halves. In `_stage`, each rank copies its own shards to host memory while training waits. `_commit`
gathers and writes the files, and commits their manifest to the store. For a checkpoint, that is in the background.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from pipeline.config.stage import TrainingConfig
from pipeline.config.values import parse_duration
from pipeline.core import fallbacks
from pipeline.core.background import BackgroundThread
from pipeline.core.devices import peak_bytes
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Damaged
from pipeline.core.hardware import environment
from pipeline.io.paths import remove
from pipeline.models.corrections import fault_of
from pipeline.store.manifest import (
    BEST_STEP,
    HISTORY,
    LAST_GOOD_STEP,
    WHOLE_MODEL,
    Manifest,
    Metrics,
    Snapshot,
    Summary,
)
from pipeline.store.work import ARTIFACT, WorkDir, checkpoint_slot, new_prefix
from pipeline.training import state
from pipeline.training.balancing import EXPERT_LOAD
from pipeline.training.context import StageRun
from pipeline.training.learner import MAIN, Learner, saved_weights, subfolder
from pipeline.training.task import SharedSteps, Task

DEFAULT_SECONDS = 300
MAX_OVERHEAD = 0.05
# The host memory that a rank's shards may take until the background thread has written them. Any more are written
# while training waits.
_MAX_STAGED_BYTES = 16 * 2**30


class CheckpointTimer:
    """Decides when a checkpoint is due: by steps, by time, or by default so that saving stays within `MAX_OVERHEAD`."""

    def __init__(self, every: int | str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._every, self._clock = every, clock
        self._last, self._cost = clock(), 0.0

    def due(self, step: int) -> bool:
        if isinstance(self._every, int):
            return step % self._every == 0
        wait = parse_duration(self._every) if self._every else max(DEFAULT_SECONDS, self._cost / MAX_OVERHEAD)
        return self._clock() - self._last >= wait

    def saved(self, cost: float) -> None:
        self._last, self._cost = self._clock(), cost


def verify_checksums(snapshot: Snapshot, pg: ProcessGroup) -> list[str]:
    """Return the snapshot's faults, with its files sharded over the ranks.

    A remote corpus's checksums are skipped here, since its shards are checked as they are fetched.
    """
    if snapshot.remote and snapshot.manifest.product == "tokens":
        return pg.broadcast(lambda: snapshot.faults(checksums=False))
    by_rank = pg.all_gather(snapshot.faults(pg.shard(sorted(snapshot.manifest.files))))
    return [fault for faults in by_rank for fault in faults]


def read_history(checkpoint: Snapshot | None) -> list[Metrics]:
    return [json.loads(line) for line in checkpoint.path(HISTORY).read_text().splitlines()] if checkpoint else []


@dataclass(frozen=True)
class _Staged:
    """One rank's part of a checkpoint or an artifact, copied out of the learners so that training can go on."""

    slot: str
    manifest: Manifest  # Without its files.
    history: list[str]  # JSON lines.
    written: list[Path]
    on_host: list[state.StateFile]
    pg: ProcessGroup


class Checkpointer:
    """Saves, finds and prunes one stage's checkpoints, and saves its artifact."""

    def __init__(self, stage_run: StageRun, pg: ProcessGroup, trunk: SharedSteps) -> None:
        assert isinstance(stage_run.stage.config, TrainingConfig)
        self._run, self._config, self._pg = stage_run, stage_run.stage.config, pg
        self._work, self._progress = stage_run.work, stage_run.progress
        self._trunk = trunk
        self._history_lines: list[str] = []  # Each step is serialised once, and not for every checkpoint.
        self.steps_saved: set[int] = set()  # Replaced, never changed, as two threads use it.
        self.background = BackgroundThread()

    def latest(self) -> Snapshot | None:
        """The last intact checkpoint: this run's own, or one that another run saved within the trunk."""
        for work, step in self._pg.broadcast(self._candidates):
            checkpoint, faults = self._open_verified(work, step)
            if checkpoint and not faults:
                self.steps_saved = {step, *(s for s in self._pg.broadcast(self._work.checkpoint_steps) if s < step)}
                return checkpoint
            if faults and self._pg.is_main:
                self._progress.notify(
                    f"The checkpoint at step {step} is damaged, so an earlier one is used: {faults[0]}"
                )
                # Frees the slot for when training gets there again. The files stay until `gc`.
                remove(work.location(checkpoint_slot(step)))
        return None

    def save(self, task: Task, history: Sequence[Metrics], shareable: bool, last_good: int | None) -> None:
        """Save everything that the next step depends on. It is written and committed in the background.

        A `shareable` checkpoint is one that a longer run may resume from. It is never pruned. While the loss is high,
        neither is `last_good`, the last checkpoint from before it rose.
        """
        self.background.wait()
        updates = {learner.name: learner.engine.optimizer.updates for learner in task.learners}
        details: dict[str, Any] = {"updates": updates, "task": task.state_dict()}
        loads = {each.name: each.balancer.load for each in task.learners if each.balancer}
        if loads:
            details[EXPERT_LOAD] = {name: load.tolist() for name, load in loads.items() if load is not None}
        evaluated = (int(step[BEST_STEP]) for step in reversed(history) if BEST_STEP in step)
        kept = {BEST_STEP: next(evaluated, None) if self._config.best else None, LAST_GOOD_STEP: last_good}
        details |= {key: step for key, step in kept.items() if step}
        summary = Summary(history[-1], details)
        staged = self._stage(
            checkpoint_slot(len(history)),
            task,
            history,
            summary,
            self._trunk_fingerprint(len(history)) if shareable else None,
        )

        def commit() -> None:
            self._commit(staged)
            self.steps_saved = self.steps_saved - staged.pg.broadcast(lambda: self._prune(keep=set(kept.values())))
            if self._pg.is_main:
                self._progress.report(checkpoint_step=len(staged.history))

        self.steps_saved = self.steps_saved | {len(history)}
        self.background.start(commit)

    def save_artifact(self, task: Task, history: Sequence[Metrics], summary: Summary) -> Snapshot:
        """Save the main learner's weights, without optimizer state, as the stage's artifact."""
        self.background.wait()
        return self._commit(self._stage(ARTIFACT, task, history, summary))

    def load_best(self, learner: Learner, best_steps: Sequence[int], current: int) -> int:
        """Load the weights of the first of these steps whose checkpoint is intact, and return that step."""
        self.background.wait()
        chosen = current
        for step in best_steps[: best_steps.index(current)]:
            checkpoint, faults = self._open_verified(self._work, step)
            if checkpoint and not faults:
                folder = checkpoint.folder_with(lambda name: state.OPTIMIZER not in name)
                state.load_weights(
                    learner.engine, replace(learner.engine.spec, checkpoint=saved_weights(checkpoint, folder))
                )
                chosen = step
                break
        if self._pg.is_main:
            lost = (
                ""
                if chosen == best_steps[0]
                else f" that is intact, as that of step {best_steps[0]} is damaged or gone"
            )
            self._progress.notify(f"Keeping the checkpoint of step {chosen}, the best by `{self._config.best}`{lost}.")
        return chosen

    def _trunk_fingerprint(self, step: int) -> str:
        """Equal for all runs that are the same up to this step. A manifest stores it as `trunk`."""
        origin, so_far = self._run.origin, self._trunk.settings(step)
        unset = [*self._config.lengths, *(key for key, value in so_far.items() if not value)]
        return origin.model_copy(update={"settings": {**origin.settings, **so_far}}).fingerprint(without=unset)

    def _candidates(self) -> list[tuple[WorkDir, int]]:
        """List the checkpoints to try, latest first. At equal steps this run's own comes first."""
        own = [(self._work, step) for step in self._work.checkpoint_steps()]
        return sorted([*own, *self._shareable_checkpoints()], key=lambda candidate: -candidate[1])

    def _shareable_checkpoints(self) -> Iterator[tuple[WorkDir, int]]:
        """Yield the shareable checkpoints of other runs, which this one would reach too."""
        source = self._run.sources.get(self._run.stage.inputs.get("from", ""))
        for work in self._run.store.work_dirs() if self._trunk.steps else ():
            for step in work.checkpoint_steps() if work != self._work else ():
                checkpoint = _try_open(work, step)[0] if step <= self._trunk.steps else None
                is_same = checkpoint and checkpoint.manifest.trunk == self._trunk_fingerprint(step)
                if checkpoint and is_same and not fault_of(checkpoint, source):
                    yield work, step

    def _open_verified(self, work: WorkDir, step: int) -> tuple[Snapshot | None, list[str]]:
        checkpoint, faults = self._pg.broadcast(lambda: _try_open(work, step))
        return checkpoint, verify_checksums(checkpoint, self._pg) if checkpoint else faults

    def _stage(
        self, slot: str, task: Task, history: Sequence[Metrics], summary: Summary, trunk: str | None = None
    ) -> _Staged:
        self._history_lines += [json.dumps(step) + "\n" for step in history[len(self._history_lines) :]]
        background_pg = self._pg.on_host("checkpoints")
        with self._work.staging(self._pg.broadcast(new_prefix)) as staging:
            files: list[state.StateFile] = []
            for learner in task.learners[:1] if slot == ARTIFACT else task.learners:
                folder = staging.folder / subfolder(learner.name)
                files += state.weight_files(learner.engine, folder, loadable=learner.name == MAIN)
                files += [] if slot == ARTIFACT else state.optimizer_files(learner.engine, folder)
            # Rank 0 has written the config and the tokenizer.
            existing = staging.folder.rglob("*") if self._pg.is_main else ()
            written = [path for path in existing if path.is_file()]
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
            trunk=trunk,
            metrics=summary.metrics,
            details=summary.details | self._provenance(task),
        )
        return _Staged(slot, manifest, list(self._history_lines), written, on_host, background_pg)

    def _commit(self, staged: _Staged) -> Snapshot:
        """Every rank writes and checksums its files. Rank 0 then commits the checkpoint by creating its manifest."""
        written = list(staged.written)
        with self._work.staging(staged.manifest.prefix) as staging:
            written += state.write_files(staged.on_host, staged.pg)
            staged.on_host.clear()
            if staged.pg.is_main:
                (staging.folder / HISTORY).write_text("".join(staged.history))
                written.append(staging.folder / HISTORY)
            files = {name: file for own in staged.pg.all_gather(staging.seal(written)) for name, file in own.items()}
        manifest = staged.manifest.model_copy(update={"files": dict(sorted(files.items()))})
        return staged.pg.broadcast(lambda: self._work.commit(staged.slot, manifest))

    def _provenance(self, task: Task) -> dict[str, Any]:
        engine, device = task.learners[0].engine, self._pg.device
        fallbacks.share(self._pg)
        return {
            "setup": engine.setup.model_dump(exclude={"estimated_bytes"}, exclude_none=True),
            "memory": {"peak_bytes": peak_bytes(device), "estimated_bytes": engine.setup.estimated_bytes},
            "settings": task.learners[0].config.resolved_settings(),
            "environment": environment(torch.cuda.get_device_name(device) if device.type == "cuda" else None),
            "parameters": engine.spec.parameters,
            WHOLE_MODEL: True,
            **fallbacks.details(),
            **({"account": task.data_stats.as_json()} if task.data_stats else {}),
        }

    def _prune(self, keep: set[int | None]) -> set[int]:
        """Remove the checkpoints beyond `keep_checkpoints`, and return their steps."""
        prunable = [
            step
            for step in self._work.checkpoint_steps()
            if (checkpoint := _try_open(self._work, step)[0]) and not checkpoint.manifest.trunk
        ]
        branch_points = self._run.store.branch_points()
        pruned = [
            step
            for step in prunable[: -self._config.keep_checkpoints]
            if step not in keep and (self._work.fingerprint, checkpoint_slot(step)) not in branch_points
        ]
        for step in pruned:
            self._work.remove(checkpoint_slot(step))
        return set(pruned)


def _try_open(work: WorkDir, step: int) -> tuple[Snapshot | None, list[str]]:
    try:
        return work.open(checkpoint_slot(step)), []
    except Damaged as error:
        return None, [str(error)]
