"""Making each of a plan's checks once, since some read a whole dataset, and a sweep has a plan for each point."""

from collections.abc import Callable
from typing import Any, TypeVar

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
