"""The files that a user's code reads, tied to their content.

The files that its source names are hashed beforehand. Any other is known only once the code opens it, when its stage
already has a fingerprint. So the store records the content that the file had when this code first opened it, and the
file enters the fingerprint whenever it differs from that. Either way, one fingerprint stands for one content of each
file, and finding a dependency retrains nothing.
"""

import errno
import os
import posixpath
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pipeline.core.errors import InputChanged
from pipeline.io.cache import local_folder
from pipeline.io.paths import AnyPath, sorted_glob
from pipeline.store.code.analysis import PathPattern
from pipeline.store.code.project import Project, absolute, matching
from pipeline.store.digests import content_digest
from pipeline.store.records import Record, digest_of

Use = Literal["read", "written"]

_ABSENT = "absent"
_MAX_GUESSED_BYTES = 32 * 10**6
_CREDENTIALS = re.compile(r"\.env(\..*|rc)?|.*\.env|\.netrc|.*\.pem")
_MAY_BE_SECRET = re.compile(r"secret|credential|password|(?<![a-z])(token|(api)?key)s?(?![a-z])", re.IGNORECASE)
# Of those, the names that surely are not data.
_SECRET = re.compile(
    r".*(secret|credential|password|(api|access|auth|hf).?(token|key)).*|(token|key)(\..*)?", re.IGNORECASE
)
_TOOL_FOLDERS = {".git", ".cache", "__pycache__", "site-packages", "dist-packages", "node_modules"}
_SYSTEM_FOLDERS = {Path(name) for name in ("/bin", "/dev", "/etc", "/proc", "/run", "/sys", "/usr", "/var/run")}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class FileRecord(Record):
    """A file that the code has opened. For a written one, `digest` is what the fingerprint had for it until then."""

    name: str
    digest: str | None


@dataclass(frozen=True)
class PinnedFiles:
    project: Project
    store_root: AnyPath
    digests: dict[str, str]  # What the fingerprint has of the files, by their paths from the project's folder.

    @classmethod
    def of(cls, project: Project, store_root: AnyPath) -> Self:
        files = cls(project, store_root, {})
        written = files._records("written")
        digests = {name: files._digest(name) for name in files._matches(guesses=False) - written.keys()}
        for name, first in files._records("read").items():
            if name not in written and name not in digests and files._digest(name) != first:
                digests[name] = files._digest(name)
        # A file that the code writes is no input. It keeps the value that it had, so that the fingerprint does too.
        digests |= {name: digest for name, digest in written.items() if digest}
        # Of a computed name, the pattern counts, and which files match it if the code asks whether they exist.
        for pattern in project.patterns:
            if pattern.is_guess:
                names = sorted(set(files._expand(pattern)) - written.keys()) if project.tests_existence else []
                if names or pattern.is_anchored:
                    digests[pattern.glob] = digest_of(names)
        return replace(files, digests=digests)

    def __reduce__(self) -> tuple[object, ...]:
        """Without the cached folder, as an upload has another on each machine."""
        return type(self), (self.project, self.store_root, self.digests)

    @cached_property
    def folder(self) -> Path:
        return self.project.folder()

    def extend(self, digest: str) -> str:
        """Extend the digest of the project's own file by all that it depends on, if anything."""
        dependencies = self.project.module_digests() | self.digests
        return digest_of([digest, dependencies]) if dependencies else digest

    def to_upload(self) -> list[Path]:
        names = {*self.project.sources, *self.digests, *self._records("read"), *self._matches(guesses=True)}
        names -= self._records("written").keys()
        paths = [absolute(self.folder, name) for name in names if name[0] != "/" and not self._may_be_secret(name)]
        return sorted(filter(_is_file, paths))

    def _may_be_secret(self, name: str) -> bool:
        """Such a file, like `../answer_key.json`, is fingerprinted in case it is data, but stays on this machine."""
        is_outside = name.startswith("../") and name not in self.project.sources
        return is_outside and bool(_MAY_BE_SECRET.search(posixpath.basename(name)))

    def check_unchanged(self) -> None:
        """Check the files that the source names, since a C library may read them unseen."""
        written = self._records("written") if self.digests else {}
        for name, digest in self.digests.items():
            path = absolute(self.folder, name)
            if name not in written and _is_file(path) and self._digest(name) != digest:
                self.check_read(path)

    def check_read(self, path: Path) -> None:
        """Record that the code reads a file, and raise unless it has the content that the fingerprint stands for."""
        name = self._name_of(path)
        if name in self.project.sources or not self._is_tracked(path) or self._record_path("written", name).exists():
            return
        digest = self._digest(name)
        if digest != (self.digests.get(name) or self._record("read", name, digest)):
            raise InputChanged.of(path)

    def note_listing(self, folder: Path) -> None:
        """Record which files a folder has, unless the source shows which of them the code wants."""
        name = self._name_of(folder)
        globs = [pattern.glob for pattern in self.project.patterns if "*" in pattern.glob and pattern.glob[0] != "/"]
        is_shown = name == "." or any(fnmatchcase(name, posixpath.dirname(glob)) for glob in globs)
        if not is_shown and self._is_tracked(folder / "any"):
            self._record("read", name, self._digest(name))

    def note_write(self, path: Path) -> None:
        """A new file needs a record only if it would be taken for an input."""
        name = self._name_of(path)
        may_be_input = path.exists() or self._is_named(name) or self._record_path("read", name).exists()
        if may_be_input and name not in self.project.sources and self._is_tracked(path):
            self._record("written", name, self.digests.get(name))

    def _name_of(self, path: Path) -> str:
        name = os.path.relpath(path, self.folder)
        is_relative = not name.startswith("../") or name in self.project.sources or self._is_named(name)
        return name if is_relative else str(path)

    def _is_named(self, name: str) -> bool:
        globs = [pattern.glob for pattern in self.project.patterns if _names_a_file(pattern)]
        if name.startswith("../"):  # A wildcard does not lead out of the folder.
            globs = [pattern for pattern in globs if pattern.startswith("../")]
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in globs)

    def _digest(self, name: str) -> str:
        path = absolute(self.folder, name)
        if _is_file(path):
            return content_digest(path, self.store_root)
        if os.path.isdir(path):  # noqa: PTH112
            return digest_of([entry.name for entry in matching(path, "*") if entry.name not in _TOOL_FOLDERS])
        return _ABSENT

    def _matches(self, guesses: bool) -> set[str]:
        patterns = (pattern for pattern in self.project.patterns if pattern.is_guess == guesses)
        return {name for pattern in patterns for name in self._expand(pattern)}

    def _expand(self, pattern: PathPattern) -> Iterator[str]:
        if not _names_a_file(pattern):
            return
        if pattern.glob.startswith("/"):
            paths = _absolute_inputs(Path(pattern.glob))
        else:
            paths = matching(self.folder, pattern.glob, recursive=not pattern.is_guess)
            if pattern.is_guess:
                paths = list(filter(_is_safe_guess, paths))
            else:
                paths += [file for path in paths if path.is_dir() for file in self._files_under(path)]
        names = [self._name_of(path) for path in paths if path.is_file() and self._is_tracked(path)]
        yield from (name for name in names if name not in self.project.sources)

    def _files_under(self, folder: Path) -> Iterator[Path]:
        if not self._is_excluded(folder):
            for path in matching(folder, "*"):
                if path.is_dir():
                    yield from self._files_under(path)
                else:
                    yield path

    def _is_tracked(self, path: Path) -> bool:
        folders = (folder for folder in path.parents if not self.folder.is_relative_to(folder))
        is_outside = not path.is_relative_to(self.folder)
        is_secret = _CREDENTIALS.fullmatch(path.name) or (is_outside and _SECRET.fullmatch(path.name))
        return not is_secret and not any(map(self._is_excluded, folders))

    def _is_excluded(self, folder: Path) -> bool:
        is_foreign = folder.name.startswith(".") or folder in _SYSTEM_FOLDERS
        return (
            folder.name in _TOOL_FOLDERS
            or folder in (self.store_root, local_folder(), _STANDARD_LIBRARY)
            or any(os.access(folder / marker, os.F_OK) for marker in ("pyvenv.cfg", "conda-meta"))
            or (is_foreign and not folder.is_relative_to(self.folder))
        )

    @cached_property
    def _records_folder(self) -> AnyPath:
        return self.store_root / "code" / self.project.digest[:32]

    def _record_path(self, use: Use, name: str) -> AnyPath:
        return self._records_folder / f"{use}-{digest_of(name)[:32]}.json"

    def _records(self, use: Use) -> dict[str, str | None]:
        records = map(FileRecord.read, sorted_glob(self._records_folder, f"{use}-*.json"))
        return {record.name: record.digest for record in records if record}

    def _record(self, use: Use, name: str, digest: str | None) -> str | None:
        """Record the file unless it has been, and return the recorded digest."""
        path = self._record_path(use, name)
        if not path.exists():
            try:
                FileRecord(name=name, digest=digest).create(path)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EROFS):  # A read-only store keeps no result either.
                    raise
        record = FileRecord.read(path)
        return record.digest if record else digest


def _names_a_file(pattern: PathPattern) -> bool:
    """The project's folder, and those above it, are only where paths start from."""
    return bool(pattern.glob.strip("./"))


def _absolute_inputs(path: Path) -> list[Path]:
    """A folder is likely to be scratch space, unless it holds a model. An empty file is likely to be a flag."""
    if _is_file(path / "config.json"):
        return matching(path, "*")
    return [path] if _is_file(path) and path.stat().st_size else []


def _is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, this takes any string of the code's, even one that is too long for a name."""
    return os.path.isfile(path)  # noqa: PTH113


def _is_safe_guess(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _MAX_GUESSED_BYTES and not _MAY_BE_SECRET.search(path.name)
