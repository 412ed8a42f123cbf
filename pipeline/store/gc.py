"""Garbage collection: finding and removing the checkpoints and stray files that nothing needs."""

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
    what: str
    size: int
    paths: list[AnyPath]  # A manifest comes before its files.

    def remove(self) -> None:
        for path in self.paths:
            remove(path)


def find_garbage(store: Store) -> Iterator[Garbage]:
    """Never an artifact, nor anything of a stage that is running or that has a manifest which cannot be read."""
    known, contents = display_names(store), {}
    for work in store.works():
        with suppress(Damaged):
            contents[work] = {slot: snapshot for slot in work.slots() if (snapshot := work.open(slot))}
    branch_points = {
        (ingredient.fingerprint, checkpoint_slot(ingredient.step))
        for snapshots in contents.values()
        for snapshot in snapshots.values()
        for ingredient in snapshot.manifest.origin.inputs.values()
        if ingredient.step is not None
    } | store.branch_points()
    for work, snapshots in contents.items():
        if not lease_holder(work):
            pinned = {slot for fingerprint, slot in branch_points if fingerprint == work.fingerprint}
            yield from _garbage_in(work, snapshots, pinned, known)


def _garbage_in(
    work: WorkDir, snapshots: dict[str, Snapshot], pinned: set[str], known: dict[str, str]
) -> Iterator[Garbage]:
    checkpoints = [slot for slot in snapshots if slot.startswith("checkpoints/")]
    if ARTIFACT in snapshots and not (checkpoints and snapshots[ARTIFACT].faults()):
        needed, why = set(), "a checkpoint of a finished stage"
    else:
        # An unfinished or damaged stage resumes from its last checkpoint, which must be whole before the others go.
        whole = next((slot for slot in reversed(checkpoints) if not snapshots[slot].faults()), None)
        best = snapshots[whole].manifest.details.get(BEST_STEP) if whole else None
        needed, why = {whole, best and checkpoint_slot(best)}, "not the last whole checkpoint"
    for slot in checkpoints:
        checkpoint = snapshots[slot]
        if slot not in needed | pinned and not checkpoint.manifest.trunk:
            paths = [checkpoint.location, checkpoint.place]
            yield Garbage(f"{display_name(work, slot, known)}: {why}", checkpoint.size, paths)

    used = {file.prefix for snapshot in snapshots.values() for file in snapshot.manifest.files.values()}
    strays = [path for path in sorted_glob(work.files_root, "*") if path.name not in used]
    if strays := strays + (sorted_glob(work.root, "**/.*.draft") if isinstance(work.root, Path) else []):
        size = sum(size for path in strays for size in sizes(path).values())
        yield Garbage(f"{display_name(work, ARTIFACT, known)}: files that no manifest lists", size, strays)


def remove_garbage(store: Store, offered: list[Garbage]) -> list[Garbage]:
    """Remove what was listed and is garbage still, since a run may have begun while the user read the list."""
    removed = [item for item in find_garbage(store) if item in offered]
    for item in removed:
        item.remove()
    return removed
