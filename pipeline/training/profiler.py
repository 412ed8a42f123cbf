"""`baton run --profile`: a trace of a few steps on rank 0."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.core.distributed import ProcessGroup
from pipeline.io.paths import local_staging, publish
from pipeline.training.context import StageRun
from pipeline.training.throughput import WARMUP_STEPS

_STEPS = 3


class Profiler:
    """Traces the first steps after the warmup, or the last ones of a stage that is too short for that."""

    def __init__(self, stage_run: StageRun, pg: ProcessGroup, remaining: range) -> None:
        self._progress = stage_run.progress
        self._steps = range(0)
        if stage_run.profile and pg.is_main:
            self._steps = remaining[: WARMUP_STEPS + _STEPS][-_STEPS:]
        self._profile: torch.profiler.profile | None = None

    @contextmanager
    def at(self, step: int) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if not self._profile:
            self._profile = torch.profiler.profile()
            self._profile.start()
        with torch.profiler.record_function(f"step {step}"):
            yield
        if step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        """Write what has been traced, if anything."""
        profile = self._profile
        self._profile = None
        if profile:
            profile.stop()
            trace = self._progress.run.trace(self._progress.stage)
            local_staging(trace).parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(local_staging(trace)))
            publish(trace)
            self._progress.notify(f"The trace from step {self._steps[0]} on is in {trace}. Perfetto opens it.")
