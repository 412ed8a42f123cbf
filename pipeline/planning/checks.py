"""What a stage's checks are given. Each check runs once, as some read a whole dataset, and a sweep has many plans."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.values import Problems
from pipeline.core.errors import UsageError
from pipeline.planning.source_mix import SourceMix
from pipeline.store.inputs import Input

T = TypeVar("T")


class Checks:
    """The results of the checks that have passed. It must not outlive the planning, as files may change after it."""

    def __init__(self) -> None:
        self._results: dict[tuple[Callable[..., Any], str], Any] = {}

    def once(self, check: Callable[..., T], *arguments: Any, depends_on: object = None) -> T:
        """Return `check(*arguments)`. `depends_on` is the part of the arguments that matters, if not all of them do."""
        key = check, repr(arguments if depends_on is None else depends_on)  # Configs are not hashable.
        if key not in self._results:
            self._results[key] = check(*arguments)
        return self._results[key]


@dataclass(frozen=True)
class CheckContext:
    """The plan that a stage is checked in, and where its errors and warnings go."""

    recipe: Recipe
    ready: Mapping[str, Input]  # The inputs that exist already, by their names in the recipe.
    checks: Checks
    problems: Problems
    warnings: list[str] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # The stages that have an error.
    source_mixes: dict[str, SourceMix] = field(default_factory=dict)  # By stage, as its data is checked.

    @contextmanager
    def at(self, stage: StageSpec, key: str = "") -> Iterator[None]:
        """Record a `UsageError` from the block under the stage's key, and go on."""
        try:
            yield
        except UsageError as error:
            self.failed.add(stage.name)
            self.problems.add(f"stages.{stage.name}.{key}" if key else f"stages.{stage.name}", str(error))
