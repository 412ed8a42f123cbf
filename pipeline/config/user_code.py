"""A kind of stage that the user wrote: `kind: file.py:Name`."""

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
    """The file is read once, so what is fingerprinted is what runs, even if it is edited meanwhile."""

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
        module = _run(self.file, self.name, self.source)
        if not inspect.isclass(found := vars(module).get(self.name)):
            classes = (name for name, each in vars(module).items() if inspect.isclass(each))
            raise UsageError(f"{self.file} defines no class `{self.name}`. {suggest(self.name, classes)}")
        if not hasattr(found, "all_needs") or found.__module__ != module.__name__:
            raise UsageError(f"`{self.name}` must be a subclass of `baton.Stage`, defined in {self.file}")
        if inspect.isabstract(found):
            raise UsageError(f"`{self.name}` must define {' and '.join(sorted(found.__abstractmethods__))}")  # type: ignore[attr-defined]
        try:
            found.check_definition()  # type: ignore[attr-defined]
        except (NameError, TypeError, ValueError) as error:
            raise UsageError(f"In `{self.name}`: {str(error).partition(chr(10))[0]}") from None
        found.code = self  # type: ignore[attr-defined]
        return found

    def reduced(self, settings: Any) -> tuple[Any, ...]:
        return _rebuilt, (self, pickle.dumps(settings.__getstate__()))


def _rebuilt(code: UserCode, state: bytes) -> Any:
    settings = object.__new__(code.kind())
    settings.__setstate__(pickle.loads(state))
    return settings


@cache
def _run(file: str, name: str, source: str) -> ModuleType:
    module = ModuleType(f"_baton_stage_{digest_of([file, name, source])[:16]}")
    module.__file__, sys.modules[module.__name__] = file, module
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UsageError(f"Cannot load {file}: {type(error).__name__}: {error}") from None
    return module
