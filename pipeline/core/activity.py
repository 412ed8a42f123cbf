"""This process's current phase and its progress counter, for the watchdog and for `baton status`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Phase = Literal["loading", "encoding", "compiling", "training", "generating", "saving", "evaluating"]

current_phase: Phase = "loading"
ticks = 0


def tick() -> None:
    """Call this after each small unit of work: a micro-batch, a decoded token, a row."""
    global ticks
    ticks += 1


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    global current_phase
    outer = current_phase
    current_phase = name
    tick()
    try:
        yield
    finally:
        current_phase = outer
        tick()
