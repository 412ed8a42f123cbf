"""A user's Python function as a reward function."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import decode_source
from numbers import Real
from typing import Any

import numpy as np

from pipeline.config.sources import normalize_column
from pipeline.config.user_code import exec_module
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt, PromptCompletion
from pipeline.store.inputs import Function

_MAX_REWARD = float(np.finfo(np.float32).max)


class PythonReward:
    """Calls `function(prompt, completion, **columns)`, where `prompt` is the text of the prompt's last message."""

    def __init__(self, source: Function) -> None:
        self._name = source.name
        module = exec_module(source.file, source.attribute, decode_source(source.source))
        try:
            self._function = getattr(module, source.attribute)
            self._parameters = list(inspect.signature(self._function).parameters.values())
        except Exception as error:
            raise UsageError(f"Cannot load {source.name}: {type(error).__name__}: {error}") from None

    def __call__(self, samples: Sequence[PromptCompletion]) -> list[float]:
        with redirect_stdout(sys.stderr):
            return [self._score(*sample) for sample in samples]

    def _score(self, row: Prompt, completion: str) -> float:
        try:
            score = self._function(row.prompt[-1]["content"], completion, **self._columns(row))
        except Exception as error:
            raise UsageError(
                f"{self._name} raised {type(error).__name__}: {error}, on the completion {completion!r:.200}"
            ) from None
        if not isinstance(score, Real | np.bool_) or not abs(score) <= _MAX_REWARD:  # type: ignore[operator]
            raise UsageError(
                f"{self._name} must return a finite number within float32's range, "
                f"but returned {_brief(score)} for {completion!r:.200}"
            )
        activity.tick()
        return float(score)

    def _columns(self, row: Prompt) -> dict[str, Any]:
        """Select the data columns that the function's signature asks for: by name, as `**kwargs`, or as `row`."""
        reserved = {"prompt", *(parameter.name for parameter in self._parameters[:2])}
        columns = {str(name): value for name, value in row.columns.items() if name not in reserved}
        by_normalised_name = {normalize_column(name): value for name, value in columns.items()}
        arguments: dict[str, Any] = {}
        for parameter in self._parameters[2:]:
            if parameter.kind == parameter.VAR_KEYWORD:
                arguments = columns | arguments
            elif normalize_column(parameter.name) in by_normalised_name:
                arguments[parameter.name] = by_normalised_name[normalize_column(parameter.name)]
            elif parameter.name == "row":
                arguments["row"] = columns
        return arguments


def _brief(value: object) -> str:
    """Python refuses to print an integer of thousands of digits."""
    return f"an integer of {value.bit_length()} bits" if isinstance(value, int) else f"{value!r:.80}"
