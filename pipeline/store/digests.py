"""Content digests of users' files, and pinning of Hub repositories to the commit that a store first used.

The digests of large files are memoised, so that a fully cached run stays fast.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.core.errors import InputChanged, UsageError
from pipeline.io.files import DataFile
from pipeline.io.integrity import Stamp
from pipeline.io.paths import AnyPath
from pipeline.io.urls import is_remote, is_web
from pipeline.store.manifest import Hex, InputRef
from pipeline.store.records import Record, digest_of

MEMOISE_FROM_BYTES = 2**25

# The digests of smaller files, which this process has hashed. A sweep fingerprints each file for every point.
_small_digests: dict[tuple[Path, Stamp], str] = {}


class Digest(Record):
    """The memoised digest of a large file."""

    sha256: str


def content_digest(path: Path, store_root: AnyPath) -> str:
    """Return a file's SHA-256, memoised in the store if the file is large."""
    return _digest_and_stamp(path, store_root)[0]


def _digest_and_stamp(path: Path, store_root: AnyPath) -> tuple[str, Stamp]:
    try:
        with path.open("rb") as file:
            stamp = Stamp.of(os.fstat(file.fileno())).settle()
            if (path, stamp) in _small_digests:
                return _small_digests[path, stamp], stamp
            memo = store_root / "digests" / f"{digest_of([str(path), *stamp])}.json"
            large = stamp.size >= MEMOISE_FROM_BYTES
            memoised = Digest.read_if_intact(memo) if large else None
            if memoised:
                return memoised.sha256, stamp
            digest = Digest(sha256=hashlib.file_digest(file, "sha256").hexdigest())
            if Stamp.of(os.fstat(file.fileno())) != stamp:
                raise InputChanged.of(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if large:
        with suppress(OSError):  # The store may be read-only.
            digest.replace(memo)
    else:
        _small_digests[path, stamp] = digest.sha256
    return digest.sha256, stamp


def pin_file(file: DataFile, store_root: AnyPath) -> DataFile:
    """Tie a data file to its present content, which is then the only content that can be read from it."""
    if file.sha256 or file.version:  # It is in the store, or its server identifies its content.
        return file
    if not is_remote(file.location):
        sha256, stamp = _digest_and_stamp(Path(file.location), store_root)
        return replace(file, sha256=sha256, stamp=stamp, size=stamp.size)
    from pipeline.io.remote import CONTENT_VERSION  # fsspec is slow to import.

    with file.open() as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
    return replace(file, sha256=sha256, version=CONTENT_VERSION + sha256)


def data_ref(pinned: DataFile) -> InputRef:
    """Identify a pinned data file by its content and by the options that it is read with."""
    assert pinned.sha256 or pinned.version
    # A web server's ETag may be just a timestamp, which distinguishes versions of a file but not different files.
    content = pinned.sha256 or [pinned.size, pinned.version, pinned.name if is_web(pinned.location) else None]
    options = [pinned.container, pinned.columns, pinned.part, pinned.source]
    if pinned.encoding:
        options.append(pinned.encoding)
    return InputRef(name=pinned.name, digest=digest_of([content, *options]))


class Pin(Record):
    """The revision to which a Hub repository is pinned."""

    name: str
    revision: Hex


def pinned_revision(store_root: AnyPath, name: str, latest_revision: Callable[[], str], refresh: bool = False) -> str:
    """Return a Hub repository's pinned revision. It is pinned to the latest one on first use, or with `refresh`."""
    path = store_root / "pins" / f"{digest_of(name)[:32]}.json"
    if refresh:
        Pin(name=name, revision=latest_revision()).replace(path)
    pin = Pin.read(path)
    while not pin:
        Pin(name=name, revision=latest_revision()).create(path)
        pin = Pin.read(path)  # Another process's, if that came first.
    return pin.revision
