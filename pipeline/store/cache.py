"""An on-disk LRU cache of a remote store's files and of encoded examples, shared by the processes of one machine.

Each folder holds the files of one prefix. Over the size limit, the least recently used folders are evicted, except
those that a process has pinned. A pin is a shared `flock`, so the kernel releases it when the process dies.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from pipeline.core.errors import Damaged, UsageError
from pipeline.core.paths import RemotePath, local_folder, sizes
from pipeline.store.records import digest_of_file

_DEFAULT_GB = 20
_PIN_FILE = ".held"


@dataclass(frozen=True)
class CachedFile:
    """A remote file that is downloaded into the cache, and checksummed, on first use."""

    source: RemotePath
    prefix: str
    name: str
    size: int
    sha256: str

    @property
    def _folder(self) -> Path:
        return folder_for(self.prefix)

    def path(self) -> Path:
        """Return the path of the local copy, which stays pinned until this process exits."""
        _pin_until_exit(self._folder)
        return self._fetch()

    def open(self) -> BinaryIO:
        """Open the local copy. An open file survives eviction, so it does not stay pinned."""
        with _pin(self._folder):
            return self._fetch().open("rb")

    def redownload(self) -> None:
        """Download the file even if it is cached, to verify the store's copy."""
        with _pin(self._folder):
            self._download()

    def _fetch(self) -> Path:
        if not (path := self._folder / self.name).exists():
            # Download once: a machine's workers all request the same file at about the same time.
            with _exclusive_lock(self.sha256[:2]):
                if not path.exists():
                    self._download()
        os.utime(self._folder)
        return path

    def _download(self) -> None:
        _evict_to_fit(self.size)
        (path := self._folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self.source.download(partial)
            if digest_of_file(partial) != self.sha256:
                raise Damaged(f"{self.source} fails its checksum")
            partial.replace(path)
        except FileNotFoundError:
            raise Damaged(f"{self.source} is missing") from None
        finally:
            partial.unlink(missing_ok=True)


def folder_for(prefix: str) -> Path:
    return local_folder() / "files" / prefix


@contextmanager
def pinned_folder(prefix: str) -> Iterator[Path]:
    """Yield a folder for files that are made on this machine. It is not evicted until the context exits."""
    with _pin(folder := folder_for(prefix)):
        os.utime(folder)
        _evict_to_fit(0)
        yield folder


def limit_bytes() -> float:
    try:
        return float(value := os.environ.get("BATON_CACHE_GB") or _DEFAULT_GB) * 1e9
    except ValueError:
        raise UsageError(f"BATON_CACHE_GB should be a number, and is {value!r}.") from None


def _pin(folder: Path) -> BinaryIO:
    """Protect a folder from eviction until the returned file is closed."""
    while True:
        with suppress(FileNotFoundError):  # The folder may be evicted at any time before the lock is acquired.
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / _PIN_FILE).open("a+b")
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()


_pin_until_exit = cache(_pin)


@contextmanager
def _exclusive_lock(name: str) -> Iterator[None]:
    (locks := local_folder() / "locks").mkdir(parents=True, exist_ok=True)
    with (locks / name).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _evict_to_fit(incoming_bytes: int) -> None:
    """Evict LRU folders until `incoming_bytes` more fit within the limit.

    Pinned folders do not count towards the limit, or one large checkpoint would crowd out the token shards.
    """
    with _exclusive_lock("room"):
        folders = sorted(local_folder().glob("files/*"), key=lambda folder: folder.stat().st_mtime)
        evictable: dict[Path, int] = {}
        for folder in folders:
            with _lock_if_unpinned(folder) as unpinned:
                if unpinned:
                    evictable[folder] = sum(sizes(folder).values())
        excess = sum(evictable.values()) + incoming_bytes - limit_bytes()
        for folder, size in evictable.items():
            if excess > 0 and _evict(folder):
                excess -= size


def _evict(folder: Path) -> bool:
    with _lock_if_unpinned(folder) as unpinned:
        if unpinned:  # Rename first, so that this deletion cannot affect a process that recreates the folder.
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.gone")), ignore_errors=True)
    return unpinned


@contextmanager
def _lock_if_unpinned(folder: Path) -> Iterator[bool]:
    """Yield whether the folder is unpinned. If it is, no process can pin it until the context exits."""
    with (folder / _PIN_FILE).open("a+b") as lock:
        unpinned = False
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unpinned = True
        yield unpinned
