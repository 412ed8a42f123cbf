"""Collects what is wrong with a recipe, in the recipe's own words, so that one error can say it all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline.config.values import BaseConfig
from pipeline.core.errors import UsageError, suggest

S = TypeVar("S", bound=BaseConfig)


class Problems:
    def __init__(self, heading: str, context: dict[str, Any] | None = None) -> None:
        self._heading = heading
        self._context = context
        self._found: list[str] = []

    def add(self, key: str, message: str) -> None:
        line = f"{key}: {message}" + ("" if message.endswith((".", "?")) else ".")
        if line not in self._found:
            self._found.append(line)

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.add(key, str(error))

    def validate(self, model: type[S], raw: Any, key: str) -> S | None:
        try:
            return model.model_validate(raw, context=self._context)
        except ValidationError as error:
            for details in error.errors():
                path = [part for part in details["loc"] if isinstance(part, str)]
                self.add(".".join(filter(None, [key, *path])), _explain(model, path, details))
            return None

    def raise_any(self) -> None:
        if self._found:
            raise UsageError("\n  ".join([f"{self._heading}:", *self._found]))


def _explain(model: type[BaseConfig], path: Sequence[str], details: ErrorDetails) -> str:
    match details["type"]:
        case "extra_forbidden":
            return f"unknown key. {suggest(path[-1], _block_at(model, path[:-1]).recipe_keys())}"
        case "missing":
            return "this key is required"
        case "value_error":
            return str(details["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"expected a mapping, and found {details['input']!r:.80}"
    return f"{details['msg'].replace('Input should be', 'expected')}, and found {details['input']!r:.80}"


def _block_at(model: type[BaseConfig], path: Sequence[str]) -> type[BaseConfig]:
    for key in path:
        model = next(_blocks_in(model.model_fields[key].annotation))
    return model


def _blocks_in(annotation: Any) -> Iterator[type[BaseConfig]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseConfig):
        yield annotation
    for argument in get_args(annotation):
        yield from _blocks_in(argument)
