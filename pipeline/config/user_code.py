"""Loading a user-defined stage, `kind: file.py:Name`."""

import inspect
import linecache
import pickle
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.util import decode_source
from types import ModuleType
from typing import Any, Self

from pipeline.core.errors import UsageError, suggest
from pipeline.store.records import digest_of
from pipeline.store.uploads import local_copy


@dataclass(frozen=True)
class UserCode:
    """A user-defined stage's source. It is read once, so a later edit cannot make the run and fingerprint differ."""

    file: str
    name: str
    source: str

    @classmethod
    def read(cls, file: str, name: str) -> Self:
        try:
            return cls(file, name, decode_source(local_copy(file).read_bytes()))
        except OSError as error:
            raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{file} is not valid Python: {error}.") from None

    @property
    def digest(self) -> str:
        return digest_of([self.source, self.name])

    def kind(self) -> Any:
        """Execute the source, and return its validated `baton.Stage` subclass."""
        module = _exec_module(self.file, self.name, self.source)
        if not inspect.isclass(stage_class := vars(module).get(self.name)):
            classes = (name for name, value in vars(module).items() if inspect.isclass(value))
            raise UsageError(f"{self.file} defines no class `{self.name}`. {suggest(self.name, classes)}")
        if not hasattr(stage_class, "all_needs") or stage_class.__module__ != module.__name__:
            raise UsageError(f"`{self.name}` must be a subclass of `baton.Stage`, defined in {self.file}")
        if inspect.isabstract(stage_class):
            raise UsageError(f"`{self.name}` must define {' and '.join(sorted(stage_class.__abstractmethods__))}")  # type: ignore[attr-defined]
        try:
            stage_class.check_definition()  # type: ignore[attr-defined]
        except (NameError, TypeError, ValueError) as error:
            raise UsageError(f"In `{self.name}`: {str(error).partition(chr(10))[0]}") from None
        stage_class.code = self  # type: ignore[attr-defined]
        return stage_class

    def reduced(self, config: Any) -> tuple[Any, ...]:
        """Return the `__reduce__` value that pickles `config` together with this source."""
        return _unpickle, (self, pickle.dumps(config.__getstate__()))


def _unpickle(code: UserCode, state: bytes) -> Any:
    config = object.__new__(code.kind())
    config.__setstate__(pickle.loads(state))
    return config


def exec_module(file: str, name: str, source: str) -> ModuleType:
    """Run a user's file from the source that was read, whatever the file holds by now."""
    module = ModuleType(f"_baton_stage_{digest_of([file, name, source])[:16]}")
    module.__file__, sys.modules[module.__name__] = file, module
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UsageError(f"Cannot load {file}: {type(error).__name__}: {error}") from None
    return module


_exec_module = cache(exec_module)  # A stage's class must be the same one each time that it is unpickled.
