"""Loading a user-defined stage, `kind: file.py:Name`."""

import inspect
import pickle
from dataclasses import dataclass
from importlib.util import decode_source
from typing import Any, Self

from pipeline.core.errors import UsageError, suggest
from pipeline.store.code.files import PinnedFiles
from pipeline.store.code.loading import LoadedCode
from pipeline.store.code.project import Project
from pipeline.store.records import digest_of

_loaded: dict[str, LoadedCode] = {}


@dataclass(frozen=True)
class UserCode:
    """The code that defines a stage's class."""

    project: Project
    name: str
    loaded: LoadedCode

    @classmethod
    def read(cls, file: str, name: str) -> Self:
        return cls.load(Project.read(file), name)

    @classmethod
    def load(cls, project: Project, name: str) -> Self:
        """The class must be the same one each time that it is unpickled, unless a file that it read has changed."""
        key = digest_of([project.file, project.digest, name])[:32]
        if key in _loaded and _loaded[key].tracer.changed_files():
            _loaded.pop(key).unload()
        if key not in _loaded:
            _loaded[key] = LoadedCode(project, key=key)
        return cls(project, name, _loaded[key])

    def kind(self) -> Any:
        """Return the validated `baton.Stage` subclass."""
        file = self.project.file
        name = self.name
        members = vars(self.loaded.module)
        stage_class: Any = members.get(name)
        if not isinstance(stage_class, type):
            classes = (member for member, value in members.items() if inspect.isclass(value))
            raise UsageError(f"{file} defines no class `{name}`. {suggest(name, classes)}")
        if not hasattr(stage_class, "all_needs") or not stage_class.__module__.startswith(self.loaded.package):
            raise UsageError(f"`{name}` must be a subclass of `baton.Stage`, defined in {file} or beside it")
        if inspect.isabstract(stage_class):
            raise UsageError(f"`{name}` must define {' and '.join(sorted(stage_class.__abstractmethods__))}")  # type: ignore[attr-defined]
        try:
            stage_class.check_definition()  # type: ignore[attr-defined]
        except (NameError, TypeError, ValueError) as error:
            first_line = str(error).partition("\n")[0]
            raise UsageError(f"In `{name}`: {first_line}") from None
        stage_class.code = self  # type: ignore[attr-defined]
        return stage_class

    def digest(self, files: PinnedFiles) -> str:
        return files.extend(digest_of([decode_source(self.project.source), self.name]))

    def reduced(self, config: Any) -> tuple[Any, ...]:
        """Return the `__reduce__` value that pickles `config` together with its sources."""
        return _unpickle, (self.project, self.name, pickle.dumps(config.__getstate__()))


def _unpickle(project: Project, name: str, state: bytes) -> Any:
    config = object.__new__(UserCode.load(project, name).kind())
    config.__setstate__(pickle.loads(state))
    return config
