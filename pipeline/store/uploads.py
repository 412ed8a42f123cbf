"""A user's local files, put into the store for a cluster to read. They go by content, so each is sent once."""

import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pipeline.core.errors import UsageError
from pipeline.core.files import Container, DataFile
from pipeline.core.paths import AnyPath, RemotePath, any_path, remove, sizes, sync
from pipeline.core.urls import is_remote
from pipeline.store.cache import Cached, folder_for
from pipeline.store.digests import content_digest
from pipeline.store.manifest import Hex
from pipeline.store.records import Record, digest_of

LISTING = ".upload.json"

_UPLOADED_FOLDER = re.compile(r"(.*/uploads)/([0-9a-f]{64})(?:/([^/]+))?")


class UploadedFile(Record):
    folder: Hex
    name: Annotated[str, Field(pattern=r"^[^/]*[^/.][^/]*$")]
    size: int
    sha256: Hex
    container: Container | None = None


class Listing(Record):
    entries: list[UploadedFile]


def upload_data(files: Sequence[DataFile], store_root: AnyPath) -> str:
    """Returns what stands for them as a source."""
    entries = []
    for file in files:
        digest = content_digest(path := Path(file.location), store_root)
        # Only the end of its name bears on how it is read.
        there = (name.rpartition("/")[2] for name in sizes(store_root / "uploads" / digest))
        name = next((name for name in there if Path(name).suffix == path.suffix), _plain(path.name))
        entries.append(UploadedFile(folder=digest, name=name, size=file.size, sha256=digest, container=file.container))
        _put(path, entries[-1], store_root)
    listing = Listing(entries=entries)
    listing.create(place := store_root / "uploads" / (digest_of(listing.model_dump()) + LISTING))
    return str(place)


def uploaded_data(source: str) -> list[DataFile]:
    uploads = (place := any_path(source)).parent
    return [
        DataFile(str(uploads / each.folder / each.name), each.container, each.size, sha256=each.sha256)
        for each in _read(place).entries
        if each.container
    ]


def upload_folder(paths: Sequence[Path], store_root: AnyPath) -> AnyPath:
    """Files that must lie together, as a model's do."""
    digests = {path: content_digest(path, store_root) for path in paths}
    folder = digest_of({path.name: digest for path, digest in digests.items()})
    entries = [
        UploadedFile(folder=folder, name=path.name, size=path.stat().st_size, sha256=digests[path]) for path in paths
    ]
    for path, entry in zip(paths, entries, strict=True):
        _put(path, entry, store_root)
    Listing(entries=entries).create(store_root / "uploads" / (folder + LISTING))
    return store_root / "uploads" / folder


def local_copy(location: str) -> Path:
    """Of a folder that was uploaded, or of a file in it. A path stands for itself."""
    if not is_remote(location):
        return Path(location)
    if not (match := _UPLOADED_FOLDER.fullmatch(location)):
        raise UsageError(f"A model is an artifact, a local folder or a Hub name, and {location} is none of those.")
    uploads, folder, name = RemotePath(match[1]), match[2], match[3]
    for each in _read(uploads / (folder + LISTING)).entries:
        Cached(uploads / folder / each.name, folder, each.name, each.size, each.sha256).path()
    return folder_for(folder) / (name or "")


def _read(place: AnyPath) -> Listing:
    if listing := Listing.read(place):
        return listing
    raise UsageError(f"{place} is not in the store. Submit the recipe again")


def _plain(name: str) -> str:
    """An address may hold no wildcard, query or fragment."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _put(path: Path, entry: UploadedFile, store_root: AnyPath) -> None:
    place = store_root / "uploads" / entry.folder / entry.name
    if sizes(place).get(str(place)) == entry.size:
        return
    if isinstance(place, RemotePath):
        place.upload(path)
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        draft = place.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            sync(shutil.copyfile(path, draft))
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)
    if content_digest(path, store_root) != entry.sha256:
        remove(place)
        raise UsageError(f"{path} changed while it was being put into the store. Submit again once it is written.")
