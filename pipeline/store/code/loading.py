"""Running a user's project as a private package, so that its modules' names clash with no others.

Its modules get an `__import__` of their own, which turns `import utils` into an import from that package.
"""

import builtins
import importlib
import inspect
import linecache
import sys
import uuid
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial, wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.readers import FileReader
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.store.code.files import PinnedFiles
from pipeline.store.code.project import BATON_PACKAGES, PACKAGE_FILE, Project, absolute, find_neighbour
from pipeline.store.code.tracing import Tracer

_PACKAGE_PREFIX = "_baton_code_"
_DOT = "|"  # Stands in a module's name for a dot in its path.


class LoadedCode:
    """A project whose file has been run. Each instance has its own modules, which are unloaded with it."""

    def __init__(self, project: Project, files: PinnedFiles | None = None, key: str | None = None) -> None:
        """With a `key`, the modules have the same names in every process, so that their objects can be pickled."""
        self.package = f"{_PACKAGE_PREFIX}{key or uuid.uuid4().hex}"
        self.tracer = Tracer(self.package, project, files.folder if files else project.folder())
        importer = _Importer(self.package, project, self.tracer)
        self.unload = weakref.finalize(self, importer.unload)
        self.unload.atexit = False
        if files:
            self.tracer.check_against(files)
        with self.tracer.running(), redirect_stdout(sys.stderr):
            try:
                self.module = importlib.import_module(importer.name_of(self.tracer.folder / Path(project.entry).stem))
            except (Exception, SystemExit) as error:
                self.unload()
                raise UsageError(f"Cannot load {project.file}: {type(error).__name__}: {error}") from None

    def traced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap one of its functions, so that each call runs in the project's folder and is traced."""

        async def awaited(result: Awaitable[Any]) -> Any:
            with self.tracer.running():
                return await result

        def call(*arguments: Any, **keywords: Any) -> Any:
            with self.tracer.running():
                result = function(*arguments, **keywords)
            return awaited(result) if inspect.isawaitable(result) else result

        async def call_async(*arguments: Any, **keywords: Any) -> Any:
            return await call(*arguments, **keywords)

        # TRL asks whether a function is async before it calls it.
        wrapper: Callable[..., Any] = call_async if inspect.iscoroutinefunction(function) else call
        return wraps(function)(wrapper)


class _Importer(MetaPathFinder, Loader):
    def __init__(self, package: str, project: Project, tracer: Tracer) -> None:
        self._package = package
        self._tracer = tracer
        self._entry = tracer.folder / project.entry
        self._root = project.root(tracer.folder)
        self._sources = {absolute(tracer.folder, name): source for name, source in project.sources.items()}
        self._folders: dict[str, Path | None] = {
            name: absolute(tracer.folder, folder) for name, folder in project.neighbours.items()
        }
        self._traced: set[str] = set()
        self._importlib = ModuleType("importlib")  # Its `import_module` would bypass `__import__`.
        vars(self._importlib).update(__getattr__=partial(getattr, importlib), import_module=self._import_module)
        self._aliases: dict[str, ModuleType] = {}
        tracer.on_unpickle = self._alias
        sys.meta_path.insert(0, self)

    def unload(self) -> None:
        # A new list, as the garbage collector may call this in the middle of an import.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for name in _modules_of(self._package):
            del sys.modules[name]
        for name, module in self._aliases.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        self._tracer.close()

    def name_of(self, path: Path) -> str:
        return ".".join([self._package, *(part.replace(".", _DOT) for part in path.relative_to(self._root).parts)])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != self._package:
            return None
        folder = self._root.joinpath(*(part.replace(_DOT, ".") for part in parts))
        candidates = [folder / PACKAGE_FILE, Path(f"{folder}.py")]
        # The packages around the file are run only if the code imports them.
        is_around = self._entry.is_relative_to(folder)
        files = [file for file in candidates[: 1 if is_around else 2] if file in self._sources]
        files += [file for file in candidates if not is_around and file.is_file()]
        if not (files or folder.is_dir() or any(file.is_relative_to(folder) for file in self._sources)):
            return None
        spec = ModuleSpec(name, self, origin=str(files[0]) if files else None)
        spec.has_location = bool(files)
        if files[:1] != candidates[1:]:
            spec.submodule_search_locations = [str(folder)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        file = vars(module).get("__file__")
        if not file:
            return
        path = Path(file)
        if path not in self._sources:  # Its name was computed.
            self._tracer.on_open(path, writes=False)
            self._sources[path] = path.read_bytes()
        source = decode_source(self._sources[path])
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))

    def get_resource_reader(self, name: str) -> FileReader:
        """For `importlib.resources`."""
        return FileReader(SourceFileLoader(name, f"{sys.modules[name].__path__[0]}/{PACKAGE_FILE}"))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        # C code passes an empty list, and then looks the module up under the name that it gave.
        if level or fromlist == []:
            return builtins.__import__(name, globals, locals, fromlist, level)
        private = self._private_name(top)
        if private:
            module = builtins.__import__(private + name.removeprefix(top), fromlist=fromlist)
            return module if fromlist else sys.modules[private]
        module = builtins.__import__(name, globals, locals, fromlist)
        self._trace_package(name)
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if name.startswith("."):
            return importlib.import_module(name, package)
        return self._import(name, fromlist=("__name__",))

    def _alias(self, name: str) -> None:
        """Make a neighbour importable by its plain name, by which a pickle refers to its classes."""
        top = name.partition(".")[0]
        is_taken = top in sys.modules and not sys.modules[top].__name__.startswith(_PACKAGE_PREFIX)
        if not is_taken and self._private_name(top):
            for alias in (top, name):
                self._aliases[alias] = self._import_module(alias)
                sys.modules[alias] = self._aliases[alias]

    def _private_name(self, top: str) -> str | None:
        if top not in self._folders:
            self._folders[top] = find_neighbour(top, [self._tracer.folder], self._entry)
        folder = self._folders[top]
        return self.name_of(folder / top) if folder else None

    def _trace_package(self, name: str) -> None:
        """A package on `PYTHONPATH`, or an editable install, may be edited too."""
        top = name.partition(".")[0]
        if name in self._traced or top in (*BATON_PACKAGES, self._package) or top in sys.stdlib_module_names:
            return
        self._traced.add(name)
        for module in _modules_of(top):
            file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
            if file and "-packages/" not in file:
                self._tracer.on_open(Path(file), writes=False)


def _modules_of(package: str) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] == package]
