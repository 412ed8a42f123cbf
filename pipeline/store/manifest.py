"""Manifests, which record the files and origin of an artifact, checkpoint or part, and `Snapshot`, which reads them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, BinaryIO, Literal, Self

from pydantic import AfterValidator, Field, field_validator

from pipeline.core.errors import Damaged
from pipeline.core.secrets import redacted, without_credentials
from pipeline.io.cache import folder_for
from pipeline.io.paths import AnyPath, RemotePath, sizes
from pipeline.store.cache import CachedFile
from pipeline.store.details import Details
from pipeline.store.records import Record, digest_of, digest_of_file

TEMPLATES_FOLDER = "additional_chat_templates"

# What a stage produces: token shards; a base, chat or reward model; or sampled or ranked completions.
Product = Literal["tokens", "base", "chat", "reward", "samples", "rankings"]
Metrics = dict[str, float]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]

HISTORY = "metrics.jsonl"
BEST_STEP = "best_step"  # A metric of a stage that outputs its best checkpoint.


def is_part_of_model(name: str) -> bool:
    """Whether loading may read this file of an artifact. Other subfolders hold an adapter, or state to resume from."""
    return "/" not in name.removeprefix(f"{TEMPLATES_FOLDER}/")


def _reject_path_traversal(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError("a file's name must not point outside its folder")
    return name


class InputRef(Record):
    """A reference to a data file or an earlier result. The digest identifies it, and the name is for display."""

    name: str
    digest: str
    fingerprint: Hex | None = None  # Set if it came from this store. A checkpoint also has `step`.
    step: int | None = None


class Origin(Record):
    """Everything that determines a stage's result."""

    kind: str
    revision: int
    seed: int
    settings: dict[str, Any]  # Non-default settings only, so that adding a setting keeps existing results valid.
    data: list[InputRef]
    inputs: dict[str, InputRef]

    def fingerprint(self, without: Iterable[str] = ()) -> str:
        """Return the result's cache key: a hash of this origin, excluding the settings in `without`."""
        settings = {key: value for key, value in self.settings.items() if key not in without}
        data = [file.digest for file in self.data]
        inputs = {role: input_ref.digest for role, input_ref in self.inputs.items()}
        return digest_of([self.kind, self.revision, self.seed, settings, data, inputs])[:32]

    def without_credentials(self) -> Self:
        """Return a copy whose fingerprint does not change when a token is rotated."""
        return self.model_copy(update={"settings": without_credentials(self.settings)})


class File(Record):
    """A manifest's entry for one file, which is stored at `files/PREFIX/NAME`."""

    prefix: Hex
    size: int
    sha256: Hex


class Manifest(Record):
    """The record whose creation commits an artifact, a checkpoint or a part."""

    origin: Origin
    product: Product
    prefix: Hex
    files: dict[Annotated[str, AfterValidator(_reject_path_traversal)], File]
    step: int | None = None
    trunk: str | None = None  # Set on a checkpoint from which a longer run of the same stage can continue.
    metrics: Metrics = Field(default_factory=dict)
    details: Details = Field(default_factory=Details)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @field_validator("origin")
    @classmethod
    def _redact_origin(cls, origin: Origin) -> Origin:
        return origin.model_copy(update={"settings": redacted(origin.settings)})

    @field_validator("details")
    @classmethod
    def _redact_details(cls, details: Details) -> Details:
        return details.redacted()

    @property
    def digest(self) -> str:
        """A hash of the files' content. The metrics history is excluded, since it contains timings."""
        return digest_of({name: file.sha256 for name, file in self.files.items() if name != HISTORY})


@dataclass(frozen=True)
class Summary:
    """The metrics and details that a stage adds to its artifact's manifest."""

    metrics: Metrics = field(default_factory=dict)
    details: Details = field(default_factory=Details)


@dataclass(frozen=True)
class Snapshot:
    """Read access to the files of a committed artifact, checkpoint or part."""

    manifest: Manifest
    location: AnyPath  # The manifest's path.
    files_root: AnyPath

    @property
    def fingerprint(self) -> str:
        return self.files_root.parent.name

    @property
    def directory(self) -> AnyPath:
        """The directory of this snapshot's own files, which may be remote."""
        return self.files_root / self.manifest.prefix

    @property
    def remote(self) -> bool:
        return isinstance(self.files_root, RemotePath)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    @property
    def folder(self) -> Path:
        """A local folder with the model or tokenizer."""
        return self.folder_with(is_part_of_model)

    def folder_with(self, include: Callable[[str], bool]) -> Path:
        """Return a local folder that has at least those of the snapshot's own files that `include` accepts."""
        if isinstance(self.directory, Path):
            return self.directory
        for name, file in self.manifest.files.items():
            if file.prefix == self.manifest.prefix and include(name):
                self.path(name)
        return folder_for(self.manifest.prefix)

    def path(self, name: str) -> Path:
        """Return a file's local path. A remote file is downloaded, and pinned in the cache until the process exits."""
        file = self._file(name)
        return file if isinstance(file, Path) else file.path()

    def open(self, name: str) -> BinaryIO:
        """Open a file. Unlike `path`, this lets the cache evict it afterwards."""
        file = self._file(name)
        return file.open("rb") if isinstance(file, Path) else file.open()

    def faults(self, names: Iterable[str] | None = None, *, checksums: bool = True) -> list[str]:
        """Verify the named files, or all files, and describe each one that is missing or corrupt."""
        files = self.manifest.files
        if names is not None:
            files = {name: files[name] for name in names}
        in_one_directory = all(file.prefix == self.manifest.prefix for file in files.values())
        actual_sizes = sizes(self.directory if in_one_directory else self.files_root)
        faults = []
        for name, expected in files.items():
            path = str(self.files_root / expected.prefix / name)
            size = actual_sizes.get(path)
            if size is None:
                faults.append(f"{path} is missing")
            elif size != expected.size:
                faults.append(f"{path} has {size} bytes, not {expected.size}")
            elif checksums and not self._checksum_matches(name):
                faults.append(f"{path} fails its checksum")
        return faults

    def _checksum_matches(self, name: str) -> bool:
        file = self._file(name)
        if isinstance(file, Path):
            return digest_of_file(file) == self.manifest.files[name].sha256
        try:
            file.redownload()
        except Damaged:
            return False
        return True

    def _file(self, name: str) -> Path | CachedFile:
        file = self.manifest.files[name]
        path = self.files_root / file.prefix / name
        return path if isinstance(path, Path) else CachedFile(path, file.prefix, name, file.size, file.sha256)


def raise_if_damaged(name: str, faults: list[str]) -> None:
    if faults:
        raise Damaged(
            f"{name} is damaged: {'; '.join(faults[:3])}. "
            "Restore it from a copy, or run `baton verify --discard` and then the recipe, to rebuild it."
        )
