"""Live progress of a run: a progress bar per stage in a terminal, and plain lines in a pipe."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from baton.cli.console import err, log
from baton.formatting import format_duration, format_metrics, format_number
from jobs.run.supervisor import Watcher
from pipeline.store.runs import RunStatus, StageStatus

_LIVE_METRICS = ("loss", "accuracy", "score", "reward", "kl")
_LINE_INTERVAL_SECONDS = 10


class _ProgressDisplay:
    """Displays each status update of a run, as progress bars or, if `bars` is None, as lines."""

    def __init__(self, bars: Progress | None, prefix: str = "") -> None:
        self._bars = bars
        self._prefix = prefix
        self._tasks: dict[str, TaskID] = {}
        self._printed_notices: set[tuple[str, str]] = set()
        self._first_seen: dict[str, tuple[int, float]] = {}  # The first (step, seconds) seen, for the ETA.
        self._last_line: dict[str, tuple[str, str, float]] = {}  # The (state, text, time) last printed.

    def __call__(self, status: RunStatus) -> None:
        for name, stage in status.stages.items():
            for notice in stage.notices:
                if (name, notice) not in self._printed_notices:
                    self._printed_notices.add((name, notice))
                    log(f"{self._prefix}{name}: {notice}")
            if self._bars:
                self._draw(self._bars, name, stage)
            else:
                self._print(name, stage)

    def _draw(self, bars: Progress, name: str, stage: StageStatus) -> None:
        if name not in self._tasks:
            self._tasks[name] = bars.add_task(name, total=1, text="")
        done = 1.0 if stage.finished else (stage.step or 0) / (stage.steps or 1)
        bars.update(self._tasks[name], completed=done, text=self._describe(name, stage))

    def _print(self, name: str, stage: StageStatus) -> None:
        last_state, last_text, last_time = self._last_line.get(name, ("pending", "", 0.0))
        line = self._describe(name, stage)
        has_news = line not in (last_text, "pending")
        is_due = time.monotonic() - last_time > _LINE_INTERVAL_SECONDS
        if stage.state != last_state or (has_news and is_due):
            self._last_line[name] = (stage.state, line, time.monotonic())
            log(f"{self._prefix}{name}: {line}")

    def _describe(self, name: str, stage: StageStatus) -> str:
        if stage.state != "running":
            text: str = stage.state
            if stage.state == "done" and stage.seconds:
                text += f" in {format_duration(stage.seconds)}"
            return f"{text}, {stage.artifact}" if stage.artifact else text
        if not stage.step or not stage.steps:
            return stage.phase or "starting"
        parts = [stage.phase or "", f"{stage.step}/{stage.steps}"]
        parts.append(format_metrics({key: stage.metrics[key] for key in _LIVE_METRICS if key in stage.metrics}))
        throughput = stage.metrics.get("tokens_per_second")
        if throughput:
            parts.append(f"{format_number(round(throughput))} tokens/s")
        seconds = stage.seconds or 0.0
        first_step, first_seconds = self._first_seen.setdefault(name, (stage.step, seconds))
        if stage.step < first_step or seconds < first_seconds:  # The workers were restarted.
            del self._first_seen[name]
        elif first_step < stage.step < stage.steps:
            seconds_per_step = (seconds - first_seconds) / (stage.step - first_step)
            parts.append(f"{format_duration(seconds_per_step * (stage.steps - stage.step))} left")
        return "  ".join(filter(None, parts))


@contextmanager
def progress_display() -> Iterator[Watcher]:
    """Yield a watcher that displays a run's progress on stderr."""
    if not err.is_terminal:
        yield _ProgressDisplay(None)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(16),
        TextColumn("{task.fields[text]}", markup=False),
    )
    # Redrawing competes with the workers for CPU, so the refresh rate is low.
    with Progress(*columns, console=err, refresh_per_second=2, redirect_stdout=False) as bars:
        yield _ProgressDisplay(bars)


def sweep_display() -> Callable[[str, RunStatus], None]:
    """Return a watcher that prints each point's progress as lines, under its tag."""
    displays: dict[str, _ProgressDisplay] = {}

    def watch(tag: str, status: RunStatus) -> None:
        if tag not in displays:
            displays[tag] = _ProgressDisplay(None, f"[{tag}] ")
        displays[tag](status)

    return watch
