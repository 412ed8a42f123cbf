"""Garbage collection: finding and removing unneeded checkpoints and orphaned files."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import Damaged
from pipeline.core.paths import AnyPath, remove, sizes, sorted_glob
from pipeline.store.manifest import BEST_STEP, Snapshot
from pipeline.store.store import Store, display_name, display_names
from pipeline.store.work import ARTIFACT, WorkDir, checkpoint_slot, lease_holder


@dataclass(frozen=True)
class Garbage:
    """A checkpoint or a set of orphaned files that can be deleted."""

    what: str
    size: int
    paths: list[AnyPath]  # In deletion order: a manifest comes before its files.

    def remove(self) -> None:
        for path in self.paths:
            remove(path)


def find_garbage(store: Store) -> Iterator[Garbage]:
    """Yield what can be deleted. Artifacts are kept, as is all of a stage that is running or has a corrupt manifest."""
    names, snapshots_by_work = display_names(store), {}
    for work in store.work_dirs():
        with suppress(Damaged):
            snapshots_by_work[work] = {slot: snapshot for slot in work.slots() if (snapshot := work.open(slot))}
    branch_points = {
        (input_ref.fingerprint, checkpoint_slot(input_ref.step))
        for snapshots in snapshots_by_work.values()
        for snapshot in snapshots.values()
        for input_ref in snapshot.manifest.origin.inputs.values()
        if input_ref.step is not None
    } | store.branch_points()
    for work, snapshots in snapshots_by_work.items():
        if not lease_holder(work):
            pinned = {slot for fingerprint, slot in branch_points if fingerprint == work.fingerprint}
            yield from _garbage_in(work, snapshots, pinned, names)


def _garbage_in(
    work: WorkDir, snapshots: dict[str, Snapshot], pinned: set[str], names: dict[str, str]
) -> Iterator[Garbage]:
    checkpoints = [slot for slot in snapshots if slot.startswith("checkpoints/")]
    if ARTIFACT in snapshots and not (checkpoints and snapshots[ARTIFACT].faults()):
        needed, reason = set(), "a checkpoint of a finished stage"
    else:
        # An unfinished or damaged stage resumes from its last intact checkpoint, so verify before deleting the rest.
        last_intact = next((slot for slot in reversed(checkpoints) if not snapshots[slot].faults()), None)
        best = snapshots[last_intact].manifest.details.get(BEST_STEP) if last_intact else None
        needed, reason = {last_intact, best and checkpoint_slot(best)}, "not the last intact checkpoint"
    for slot in checkpoints:
        checkpoint = snapshots[slot]
        if slot not in needed | pinned and not checkpoint.manifest.trunk:
            paths = [checkpoint.location, checkpoint.directory]
            yield Garbage(f"{display_name(work, slot, names)}: {reason}", checkpoint.size, paths)

    used = {file.prefix for snapshot in snapshots.values() for file in snapshot.manifest.files.values()}
    orphans = [path for path in sorted_glob(work.files_root, "*") if path.name not in used]
    if orphans := orphans + (sorted_glob(work.root, "**/.*.draft") if isinstance(work.root, Path) else []):
        size = sum(size for path in orphans for size in sizes(path).values())
        yield Garbage(f"{display_name(work, ARTIFACT, names)}: files that no manifest lists", size, orphans)


def remove_garbage(store: Store, listed: list[Garbage]) -> list[Garbage]:
    """Remove the listed items that are still garbage, since a run may have started while the user read the list."""
    removed = [item for item in find_garbage(store) if item in listed]
    for item in removed:
        item.remove()
    return removed
