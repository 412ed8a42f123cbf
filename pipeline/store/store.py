"""A store's top level, and finding things in it by name."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pipeline.core.errors import Damaged, UsageError, suggest
from pipeline.core.paths import AnyPath, RemotePath, local_folder, modified, remove, sorted_glob
from pipeline.store.manifest import InputRef, Snapshot
from pipeline.store.names import ArtifactRef, VersionIndex
from pipeline.store.runs import Run, RunHeader
from pipeline.store.work import ARTIFACT, WorkDir, checkpoint_slot

_ABANDONED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Store:
    root: AnyPath

    @classmethod
    def at(cls, uri: str | Path | None = None) -> Self:
        """Opens nothing and creates nothing: folders appear when something is written."""
        place = str(uri or os.environ.get("BATON_STORE") or "baton-store").removeprefix("file://")
        if "://" in place:
            return cls(RemotePath.checked(place))
        root = Path(place).expanduser().resolve()
        if root.exists() and not root.is_dir():
            raise UsageError(f"The store must be a folder, and {root} is a file.")
        return cls(root)

    def work(self, fingerprint: str) -> WorkDir:
        return WorkDir(self.root / "work" / fingerprint)

    def works(self) -> list[WorkDir]:
        return [WorkDir(path) for path in sorted_glob(self.root, "work/*/")]

    def series(self, name: str, stage: str) -> VersionIndex:
        return VersionIndex(self.root / "names" / name / stage)

    def all_series(self) -> list[VersionIndex]:
        return [VersionIndex(path) for path in sorted_glob(self.root, "names/*/*/")]

    def begin_run(self, name: str, header: RunHeader) -> Run:
        check_store(self.root)
        return Run.begin(self.root / "runs" / name, header)

    def runs(self, name: str | None = None) -> list[Run]:
        """Newest first."""
        folders = [each for each in sorted_glob(self.root, "runs/*/") if name in (None, each.name)]
        runs = (Run(path.parent) for folder in folders for path in sorted_glob(folder, "*/run.json"))
        return sorted(runs, key=lambda run: run.id, reverse=True)

    def recipe_names(self) -> set[str]:
        return {path.name for pattern in ("runs/*/", "names/*/") for path in self.root.glob(pattern)}

    def latest_run(self, name: str | None = None) -> Run:
        if runs := self.runs(name):
            return runs[0]
        if name and (names := self.recipe_names()):
            raise UsageError(f"The store {self.root} has no run of `{name}`. {suggest(name, names)}")
        raise UsageError(f"The store {self.root} has no runs. Start one with `baton run`, or give `--store`.")

    def branch_points(self) -> set[tuple[str | None, str]]:
        """The fingerprint and slot of every checkpoint that some run has started from."""
        found = set()
        for run in self.runs():
            with suppress(Damaged):
                found |= {(each.fingerprint, checkpoint_slot(each.step)) for each in run.header().outside if each.step}
        return found

    def artifacts(self) -> Iterator[tuple[ArtifactRef, Snapshot]]:
        for series in self.all_series():
            for number in series.numbers():
                if artifact := self.artifact(series, number):
                    yield series.reference(number), artifact

    def open(self, reference: ArtifactRef) -> tuple[ArtifactRef, Snapshot]:
        """An artifact or a checkpoint, with its name made exact where it has a version."""
        if reference.step is not None:
            return reference, self._checkpoint(reference, reference.step)
        series = self._known_series(reference)
        number = series.lookup(reference.label)
        if artifact := self.artifact(series, number):
            return series.reference(number), artifact
        raise UsageError(f"{series.reference(number)} has been discarded. Run its recipe to make it anew.")

    def manifest_of(self, reference: ArtifactRef) -> AnyPath:
        """Where it is, even if it cannot be read."""
        try:
            return self.open(reference)[1].location
        except Damaged:
            if reference.step is not None:
                return self._work_of(reference).location(checkpoint_slot(reference.step))
            series = self._known_series(reference)
            version = series.version(series.lookup(reference.label))
            assert version
            return self.work(version.fingerprint).location(ARTIFACT)

    def _known_series(self, reference: ArtifactRef) -> VersionIndex:
        series = self.series(reference.name, reference.stage)
        if not series.numbers():
            wanted = f"{reference.name}/{reference.stage}"
            known = [f"{each.root.parent.name}/{each.root.name}" for each in self.all_series()]
            raise UsageError(f"The store {self.root} has no artifact of {wanted}. {suggest(wanted, known)}")
        return series

    def artifact(self, series: VersionIndex, number: int) -> Snapshot | None:
        version = series.version(number)
        artifact = self.work(version.fingerprint).open() if version else None
        return artifact if artifact and version and artifact.manifest.digest == version.digest else None

    def open_input(self, wanted: InputRef) -> Snapshot | None:
        """An input of some result, if it is here and as it was."""
        slot = ARTIFACT if wanted.step is None else checkpoint_slot(wanted.step)
        with suppress(Damaged):
            found = self.work(wanted.fingerprint).open(slot) if wanted.fingerprint else None
            return found if found and found.manifest.digest == wanted.digest else None
        return None

    def _checkpoint(self, reference: ArtifactRef, step: int) -> Snapshot:
        work = self._work_of(reference)
        if checkpoint := work.open(checkpoint_slot(step)):
            return checkpoint
        steps = ", ".join(map(str, work.checkpoint_steps())) or "none"
        raise UsageError(f"{replace(reference, step=None)} has no checkpoint at step {step}. Those kept: {steps}.")

    def _work_of(self, reference: ArtifactRef) -> WorkDir:
        """With no version named, the stage as it last ran, finished or not.

        A run that itself branched from this name keeps to what it meant then, so that the same command resumes it.
        """
        if reference.label is None:
            for run in self.runs(reference.name):
                if fingerprint := run.stage(reference.stage).fingerprint:
                    meant = (each.fingerprint for each in run.header().outside if each.name == str(reference))
                    return self.work(next(meant, None) or fingerprint)
        _, artifact = self.open(replace(reference, step=None))
        return self.work(artifact.fingerprint)


def check_store(root: AnyPath) -> None:
    """Before a run: see that an object store can commit, and clear away what killed runs left here long ago."""
    if isinstance(root, Path):
        return
    probe, sound = root / f".{uuid.uuid4().hex}.probe", False
    if probe.creates_by_itself():
        try:
            sound = probe.create(b"first") and not probe.create(b"second")
        except FileNotFoundError:
            raise UsageError(f"There is no bucket for {root}. Create it first.") from None
        probe.remove()
        if probe.exists():  # s3fs does not pass on a refusal to delete.
            raise UsageError(f"{root} cannot be a store: files there cannot be deleted. Allow this role to.")
    if not sound:
        raise UsageError(
            f"{root} cannot be a store: it cannot create a file only if it is absent, and two runs could then "
            "overwrite each other's results. Use a shared disk, or a server that has conditional writes."
        )
    for draft in local_folder().glob("drafts/*"):
        with suppress(OSError):
            if time.time() - max(map(modified, [draft, *draft.rglob("*")])) > _ABANDONED_SECONDS:
                remove(draft)


def display_names(store: Store) -> dict[str, str]:
    """A name for each fingerprint that has one: its latest version, or else the stage that was making it."""
    found: dict[str, str] = {}
    for run in reversed(store.runs()):
        with suppress(Damaged):
            stages = {stage: run.stage(stage).fingerprint for stage in run.header().stages}
            found |= {each: str(ArtifactRef(run.name, stage)) for stage, each in stages.items() if each}
    for series in store.all_series():
        for number in series.numbers():
            with suppress(Damaged):
                if version := series.version(number):
                    found[version.fingerprint] = str(series.reference(number))
    return found


def display_name(work: WorkDir, slot: str, known: dict[str, str]) -> str:
    label = known.get(work.fingerprint, work.fingerprint)
    kind, _, rest = slot.partition("/")
    return label if slot == ARTIFACT else f"{label}@{int(rest)}" if kind == "checkpoints" else f"{label}, part {rest}"
