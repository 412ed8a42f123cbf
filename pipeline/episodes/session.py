"""One episode's use of the toolbox: its own instance of the environment, and its calls.

Each method is a coroutine that yields what it waits for, so that the runner can go on with other episodes meanwhile.
A call that fails is answered with an error for the model to read. A failure of `reset` or `get_reward` is raised.
"""

import copy
import inspect
import json
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from pipeline.config.sources import normalize_column
from pipeline.core.errors import InputChanged, UsageError
from pipeline.data.rows import FunctionCall, Prompt, Question
from pipeline.episodes.threads import EpisodeThread
from pipeline.episodes.toolbox import Toolbox, user_error

T = TypeVar("T")

_MAX_ERROR_CHARACTERS = 500
_MAX_EXIT_SECONDS = 5.0  # Of an environment whose episode has failed or been abandoned.
_MAX_REWARD = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class PendingCall:
    """A call of the user's code that is in progress."""

    future: Future[Any]
    deadline: float  # By `time.monotonic`.

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() >= self.deadline


Waiting = Generator[PendingCall, None, T]


@dataclass(frozen=True)
class ToolResult:
    """What goes back to the model for one call."""

    text: str
    is_error: bool = False
    fault: str | None = None  # For the user, if the tool itself raised or timed out: how, and at which line.

    @classmethod
    def error(cls, message: str, fault: str | None = None) -> "ToolResult":
        return cls(f"Error: {message:.{_MAX_ERROR_CHARACTERS}}", is_error=True, fault=fault)


class Session:
    """Calls the user's code for one episode, one call at a time."""

    def __init__(self, toolbox: Toolbox, row: Prompt | Question) -> None:
        self.instance: Any = None
        self._toolbox = toolbox
        self._row = row
        self._environment = toolbox.environment_of(row)
        self._tools = dict(toolbox.functions)
        self._thread: EpisodeThread | None = None
        self._exit: Callable[[], Any] | None = None  # While the instance is entered as a context manager.

    @property
    def has_tools(self) -> bool:
        return bool(self._tools)

    def reset(self) -> Waiting[str]:
        """Make the environment's instance, and return the text that it adds to the prompt."""
        environment = self._environment
        if not environment:
            return ""
        self.instance = yield from self._call_environment("", environment.factory)
        yield from self._enter()
        self._tools |= {name: environment.code.traced(getattr(self.instance, name)) for name in environment.methods}
        reset = self.instance.reset
        text = yield from self._call_environment(".reset", partial(reset, **_arguments_for(reset, self._row)))
        if not isinstance(text, str | None):
            raise UsageError(f"{environment.name}.reset must return text or None, but returned {text!r:.200}")
        if not text and not any(turn["content"] for turn in self._row.prompt if turn["role"] == "user"):
            raise UsageError(
                f"{environment.name}.reset returned no text, and the row {self._row.columns!r:.200} has no `prompt`. "
                "Return the task from `reset`, or name the prompt's column, as in `columns: {prompt: COLUMN}`."
            )
        return text or ""

    def call(self, call: FunctionCall) -> Waiting[ToolResult]:
        name = call["name"]
        if name not in self._tools:
            return ToolResult.error(f"there is no tool `{name:.80}`. The tools are {', '.join(self._tools)}.")
        tool = self._tools[name]
        try:
            inspect.signature(tool).bind(**call["arguments"])
        except TypeError as error:
            return ToolResult.error(f"`{name}` has other parameters: {error}.")
        # A copy, since the tool may change its arguments, and the transcript has them too.
        arguments = copy.deepcopy(call["arguments"])
        future = yield from self._run(partial(tool, **arguments), self._toolbox.timeout)
        if not future:
            fault = f"`{name}` took over the `tool_timeout` of {self._toolbox.timeout:g} seconds{_location_of(tool)}"
            return ToolResult.error(f"`{name}` timed out.", fault)
        failure = future.exception()
        if failure is None:
            try:
                return ToolResult(_as_text(future.result()))
            except Exception as error:  # As for an integer of over 4,300 digits.
                failure = error
        fault = str(user_error(f"`{name}`", failure, self._row))
        return ToolResult.error(f"{type(failure).__name__}: {failure}", fault)

    def reward(self) -> Waiting[float | None]:
        """Return what `get_reward` gives, which is the last use of the instance, and exit that."""
        reward = yield from self._get_reward()
        leave = self._exit
        self._exit = None
        if leave:
            yield from self._call_environment(".__exit__", leave)
        return reward

    def close(self) -> None:
        """End the episode's thread. An instance that is still entered is exited first, whatever comes of that."""
        if self._exit:
            assert self._environment
            wait([self._submit(self._environment.code.traced(self._exit))], _MAX_EXIT_SECONDS)
        self._exit = None
        self._end_thread()

    def _enter(self) -> Waiting[None]:
        for enter, leave in (("__enter__", "__exit__"), ("__aenter__", "__aexit__")):
            if hasattr(self.instance, leave):
                if hasattr(self.instance, enter):
                    yield from self._call_environment(f".{enter}", getattr(self.instance, enter))
                self._exit = partial(getattr(self.instance, leave), None, None, None)
                return

    def _get_reward(self) -> Waiting[float | None]:
        environment = self._environment
        if not (environment and environment.has_reward):
            return None
        reward = yield from self._call_environment(".get_reward", self.instance.get_reward)
        if not is_reward(reward):
            raise UsageError(
                f"{environment.name}.get_reward must return a finite number, or None if it does not apply, "
                f"but returned {reward!r:.80}"
            )
        return None if reward is None else float(reward)

    def _submit(self, function: Callable[[], Any]) -> Future[Any]:
        self._thread = self._thread or EpisodeThread(self._toolbox.loop)
        return self._thread.submit(function)

    def _end_thread(self) -> None:
        if self._thread:
            self._thread.close()
        self._thread = None

    def _call_environment(self, member: str, function: Callable[[], Any]) -> Waiting[Any]:
        """Call a part of the environment that the episode cannot do without. It has no time limit."""
        assert self._environment
        future = yield from self._run(self._environment.code.traced(function), math.inf)
        assert future
        failure = future.exception()
        if failure is not None:
            raise user_error(self._environment.name + member, failure, self._row)
        return future.result()

    def _run(self, function: Callable[[], Any], timeout: float) -> Waiting[Future[Any] | None]:
        """Return the call's finished future, or None if it timed out. Then later calls get a new thread."""
        deadline = time.monotonic() + timeout
        future = self._submit(function)
        # The runner may look only after a step of training, which must not decide whether the call was late.
        ended_at: Future[float] = Future()
        future.add_done_callback(lambda _: ended_at.set_result(time.monotonic()))
        try:
            yield PendingCall(future, deadline)
        finally:  # The episode may also be abandoned here.
            is_in_time = future.done() and ended_at.result() <= deadline
            if not is_in_time:
                self._end_thread()
        if not is_in_time:
            return None
        if isinstance(future.exception(), InputChanged):
            future.result()
        return future


def is_reward(value: Any) -> bool:
    """Whether it is None, or a finite number within float32's range."""
    return value is None or (isinstance(value, Real | np.bool_) and abs(value) <= _MAX_REWARD)  # type: ignore[operator]


def _arguments_for(reset: Callable[..., Any], row: Prompt | Question) -> dict[str, Any]:
    """Select the columns that `reset` names, and all the rest if it takes `**row`."""
    columns = {str(name): value for name, value in copy.deepcopy(row.columns).items()}
    by_normalised_name = {normalize_column(name): value for name, value in columns.items()}
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(reset).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            arguments = columns | arguments
        elif normalize_column(name) in by_normalised_name:
            arguments[name] = by_normalised_name[normalize_column(name)]
    return arguments


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list):
        with suppress(TypeError, ValueError):
            return json.dumps(result, ensure_ascii=False)
    return str(result)


def _location_of(tool: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(tool), "__code__", None)
    return f' (File "{code.co_filename}", line {code.co_firstlineno})' if code else ""
