"""The store's top level, and lookup of artifacts, checkpoints and runs by name."""

import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pipeline.core.errors import Damaged, UsageError, suggest
from pipeline.io.cache import local_folder
from pipeline.io.outputs import check_writable
from pipeline.io.paths import AnyPath, RemotePath, modified, remove, sorted_glob
from pipeline.store.manifest import InputRef, Snapshot
from pipeline.store.names import (
    NAME,
    REMOVED_VERSION,
    UNFINISHED,
    ArtifactRef,
    Current,
    Tag,
    TaggedCheckpoint,
    Version,
    VersionIndex,
    is_version_label,
    unfinished_label,
)
from pipeline.store.runs import Run, RunHeader
from pipeline.store.work import ARTIFACT, WorkDir, checkpoint_slot, removed_slot

_ABANDONED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Store:
    """A folder or an object-store prefix that holds artifacts, checkpoints and runs."""

    root: AnyPath

    @classmethod
    def at(cls, uri: str | Path | None = None) -> Self:
        """Locate a store without opening or creating it. Folders are created on the first write."""
        location = str(uri or os.environ.get("BATON_STORE") or "baton-store").removeprefix("file://")
        if "://" in location:
            return cls(RemotePath.checked(location))
        root = Path(location).expanduser().resolve()
        if root.exists() and not root.is_dir():
            raise UsageError(f"The store must be a folder, and {root} is a file.")
        return cls(root)

    def work(self, fingerprint: str) -> WorkDir:
        return WorkDir(self.root / "work" / fingerprint)

    def work_dirs(self) -> list[WorkDir]:
        return [WorkDir(path) for path in sorted_glob(self.root, "work/*/")]

    def version_index(self, name: str, stage: str) -> VersionIndex:
        return VersionIndex(self.root / "names" / name / stage)

    def version_indexes(self) -> list[VersionIndex]:
        return [VersionIndex(path) for path in sorted_glob(self.root, "names/*/*/")]

    def versions(self) -> Iterator[tuple[ArtifactRef, Version]]:
        """Yield the intact record of every version, whether or not its artifact is still there."""
        for index in self.version_indexes():
            for number in index.numbers():
                version = index.version_if_intact(number)
                if version and version != REMOVED_VERSION:
                    yield index.reference(number), version

    def begun_stages(self, name: str | None = None) -> Iterator[tuple[ArtifactRef, str]]:
        """Yield the name and fingerprint of each stage that a run has begun or reused, from the newest run back."""
        for run in self._run_folders(name):
            header = run.header_if_intact()
            if not header:
                continue
            for stage in header.stages:
                fingerprint = run.stage(stage).fingerprint
                if fingerprint:
                    yield ArtifactRef(run.name, stage), fingerprint

    def begin_run(self, name: str, header: RunHeader) -> Run:
        check_store(self.root)
        for ref in header.outside:
            if ref.fingerprint and ref.step:
                self.work(ref.fingerprint).hold(ref.step, "runs")
        return Run.begin(self.root / "runs" / name, header)

    def runs(self, name: str | None = None) -> list[Run]:
        """Return the runs of one recipe, or of all recipes, newest first."""
        return [run for run in self._run_folders(name) if (run.root / "run.json").exists()]

    def plain_runs(self, name: str | None = None) -> Iterator[Run]:
        """Return the runs that are not points of a sweep, newest first. Each is read only when it is reached."""
        return filter(Run.is_plain, self._run_folders(name))

    def last_begun(self, name: str, stage: str) -> str | None:
        """Return the fingerprint that the stage had in the last run that reached it. Sweeps' runs are not read."""
        runs = (run for run in self._run_folders(name) if not run.has_sweep_id)
        return next(filter(None, (run.stage(stage).fingerprint for run in runs)), None)

    def _run_folders(self, name: str | None) -> list[Run]:
        if name and not re.fullmatch(NAME, name):
            return []
        return sorted(map(Run, self.root.glob(f"runs/{name or '*'}/*/")), key=lambda run: run.id, reverse=True)

    def has_recipe(self, name: str) -> bool:
        return any((self.root / folder / name).exists() for folder in ("names", "runs"))

    def recipe_names(self) -> set[str]:
        return {path.name for pattern in ("runs/*/", "names/*/") for path in self.root.glob(pattern)}

    def latest_run(self, name: str | None = None) -> Run:
        for run in self._run_folders(name):
            if run.header_if_intact():  # `verify` reports a damaged one.
                return run
        names = self.recipe_names()
        if name and names:
            raise UsageError(f"The store {self.root} has no run of `{name}`. {suggest(name, names)}")
        raise UsageError(f"The store {self.root} has no runs. Start one with `baton run`, or give `--store`.")

    def branch_points(self) -> set[tuple[str | None, str]]:
        """Return the fingerprint and slot of every checkpoint that is tagged, or that a run has started from."""
        points: set[tuple[str | None, str]] = set()
        for index in self.version_indexes():
            points |= {
                (tagged.fingerprint, checkpoint_slot(tagged.step)) for tagged in index.checkpoint_tags().values()
            }
        for run in self.runs():
            with suppress(Damaged):
                points |= {(ref.fingerprint, checkpoint_slot(ref.step)) for ref in run.header().outside if ref.step}
        return points

    def artifacts(self, warn: Callable[[str], None] | None = None) -> Iterator[tuple[ArtifactRef, Snapshot]]:
        """Yield every artifact that has a version. One with a damaged record is left out, with a warning."""
        for index in self.version_indexes():
            for number in index.numbers():
                try:
                    artifact = self.artifact(index, number)
                    if artifact:
                        yield index.reference(number), artifact
                except Damaged as error:
                    if warn:
                        warn(f"{index.reference(number)} is left out. {error} See `baton verify`.")

    def tagged(self) -> Iterator[tuple[ArtifactRef, Snapshot, list[str]]]:
        """Yield each version and checkpoint that has tags, with them, once for each stage that names it."""
        for index in self.version_indexes():
            names = defaultdict(list)
            for name, tag in index.all_tags().items():
                names[tag].append(name)
            for tag, tags in names.items():
                label = f"v{tag.version}" if tag.version else tags[-1]
                with suppress(Damaged, UsageError):  # `verify` reports it, or has discarded it.
                    reference, snapshot = self.open(replace(index.bare_name, label=label))
                    yield reference, snapshot, tags

    def tags_of(self, name: str, snapshot: Snapshot) -> list[str]:
        """Return the tags of an artifact or a checkpoint, under the stage that `name` has."""
        reference = ArtifactRef.parse(name)
        return self.version_index(reference.name, reference.stage).tags_of(snapshot) if reference else []

    def open(self, reference: ArtifactRef) -> tuple[ArtifactRef, Snapshot]:
        """Open an artifact or a checkpoint. The reference is returned with its exact version, or with its step."""
        if reference.step is not None:
            return reference, self._checkpoint(reference, reference.step)
        tagged = self.tagged_checkpoint(reference)
        if tagged:
            checkpoint = self._checkpoint(reference, tagged.step)
            if checkpoint.manifest.digest != tagged.digest:
                raise UsageError(f"{reference} has been discarded. To use the new step {tagged.step}, tag it again.")
            return self.checkpoint_name(reference, tagged), checkpoint
        attempt = self.labelled_work(reference)
        if attempt:
            steps = ", ".join(map(str, attempt.checkpoint_steps())) or "none"
            raise UsageError(f"Name a checkpoint of {reference}, with `@STEP`. Available steps: {steps}.")
        index, number = self.resolve(reference)
        artifact = self.artifact(index, number)
        if artifact:
            return index.reference(number), artifact
        if index.is_removed(number):
            latest = index.latest()
            advice = f"Name another version, such as {index.reference(latest)}" if latest else "Run its recipe again"
            raise UsageError(f"{index.reference(number)} has been removed. {advice}.")
        raise UsageError(f"{index.reference(number)} has been discarded. Run its recipe to rebuild it.")

    def manifest_of(self, reference: ArtifactRef) -> AnyPath:
        """Return the path of a reference's manifest, even if the manifest is damaged."""
        try:
            return self.open(reference)[1].location
        except Damaged:
            tagged = self.tagged_checkpoint(reference)
            step = reference.step or (tagged.step if tagged else None)
            if step is not None:
                return self.work_of(reference).location(checkpoint_slot(step))
            index, number = self.resolve(reference)
            version = index.version(number)
            assert version
            return self.work(version.fingerprint).location(ARTIFACT)

    def tagged_checkpoint(self, reference: ArtifactRef) -> TaggedCheckpoint | None:
        if not reference.label or is_version_label(reference.label):
            return None
        tag = Tag.read_if_intact(self.version_index(reference.name, reference.stage).tag_path(reference.label))
        return tag.checkpoint if tag else None

    def checkpoint_name(self, reference: ArtifactRef, tagged: TaggedCheckpoint) -> ArtifactRef:
        """Name a tagged checkpoint by its version, which cannot move. Until its stage has one, the tag stays."""
        index = self.version_index(reference.name, reference.stage)
        with suppress(Damaged):
            artifact = self.work(tagged.fingerprint).open()
            number = index.find(artifact) if artifact else None
            if number:
                reference = index.reference(number)
        return replace(reference, step=tagged.step)

    def resolve(self, reference: ArtifactRef) -> tuple[VersionIndex, int]:
        """Return the version that a reference means, whether or not it is still there."""
        index = self.version_index(reference.name, reference.stage)
        name = str(index.bare_name)
        if index.is_empty() and not (reference.label and index.all_tags()):
            known = [str(other.bare_name) for other in self.version_indexes()]
            raise UsageError(f"The store {self.root} has no artifact of {name}. {suggest(name, known)}")
        number = index.lookup(reference.label) if reference.label else self.current_version(index)
        if number is None:
            raise UsageError(
                f"Only sweeps have made {name}, in {len(index.numbers())} versions. Name one as `{name}:TAG` or "
                f"`{name}:vN`, which `baton ls {name}` lists. "
                "Or run the recipe with the best point's settings, which reuses it."
            )
        return index, number

    def current_version(self, index: VersionIndex) -> int | None:
        """Return the version that the bare name means, or None if there are only several points of sweeps."""
        current = Current.read_if_intact(index.current_path)
        if current and current.version:
            return current.version
        numbers = index.numbers()
        if len(numbers) == 1:
            return numbers[0]
        return (current or self._current_by_runs(index)).version

    def hold_current_version(self, index: VersionIndex) -> None:
        """Record the current version if it is not recorded yet. A sweep does so before it adds versions of its own."""
        if not index.current_path.exists():
            self._current_by_runs(index).create(index.current_path)

    def _current_by_runs(self, index: VersionIndex) -> Current:
        """Work out the current version where its record is damaged, or an earlier release wrote none."""
        numbers = {str(index.reference(number)): number for number in index.numbers()}
        if not numbers:
            return Current(version=None)
        name = index.bare_name.name
        stage = index.bare_name.stage
        for run in self.plain_runs(name):
            number = numbers.get(run.stage(stage).artifact or "")
            if number:
                return Current(version=number)
        # Only sweeps' runs name a version. One that they do not name is from a plain run whose record was deleted.
        swept = {run.stage(stage).artifact for run in self.runs(name)}
        unswept = [number for version, number in numbers.items() if version not in swept]
        return Current(version=max(unswept, default=None))

    def artifact(self, index: VersionIndex, number: int) -> Snapshot | None:
        """Open a numbered version, or return None if it has been discarded."""
        version = index.version(number)
        if not version:
            return None
        artifact = self.work(version.fingerprint).open()
        return artifact if artifact and artifact.manifest.digest == version.digest else None

    def open_input(self, ref: InputRef) -> Snapshot | None:
        """Open a result's input, or return None unless it is in this store and unchanged."""
        if not ref.fingerprint:
            return None
        slot = ARTIFACT if ref.step is None else checkpoint_slot(ref.step)
        with suppress(Damaged):
            snapshot = self.work(ref.fingerprint).open(slot)
            if snapshot and snapshot.manifest.digest == ref.digest:
                return snapshot
        return None

    def removed_input(self, ref: InputRef) -> Snapshot | None:
        """Return the record of an input that `baton rm` has removed. It has a manifest, and no files."""
        with suppress(Damaged):
            return self.work(ref.fingerprint).open(removed_slot(ref.digest)) if ref.fingerprint else None
        return None

    def _checkpoint(self, reference: ArtifactRef, step: int) -> Snapshot:
        work = self.work_of(reference)
        checkpoint = work.open(checkpoint_slot(step))
        if checkpoint:
            return checkpoint
        steps = ", ".join(map(str, work.checkpoint_steps())) or "none"
        raise UsageError(f"{replace(reference, step=None)} has no checkpoint at step {step}. Available steps: {steps}.")

    def work_of(self, reference: ArtifactRef) -> WorkDir:
        """Return a reference's work directory. A bare name's is that of the stage's last plain run, finished or not.

        If that run itself branched from this reference, its resolution is reused, so that the same command resumes it.
        """
        tagged = self.tagged_checkpoint(reference)
        if tagged:
            return self.work(tagged.fingerprint)
        attempt = self.labelled_work(reference)
        if attempt:
            return attempt
        if reference.label is None:
            for run in self.plain_runs(reference.name):
                fingerprint = run.stage(reference.stage).fingerprint
                if fingerprint:
                    resolved = (ref.fingerprint for ref in run.header().outside if ref.name == str(reference))
                    return self.work(next(resolved, None) or fingerprint)
            index = self.version_index(reference.name, reference.stage)
            fingerprints = {tag.fingerprint for tag in index.checkpoint_tags().values() if tag.step == reference.step}
            if len(fingerprints) == 1 and not index.numbers():  # A copied checkpoint comes without its run.
                return self.work(fingerprints.pop())
        _, artifact = self.open(replace(reference, step=None))
        return self.work(artifact.fingerprint)

    def labelled_work(self, reference: ArtifactRef) -> WorkDir | None:
        """Return the work that `NAME/STAGE:unfinished-ID` means. The name still holds once the stage has finished."""
        if reference.label and reference.label.startswith(UNFINISHED):
            for name, fingerprint in self.begun_stages(reference.name):
                if name.stage == reference.stage and unfinished_label(fingerprint) == reference.label:
                    return self.work(fingerprint)
        return None


def check_store(root: AnyPath) -> None:
    """Check that a store can be written, and an object store conditionally. Remove abandoned local staging files."""
    if isinstance(root, Path):
        check_writable(root)
        return
    probe = root / f".{uuid.uuid4().hex}.probe"
    has_conditional_writes = False
    if probe.has_native_create():
        try:
            has_conditional_writes = probe.create(b"first") and not probe.create(b"second")
        except FileNotFoundError:
            raise UsageError(f"There is no bucket for {root}. Create it first.") from None
        probe.remove()
        if probe.exists():  # s3fs silently ignores a denied delete.
            raise UsageError(f"{root} cannot be a store: files there cannot be deleted. Grant delete permission.")
    if not has_conditional_writes:
        raise UsageError(
            f"{root} cannot be a store: it cannot create a file only if it is absent, and two runs could then "
            "overwrite each other's results. Use a shared disk, or a server that has conditional writes."
        )
    for staging in local_folder().glob("drafts/*"):
        with suppress(OSError):
            if time.time() - max(map(modified, [staging, *staging.rglob("*")])) > _ABANDONED_SECONDS:
                remove(staging)


def display_names(store: Store) -> dict[str, str]:
    """Map each fingerprint to a name: its latest version, or else the stage that was producing it."""
    names: dict[str, str] = {}
    for name, fingerprint in store.begun_stages():
        names.setdefault(fingerprint, str(name))
    for index in store.version_indexes():
        for tagged in index.checkpoint_tags().values():
            names.setdefault(tagged.fingerprint, str(index.bare_name))
    for name, version in store.versions():
        names[version.fingerprint] = str(name)
    return names


def display_name(work: WorkDir, slot: str, names: dict[str, str]) -> str:
    """Return the name by which users know an artifact, a checkpoint or a part."""
    label = names.get(work.fingerprint, work.fingerprint)
    kind, _, rest = slot.partition("/")
    if slot == ARTIFACT:
        return label
    return f"{label}@{int(rest)}" if kind == "checkpoints" else f"{label}, part {rest}"
