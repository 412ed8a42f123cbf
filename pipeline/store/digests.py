"""Content digests of users' files, and pinning of Hub repositories to the commit that a store first used.

The digests of large files are memoised, so that a fully cached run stays fast.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipeline.core.errors import Damaged, UsageError
from pipeline.core.files import DataFile
from pipeline.core.paths import AnyPath
from pipeline.core.urls import is_remote, is_web
from pipeline.store.manifest import Hex, InputRef
from pipeline.store.records import Record, digest_of, digest_of_file

MEMOISE_FROM_BYTES = 2**25
# Newer files are not memoised: a second write within one tick of a coarse clock would leave the timestamps unchanged.
_SETTLED_SECONDS = 2


class Digest(Record):
    """The memoised digest of a large file."""

    sha256: str


def content_digest(path: Path, store_root: AnyPath) -> str:
    """Return a file's SHA-256, memoised in the store if the file is large."""
    try:
        stat = path.stat()
        if stat.st_size < MEMOISE_FROM_BYTES or time.time() - stat.st_ctime < _SETTLED_SECONDS:
            return digest_of_file(path)
        # A program can restore a file's mtime, but not its ctime.
        identity = digest_of([str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        memo = store_root / "digests" / f"{identity}.json"
        with suppress(Damaged):
            if memoised := Digest.read(memo):
                return memoised.sha256
        digest = Digest(sha256=digest_of_file(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    with suppress(OSError):  # The store may be read-only.
        digest.replace(memo)
    return digest.sha256


def data_ref(file: DataFile, store_root: AnyPath) -> InputRef:
    """Identify a data file by its content and by the options that it is read with."""
    if file.sha256:
        content: object = file.sha256
    elif not is_remote(file.location):
        content = content_digest(Path(file.location), store_root)
    elif file.version:
        # A web server's ETag may be just a timestamp, which distinguishes versions of a file but not different files.
        content = [file.size, file.version, file.name if is_web(file.location) else None]
    else:
        with file.open() as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
    return InputRef(name=file.name, digest=digest_of([content, file.container, file.columns, file.part, file.source]))


class Pin(Record):
    """The revision to which a Hub repository is pinned."""

    name: str
    revision: Hex


def pinned_revision(store_root: AnyPath, name: str, latest_revision: Callable[[], str], refresh: bool = False) -> str:
    """Return a Hub repository's pinned revision. It is pinned to the latest one on first use, or with `refresh`."""
    path = store_root / "pins" / f"{digest_of(name)[:32]}.json"
    if refresh:
        Pin(name=name, revision=latest_revision()).replace(path)
    while not (pin := Pin.read(path)):
        Pin(name=name, revision=latest_revision()).create(path)
    return pin.revision
