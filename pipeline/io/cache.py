"""An on-disk LRU cache of remote files and of encoded examples, shared by the processes of one machine.

Each folder holds the files of one prefix. Over the size limit, the least recently used folders are evicted, except
those that a process has pinned. A pin is a shared `flock`, so the kernel releases it when the process dies.
"""

import fcntl
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from pipeline.core.errors import UsageError

_DEFAULT_GB = 20
_PIN_FILE = ".held"
_PRIVATE = 0o700  # The cache holds copies of the user's data.


def local_folder() -> Path:
    """Return the root of this machine's cache of remote stores."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BATON_CACHE") or cache / "baton" / "store").expanduser().absolute()


def folder_for(prefix: str) -> Path:
    return local_folder() / "files" / prefix


@contextmanager
def pinned_folder(prefix: str) -> Iterator[Path]:
    """Yield a private folder for files that are made on this machine. It is not evicted until the context exits."""
    folder = folder_for(prefix)
    with pin(folder):
        stat = folder.lstat()
        if stat.st_uid != os.getuid() or stat.st_mode & 0o022:
            raise PermissionError(f"Another user could have written to {folder}.")
        os.utime(folder)
        evict_to_fit(0)
        yield folder


def cached_bytes(prefix: str, name: str, fetch: Callable[[], bytes]) -> bytes:
    """Return what `fetch` returns, calling it once on this machine. If the cache cannot be written, it is bypassed."""
    path = folder_for(prefix) / name
    content = None
    with suppress(OSError), pin(path.parent), exclusive_lock(f"{zlib.crc32(bytes(path)) % 256}.range"):
        if path.exists():
            os.utime(path.parent)
            return path.read_bytes()
        content = fetch()
        evict_to_fit(len(content))
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())  # It has no checksum, so a power cut must not leave it torn.
        partial.replace(path)
    return fetch() if content is None else content


def limit_bytes() -> float:
    value = os.environ.get("BATON_CACHE_GB") or _DEFAULT_GB
    try:
        return float(value) * 1e9
    except ValueError:
        raise UsageError(f"BATON_CACHE_GB should be a number, and is {value!r}.") from None


def pin(folder: Path) -> BinaryIO:
    """Protect a folder from eviction until the returned file is closed."""
    while True:
        with suppress(FileNotFoundError):  # The folder may be evicted at any time before the lock is acquired.
            local_folder().mkdir(_PRIVATE, parents=True, exist_ok=True)
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
            lock = (folder / _PIN_FILE).open("a+b")
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()


pin_until_exit = cache(pin)


@contextmanager
def exclusive_lock(name: str) -> Iterator[None]:
    locks = local_folder() / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / name).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def evict_to_fit(incoming_bytes: int) -> None:
    """Evict LRU folders until `incoming_bytes` more fit within the limit.

    Pinned folders do not count towards the limit, or one large checkpoint would crowd out the token shards.
    """
    with exclusive_lock("room"):
        folders = sorted(local_folder().glob("files/*"), key=lambda folder: folder.stat().st_mtime)
        evictable: dict[Path, int] = {}
        for folder in folders:
            with _lock_if_unpinned(folder) as unpinned:
                if unpinned:
                    evictable[folder] = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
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
