"""Loading a user's tools and environment, which have TRL's form.

An environment is a class with `reset(**row)`, and perhaps `get_reward()`. Its other public methods are tools. In its
place may stand a function that returns an instance, or a dict of either, from which a row's `environment` column picks.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from pipeline.config.tools import ENVIRONMENT, TOOL, ToolsConfig
from pipeline.config.values import parse_duration
from pipeline.core.errors import UsageError, suggest
from pipeline.data.layouts.messages import parse_tools
from pipeline.data.rows import Prompt, Question, Tool
from pipeline.episodes.threads import EventLoop
from pipeline.store.code.loading import LoadedCode
from pipeline.store.code.tracing import users_traceback
from pipeline.store.inputs import Input, UserFunction

Row = TypeVar("Row", Prompt, Question)

_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class Environment:
    """How to make an environment's instances, and what they offer."""

    name: str  # As `file.py:Name`.
    code: LoadedCode
    factory: Callable[[], Any]
    methods: list[str]
    schemas: list[Tool]
    has_reward: bool

    @classmethod
    def of(cls, name: str, code: LoadedCode, factory: Any) -> Self:
        try:
            environment_class = factory if inspect.isclass(factory) else type(code.traced(factory)())
        except Exception as error:
            raise user_error(name, error) from None
        if not callable(getattr(environment_class, "reset", None)):
            raise UsageError(f"{name} is no environment, as it has no `reset`. Add `def reset(self, **row)` to it.")
        members = inspect.getmembers(environment_class, inspect.isfunction)
        methods = {key: method for key, method in members if not key.startswith("_") and key not in _NOT_TOOLS}
        advice = " If it is no tool, start its name with `_`."
        schemas = [_schema(key, method, f"{name}.{key}", advice) for key, method in methods.items()]
        return cls(name, code, factory, list(methods), schemas, hasattr(environment_class, "get_reward"))


@dataclass
class Toolbox:
    """The tools and the environment of a stage or an evaluation. Without either, it is empty."""

    max_turns: int = 1
    timeout: float = 0  # Of a call, in seconds.
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    schemas: list[Tool] = field(default_factory=list)  # Of the functions.
    environments: dict[str | None, Environment] = field(default_factory=dict)  # A lone one is under None.
    environment_name: str = ""
    # Rewards are loaded with the same two, so that they share their globals and clients with the tools.
    modules: dict[str, LoadedCode] = field(default_factory=dict)
    loop: EventLoop = field(default_factory=EventLoop)

    @classmethod
    def load(cls, config: ToolsConfig, inputs: Mapping[str, Input]) -> Self:
        """`inputs` is keyed by role."""
        toolbox = cls(config.max_turns, parse_duration(config.tool_timeout))
        for role, source in inputs.items():
            if role.startswith(TOOL):
                toolbox._add_function(source)
        if ENVIRONMENT in inputs:
            toolbox._add_environment(inputs[ENVIRONMENT])
        return toolbox

    @property
    def is_empty(self) -> bool:
        return not (self.functions or self.environments)

    @property
    def has_reward(self) -> bool:
        return any(environment.has_reward for environment in self.environments.values())

    def environment_of(self, row: Prompt | Question) -> Environment | None:
        if not self.environments or None in self.environments:
            return self.environments.get(None)
        name = str(row.columns.get("environment"))
        if name not in self.environments:
            raise UsageError(
                f"`{self.environment_name}` has no environment `{name}`, which the row {row.columns!r:.200} names in "
                f"its `environment` column. {suggest(name, map(str, self.environments))}"
            )
        return self.environments[name]

    def schemas_for(self, row: Prompt | Question) -> list[Tool]:
        environment = self.environment_of(row)
        return self.schemas + (environment.schemas if environment else [])

    def with_tools(self, row: Row) -> Row:
        """Give the row these tools, in place of any of its own, which nothing could run."""
        schemas = self.schemas_for(row)
        return replace(row, tools=schemas) if schemas else row

    def _add_function(self, source: Input) -> None:
        assert isinstance(source, UserFunction)
        code, function = load_member(source, self.modules)
        self._check_unique([source.attribute])
        self.schemas.append(_schema(source.attribute, function, source.name))
        self.functions[source.attribute] = code.traced(function)

    def _add_environment(self, source: Input) -> None:
        assert isinstance(source, UserFunction)
        code, member = load_member(source, self.modules)
        self.environment_name = source.attribute
        factories = {str(key): value for key, value in member.items()} if isinstance(member, dict) else {None: member}
        if not factories:
            raise UsageError(f"{source.name} is an empty dict. Put an environment's class in it.")
        for key, factory in factories.items():
            environment = Environment.of(source.name if key is None else f"{source.name}[{key!r}]", code, factory)
            self._check_unique(environment.methods)
            self.environments[key] = environment

    def _check_unique(self, names: Sequence[str]) -> None:
        repeated = self.functions.keys() & names
        if repeated:
            raise UsageError(f"Two tools have the name `{min(repeated)}`. Rename one of them.")


def load_member(source: UserFunction, modules: dict[str, LoadedCode]) -> tuple[LoadedCode, Any]:
    """Import what `file.py:name` names. `modules` caches the files, so that one file's members share its globals."""
    if source.file not in modules:
        modules[source.file] = LoadedCode(source.files.project, source.files)
    code = modules[source.file]
    with suppress(AttributeError):
        return code, getattr(code.module, source.attribute)
    raise UsageError(f"Cannot load {source.name}: the file defines no `{source.attribute}` once it has run.")


def user_error(name: str, error: BaseException, row: Prompt | Question | None = None) -> UsageError:
    """Build an error that shows the user's part of the traceback, and the row that the code was given."""
    message = f"{name} raised {type(error).__name__}: {error!s:.1000}\n{users_traceback(error)}"
    return UsageError(f"{message}The row: {row.columns or row.prompt!r:.1000}" if row else message.rstrip())


def _schema(name: str, function: Callable[..., Any], where: str, advice: str = "") -> Tool:
    """Describe a tool by its signature and docstring, in the form that a row's `tools` column is read into."""
    from transformers.utils.chat_template_utils import get_json_schema  # It may import torch.

    try:
        schema = get_json_schema(function)
    except Exception as error:  # Besides its own errors, it raises whatever evaluating a type hint does.
        raise UsageError(
            f"{where} cannot be a tool: {str(error).rstrip('.!')}. A tool needs type hints, and a docstring that "
            f"describes each parameter under `Args:`.{advice}"
        ) from None
    schema["function"]["name"] = name
    return parse_tools([schema])[0]
