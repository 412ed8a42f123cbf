"""Removing a version, a checkpoint or an unfinished stage.

Manifests go first, then files, and last the names. So after a kill nothing visible lacks a file, and the same name
still leads to what is left. Whatever has another name stays: an artifact that another recipe has as a version too,
and a stage's tagged checkpoints.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pipeline.core.errors import BatonError, Damaged, UsageError
from pipeline.io.paths import AnyPath, create, remove_or_fail, sizes, sorted_glob
from pipeline.store.dependents import (
    descendants,
    input_digests,
    live_user,
    other_names,
    rankings_of,
    unfinished_runs,
    unfinished_stage,
)
from pipeline.store.history import history_files
from pipeline.store.manifest import InputRef, Snapshot
from pipeline.store.names import REMOVED_VERSION, ArtifactRef, TaggedCheckpoint
from pipeline.store.runs import Run
from pipeline.store.store import Store
from pipeline.store.tags import delete_tag
from pipeline.store.unfinished import UnfinishedStage, find_unfinished
from pipeline.store.work import (
    MAX_CONCURRENT_REQUESTS,
    WorkDir,
    checkpoint_slot,
    claim_lease,
    command_run,
    removed_slot,
)

FindFault = Callable[[Snapshot, Store], str | None]


@dataclass(frozen=True)
class Removal:
    """What removing one name would do."""

    name: ArtifactRef
    work: WorkDir
    slots: list[str]
    files: list[AnyPath]
    dependents: list[str]
    version: int | None = None  # Its number, if it is a version.
    is_current: bool = False
    tags: Sequence[ArtifactRef] = ()
    kept_for: Sequence[str] = ()  # The other names that keep some or all of its files.
    shared_with: Sequence[str] = ()  # The other names of the same work, which lose it too.

    @cached_property
    def size(self) -> int:
        """The bytes that it frees. A corpus has thousands of folders, so this lists the work directory once."""
        root = str(self.work.root)
        doomed = {*map(str, self.files), *(str(self.work.location(slot)) for slot in self.slots)}
        total = sum(sum(sizes(path).values()) for path in self.files if not str(path).startswith(root))
        for path, size in sizes(self.work.root).items():
            parts = path.removeprefix(f"{root}/").split("/")
            if any("/".join([root, *parts[:depth]]) in doomed for depth in (1, 2)):
                total += size
        return total

    @property
    def result_slots(self) -> list[str]:
        """Those of the artifact and the checkpoints."""
        return [slot for slot in self.slots if not slot.startswith("parts/")]

    @property
    def checkpoint_steps(self) -> list[int]:
        return [int(slot.partition("/")[2]) for slot in self.slots if slot.startswith("checkpoints/")]


def plan_removal(store: Store, reference: ArtifactRef) -> Removal:
    """Work out what would go. Raise if a live run needs it."""
    tagged = store.tagged_checkpoint(reference)
    step = reference.step
    if step is None and tagged:
        step = tagged.step
    if step is not None:
        removal = _plan_checkpoint(store, reference, step)
    else:
        unfinished = find_unfinished(store, reference)
        removal = _plan_unfinished(store, unfinished) if unfinished else _plan_version(store, reference)
    _refuse_if_used(removal, live_user(store, removal.work.fingerprint))
    return removal


def carry_out(store: Store, reference: ArtifactRef, removal: Removal, find_fault: FindFault) -> None:
    """Remove what was planned, unless the store has changed since. The lease keeps runs from the stage meanwhile."""
    work = removal.work
    with command_run(store.root, removal.name.name) as own_run:
        holder = claim_lease(work, own_run)
        _refuse_if_used(removal, None if holder == own_run else holder)
        if plan_removal(store, reference) != removal:
            raise UsageError(f"{removal.name}, or what depends on it, has just changed. Repeat the command.")
        _keep_records(store, removal, find_fault)
        _withdraw_manifests(store, removal)
        _remove_all(removal.files)
        if removal.version:
            store.version_index(reference.name, reference.stage).remove(removal.version)
        for tag in removal.tags:
            assert tag.label
            delete_tag(store, tag, tag.label)


def _keep_records(store: Store, removal: Removal, find_fault: FindFault) -> None:
    """Descendants need to know how their inputs were made, and whether an earlier release made them wrongly."""
    work = removal.work
    needed = input_digests(store)
    for slot in removal.result_slots:
        snapshot = None
        with suppress(Damaged):
            snapshot = work.open(slot)
        if not snapshot or snapshot.manifest.digest not in needed:
            continue
        details = snapshot.manifest.details.model_copy(update={"history": None})
        with suppress(BatonError, OSError):  # Its files may be damaged.
            details.fault = find_fault(snapshot, store)
        record = snapshot.manifest.model_copy(update={"details": details})
        record.replace(work.location(removed_slot(record.digest)))


def _withdraw_manifests(store: Store, removal: Removal) -> None:
    """A run records what it uses and then opens it. So once the manifests have gone, one more look finds any user."""
    work = removal.work
    locations = [work.location(slot) for slot in removal.result_slots]
    contents = {location: location.read_bytes() for location in locations}
    for location in reversed(locations):  # The artifact is last, or a kill would leave a stage that seems unfinished.
        remove_or_fail(location)
    user = live_user(store, work.fingerprint)
    if user:
        for location, content in contents.items():
            create(location, content)
        _refuse_if_used(removal, user)
    _remove_all([work.location(slot) for slot in removal.slots if slot.startswith("parts/")])


def _remove_all(paths: Sequence[AnyPath]) -> None:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as threads:
        list(threads.map(remove_or_fail, paths))


def _refuse_if_used(removal: Removal, user: Run | None) -> None:
    if user:
        raise UsageError(
            f"{removal.name} is in use by run {user.id} of {user.name}, so it stays. Wait for that to end, or stop it."
        )


def _plan_version(store: Store, reference: ArtifactRef) -> Removal:
    index, number = store.resolve(reference)
    name = index.reference(number)
    version = index.version(number) or REMOVED_VERSION
    tags = [replace(name, label=tag) for tag, record in index.all_tags().items() if record.version == number]
    if version == REMOVED_VERSION and not tags:
        raise UsageError(f"{name} has been removed already.")
    work = store.work(version.fingerprint)
    artifact = None
    with suppress(Damaged):
        artifact = work.open()
    # After `verify --discard`, the same recipe may have made other bits, which are another version's.
    is_replaced = artifact is not None and artifact.manifest.digest != version.digest
    other_versions = [str(other) for other, record in store.versions() if record == version and other != name]

    if is_replaced or other_versions:

        def is_target(ref: InputRef) -> bool:
            return ref.name.partition("@")[0] == str(name)

        files = [] if is_replaced else [_event_files(store, name, work)]
        dependents = [*descendants(store, is_target), *unfinished_runs(store, is_target)]
        removal = Removal(name, work, slots=[], files=files, dependents=dependents, kept_for=other_versions)
    else:
        removal = _plan_work(store, name, work)
    return replace(removal, version=number, is_current=store.current_version(index) == number, tags=tags)


def _plan_unfinished(store: Store, stage: UnfinishedStage) -> Removal:
    removal = _plan_work(store, stage.name, stage.work)
    return replace(removal, shared_with=other_names(store, stage.name, stage.work))


def _plan_work(store: Store, name: ArtifactRef, work: WorkDir) -> Removal:
    """Plan to remove all of a work directory but its tagged checkpoints."""
    tagged = dict(_checkpoint_tags(work, store))
    kept_steps = {checkpoint.step for checkpoint in tagged.values()}
    kept_slots = set(map(checkpoint_slot, kept_steps))
    slots = [slot for slot in work.slots() if slot not in kept_slots]
    files = [_event_files(store, name, work), work.root / "rollouts", work.wandb_run, *_files_left_unused(work, slots)]

    def is_target(ref: InputRef) -> bool:
        return ref.fingerprint == work.fingerprint and ref.step not in kept_steps

    dependents = [*descendants(store, is_target), *unfinished_runs(store, is_target), *rankings_of(store, work)]
    return Removal(name, work, slots, files, dependents, kept_for=list(map(str, tagged)))


def _event_files(store: Store, name: ArtifactRef, work: WorkDir) -> AnyPath:
    return store.root / "tensorboard" / name.name / name.stage / work.fingerprint[:8]


def _plan_checkpoint(store: Store, reference: ArtifactRef, step: int) -> Removal:
    work = store.work_of(reference)
    tags = [tag for tag, checkpoint in _checkpoint_tags(work, store) if checkpoint.step == step]
    slots = [checkpoint_slot(step)] if step in work.checkpoint_steps() else []
    if not slots and not tags:
        store.open(reference)  # It raises, and lists the steps that there are.
    with suppress(Damaged):
        checkpoint = work.open(checkpoint_slot(step))
        tagged = store.tagged_checkpoint(reference)
        if checkpoint and tagged and reference.step is None and tagged.digest != checkpoint.manifest.digest:
            store.open(reference)  # It raises, since the tag's own checkpoint has been discarded.
    files = _files_left_unused(work, slots)

    def is_target(ref: InputRef) -> bool:
        return (ref.fingerprint, ref.step) == (work.fingerprint, step)

    dependents = [*descendants(store, is_target), *unfinished_runs(store, is_target), *unfinished_stage(work, step)]
    name = store.checkpoint_name(reference, TaggedCheckpoint(fingerprint=work.fingerprint, digest="", step=step))
    return Removal(name, work, slots, files, dependents, tags=tags, shared_with=other_names(store, name, work))


def _checkpoint_tags(work: WorkDir, store: Store) -> Iterator[tuple[ArtifactRef, TaggedCheckpoint]]:
    for index in store.version_indexes():
        for tag, checkpoint in index.checkpoint_tags().items():
            if checkpoint.fingerprint == work.fingerprint:
                yield replace(index.bare_name, label=tag), checkpoint


def _files_left_unused(work: WorkDir, removed_slots: Sequence[str]) -> list[AnyPath]:
    removed = set(removed_slots)
    opened = (work.open(slot) for slot in work.slots() if slot not in removed)
    kept: list[Snapshot] = [snapshot for snapshot in opened if snapshot]
    prefixes = {file.prefix for snapshot in kept for file in snapshot.manifest.files.values()}
    history = history_files(work, kept)
    folders = [path for path in sorted_glob(work.files_root, "*") if path.name not in prefixes]
    return folders + [path for path in sorted_glob(work.history_root, "*.jsonl") if path not in history]
