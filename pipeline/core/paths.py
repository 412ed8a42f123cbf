"""Paths on a disk or in an object store, and the atomic writes that the store is built on."""

import errno
import glob
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from pipeline.core.errors import BatonError, Outage, StoreUnavailable, UsageError

T = TypeVar("T")

_OF_THIS_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True, order=True)
class RemotePath:
    url: str

    @classmethod
    def checked(cls, url: str) -> Self:
        """The address goes into records, logs and command lines, so it may hold no credentials."""
        protocol, _, rest = url.partition("://")
        if not rest.strip("/") or glob.has_magic(rest) or re.match("[^/]*:.*@", rest):
            raise UsageError(
                f"Write the store as {protocol}://BUCKET/FOLDER. Credentials and endpoints come from the environment."
            )
        return cls(url.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    def exists(self) -> bool:
        return self._do(lambda files: files.exists(self.url))

    def modified(self) -> float:
        return self._do(lambda files: files.modified(self.url)).timestamp()

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """Not fsspec's `glob`, which swallows a failed listing, so that an outage would look like an empty folder."""
        first, slash, rest = pattern.partition("/")
        if glob.has_magic(first):
            kinds = self._children().items()
            matches = [name for name, kind in kinds if fnmatchcase(name, first) and (kind == "directory" or not slash)]
        else:
            matches = [first] if rest or (self / first).exists() else []
        for name in matches:
            yield from (self / name).glob(rest) if rest else [self / name]

    def sizes(self) -> dict[str, int]:
        """Of this file, or of all below this folder, by address."""
        inner, found = self._do(lambda files: (files._strip_protocol(self.url), files.find(self.url, detail=True)))
        # Some servers go on listing a folder that has been emptied.
        return {
            self.url + name.removeprefix(inner): each["size"] for name, each in found.items() if each["type"] == "file"
        }

    def read_bytes(self) -> bytes:
        return self._do(lambda files: files.cat_file(self.url))

    def write_bytes(self, content: bytes) -> None:
        self._do(lambda files: files.pipe_file(self.url, content))

    def create(self, content: bytes) -> bool:
        """Write it unless something is there. Returns whether it now holds this content."""

        def attempt(files: Any) -> bool:
            try:
                files.pipe_file(self.url, content, mode="create")
            except OSError:
                # Servers word a refusal in several ways, and it may answer the repeat of a write that did succeed.
                with suppress(FileNotFoundError):
                    return files.cat_file(self.url) == content
                raise
            return True

        return self._do(attempt)

    def upload(self, path: Path) -> None:
        self._do(lambda files: files.put_file(str(path), self.url))

    def download(self, path: Path) -> None:
        self._do(lambda files: files.get_file(self.url, str(path)))

    def remove(self) -> None:
        """This file, or all below this folder."""
        with suppress(FileNotFoundError):
            self._do(lambda files: files.rm(self.url, recursive=True))

    def creates_by_itself(self) -> bool:
        """fsspec's own fallback looks and then writes, which lets two writers both succeed."""
        kinds = self._do(lambda files: type(files).__mro__)
        return any({"pipe_file", "_pipe_file"} & _own_methods(kind) for kind in kinds)

    def _children(self) -> dict[str, str]:
        with suppress(FileNotFoundError):
            inner, listed = self._do(lambda files: (files._strip_protocol(self.url), files.ls(self.url, detail=True)))
            names = {info["name"].removeprefix(inner).strip("/"): info["type"] for info in listed}
            return {name: kind for name, kind in names.items() if name}
        return {}

    def _do(self, action: Callable[[Any], T]) -> T:
        """With retries. What a disk would raise too is raised as a disk would."""
        from pipeline.core.remote import file_system, with_retries

        def attempt() -> T | OSError:
            try:
                return action(files)
            except FileNotFoundError as error:
                return error
            except PermissionError as error:
                return PermissionError(errno.EACCES, f"The store refuses ({error!s:.200})", self.url)
            except OSError as error:
                if error.errno in _OF_THIS_DISK:
                    return error
                raise

        try:
            files = file_system(self.url)
        except UsageError as error:
            raise UsageError(f"The store cannot be opened: {error}.") from None
        try:
            outcome = with_retries(self.url, attempt, "reach")
        except UsageError as error:
            failure = StoreUnavailable if isinstance(error, Outage) else BatonError
            raise failure(f"The store does not answer: {error}. What was committed is whole.") from None
        if isinstance(outcome, OSError):
            raise outcome
        return outcome


def _own_methods(kind: type) -> set[str]:
    """Those of a driver. fsspec's base classes and its file systems that lie in one process have none."""
    return set() if kind.__module__.startswith("fsspec.") else set(vars(kind))


AnyPath = Path | RemotePath


def any_path(location: str) -> AnyPath:
    return RemotePath(location) if "://" in location else Path(location)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, has reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create(place: AnyPath, content: bytes) -> bool:
    """Write durably, unless something is there. Of any number of writers of different content, one gets True."""
    if isinstance(place, RemotePath):
        return place.create(content)
    with _beside(place, content) as draft:
        sync(draft)
        try:
            os.link(draft, place)
        except FileExistsError:
            return False
    sync(place.parent)
    return True


def replace(place: AnyPath, content: bytes) -> None:
    """Write over whatever is there. Readers see the old or the new."""
    if isinstance(place, RemotePath):
        place.write_bytes(content)
        return
    with _beside(place, content) as draft:
        draft.replace(place)


@contextmanager
def _beside(path: Path, content: bytes) -> Iterator[Path]:
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def remove(place: AnyPath) -> None:
    """A file or a folder, if it is there."""
    if isinstance(place, RemotePath):
        place.remove()
        remove(local_staging(place))
    elif place.is_dir():
        shutil.rmtree(place, ignore_errors=True)
    else:
        place.unlink(missing_ok=True)


def sorted_glob(place: AnyPath, pattern: str) -> list[AnyPath]:
    return sorted(place.glob(pattern), key=str)


def sizes(place: AnyPath) -> dict[str, int]:
    """Of this file, or of all below this folder, by path or address."""
    if isinstance(place, RemotePath):
        return place.sizes()
    found: dict[str, int] = {}
    for path in (place, *place.rglob("*")):
        with suppress(FileNotFoundError):  # Others may be at work there.
            found |= {str(path): path.stat().st_size} if path.is_file() else {}
    return found


def modified(place: AnyPath) -> float:
    return place.modified() if isinstance(place, RemotePath) else place.stat().st_mtime


def local_folder() -> Path:
    """What this machine keeps of remote stores."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BATON_CACHE") or cache / "baton" / "store").expanduser().absolute()


def local_staging(place: AnyPath) -> Path:
    """Where to write what `publish` will put at this place. On a disk, that is the place itself."""
    if isinstance(place, Path):
        return place
    return local_folder() / "drafts" / hashlib.sha256(place.url.encode()).hexdigest()[:24]


def publish(place: AnyPath) -> None:
    if isinstance(place, RemotePath):
        for path in sizes(copy := local_staging(place)):
            RemotePath(place.url + path.removeprefix(str(copy))).upload(Path(path))
