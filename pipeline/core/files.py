"""Resolving a path, glob or URL to data files, and detecting each file's container format."""

import glob
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from pipeline.core.errors import UsageError
from pipeline.core.integrity import Stamp, VerifiedFile
from pipeline.core.urls import is_remote, is_web, redact_url

Container = Literal["text", "json", "jsonl", "csv", "xlsx", "parquet", "arrow"]

HUB = "hf://"

_SUFFIXES: dict[str, Container] = {
    **dict.fromkeys((".txt", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".json": "json",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_BUFFER_BYTES = 2**18
_COMPRESSED = (".gz", ".bz2", ".zst", ".zstd")
# Non-data files that tools leave beside data: hidden files, Office lock files, and Spark and `datasets` metadata.
_IGNORED = re.compile(r"\..*|~\$.*|_(_MACOSX|SUCCESS|metadata|temporary)|(dataset_infos?|dataset_dict|state)\.json")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)


def container_of(location: str) -> Container | None:
    """Infer the container format from the file's extension, ignoring any compression suffix."""
    name = PurePosixPath(redact_url(location).lower())
    return _SUFFIXES.get((name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix)


@dataclass(frozen=True)
class DataFile:
    """A local or remote data file, and how to read it."""

    location: str  # A path or a URL.
    container: Container
    size: int
    version: str | None = None  # Identifies a remote file's content: an ETag, a checksum or a modification time.
    columns: dict[str, str] = field(default_factory=dict)
    part: str | None = None  # A workbook's sheet, or the key of a JSON file's list.
    source: int = 0  # The index of the stage's source that it belongs to.
    sha256: str | None = None  # Set for a file that is in the store, or that has been fingerprinted.
    stamp: Stamp | None = None  # What a local file had when it was fingerprinted.

    @property
    def name(self) -> str:
        return redact_url(self.location)

    def open(self) -> BinaryIO:
        """Once the file has been fingerprinted, reading any other content raises InputChanged."""
        if self.sha256 and self.stamp:
            return io.BufferedReader(VerifiedFile(Path(self.location), self.sha256, self.stamp), _BUFFER_BYTES)
        if not is_remote(self.location):
            return Path(self.location).open("rb")

        from pipeline.core.remote import open_remote  # fsspec is slow to import.

        # A Hub file's URL has its commit, so it cannot change.
        return open_remote(self.location, self.size, None if self.location.startswith(HUB) else self.version)


def by_source(files: Iterable[DataFile]) -> list[list[DataFile]]:
    """Group consecutive files by the source that they belong to."""
    return [list(group) for _, group in groupby(files, lambda file: file.source)]


Listing = dict[str, tuple[int, str | None]]  # Maps a location to its size and version.


def choose_files(
    source: str, named: Listing, inside: dict[str, Listing], container: Container | None
) -> list[DataFile]:
    """Select the readable data files, sorted by location.

    `named` lists the files that `source` matches directly. `inside` lists the contents of each folder that it matches,
    among which hidden files, metadata, READMEs and licences are skipped.
    """
    listing = dict(named)
    for folder, files in inside.items():
        for location, facts in files.items():
            parts = location.removeprefix(folder).strip("/").split("/")
            if not any(_IGNORED.fullmatch(part) for part in parts) and not _README_OR_LICENCE.fullmatch(parts[-1]):
                listing[location] = facts
    found = [
        DataFile(location, kind, *listing[location])
        for location in sorted(listing)
        if (kind := container or container_of(location))
    ]
    if not found:
        raise UsageError(
            f"{redact_url(source)} has no file that Baton can read. Names must end in {', '.join(_SUFFIXES)}, "
            f"optionally followed by {', '.join(_COMPRESSED[:3])}. For other names, set `format`"
        )
    return found


def local_files(source: str, container: Container | None = None) -> list[DataFile]:
    """List the data files of a local file, folder or glob, in an order that is the same on every machine."""
    path = Path(source)
    matches = [path] if path.exists() else [Path(name) for name in glob.glob(source, recursive=True)]  # noqa: PTH207
    if not matches:
        raise UsageError(f"there is no such file: {source}")

    def listing(paths: list[Path]) -> Listing:
        return {str(file): (file.stat().st_size, None) for file in paths if file.is_file()}

    inside = {str(match): listing(list(match.rglob("*"))) for match in matches if match.is_dir()}
    return choose_files(source, listing(matches), inside, container)


def remote_files(url: str, container: Container | None = None) -> list[DataFile]:
    """List the data files of a web URL, or of a file, folder or glob in an object store."""
    from pipeline.core.remote import file_system, size_and_version, with_retries

    fs = file_system(url)
    if is_web(url):
        return choose_files(url, {url: size_and_version(with_retries(url, lambda: fs.info(url)))}, {}, container)

    def listing(found: dict[str, Any]) -> Listing:
        if not found:
            raise FileNotFoundError(url)
        return {
            f"{url.partition('://')[0]}://{path}": size_and_version(info)
            for path, info in found.items()
            if info["type"] == "file"
        }

    if glob.has_magic(url):
        return choose_files(url, with_retries(url, lambda: listing(fs.glob(url, detail=True))), {}, container)
    found = with_retries(url, lambda: listing(fs.find(url, detail=True)))
    if url in found:
        return choose_files(url, {url: found[url]}, {}, container)
    return choose_files(url, {}, {url: found}, container)
