"""Resolving a path, glob or URL to data files, and detecting each file's container format."""

import glob
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, takewhile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from pipeline.core.errors import UsageError
from pipeline.core.secrets import redact_url
from pipeline.io.integrity import Stamp, VerifiedFile
from pipeline.io.splits import ALL, CARD, NoSuchSplit, Subset, files_in_subset, is_named_held_out
from pipeline.io.urls import is_remote, is_web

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
_WITH_PARTS = ("xlsx", "json")
_BUFFER_BYTES = 2**18
_ESCAPED = re.compile(r"\[([*?[])\]")  # As by `glob.escape`.
_COMPRESSED = (".gz", ".bz2", ".zst", ".zstd")
# Non-data files that tools leave beside data: hidden files, Office lock files, and Spark and `datasets` metadata.
_IGNORED = re.compile(r"\..*|~\$.*|_(_MACOSX|SUCCESS|metadata|temporary)|(dataset_infos?|dataset_dict|state)\.json")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)


def container_of(location: str) -> Container | None:
    """Infer the container format from the file's extension, ignoring any compression suffix."""
    name = PurePosixPath(redact_url(location).lower())
    if name.suffix in _COMPRESSED:
        name = name.with_suffix("")
    return _SUFFIXES.get(name.suffix)


@dataclass(frozen=True)
class DataFile:
    """A local or remote data file, and how to read it."""

    location: str  # A path or a URL.
    container: Container
    size: int
    version: str | None = None  # Identifies a remote file's content: an ETag, a checksum or a modification time.
    columns: dict[str, str | None] = field(default_factory=dict)
    reward_columns: dict[str, str | None] = field(default_factory=dict)  # `columns`, as the recipe wrote them.
    part: str | None = None  # A workbook's sheet, or the key of a JSON file's list.
    source: int = 0  # The index of the stage's source that it belongs to.
    sha256: str | None = None  # Set for a file that is in the store, or that has been fingerprinted.
    stamp: Stamp | None = None  # What a local file had when it was fingerprinted.
    encoding: str | None = None  # None means UTF-8. A byte order mark overrules either.
    skipped: tuple[str, ...] = ()  # On a source's first file: the source's other files, which have no known format.
    left_out: tuple[str, ...] = ()  # Likewise: those that are not in the split that is read.
    named_held_out: tuple[str, ...] = ()  # Likewise: those that are trained on, though named as held-out data.

    @property
    def name(self) -> str:
        return redact_url(self.location)

    def open(self) -> BinaryIO:
        """Once the file has been fingerprinted, reading any other content raises InputChanged."""
        if self.sha256 and self.stamp:
            return io.BufferedReader(VerifiedFile(Path(self.location), self.sha256, self.stamp), _BUFFER_BYTES)
        if not is_remote(self.location):
            return Path(self.location).open("rb")

        from pipeline.io.remote import open_remote  # fsspec is slow to import.

        # A Hub file's URL has its commit, so it cannot change.
        return open_remote(self.location, self.size, None if self.location.startswith(HUB) else self.version)


def by_source(files: Iterable[DataFile]) -> list[list[DataFile]]:
    """Group consecutive files by the source that they belong to."""
    return [list(group) for _, group in groupby(files, lambda file: file.source)]


Listing = dict[str, tuple[int, str | None]]  # Maps a location to its size and version.


def readable_files(source: str, listing: Listing, container: Container | None) -> list[DataFile]:
    """Select the files of a known format, sorted by location."""
    containers = {location: container or container_of(location) for location in sorted(listing)}
    files = [DataFile(location, kind, *listing[location]) for location, kind in containers.items() if kind]
    if not files:
        raise UsageError(
            f"{redact_url(source)} has no file that Baton can read. Names must end in {', '.join(_SUFFIXES)}, "
            f"optionally followed by {', '.join(_COMPRESSED[:3])}. For other names, set `format`"
        )
    skipped = tuple(redact_url(location) for location, kind in containers.items() if not kind)
    return [replace(files[0], skipped=skipped), *files[1:]]


def _choose_files(
    source: str,
    named: Listing,
    inside: dict[str, Listing],
    container: Container | None,
    subset: Subset,
    read: Callable[[str], bytes],
) -> list[DataFile]:
    """Select the data files of one split.

    `named` lists the files that `source` matches directly. `inside` lists the contents of each folder that it matches,
    among which hidden files, metadata, READMEs and licences are skipped.
    """
    everything = dict(named)
    visible = set(named)
    for folder, listing in inside.items():
        everything |= listing
        visible.update(location for location in listing if _is_data(location.removeprefix(folder).strip("/")))
    current, has_saved_splits = _without_stale_shards(everything, subset, read)
    files = readable_files(source, {name: facts for name, facts in current.items() if name in visible}, container)
    if has_saved_splits and not subset.config:
        return [replace(file, part=subset.split) for file in files]
    if source in named:
        return _parts_of_file(files[0], subset)

    root = source.rstrip("/") + "/" if source in inside else _folder_above_glob(source)
    card = read(root + CARD).decode("utf-8-sig", "replace") if root + CARD in everything else ""
    try:
        return _in_subset(source, root, files, subset, card)
    except NoSuchSplit:
        if not (subset.split and all(file.container in _WITH_PARTS for file in files)):
            raise
    chosen = _in_subset(source, root, files, replace(subset, split=None), card)
    return [replace(file, part=subset.split) for file in chosen]


def _is_data(path: str) -> bool:
    parts = path.split("/")
    return not any(map(_IGNORED.fullmatch, parts)) and not _README_OR_LICENCE.fullmatch(parts[-1])


def _folder_above_glob(pattern: str) -> str:
    folders = takewhile(lambda part: not glob.has_magic(_ESCAPED.sub("", part)), pattern.split("/")[:-1])
    return _ESCAPED.sub(r"\1", "".join(f"{folder}/" for folder in folders))


def _parts_of_file(file: DataFile, subset: Subset) -> list[DataFile]:
    """Of a single file, `split` can only mean a sheet or a key."""
    if subset.config:
        raise UsageError(f"`config` belongs to Hub datasets and their clones, and {file.name} is one file")
    if file.container in _WITH_PARTS:
        return [replace(file, part=subset.split)]
    if subset.split not in (None, ALL):
        raise UsageError(f"`split` belongs to datasets, folders, workbooks and JSON files, and {file.name} is none")
    return [file]


def _in_subset(source: str, root: str, files: list[DataFile], subset: Subset, card: str) -> list[DataFile]:
    by_path = {file.location.removeprefix(root): file for file in files}
    are_documents = sum(file.container == "text" for file in files) > len(files) / 2
    wanted = set(files_in_subset(redact_url(source), subset, list(by_path), card, are_documents))
    chosen = [file for path, file in by_path.items() if path in wanted]
    left_out = tuple(file.name for path, file in by_path.items() if path not in wanted)
    first = replace(chosen[0], skipped=files[0].skipped, left_out=left_out)
    if subset.default == "train" and not subset.split:
        held_out = tuple(file.name for path, file in by_path.items() if path in wanted and is_named_held_out(path))
        if len(held_out) < len(chosen):
            first = replace(first, named_held_out=held_out)
    return [first, *chosen[1:]]


def _without_stale_shards(listing: Listing, subset: Subset, read: Callable[[str], bytes]) -> tuple[Listing, bool]:
    """Reduce each folder that `save_to_disk` wrote to the shards of one split, by the indexes that it left there.

    Such a folder also holds other splits, the cache files of `map`, and the shards of an earlier save. `load_from_disk`
    knows which are current, but copies a remote folder whole before it says. Also returns whether any has splits.
    """

    saved_splits = _read_indexes(listing, "dataset_dict.json", "splits", read)
    for folder, splits in saved_splits.items():
        split_folders = tuple(f"{folder}{split}/" for split in subset.choose(redact_url(folder), splits))
        listing = _narrow_folder(listing, folder, split_folders)
    for folder, shards in _read_indexes(listing, "state.json", "_data_files", read).items():
        current = tuple(folder + shard["filename"] for shard in shards)
        missing = set(current) - listing.keys()
        if missing:
            raise UsageError(f"{redact_url(min(missing))} is missing from a saved dataset")
        listing = _narrow_folder(listing, folder, current)
    return listing, bool(saved_splits)


def _read_indexes(listing: Listing, name: str, key: str, read: Callable[[str], bytes]) -> dict[str, list[Any]]:
    """Map each folder that has a JSON file of this name to the file's list under `key`."""
    indexes = {}
    for location in listing:
        if location.endswith(f"/{name}"):
            with suppress(ValueError, LookupError, TypeError):  # Another program's file of that name.
                indexes[location.removesuffix(name)] = json.loads(read(location))[key]
    return indexes


def _narrow_folder(listing: Listing, folder: str, prefixes: tuple[str, ...]) -> Listing:
    """Remove the files in `folder` whose locations start with none of the prefixes."""
    return {name: facts for name, facts in listing.items() if name.startswith(prefixes) or not name.startswith(folder)}


def local_files(source: str, container: Container | None, subset: Subset) -> list[DataFile]:
    """List the data files of a local file, folder or glob, in an order that is the same on every machine."""
    path = Path(source)
    matches = [path] if path.exists() else [Path(name) for name in glob.glob(source, recursive=True)]  # noqa: PTH207
    if not matches:
        raise UsageError(f"there is no such file: {source}")
    real_folder = cache(Path.resolve)
    first_path: dict[Path, Path] = {}  # By real path.

    def listing(paths: Iterable[Path]) -> Listing:
        """A file that links to folders make reachable by several paths is listed once, by preference without links."""
        files: Listing = {}
        for file in sorted(paths, key=lambda file: (real_folder(file.parent) != file.parent, file)):
            if first_path.setdefault(real_folder(file.parent) / file.name, file) != file:
                continue
            if file.is_file():
                files[str(file)] = (file.stat().st_size, None)
            elif container_of(file.name) and not file.exists():
                raise UsageError(f"{file} is a link to a file that does not exist")
        return files

    named = listing(match for match in matches if not match.is_dir())
    inside = {str(match): listing(_walk(match)) for match in matches if match.is_dir()}
    return _choose_files(source, named, inside, container, subset, lambda name: Path(name).read_bytes())


def _walk(root: Path) -> Iterator[Path]:
    """Yield the visible files under a folder. Links are followed, except those that lead back to it or above it."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        above = [path.resolve() for path in (Path(folder), *Path(folder).parents) if path.is_relative_to(root)]
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not any(path.is_relative_to(Path(folder, name).resolve()) for path in above)
        ]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def remote_files(url: str, container: Container | None, subset: Subset) -> list[DataFile]:
    """List the data files of a web URL, or of a file, folder or glob in an object store."""
    from pipeline.io.remote import file_system, size_and_version, with_retries

    fs = file_system(url)

    def read(name: str) -> bytes:
        return with_retries(name, lambda: fs.cat_file(name))

    def listing(infos: dict[str, Any]) -> Listing:
        if not infos:
            raise FileNotFoundError(url)
        return {
            f"{url.partition('://')[0]}://{path}": size_and_version(info)
            for path, info in infos.items()
            if info["type"] == "file"
        }

    if is_web(url):
        named = {url: size_and_version(with_retries(url, lambda: fs.info(url)))}
    elif glob.has_magic(url):
        named = with_retries(url, lambda: listing(fs.glob(url, detail=True)))
    else:
        contents = with_retries(url, lambda: listing(fs.find(url, detail=True)))
        if url not in contents:  # It is a folder.
            return _choose_files(url, {}, {url: contents}, container, subset, read)
        named = {url: contents[url]}
    return _choose_files(url, named, {}, container, subset, read)
