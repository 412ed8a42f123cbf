"""Finding the files that a recipe names, and telling what each is."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from pipeline.core.errors import UsageError
from pipeline.core.urls import is_remote, is_web, without_secrets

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
_COMPRESSED = (".gz", ".bz2", ".zst", ".zstd")
# What tools leave beside data: hidden files, Office's locks, and the notes of Spark and `datasets`.
_LITTER = re.compile(r"\..*|~\$.*|_(_MACOSX|SUCCESS|metadata|temporary)|(dataset_infos?|dataset_dict|state)\.json")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "Last-Modified", "mtime")


def container_of(location: str) -> Container | None:
    name = PurePosixPath(without_secrets(location).lower())
    return _SUFFIXES.get((name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix)


@dataclass(frozen=True)
class DataFile:
    location: str  # A path or a URL.
    container: Container
    size: int
    version: str | None = None  # Stands for a remote file's content.
    columns: dict[str, str] = field(default_factory=dict)
    part: str | None = None  # A workbook's sheet, or the key of a JSON file's list.
    source: int = 0  # Which of the stage's sources it belongs to.
    sha256: str | None = None  # Of one that was put into the store.

    @property
    def name(self) -> str:
        return without_secrets(self.location)

    def open(self) -> BinaryIO:
        if not is_remote(self.location):
            return Path(self.location).open("rb")

        from pipeline.core.remote import open_remote  # fsspec is slow to import.

        return open_remote(self.location, self.size)


def by_source(files: Iterable[DataFile]) -> list[list[DataFile]]:
    return [list(group) for _, group in groupby(files, lambda file: file.source)]


Listing = dict[str, tuple[int, str | None]]  # Size and version, by location.


def choose_files(
    source: str, named: Listing, inside: dict[str, Listing], container: Container | None
) -> list[DataFile]:
    """The data among files that were named or matched, and among those `inside` folders that were."""
    listing = dict(named)
    for folder, files in inside.items():
        for location, facts in files.items():
            parts = location.removeprefix(folder).strip("/").split("/")
            if not any(_LITTER.fullmatch(part) for part in parts) and not _NOTES.fullmatch(parts[-1]):
                listing[location] = facts
    found = [
        DataFile(location, kind, *listing[location])
        for location in sorted(listing)
        if (kind := container or container_of(location))
    ]
    if not found:
        raise UsageError(
            f"{without_secrets(source)} has no file that Baton can read. Names must end in {', '.join(_SUFFIXES)}, "
            f"perhaps with {', '.join(_COMPRESSED[:3])} after that, or else `format` must say what they are"
        )
    return found


def local_files(source: str, container: Container | None = None) -> list[DataFile]:
    """From a file, folder or glob, in an order that is the same everywhere."""
    path = Path(source)
    matches = [path] if path.exists() else [Path(each) for each in glob.glob(source, recursive=True)]  # noqa: PTH207
    if not matches:
        raise UsageError(f"there is no such file: {source}")

    def listing(paths: list[Path]) -> Listing:
        return {str(each): (each.stat().st_size, None) for each in paths if each.is_file()}

    inside = {str(match): listing(list(match.rglob("*"))) for match in matches if match.is_dir()}
    return choose_files(source, listing(matches), inside, container)


def _facts(info: dict[str, Any]) -> tuple[int, str | None]:
    return info["size"] or 0, next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


def remote_files(url: str, container: Container | None = None) -> list[DataFile]:
    from pipeline.core.remote import file_system, with_retries

    files = file_system(url)
    if is_web(url):
        return choose_files(url, {url: _facts(with_retries(url, lambda: files.info(url)))}, {}, container)

    def listing(found: dict[str, Any]) -> Listing:
        if not found:
            raise FileNotFoundError(url)
        return {
            f"{url.partition('://')[0]}://{path}": _facts(info)
            for path, info in found.items()
            if info["type"] == "file"
        }

    if glob.has_magic(url):
        return choose_files(url, with_retries(url, lambda: listing(files.glob(url, detail=True))), {}, container)
    found = with_retries(url, lambda: listing(files.find(url, detail=True)))
    return choose_files(url, *(({url: found[url]}, {}) if url in found else ({}, {url: found})), container)
