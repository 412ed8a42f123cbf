"""A manifest says what an artifact, checkpoint or part holds, and what made it. A `Snapshot` reads its files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import AfterValidator, Field

from pipeline.core.errors import Damaged
from pipeline.core.paths import AnyPath, RemotePath, sizes
from pipeline.store.cache import Cached, folder_for
from pipeline.store.records import Record, digest_of, digest_of_file

# Token shards, a model that continues text, one that answers, or one that scores; or replies, as sampled or ranked.
Product = Literal["tokens", "base", "chat", "reward", "samples", "rankings"]
Metrics = dict[str, float]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]

HISTORY = "metrics.jsonl"
BEST_STEP = "best_step"  # In the metrics and the details of a stage that hands on its best checkpoint.


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError("a file's name may not lead out of its folder")
    return name


class InputRef(Record):
    """A data file or an earlier result. The digest identifies it, and the name is for people."""

    name: str
    digest: str
    fingerprint: Hex | None = None  # Set, with `step` for a checkpoint, where it came from this store.
    step: int | None = None


class Origin(Record):
    """All that decides a stage's result."""

    kind: str
    revision: int
    seed: int
    settings: dict[str, Any]  # Without those at their default, so that adding a setting leaves old results valid.
    data: list[InputRef]
    inputs: dict[str, InputRef]

    def fingerprint(self, without: Iterable[str] = ()) -> str:
        settings = {key: value for key, value in self.settings.items() if key not in without}
        data = [file.digest for file in self.data]
        inputs = {role: ingredient.digest for role, ingredient in self.inputs.items()}
        return digest_of([self.kind, self.revision, self.seed, settings, data, inputs])[:32]


class File(Record):
    prefix: Hex
    size: int
    sha256: Hex


class Manifest(Record):
    origin: Origin
    product: Product
    prefix: Hex
    files: dict[Annotated[str, AfterValidator(_inside)], File]
    step: int | None = None
    trunk: str | None = None  # On a checkpoint that a longer run of the same stage may go on from.
    metrics: Metrics = Field(default_factory=dict)
    details: dict[str, Any] = Field(default_factory=dict)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def digest(self) -> str:
        """Identifies the content. The history is left out, as it holds timings."""
        return digest_of({name: file.sha256 for name, file in self.files.items() if name != HISTORY})


@dataclass(frozen=True)
class Summary:
    """What a stage adds to its artifact's manifest."""

    metrics: Metrics = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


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
