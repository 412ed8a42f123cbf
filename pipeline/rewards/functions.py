"""A user's Python function as a reward function."""

import inspect
import math
import runpy
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from numbers import Real
from typing import Any

import numpy as np

from pipeline.config.sources import normalize_column
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt, PromptCompletion
from pipeline.store.inputs import Function


class PythonReward:
    """Calls `function(prompt, completion, **columns)`, where `prompt` is the text of the prompt's last message."""

    def __init__(self, source: Function) -> None:
        self._name = source.name
        try:
            with redirect_stdout(sys.stderr):
                self._function = runpy.run_path(str(source.path()))[source.attribute]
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
        if not isinstance(score, Real | np.bool_) or not math.isfinite(score):
            raise UsageError(
                f"{self._name} must return a finite number, but returned {score!r:.80} for {completion!r:.200}"
            )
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
