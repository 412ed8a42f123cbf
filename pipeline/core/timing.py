"""Where a training step's time goes. Code marks its part with `timed`, and the innermost mark counts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, Literal

import torch

Part = Literal["data", "forward_backward", "optimizer", "communication", "generation", "scoring", "other"]

# Only the thread that trains sees it: a checkpoint that is written beside a step is no part of that step.
_running: "ContextVar[StepTimer | None]" = ContextVar("step_timer", default=None)


class StepTimer:
    """Times one step. On a GPU it records CUDA events, so it measures the device's work without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[Part, Any]] = []  # Each part, and when it began.

    def __enter__(self) -> "StepTimer":
        self.begin("other")
        _running.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.set(None)
        self.begin("other")

    @property
    def part(self) -> Part:
        return self._marks[-1][0]

    def begin(self, part: Part) -> None:
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((part, event))
        else:
            self._marks.append((part, time.perf_counter()))

    def metrics(self) -> dict[str, float]:
        """The seconds spent in each part, as `PART_seconds`."""
        if self._on_gpu:
            self._marks[-1][1].synchronize()
        seconds: dict[str, float] = {}
        for (part, began), (_, ended) in pairwise(self._marks):
            elapsed = began.elapsed_time(ended) / 1000 if self._on_gpu else ended - began
            seconds[part] = seconds.get(part, 0.0) + elapsed
        return {f"{part}_seconds": total for part, total in seconds.items()}


@contextmanager
def timed(part: Part) -> Iterator[None]:
    """Count a block or a function towards a part of the step, and label it in a profile."""
    timer = _running.get()
    if timer is None:
        yield
        return
    outer = timer.part
    timer.begin(part)
    try:
        with torch.profiler.record_function(part):
            yield
    finally:
        timer.begin(outer)
