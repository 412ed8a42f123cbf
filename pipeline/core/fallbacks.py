"""The verdicts of the fast paths' self-checks. A fallback is reported once, and a manifest records them all."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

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
    for faults in pg.all_gather(dict(_faults)):
        for fast_path, fault in faults.items():
            record(fast_path, fault)


def details() -> dict[str, Any]:
    """The entries for a manifest's details."""
    fallbacks = {path: fault for path, fault in _faults.items() if fault}
    entries: dict[str, Any] = {"fast_paths": sorted(_faults.keys() - fallbacks.keys())}
    if fallbacks:
        entries["fallbacks"] = fallbacks
    return entries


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
