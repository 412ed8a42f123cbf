"""The work directory of one fingerprint: its artifact, checkpoints and parts, and the lease on producing it.

Each of the first three is committed by creating a manifest in a named slot. A part is a resumable unit of a stage's
output, such as a token shard.
"""

import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from pipeline.core.errors import BatonError, Damaged
from pipeline.io.integrity import Watch
from pipeline.io.paths import AnyPath, RemotePath, create, local_staging, remove, sync
from pipeline.store.details import StageRecipe
from pipeline.store.manifest import File, Manifest, Snapshot
from pipeline.store.names import NAME
from pipeline.store.records import MARKER, Record, digest_of_file
from pipeline.store.runs import HEARTBEAT_TIMEOUT_SECONDS, Run, RunHeader
from pipeline.store.trunks import index_trunk

ARTIFACT = "artifact"
REMOVED = "removed"  # The folder of the manifests that `baton rm` leaves, for the lineage of later results.
COPIES = "copies"  # The folder of the runs that stand for `baton copy` and `baton rm` in a lease.

CHECKPOINT_SECONDS = 300  # The default time between checkpoints.
MAX_CONCURRENT_REQUESTS = 16

_Name = Annotated[str, Field(pattern=f"^{NAME}$")]


def checkpoint_slot(step: int) -> str:
    return f"checkpoints/{step:09d}"


def removed_slot(digest: str) -> str:
    return f"{REMOVED}/{digest}"


def part_slot(name: str) -> str:
    return f"parts/{name}"


@dataclass(frozen=True)
class StagingDir:
    """A staging directory under a fresh prefix. Nothing reads its files until a manifest commits them."""

    directory: AnyPath

    @property
    def prefix(self) -> str:
        return self.directory.name

    @property
    def folder(self) -> Path:
        """The local folder to write into."""
        return local_staging(self.directory)

    def seal(self, paths: Iterable[Path] | None = None) -> dict[str, File]:
        """Checksum and fsync or upload the given files, by default all, and return their manifest entries.

        Do not read the files afterwards: uploading deletes the local copies.
        """
        files = {}
        for path in sorted(self.folder.rglob("*") if paths is None else paths):
            if not path.is_dir():  # Not `is_file()`, because a missing file must raise.
                name = path.relative_to(self.folder).as_posix()
                files[name] = File(prefix=self.prefix, size=path.stat().st_size, sha256=digest_of_file(path))
                if isinstance(self.directory, RemotePath):
                    (self.directory / name).upload(path)
                    path.unlink()
                else:
                    sync(path)
                    sync(path.parent)
        sync(self.folder.parent)
        return files

    def discard(self) -> None:
        with suppress(BatonError, OSError):  # `gc` removes any leftovers.
            remove(self.directory)


@dataclass(frozen=True)
class WorkDir:
    """The folder `work/FINGERPRINT`."""

    root: AnyPath
    watch: Watch = field(default=Watch(), compare=False)  # Nothing is committed once one of its files has changed.
    recipe: StageRecipe | None = field(default=None, compare=False)  # Recorded in the artifact and each checkpoint.

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        return cls(snapshot.files_root.parent)

    @property
    def fingerprint(self) -> str:
        return self.root.name

    @property
    def files_root(self) -> AnyPath:
        return self.root / "files"

    @property
    def history_root(self) -> AnyPath:
        return self.root / "history"

    @property
    def wandb_run(self) -> AnyPath:
        return self.root / "wandb.json"

    def location(self, slot: str) -> AnyPath:
        """Return the path of a slot's manifest."""
        return self.root / f"{slot}.json"

    def slots(self) -> list[str]:
        """List the committed slots: the artifact, then the checkpoints in order of step, then the parts."""
        slots = [ARTIFACT] if self.location(ARTIFACT).exists() else []
        for folder in ("checkpoints", "parts"):
            slots += sorted(f"{folder}/{path.stem}" for path in self.root.glob(f"{folder}/*.json"))
        return slots

    def removed_slots(self) -> list[str]:
        """List the slots of the manifests that have no files."""
        return sorted(removed_slot(path.stem) for path in self.root.glob(f"{REMOVED}/*.json"))

    def open(self, slot: str = ARTIFACT) -> Snapshot | None:
        manifest = Manifest.read(self.location(slot))
        return Snapshot(manifest, self.location(slot), self.files_root) if manifest else None

    def latest(self) -> Snapshot | None:
        """Open the artifact, or else the last checkpoint."""
        return self.open() or self.open(checkpoint_slot(max(self.checkpoint_steps(), default=0)))

    def furthest_intact(self) -> Snapshot | None:
        """Open the artifact, or else the last checkpoint, or else the first part, of those with intact manifests."""
        for slot in self._slots_by_progress():
            with suppress(Damaged):
                snapshot = self.open(slot)
                if snapshot:
                    return snapshot
        return None

    def _slots_by_progress(self) -> Iterator[str]:
        """This is lazy, since listing a large corpus's parts is slow."""
        yield ARTIFACT
        yield from map(checkpoint_slot, reversed(self.checkpoint_steps()))
        yield from self.slots()

    def intact_part(self, name: str) -> Snapshot | None:
        """Return a part that an earlier attempt committed. A damaged one is removed, so that it is rebuilt."""
        with suppress(Damaged):
            part = self.open(part_slot(name))
            if part is None or not part.faults():
                return part
        self.remove(part_slot(name))
        return None

    def checkpoint_steps(self) -> list[int]:
        return sorted(int(path.stem) for path in self.root.glob("checkpoints/[0-9]*.json"))

    def hold(self, step: int, holder: str) -> None:
        """Keep the stage's own run from pruning a checkpoint. `gc` goes by the tags and runs themselves."""
        create(self.root / "holds" / f"{step}.{holder}", MARKER)

    def release(self, step: int, holder: str) -> None:
        remove(self.root / "holds" / f"{step}.{holder}")

    def held_steps(self) -> set[int]:
        return {int(path.name.partition(".")[0]) for path in self.root.glob("holds/[0-9]*.*")}

    def holders(self) -> set[str]:
        return {path.name.partition(".")[2] for path in self.root.glob("holds/[0-9]*.*")}

    @contextmanager
    def staging(self, prefix: str | None = None) -> Iterator[StagingDir]:
        """Yield a staging directory, which is removed on failure. Ranks share one by passing the same prefix."""
        staging = StagingDir(self.files_root / (prefix or new_prefix()))
        try:
            staging.folder.mkdir(parents=True, exist_ok=True)
            yield staging
        except BaseException:
            staging.discard()
            raise

    def commit(self, slot: str, manifest: Manifest) -> Snapshot:
        """Commit staged files to a slot, unless it is taken. Return the snapshot that the slot holds afterwards."""
        if self.recipe and not slot.startswith("parts/"):
            details = manifest.details.model_copy(update={"recipe": self.recipe}).redacted()
            manifest = manifest.model_copy(update={"details": details})
        staging = StagingDir(self.files_root / manifest.prefix)
        try:
            self.watch.check()
            if manifest.trunk:
                index_trunk(self.root.parent.parent, self.fingerprint, manifest)
            manifest.create(self.location(slot))
        finally:
            # The write may have succeeded despite an error, so only the slot shows whether the files are needed.
            winner = self.open(slot)
            if winner is None or winner.manifest.prefix != manifest.prefix:
                staging.discard()
            elif winner.remote:
                remove(staging.folder)
        if winner is None:
            raise Damaged(f"{self.location(slot)} was removed while it was being committed.")
        return winner

    def remove(self, slot: str) -> None:
        """Delete a slot. The manifest goes first, so that no manifest ever lists a missing file."""
        snapshot = None
        with suppress(Damaged):
            snapshot = self.open(slot)
        remove(self.location(slot))
        if snapshot:
            StagingDir(snapshot.directory).discard()

    def remove_unused_parts(self, artifact: Snapshot) -> None:
        """Delete the parts whose files the artifact does not use."""
        used = {file.prefix for file in artifact.manifest.files.values()}

        def remove_if_unused(slot: str) -> None:
            with suppress(Damaged):
                part = self.open(slot)
                if part and part.manifest.prefix not in used:
                    self.remove(slot)

        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as threads:  # A large corpus has tens of thousands of parts.
            list(threads.map(remove_if_unused, (slot for slot in self.slots() if slot.startswith("parts/"))))


def new_prefix() -> str:
    return uuid.uuid4().hex[:16]


class Lease(Record):
    """Records which run is producing the artifact. It expires with that run, and a successor writes the next number.

    A lease only avoids duplicate work. Correctness comes from the create-if-absent commit.
    """

    name: _Name
    run: _Name
    folder: _Name = "runs"


def _last_lease_number(work: WorkDir) -> int:
    return max((int(path.stem) for path in work.root.glob("leases/[0-9]*.json")), default=0)


def _holder(work: WorkDir, number: int) -> Run | None:
    lease = Lease.read_if_intact(work.root / "leases" / f"{number}.json")
    return Run(work.root.parent.parent / lease.folder / lease.name / lease.run) if lease else None


def _live_holder(work: WorkDir, number: int) -> Run | None:
    run = _holder(work, number)
    return run if run and run.heartbeat().state == "running" else None


def last_lease_holder(work: WorkDir) -> Run | None:
    """Return the run that last took the lease, whether or not it is alive."""
    return _holder(work, _last_lease_number(work))


def lease_holder(work: WorkDir) -> Run | None:
    """Return the live run that holds the lease, if there is one."""
    return _live_holder(work, _last_lease_number(work))


def claim_lease(work: WorkDir, run: Run) -> Run:
    """Acquire the lease unless a live run holds it. Return the holder."""
    while True:
        number = _last_lease_number(work)
        holder = _live_holder(work, number)
        if holder:
            return holder
        lease = Lease(name=run.name, run=run.id, folder=run.root.parent.parent.name)
        if lease.create(work.root / "leases" / f"{number + 1}.json"):
            return run


@contextmanager
def command_run(store_root: AnyPath, name: str) -> Iterator[Run]:
    """Yield a live run for a command to hold leases with, so that runs and `gc` leave those stages alone."""
    holder = Run.begin(store_root / COPIES / name, RunHeader(recipe={}, stages=[]))
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(HEARTBEAT_TIMEOUT_SECONDS / 6):
            with suppress(BatonError, OSError):  # The command itself meets the same fault, and reports it.
                holder.write_heartbeat()

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield holder
    finally:
        finished.set()
        heart.join()
        with suppress(BatonError, OSError):
            holder.write_heartbeat("succeeded")  # In case the store refuses to delete it.
            remove(holder.logs)
            remove(holder.root)
