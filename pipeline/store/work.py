"""All that the store holds for one fingerprint: the artifact, its checkpoints and parts, and the lease on making it."""

import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pipeline.core.errors import BatonError, Damaged
from pipeline.core.paths import AnyPath, RemotePath, local_staging, remove, sync
from pipeline.store.manifest import File, Manifest, Snapshot
from pipeline.store.names import NAME
from pipeline.store.records import Record, digest_of_file
from pipeline.store.runs import Run

ARTIFACT = "artifact"

_REQUESTS_AT_ONCE = 16

_Name = Annotated[str, Field(pattern=f"^{NAME}$")]


def checkpoint_slot(step: int) -> str:
    return f"checkpoints/{step:09d}"


def part_slot(name: str) -> str:
    return f"parts/{name}"


@dataclass(frozen=True)
class StagingDir:
    """A fresh prefix. Nothing reads its files until a manifest commits them."""

    place: AnyPath

    @property
    def prefix(self) -> str:
        return self.place.name

    @property
    def folder(self) -> Path:
        return local_staging(self.place)

    def seal(self, paths: Iterable[Path] | None = None) -> dict[str, File]:
        """Make these files last, or all in the draft, and describe them for a manifest. Read none of them again."""
        files = {}
        for path in sorted(self.folder.rglob("*") if paths is None else paths):
            if not path.is_dir():  # One that is missing is an error.
                name = path.relative_to(self.folder).as_posix()
                files[name] = File(prefix=self.prefix, size=path.stat().st_size, sha256=digest_of_file(path))
                if isinstance(self.place, RemotePath):
                    (self.place / name).upload(path)
                    path.unlink()
                else:
                    sync(path)
                    sync(path.parent)
        sync(self.folder.parent)
        return files

    def discard(self) -> None:
        with suppress(BatonError, OSError):  # `gc` finds what is left.
            remove(self.place)


@dataclass(frozen=True)
class WorkDir:
    root: AnyPath

    @property
    def fingerprint(self) -> str:
        return self.root.name

    @property
    def files_root(self) -> AnyPath:
        return self.root / "files"

    def location(self, slot: str) -> AnyPath:
        return self.root / f"{slot}.json"

    def slots(self) -> list[str]:
        inner = (
            f"{kind}/{each.stem}" for kind in ("checkpoints", "parts") for each in self.root.glob(f"{kind}/*.json")
        )
        return [ARTIFACT] * self.location(ARTIFACT).exists() + sorted(inner)

    def open(self, slot: str = ARTIFACT) -> Snapshot | None:
        manifest = Manifest.read(self.location(slot))
        return Snapshot(manifest, self.location(slot), self.files_root) if manifest else None

    def intact_part(self, name: str) -> Snapshot | None:
        """A part that an earlier attempt committed. A damaged one is removed, to be made again."""
        with suppress(Damaged):
            part = self.open(part_slot(name))
            if part is None or not part.faults():
                return part
        self.remove(part_slot(name))
        return None

    def checkpoint_steps(self) -> list[int]:
        return sorted(int(path.stem) for path in self.root.glob("checkpoints/[0-9]*.json"))

    @contextmanager
    def staging(self, prefix: str | None = None) -> Iterator[StagingDir]:
        """A place to write, which is removed if the writing fails. Ranks share one by passing the same prefix."""
        staging = StagingDir(self.files_root / (prefix or new_prefix()))
        try:
            staging.folder.mkdir(parents=True, exist_ok=True)
            yield staging
        except BaseException:
            staging.discard()
            raise

    def commit(self, slot: str, manifest: Manifest) -> Snapshot:
        """Make a draft real, unless the slot is taken. Returns whichever the slot holds."""
        staging = StagingDir(self.files_root / manifest.prefix)
        try:
            manifest.create(self.location(slot))
        finally:
            # Even after an error, the slot alone says whether the files are needed.
            winner = self.open(slot)
            if winner is None or winner.manifest.prefix != manifest.prefix:
                staging.discard()
            elif winner.remote:
                remove(staging.folder)
        if winner is None:
            raise Damaged(f"{self.location(slot)} was removed while it was being committed.")
        return winner

    def remove(self, slot: str) -> None:
        """Take away the manifest first, so that none ever lists a missing file."""
        snapshot = None
        with suppress(Damaged):
            snapshot = self.open(slot)
        remove(self.location(slot))
        if snapshot:
            StagingDir(snapshot.place).discard()

    def remove_parts_outside(self, artifact: Snapshot) -> None:
        used = {file.prefix for file in artifact.manifest.files.values()}

        def clear(slot: str) -> None:
            with suppress(Damaged):
                if (part := self.open(slot)) and part.manifest.prefix not in used:
                    self.remove(slot)

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:  # A large corpus has tens of thousands.
            list(threads.map(clear, (slot for slot in self.slots() if slot.startswith("parts/"))))


def new_prefix() -> str:
    return uuid.uuid4().hex[:16]


class Lease(Record):
    """Says which run is making the artifact, for as long as that run lives. A successor writes the next number.

    A lease only saves work. It is the create-only commit that keeps the store right.
    """

    name: _Name
    run: _Name


def _last_number(work: WorkDir) -> int:
    return max((int(path.stem) for path in work.root.glob("leases/[0-9]*.json")), default=0)


def _live_holder(work: WorkDir, number: int) -> Run | None:
    with suppress(Damaged):
        if lease := Lease.read(work.root / "leases" / f"{number}.json"):
            run = Run(work.root.parent.parent / "runs" / lease.name / lease.run)
            return run if run.heartbeat().state == "running" else None
    return None


def lease_holder(work: WorkDir) -> Run | None:
    return _live_holder(work, _last_number(work))


def claim_lease(work: WorkDir, run: Run) -> Run:
    """Take the lease unless a live run has it. Returns the holder."""
    while True:
        number = _last_number(work)
        if current := _live_holder(work, number):
            return current
        if Lease(name=run.name, run=run.id).create(work.root / "leases" / f"{number + 1}.json"):
            return run
