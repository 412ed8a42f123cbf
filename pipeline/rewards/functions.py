"""A Python function as a reward function: a user's or a built-in one, plain or batched, and sync or async."""

import asyncio
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from pipeline.config.reward_signature import RewardSignature
from pipeline.core import activity
from pipeline.core.background import in_thread
from pipeline.core.errors import BatonError, InputChanged, UsageError
from pipeline.data.rows import PromptCompletion
from pipeline.rewards import builtin
from pipeline.store.code.loading import LoadedCode
from pipeline.store.code.tracing import from_users_frame
from pipeline.store.inputs import AnyFunction, Builtin

_MAX_REWARD = float(np.finfo(np.float32).max)
_MAX_CONCURRENT_CALLS = 32


def load_function(source: AnyFunction, modules: dict[str, LoadedCode]) -> Callable[..., Any]:
    """Import the function. `modules` caches the imported files, so that one file's functions share its globals."""
    if isinstance(source, Builtin):
        return getattr(builtin, source.attribute)
    if source.file not in modules:
        modules[source.file] = LoadedCode(source.files.project, source.files)
    code = modules[source.file]
    try:
        function = getattr(code.module, source.attribute)
        inspect.signature(function)
    except Exception as error:
        raise UsageError(f"Cannot load {source.name}: {type(error).__name__}: {error}") from None
    return code.traced(function)


class PythonReward:
    """Calls `function(prompt, completion, **columns)`, where `prompt` is the text of the prompt's last message."""

    def __init__(self, source: AnyFunction, modules: dict[str, LoadedCode] | None = None) -> None:
        self._name = source.name
        self.function = load_function(source, {} if modules is None else modules)
        self._signature = RewardSignature(list(inspect.signature(self.function).parameters.values()))
        self._event_loop = asyncio.Runner()  # The same one for every call, since a user's client may be bound to it.

    @property
    def is_batched(self) -> bool:
        return self._signature.is_batched

    @property
    def takes_any_batch(self) -> bool:
        """Whether it takes lists and `**kwargs`, as TRL's reward functions do."""
        takes_lists = self.is_batched or not {"prompts", "completion_ids"}.isdisjoint(self._signature.leading)
        return takes_lists and any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._signature.parameters)

    def __call__(self, samples: Sequence[PromptCompletion]) -> list[float | None]:
        if not samples:
            return []
        batches = [samples] if self.is_batched else [[sample] for sample in samples]
        with redirect_stdout(sys.stderr):
            results = list(map(self._call, batches))
            if any(map(inspect.isawaitable, results)):
                results = in_thread(partial(self._event_loop.run, self._await_all(results, batches)))
        if self.is_batched:
            results = self._checked_batch(results[0], len(samples))
        return [self._checked(score, completion) for score, (_, completion) in zip(results, samples, strict=True)]

    def _call(self, samples: Sequence[PromptCompletion]) -> Any:
        prompts = [row.prompt[-1]["content"] for row, _ in samples]
        completions = [completion for _, completion in samples]
        records = [row.columns for row, _ in samples]
        signature = self._signature
        activity.tick()
        try:
            if signature.is_batched:
                return self.function(*signature.positional(prompts, completions), **signature.batched_columns(records))
            return self.function(*signature.positional(prompts[0], completions[0]), **signature.columns(records[0]))
        except Exception as error:
            raise self._failure(error, samples) from None

    async def _await_all(self, results: Sequence[Any], batches: Sequence[Sequence[PromptCompletion]]) -> list[Any]:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

        async def awaited(result: Any, samples: Sequence[PromptCompletion]) -> Any:
            async with semaphore:
                activity.tick()
                try:
                    return await result if inspect.isawaitable(result) else result
                except Exception as error:
                    raise self._failure(error, samples) from None

        return await asyncio.gather(*map(awaited, results, batches))

    def _failure(self, error: Exception, samples: Sequence[PromptCompletion]) -> BatonError:
        """Build an error that shows the user's part of the traceback, and the row that the function was given."""
        if isinstance(error, InputChanged):
            return error
        frames = "".join(traceback.format_tb(from_users_frame(error.__traceback__)))
        row, completion = samples[0]
        row_label = "The row" if len(samples) == 1 else f"The first of {len(samples)} rows"
        return UsageError(
            f"{self._name} raised {type(error).__name__}: {error}, on the completion {completion!r:.200}\n"
            f"{frames}{row_label}: {row.columns or row.prompt!r:.1000}"
        )

    def _checked_batch(self, result: Any, count: int) -> list[Any]:
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != count:
            raise UsageError(
                f"{self._name} takes `completions`, so it must return a list of {count} rewards, one for each. "
                f"It returned {_brief(scores)}"
            )
        return list(scores)

    def _checked(self, score: Any, completion: str) -> float | None:
        if score is None:
            return None
        if not isinstance(score, Real | np.bool_) or not abs(score) <= _MAX_REWARD:  # type: ignore[operator]
            raise UsageError(
                f"{self._name} must return a finite number within float32's range, or None if it does not apply, "
                f"but returned {_brief(score)} for {completion!r:.200}"
            )
        return float(score)


def _brief(value: object) -> str:
    """A short repr. An integer gets its size, since Python refuses to print one of thousands of digits."""
    return f"an integer of {value.bit_length()} bits" if isinstance(value, int) else f"{value!r:.80}"
