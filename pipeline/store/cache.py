"""Local copies of a remote store's committed files, shared by the processes of one machine.

A folder holds the files of one prefix. Beyond the limit, those that were used longest ago go, unless a process holds
them. The kernel's locks say which those are, so a process that is killed holds nothing.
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
_HELD = ".held"


@dataclass(frozen=True)
class Cached:
    source: RemotePath
    prefix: str
    name: str
    size: int
    sha256: str

    @property
    def _folder(self) -> Path:
        return folder_for(self.prefix)

    def path(self) -> Path:
        """It stays for as long as this process lives."""
        _hold_for_good(self._folder)
        return self._fetch()

    def open(self) -> BinaryIO:
        """An open file outlasts its removal, so nothing need be held afterwards."""
        with _hold(self._folder):
            return self._fetch().open("rb")

    def renew(self) -> None:
        """Download it even if it is here, so as to check what the store has."""
        with _hold(self._folder):
            self._download()

    def _fetch(self) -> Path:
        if not (path := self._folder / self.name).exists():
            with _alone(self.sha256[:2]):  # All of a machine's workers want the same file at about the same time.
                if not path.exists():
                    self._download()
        os.utime(self._folder)
        return path

    def _download(self) -> None:
        _make_room(self.size)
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


def limit_bytes() -> float:
    try:
        return float(written := os.environ.get("BATON_CACHE_GB") or _DEFAULT_GB) * 1e9
    except ValueError:
        raise UsageError(f"BATON_CACHE_GB should be a number, and is {written!r}.") from None


def _hold(folder: Path) -> BinaryIO:
    """Until the file that this returns is closed."""
    while True:
        with suppress(FileNotFoundError):  # It may be removed at any moment until the lock is had.
            folder.mkdir(parents=True, exist_ok=True)
            lock = (folder / _HELD).open("a+b")
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock.fileno()).st_nlink:
                return lock
            lock.close()


_hold_for_good = cache(_hold)


@contextmanager
def _alone(name: str) -> Iterator[None]:
    (locks := local_folder() / "locks").mkdir(parents=True, exist_ok=True)
    with (locks / name).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make_room(wanted: int) -> None:
    """What is held does not count, or one large checkpoint would leave no room for the shards."""
    with _alone("room"):
        folders = sorted(local_folder().glob("files/*"), key=lambda folder: folder.stat().st_mtime)
        taken: dict[Path, int] = {}
        for folder in folders:
            with _unless_held(folder) as free:
                if free:
                    taken[folder] = sum(sizes(folder).values())
        excess = sum(taken.values()) + wanted - limit_bytes()
        for folder, size in taken.items():
            if excess > 0 and _evict(folder):
                excess -= size


def _evict(folder: Path) -> bool:
    with _unless_held(folder) as free:
        if free:  # Moved first, so that whoever makes the folder anew loses nothing to this removal.
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}.gone")), ignore_errors=True)
    return free


@contextmanager
def _unless_held(folder: Path) -> Iterator[bool]:
    """Whether nobody holds it. Then nobody can, until this ends."""
    with (folder / _HELD).open("a+b") as lock:
        free = False
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        yield free
