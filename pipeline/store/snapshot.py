"""A committed artifact, checkpoint or part, and reading its files. Those of a remote store are downloaded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pipeline.core.errors import Damaged
from pipeline.core.paths import AnyPath, RemotePath, sizes
from pipeline.store.cache import Cached, folder_for
from pipeline.store.manifest import Manifest
from pipeline.store.records import digest_of_file


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    location: AnyPath  # Of the manifest.
    files_root: AnyPath

    @property
    def fingerprint(self) -> str:
        return self.files_root.parent.name

    @property
    def place(self) -> AnyPath:
        return self.files_root / self.manifest.prefix

    @property
    def remote(self) -> bool:
        return isinstance(self.files_root, RemotePath)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    @property
    def folder(self) -> Path:
        """With the model or tokenizer. What is in subfolders serves only to resume."""
        return self.folder_with(lambda name: "/" not in name)

    def folder_with(self, wanted: Callable[[str], bool]) -> Path:
        """A folder on this machine that has at least these of its own files."""
        if isinstance(self.place, Path):
            return self.place
        for name, file in self.manifest.files.items():
            if file.prefix == self.manifest.prefix and wanted(name):
                self.path(name)
        return folder_for(self.manifest.prefix)

    def path(self, name: str) -> Path:
        return file if isinstance(file := self._file(name), Path) else file.path()

    def open(self, name: str) -> BinaryIO:
        """Unlike `path`, it lets the cache drop the file afterwards."""
        return file.open("rb") if isinstance(file := self._file(name), Path) else file.open()

    def faults(self, names: Iterable[str] | None = None, *, checksums: bool = True) -> list[str]:
        """What is wrong with these files, or with all of them."""
        wanted = {name: self.manifest.files[name] for name in (self.manifest.files if names is None else names)}
        own = all(file.prefix == self.manifest.prefix for file in wanted.values())
        there, found = sizes(self.place if own else self.files_root), []
        for name, expected in wanted.items():
            if (size := there.get(place := str(self.files_root / expected.prefix / name))) is None:
                found.append(f"{place} is missing")
            elif size != expected.size:
                found.append(f"{place} has {size} bytes, not {expected.size}")
            elif checksums and not self._has_its_checksum(name):
                found.append(f"{place} fails its checksum")
        return found

    def _has_its_checksum(self, name: str) -> bool:
        if isinstance(file := self._file(name), Path):
            return digest_of_file(file) == self.manifest.files[name].sha256
        try:
            file.renew()
        except Damaged:
            return False
        return True

    def _file(self, name: str) -> Path | Cached:
        file = self.manifest.files[name]
        place = self.files_root / file.prefix / name
        return place if isinstance(place, Path) else Cached(place, file.prefix, name, file.size, file.sha256)


def raise_if_damaged(name: str, faults: list[str]) -> None:
    if faults:
        raise Damaged(
            f"{name} is damaged: {'; '.join(faults[:3])}. "
            "Restore it from a copy, or run `baton verify --discard` and then the recipe, to make it anew."
        )
