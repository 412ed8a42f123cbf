"""Uploading a user's local files to the store for a cluster to read. They are content-addressed, so sent only once."""

import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from pipeline.core.errors import UsageError
from pipeline.io.cache import folder_for
from pipeline.io.files import Container, DataFile
from pipeline.io.paths import AnyPath, RemotePath, any_path, remove, sizes, sync
from pipeline.io.urls import is_remote
from pipeline.store.cache import CachedFile
from pipeline.store.digests import content_digest
from pipeline.store.manifest import Hex
from pipeline.store.records import Record, digest_of

LISTING = ".upload.json"

_UPLOADED_FOLDER = re.compile(r"(.*/uploads)/([0-9a-f]{64})(?:/(.+))?")


class UploadedFile(Record):
    folder: Hex
    name: Annotated[str, Field(pattern=r"^([^/]*[^/.][^/]*/)*[^/]*[^/.][^/]*$")]
    size: int
    sha256: Hex
    container: Container | None = None


class Listing(Record):
    """The record of the files in one upload."""

    entries: list[UploadedFile]


def upload_data(files: Sequence[DataFile], store_root: AnyPath) -> str:
    """Upload data files, and return the location of their listing, which serves as a recipe's `source`."""
    entries = []
    for file in files:
        path = Path(file.location)
        digest = content_digest(path, store_root)
        # Reuse an earlier upload of the same content: only the name's suffix affects how it is read.
        uploaded_names = (name.rpartition("/")[2] for name in sizes(store_root / "uploads" / digest))
        name = next((name for name in uploaded_names if Path(name).suffix == path.suffix), _url_safe(path.name))
        entries.append(UploadedFile(folder=digest, name=name, size=file.size, sha256=digest, container=file.container))
        _upload_file(path, entries[-1], store_root)
    listing = Listing(entries=entries)
    listing_path = store_root / "uploads" / (digest_of(listing.model_dump()) + LISTING)
    listing.create(listing_path)
    return str(listing_path)


def uploaded_data(source: str) -> list[DataFile]:
    """Return the data files of a listing that `upload_data` wrote."""
    listing_path = any_path(source)
    uploads = listing_path.parent
    return [
        DataFile(str(uploads / entry.folder / entry.name), entry.container, entry.size, sha256=entry.sha256)
        for entry in _read_listing(listing_path).entries
        if entry.container
    ]


def upload_folder(root: Path, paths: Sequence[Path], store_root: AnyPath, keep_modes: bool = False) -> AnyPath:
    """Upload some of a folder's files, such as a model's, and return the folder that they get.

    With `keep_modes`, a private file stays private on a shared disk, and a script stays executable.
    """
    digests = {path: content_digest(path, store_root) for path in paths}
    names = {path: str(path.relative_to(root)) for path in paths}
    folder = digest_of({names[path]: digest for path, digest in digests.items()})
    entries = [
        UploadedFile(folder=folder, name=names[path], size=path.stat().st_size, sha256=digests[path]) for path in paths
    ]
    for path, entry in zip(paths, entries, strict=True):
        _upload_file(path, entry, store_root, keep_modes)
    Listing(entries=entries).create(store_root / "uploads" / (folder + LISTING))
    return store_root / "uploads" / folder


def local_copy(location: str) -> Path:
    """Download an uploaded folder, and return the local path of it or of a file in it. A local path is unchanged."""
    if not is_remote(location):
        return Path(location)
    match = _UPLOADED_FOLDER.fullmatch(location)
    if not match:
        raise UsageError(f"A model is an artifact, a local folder or a Hub name, and {location} is none of those.")
    uploads_url, folder, name = match.groups()
    uploads = RemotePath(uploads_url)
    for entry in _read_listing(uploads / (folder + LISTING)).entries:
        CachedFile(uploads / folder / entry.name, folder, entry.name, entry.size, entry.sha256).path()
    return folder_for(folder) / (name or "")


def _read_listing(path: AnyPath) -> Listing:
    listing = Listing.read(path)
    if not listing:
        raise UsageError(f"{path} is not in the store. Submit the recipe again")
    return listing


def _url_safe(name: str) -> str:
    """Replace the characters that a URL would treat as a wildcard, a query or a fragment."""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)


def _upload_file(path: Path, entry: UploadedFile, store_root: AnyPath, keep_mode: bool = False) -> None:
    destination = store_root / "uploads" / entry.folder / entry.name
    if sizes(destination).get(str(destination)) == entry.size:
        return
    if isinstance(destination, RemotePath):
        destination.upload(path)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        temp = destination.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            mode = (path.stat().st_mode & 0o777) | 0o600 if keep_mode else 0o666
            temp.touch(mode)
            sync(shutil.copyfile(path, temp))
            temp.replace(destination)
        finally:
            temp.unlink(missing_ok=True)
    if content_digest(path, store_root) != entry.sha256:
        remove(destination)
        raise UsageError(f"{path} changed while it was being uploaded. Submit again once it is fully written.")
