"""The verdicts of the fast paths' self-checks. A fallback is reported once, and a manifest records them all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from pipeline.core.distributed import ProcessGroup

_faults: dict[str, str | None] = {}
_notify: Callable[[str], None] = partial(print, file=sys.stderr)


def record(fast_path: str, fault: str | None) -> None:
    """Note that a fast path is in use or, if there is a `fault`, that it has been turned off."""
    if not _faults.get(fast_path):
        _faults[fast_path] = fault
        if fault:
            _notify(f"Running without {fast_path}: {fault}.")


def share(pg: ProcessGroup) -> None:
    """Add the other ranks' verdicts, since a fault may be on one GPU alone."""
    for verdicts in pg.all_gather(dict(_faults)):
        for fast_path, fault in verdicts.items():
            record(fast_path, fault)


def in_use() -> list[str]:
    """The fast paths that have passed their checks."""
    return sorted(fast_path for fast_path, fault in _faults.items() if not fault)


def faults() -> dict[str, str]:
    """The fast paths that have been turned off, each with the reason."""
    return {fast_path: fault for fast_path, fault in _faults.items() if fault}


@contextmanager
def reported_to(notify: Callable[[str], None]) -> Iterator[None]:
    """Keep a separate record, such as one stage's, and send its notices to `notify`."""
    global _faults, _notify
    outer = _faults, _notify
    _faults = {}
    _notify = notify
    try:
        yield
    finally:
        _faults, _notify = outer
