"""The one training loop. It is a plain function of rank and world size."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from pipeline.errors import BatonError, Stopped
from pipeline.store.manifest import Metrics, Snapshot
from pipeline.training.checkpoints import Cadence, Checkpoints, read_history
from pipeline.training.learner import MAIN, Workbench
from pipeline.training.schedule import Schedule
from pipeline.training.state import NotFinite
from pipeline.training.utilisation import gpu_metrics

# Metrics that count a step's work, and so have a rate.
_WORK = ("tokens", "examples", "episodes")
# Left out of the rates, as they pay for allocating and compiling.
_SLOW_STEPS = 2
_REPORT_SECONDS = 0.25
_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Summary:
    metrics: Metrics = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


class Task(ABC):
    """What a stage gives the loop. Its methods run on every rank."""

    schedule: Schedule
    flops_per_token = 0  # Where it is set, MFU is logged.

    @abstractmethod
    def step(self, step: int) -> Metrics:
        """Update the learners on this step's global batch."""

    def state(self) -> dict[str, Any]:
        """Whatever else than the learners the next step depends on, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""

    def finish(self) -> Summary:
        """Last touches and measurements, before the model is handed on."""
        return Summary()


class Listener(Protocol):
    """Hears from the leader alone."""

    def report(self, **changes: Any) -> None: ...
    def notify(self, notice: str) -> None: ...
    def asked_to_stop(self) -> bool: ...


def train(bench: Workbench, checkpoints: Checkpoints, listener: Listener) -> Snapshot:
    """Train a stage from its last whole checkpoint to its artifact."""
    shared_until = bench.settings.shared_steps(bench)
    bench.checkpoint = checkpoints.latest(shared_until, listener.notify)
    history = read_history(bench.checkpoint)
    try:
        task = bench.settings.task(bench)
        if bench.checkpoint:
            task.restore(bench.checkpoint.manifest.details["task"])
        if bench.world.leads:
            resumed = len(history) or None
            listener.report(step=len(history), steps=task.schedule.steps, resumed_from=resumed, checkpoint_step=resumed)
            if bench.account:
                listener.notify(str(bench.account))
        metrics = _run_steps(task, bench, history, checkpoints, listener, shared_until)
        summary = task.finish()
        return checkpoints.hand_on(bench, history, metrics | summary.metrics, summary.details)
    except Stopped:
        checkpoints.background.wait()
        raise
    except Exception:
        with suppress(Exception):  # The last checkpoint may still be on its way, unless a peer has died or hangs.
            checkpoints.background.wait(_GRACE_SECONDS)
        raise
    finally:
        bench.close()


def _run_steps(
    task: Task, bench: Workbench, history: list[Metrics], checkpoints: Checkpoints, listener: Listener, trunk_step: int
) -> Metrics:
    world, schedule = bench.world, task.schedule
    cadence, rates = Cadence(bench.settings.checkpoint_every), Rates()
    reported = 0.0
    for step in range(len(history) + 1, schedule.steps + 1):
        try:
            for learner in bench.learners.values():
                learner.lr = learner.peak_lr * schedule.at(step)
            metrics = task.step(step)
            speeds = rates.after(metrics)
            speeds |= gpu_metrics(world, task.flops_per_token * speeds["tokens_per_second"])
            history.append({"step": step, **metrics, "lr": bench.learners[MAIN].lr, **speeds})

            # Clocks and files differ between ranks, so the leader decides for all.
            wishes = [cadence.due(step), listener.asked_to_stop()] if world.leads else [False, False]
            due, stop = world.sum(torch.tensor(wishes, dtype=torch.int32, device=world.device)).tolist()
            saving = due or stop or step in (trunk_step, schedule.steps)
            if world.leads and (saving or time.monotonic() - reported > _REPORT_SECONDS):
                listener.report(step=step, metrics=history[-1])
                reported = time.monotonic()
            checkpoints.background.check()
            if saving:
                began, then = time.monotonic(), partial(listener.report, checkpoint_step=step)
                checkpoints.save(bench, history, task.state(), step == trunk_step, then)
                cadence.saved(time.monotonic() - began)
        except NotFinite as error:
            raise BatonError(
                f"At step {step}, {error}. Nothing from that step was saved. Lower `lr`, or look at the data."
            ) from None
        if stop:
            raise Stopped(f"Stopped after step {step}, which is saved.")
    return history[-1]


class Rates:
    """Work done by all ranks, by the wall clock, from the third step on."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._since = clock, clock()
        self._steps = 0
        self._done: Metrics = {}

    def after(self, metrics: Metrics) -> Metrics:
        self._steps += 1
        self._done = {key: self._done.get(key, 0) + metrics[key] for key in _WORK if key in metrics}
        rates = {f"{key}_per_second": done / (self._clock() - self._since) for key, done in self._done.items()}
        if self._steps <= _SLOW_STEPS:
            self._since, self._done = self._clock(), {}
        return rates
