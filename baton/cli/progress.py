"""Following a run: a bar for each stage on a terminal, and plain lines in a pipe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from baton.cli.console import err, say
from baton.formatting import duration, figure, figures
from jobs.supervisor import Watcher
from pipeline.store.runs import RunStatus, StageStatus

_LIVE_METRICS = ("loss", "accuracy", "score", "kl")
_LINE_SECONDS = 10


class _Follower:
    def __init__(self, bars: Progress | None) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._said: set[tuple[str, str]] = set()
        self._first: dict[str, tuple[int, float]] = {}
        self._last_line: dict[str, tuple[str, str, float]] = {}

    def __call__(self, status: RunStatus) -> None:
        for name, stage in status.stages.items():
            for notice in stage.notices:
                if (name, notice) not in self._said:
                    self._said.add((name, notice))
                    say(f"{name}: {notice}")
            (self._draw if self._bars else self._print)(name, stage)

    def _draw(self, name: str, stage: StageStatus) -> None:
        assert self._bars
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task(name, total=1, text="")
        done = 1.0 if stage.finished else (stage.step or 0) / (stage.steps or 1)
        self._bars.update(self._tasks[name], completed=done, text=self._describe(name, stage))

    def _print(self, name: str, stage: StageStatus) -> None:
        state, text, when = self._last_line.get(name, ("pending", "", 0.0))
        now = self._describe(name, stage)
        if stage.state != state or (now != text and now != "pending" and time.monotonic() - when > _LINE_SECONDS):
            self._last_line[name] = (stage.state, now, time.monotonic())
            say(f"{name}: {now}")

    def _describe(self, name: str, stage: StageStatus) -> str:
        if stage.state != "running":
            took = f" in {duration(stage.seconds)}" if stage.state == "done" and stage.seconds else ""
            return stage.state + took + (f", {stage.artifact}" if stage.artifact else "")
        if not stage.step or not stage.steps:
            return "starting"
        parts = [f"{stage.step}/{stage.steps}"]
        parts.append(figures({key: stage.metrics[key] for key in _LIVE_METRICS if key in stage.metrics}))
        if rate := stage.metrics.get("tokens_per_second"):
            parts.append(f"{figure(round(rate))} tokens/s")
        seconds = stage.seconds or 0.0
        step, since = self._first.setdefault(name, (stage.step, seconds))
        if stage.step < step or seconds < since:  # The workers were replaced.
            del self._first[name]
        elif step < stage.step < stage.steps:
            parts.append(f"{duration((seconds - since) / (stage.step - step) * (stage.steps - stage.step))} left")
        return "  ".join(filter(None, parts))


@contextmanager
def following() -> Iterator[Watcher]:
    if not err.is_terminal:
        yield _Follower(None)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(16),
        TextColumn("{task.fields[text]}", markup=False),
    )
    # Drawing takes from the workers' cores, so do it seldom.
    with Progress(*columns, console=err, refresh_per_second=2, redirect_stdout=False) as bars:
        yield _Follower(bars)
