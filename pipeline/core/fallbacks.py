"""The fast paths that this process has turned off, and why. Each is reported once, and a manifest records them all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_reasons: dict[str, str] = {}
_notify: Callable[[str], None] = partial(print, file=sys.stderr)


def record(fast_path: str, reason: str) -> None:
    if fast_path not in _reasons:
        _reasons[fast_path] = reason
        _notify(f"Running without {fast_path}: {reason}.")


def details() -> dict[str, dict[str, str]]:
    """The entry for a manifest's details, if anything has fallen back."""
    return {"fallbacks": dict(_reasons)} if _reasons else {}


@contextmanager
def reported_to(notify: Callable[[str], None]) -> Iterator[None]:
    """Keep a separate record, such as one stage's, and send its notices to `notify`."""
    global _reasons, _notify
    outer = _reasons, _notify
    _reasons, _notify = {}, notify
    try:
        yield
    finally:
        _reasons, _notify = outer
