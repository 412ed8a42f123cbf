"""Making sure that a local file is read with the content that was fingerprinted, without hashing it again.

Every write changes a file's ctime, which no program can set back. So while its stamp is the one that it had when it
was hashed, its content is the same too.
"""

import hashlib
import io
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipeline.core.errors import InputChanged

# How coarse a file system's clock may be: where its timestamps have fractions of a second, and where they do not.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


class Stamp(NamedTuple):
    """The fields of a file's `stat` that change when it is written or replaced."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> Self:
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def settle(self) -> Self:
        """Wait out the clock tick of the last write, within which another write would leave the stamp as it is."""
        tick = _FINE_TICK_SECONDS if self.ctime_ns % 10**9 else _COARSE_TICK_SECONDS
        time.sleep(min(max(self.ctime_ns / 1e9 + tick - time.time(), 0), tick))
        return self


class VerifiedFile(io.RawIOBase):
    """A file that raises InputChanged instead of returning any byte of other content than `sha256` stands for.

    It is hashed again only if its stamp differs, as after a `touch`, or on a node that has a copy of its own.
    """

    def __init__(self, path: Path, sha256: str, stamp: Stamp) -> None:
        self._path = path
        self._sha256 = sha256
        self._stamp = stamp
        self._file = path.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        position = self._file.tell()
        while True:
            count = self._file.readinto(buffer)
            stamp = Stamp.of(os.fstat(self._file.fileno()))
            if stamp == self._stamp:
                return count
            self._stamp = stamp.settle()
            self._file.seek(0)
            if hashlib.file_digest(self._file, "sha256").hexdigest() != self._sha256:
                raise InputChanged.of(self._path)
            self._file.seek(position)

    def close(self) -> None:
        with suppress(AttributeError):  # It may have failed to open.
            self._file.close()
        super().close()


@dataclass(frozen=True)
class Watch:
    """For files that a library reads by their paths, as transformers reads a model's folder.

    Begin to watch before they are hashed, and `check` in the same process before committing what was made from them.
    """

    stamps: tuple[tuple[Path, tuple[Stamp, ...]], ...] = ()

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        stamps = []
        for path in paths:
            settled = tuple(stamp.settle() for stamp in _stamps(path))
            stamps.append((path, settled))
        return cls(tuple(stamps))

    def check(self) -> None:
        for path, stamps in self.stamps:
            if _stamps(path) != stamps:
                raise InputChanged.of(path)


def _stamps(path: Path) -> tuple[Stamp, ...]:
    """A symbolic link's and its target's, since either may be replaced."""
    try:
        return Stamp.of(path.lstat()), Stamp.of(path.stat())
    except FileNotFoundError:
        return ()
