"""All that the store holds for one fingerprint: the artifact, and the checkpoints and parts on the way to it."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import Damaged
from pipeline.store.manifest import File, Manifest, Snapshot
from pipeline.store.records import digest_of_file, sync

ARTIFACT = "artifact"


def checkpoint_slot(step: int) -> str:
    return f"checkpoints/{step:09d}"


def part_slot(name: str) -> str:
    return f"parts/{name}"


@dataclass(frozen=True)
class Draft:
    """A fresh prefix. Nothing reads its files until a manifest commits them."""

    folder: Path

    @property
    def prefix(self) -> str:
        return self.folder.name

    def seal(self, paths: Iterable[Path] | None = None) -> dict[str, File]:
        """Flush these files, or all in the draft, to disk, and describe them for a manifest."""
        files = {}
        for path in sorted(self.folder.rglob("*") if paths is None else paths):
            if not path.is_dir():  # One that is missing is an error.
                sync(path)
                sync(path.parent)
                name = path.relative_to(self.folder).as_posix()
                files[name] = File(prefix=self.prefix, size=path.stat().st_size, sha256=digest_of_file(path))
        sync(self.folder.parent)
        return files

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class Work:
    root: Path

    @property
    def fingerprint(self) -> str:
        return self.root.name

    @property
    def files_root(self) -> Path:
        return self.root / "files"

    def location(self, slot: str) -> Path:
        return self.root / f"{slot}.json"

    def slots(self) -> list[str]:
        paths = [*self.root.glob(f"{ARTIFACT}.json"), *self.root.glob("checkpoints/*.json")]
        paths += self.root.glob("parts/*.json")
        return sorted(path.relative_to(self.root).with_suffix("").as_posix() for path in paths)

    def open(self, slot: str = ARTIFACT) -> Snapshot | None:
        manifest = Manifest.read(self.location(slot))
        return Snapshot(manifest, self.location(slot), self.files_root) if manifest else None

    def checkpoint_steps(self) -> list[int]:
        return sorted(int(path.stem) for path in self.root.glob("checkpoints/[0-9]*.json"))

    @contextmanager
    def draft(self, prefix: str | None = None) -> Iterator[Draft]:
        """A place to write, which is removed if the writing fails. Ranks share one by passing the same prefix."""
        draft = Draft(self.files_root / (prefix or new_prefix()))
        try:
            draft.folder.mkdir(parents=True, exist_ok=True)
            yield draft
        except BaseException:
            draft.discard()
            raise

    def commit(self, slot: str, manifest: Manifest) -> Snapshot:
        """Make a draft real, unless the slot is taken. Returns whichever the slot holds."""
        try:
            manifest.create(self.location(slot))
        finally:
            # Even after an error, the slot alone says whether the files are needed.
            winner = self.open(slot)
            if winner is None or winner.manifest.prefix != manifest.prefix:
                Draft(self.files_root / manifest.prefix).discard()
        if winner is None:
            raise Damaged(f"{self.location(slot)} was removed while it was being committed.")
        return winner

    def remove(self, slot: str) -> None:
        """Take away the manifest first, so that none ever lists a missing file."""
        snapshot = None
        with suppress(Damaged):
            snapshot = self.open(slot)
        self.location(slot).unlink(missing_ok=True)
        if snapshot:
            Draft(snapshot.folder).discard()

    def remove_parts_outside(self, artifact: Snapshot) -> None:
        used = {file.prefix for file in artifact.manifest.files.values()}
        for slot in self.slots():
            with suppress(Damaged):
                if slot.startswith("parts/") and (part := self.open(slot)) and part.manifest.prefix not in used:
                    self.remove(slot)


def new_prefix() -> str:
    return uuid.uuid4().hex[:16]
