"""A user's Python file, with the neighbours that it imports and the paths that they name."""

import ast
import glob
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from pipeline.core.errors import UsageError
from pipeline.store.code.analysis import Import, ModuleAnalysis, PathPattern
from pipeline.store.records import digest_of
from pipeline.store.uploads import local_copy

BATON_PACKAGES = ("baton", "configs", "jobs", "pipeline", "stages")
PACKAGE_FILE = "__init__.py"


@dataclass(frozen=True)
class Project:
    """The sources are read once, so the code that runs is what was hashed. Paths are relative to the file's folder."""

    file: str  # A local path, or the URL of an upload.
    sources: dict[str, bytes]
    neighbours: dict[str, str]  # For each top-level name that is imported from the project, the folder that has it.
    patterns: frozenset[PathPattern]
    tests_existence: bool  # Then a file may matter though it is never opened.

    @classmethod
    def read(cls, file: str) -> Self:
        crawler = _Crawler(local_copy(file))
        return cls(file, crawler.sources, crawler.neighbours, frozenset(crawler.patterns), crawler.tests_existence)

    @property
    def entry(self) -> str:
        return self.file.rpartition("/")[2]

    @property
    def source(self) -> bytes:
        return self.sources[self.entry]

    def source_digest(self, name: str) -> str:
        return hashlib.sha256(self.sources[name]).hexdigest()

    def module_digests(self) -> dict[str, str]:
        """The digests of the neighbours' sources."""
        return {name: self.source_digest(name) for name in self.sources if name != self.entry}

    @property
    def digest(self) -> str:
        """Identifies the code, wherever it lies."""
        return digest_of([self.source_digest(self.entry), self.module_digests()])

    def folder(self) -> Path:
        """The file's folder on this machine. An upload is downloaded."""
        return local_copy(self.file).parent

    def names_folder_of(self, path: Path) -> bool:
        """Whether the source names a folder that holds this file, by its absolute path."""
        return any(path.is_relative_to(pattern.glob) for pattern in self.patterns if pattern.glob.strip("./"))

    def root(self, folder: Path) -> Path:
        """The nearest folder that has all that the code imports."""
        paths = [*map(os.path.dirname, self.sources), *self.neighbours.values()]
        return Path(os.path.commonpath([absolute(folder, path) for path in paths]))


def absolute(folder: Path, name: str) -> Path:
    """Symbolic links are not followed, so that a linked file keeps its name in the project."""
    return Path(os.path.normpath(folder / name))


def matching(folder: Path, pattern: str, recursive: bool = False) -> list[Path]:
    """Unlike with `Path.glob`, a wildcard matches no hidden file, and any pattern is valid."""
    names = glob.glob(pattern, root_dir=folder, recursive=recursive)  # noqa: PTH207
    return [absolute(folder, name) for name in sorted(names)]


def find_neighbour(name: str, folders: Sequence[Path], entry: Path) -> Path | None:
    """Return the folder from which `import name` takes a user's module. As for a script, it hides an installed one."""
    if name == "baton" or name in sys.stdlib_module_names:
        return None
    for folder in folders:
        module = folder / f"{name}.py"
        package = folder / name
        is_regular = module.is_file() or (package / PACKAGE_FILE).is_file()
        is_own_name = entry == module or entry.is_relative_to(package)  # As when `emoji.py` imports `emoji`.
        if is_regular and not is_own_name:
            return folder
        if (is_regular or package.is_dir()) and not _is_installed(name, folder):
            return folder if is_regular or any(package.rglob("*.py")) else None
    return None


def _is_installed(name: str, besides: Path) -> bool:
    spec = None if name in BATON_PACKAGES else find_spec(name)
    local_files = (besides / f"{name}.py", besides / name / PACKAGE_FILE)
    return bool(spec and spec.origin and Path(spec.origin) not in local_files)


class _Crawler:
    """Follows a file's imports, wherever in its source they stand."""

    def __init__(self, entry: Path) -> None:
        self.sources: dict[str, bytes] = {}
        self.neighbours: dict[str, str] = {}
        self.patterns: set[PathPattern] = set()
        self.tests_existence = False
        self._entry = entry
        self._folder = entry.parent
        self._outside_packages = next(
            (folder for folder in entry.parents if not (folder / PACKAGE_FILE).exists()), entry.parent
        )
        self._import_path = [self._folder, self._outside_packages]
        self._add(entry)

    def _add(self, path: Path) -> None:
        name = os.path.relpath(path, self._folder)
        if name in self.sources:
            return
        try:
            self.sources[name] = path.read_bytes()
            tree = ast.parse(self.sources[name], path)
            compile(tree, path, "exec", dont_inherit=True)  # Parsing alone lets some syntax errors pass.
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{path} is not valid Python: {error}.") from None
        module = ModuleAnalysis(name, tree)
        self.patterns.update(module.paths())
        self.tests_existence |= module.tests_existence
        self._import_path += [absolute(self._folder, folder) for folder in module.import_folders]
        for statement in module.imports():
            for imported in self._files_of(statement, path):
                self._add(imported)
        for script in module.scripts():
            for script_path in matching(self._folder, script):
                self._add(script_path)

    def _files_of(self, statement: Import, importer: Path) -> Iterator[Path]:
        parts = statement.module.split(".") if statement.module else []
        folder = None
        if statement.level:
            folder = absolute(importer, "../" * statement.level)
            yield from matching(folder, PACKAGE_FILE)
        elif parts:
            folder = self._folder_of(parts[0])
        if not folder:
            return
        submodules = [[*parts, name] for name in statement.names if name != "*"]
        for module in [*(parts[:length] for length in range(1, len(parts) + 1)), *submodules]:
            yield from matching(folder, "/".join([*module, PACKAGE_FILE]))
            yield from matching(folder, "/".join(module) + ".py")

    def _folder_of(self, name: str) -> Path | None:
        if "*" in name:
            self.patterns.add(PathPattern(f"{name}.py", is_guess=True, is_anchored=False))
            return None
        # A folder can be imported by its own name, even if it has no `__init__.py`.
        parent = [self._folder.parent] if name == self._folder.name else []
        folder = find_neighbour(name, self._import_path + parent, self._entry)
        if folder:
            self.neighbours[name] = os.path.relpath(folder, self._folder)
        return folder
