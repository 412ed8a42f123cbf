"""A stage's checkpoints in the store: finding the one to resume from, committing, and pruning.

What the files hold is up to the caller, so Baton's own loop and TRL's trainers both use this.
"""

import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from pipeline.config.values import parse_duration
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import Damaged
from pipeline.io.paths import remove
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.migrations import hold_if_branch_point
from pipeline.store.work import CHECKPOINT_SECONDS, WorkDir, checkpoint_slot
from pipeline.training.context import StageRun

MAX_OVERHEAD = 0.05

Candidate = tuple[WorkDir, int]  # A checkpoint's work directory and step.


class CheckpointTimer:
    """Decides when a checkpoint is due: by steps, by time, or by default so that saving stays within `MAX_OVERHEAD`."""

    def __init__(self, every: int | str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._every = every
        self._clock = clock
        self._last_saved = clock()
        self._cost = 0.0

    def due(self, step: int) -> bool:
        if isinstance(self._every, int):
            return step % self._every == 0
        wait = parse_duration(self._every) if self._every else max(CHECKPOINT_SECONDS, self._cost / MAX_OVERHEAD)
        return self._clock() - self._last_saved >= wait

    def saved(self, cost: float) -> None:
        self._last_saved = self._clock()
        self._cost = cost


def latest_checkpoint(
    stage_run: StageRun, pg: ProcessGroup, others: Callable[[], Sequence[Candidate]] = list
) -> Snapshot | None:
    """Return the last intact checkpoint. `others` lists those of other runs that would do, and is called on rank 0."""

    def candidates() -> list[Candidate]:
        own = [(stage_run.work, step) for step in stage_run.work.checkpoint_steps()]
        return sorted([*own, *others()], key=lambda candidate: -candidate[1])  # At equal steps, its own comes first.

    for work, step in pg.broadcast(candidates):
        if pg.is_main and work != stage_run.work:
            work.hold(step, stage_run.work.fingerprint)  # So that `baton rm` spares it.
        checkpoint, faults = open_verified(work, step, pg)
        if checkpoint and not faults:
            return checkpoint
        if faults and pg.is_main:
            stage_run.progress.notify(
                f"The checkpoint at step {step} is damaged, so an earlier one is used: {faults[0]}"
            )
            # Frees the slot for when training gets there again. The files stay until `gc`.
            remove(work.location(checkpoint_slot(step)))
    return None


def commit_files(work: WorkDir, slot: str, manifest: Manifest, written: Sequence[Path], pg: ProcessGroup) -> Snapshot:
    """Every rank checksums the files that it has `written` under the manifest's prefix. Rank 0 then commits them."""
    with work.staging(manifest.prefix) as staging:
        by_rank = pg.all_gather(staging.seal(written))
    files = {name: file for sealed in by_rank for name, file in sealed.items()}
    complete = manifest.model_copy(update={"files": dict(sorted(files.items()))})
    return pg.broadcast(lambda: work.commit(slot, complete))


class Pruner:
    """Removes a stage's old checkpoints. It reads each manifest once, and nothing outside the work directory."""

    def __init__(self, stage_run: StageRun, keep_last: int) -> None:
        self._store = stage_run.store
        self._work = stage_run.work
        self._keep_last = keep_last
        self._is_shareable: dict[int, bool] = {}

    def prune(self, keep_steps: Collection[int | None] = ()) -> set[int]:
        """Remove all but the last few, and return their steps. One that is tagged, or that a run builds on, stays."""
        steps = self._work.checkpoint_steps()
        if len(steps) <= self._keep_last:
            return set()
        unshared = [step for step in steps if self._is_prunable(step)]
        pruned = set(unshared[: -self._keep_last]) - set(keep_steps) - self._work.held_steps()
        for step in sorted(pruned):
            self._work.remove(checkpoint_slot(step))
            del self._is_shareable[step]
        return pruned

    def _is_prunable(self, step: int) -> bool:
        if step not in self._is_shareable:
            checkpoint, _ = try_open(self._work, step)
            if not checkpoint:
                return False
            hold_if_branch_point(checkpoint, self._store)
            self._is_shareable[step] = bool(checkpoint.manifest.trunk)
        return not self._is_shareable[step]


def try_open(work: WorkDir, step: int) -> tuple[Snapshot | None, list[str]]:
    """Return the checkpoint, or else the fault of its manifest."""
    try:
        return work.open(checkpoint_slot(step)), []
    except Damaged as error:
        return None, [str(error)]


def open_verified(work: WorkDir, step: int, pg: ProcessGroup) -> tuple[Snapshot | None, list[str]]:
    """Return the checkpoint, and the faults of its manifest or its files."""
    checkpoint, faults = pg.broadcast(lambda: try_open(work, step))
    if checkpoint:
        faults = verify_checksums(checkpoint, pg)
    return checkpoint, faults


def verify_checksums(snapshot: Snapshot, pg: ProcessGroup) -> list[str]:
    """Return the snapshot's faults, with its files sharded over the ranks.

    A remote corpus's checksums are skipped here, since its shards are checked as they are fetched.
    """
    if snapshot.remote and snapshot.manifest.product == "tokens":
        return pg.broadcast(lambda: snapshot.faults(checksums=False))
    by_rank = pg.all_gather(snapshot.faults(pg.shard(sorted(snapshot.manifest.files))))
    return [fault for faults in by_rank for fault in faults]
