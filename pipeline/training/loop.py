"""The training loop, which every training stage shares. It needs a process group, and knows nothing of Ray."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from pipeline.config.recipe import StageSpec
from pipeline.config.stage import TrainingConfig
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, Stopped
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.gates import best_steps
from pipeline.store.inputs import Input
from pipeline.store.manifest import BEST_STEP, Metrics, Snapshot, Summary
from pipeline.training.checkpoints import Checkpointer, CheckpointTimer, read_history
from pipeline.training.context import StageRun
from pipeline.training.engine import Engine
from pipeline.training.loggers import MetricLoggers
from pipeline.training.state import NotFinite
from pipeline.training.task import Task
from pipeline.training.throughput import Throughput, gpu_metrics

# After a failure, how long to wait for a checkpoint that is still being written. A peer may have died, or hang.
_GRACE_SECONDS = 120

_DEFAULT_EVALUATIONS = 10  # In a stage that has `best` and no `evaluate.every`.


class Trainer:
    """Trains one stage, from its last intact checkpoint to its artifact."""

    def __init__(self, task_class: type[Task], run: StageRun, pg: ProcessGroup, loggers: MetricLoggers) -> None:
        self._stage, self._progress, self._pg, self._loggers = run.stage, run.progress, pg, loggers
        self._checkpointer, self._evaluator = Checkpointer(run, pg), Evaluator(run.stage, run.sources)
        context = run.context(pg)
        self._config: TrainingConfig = context.config
        # With `best`, a run cannot start from another's checkpoint, since the best step may be one that it lacks.
        self._shared_steps = 0 if run.stage.best else task_class.shared_steps(context)
        checkpoint = self._checkpointer.latest(self._shared_steps)

        self.task = task_class(replace(context, checkpoint=checkpoint))
        self.history = read_history(checkpoint)
        if checkpoint:
            self.task.load_state_dict(checkpoint.manifest.details["task"])
        self._last_report = 0.0
        self._warned: set[str] = set()

    def train(self) -> Snapshot:
        try:
            if self._pg.is_main:
                self._report_start()
            self._run_steps()
            return self._finish()
        except Stopped:
            self._checkpointer.background.wait()
            raise
        except Exception:
            with suppress(Exception):
                self._checkpointer.background.wait(_GRACE_SECONDS)
            raise
        finally:
            for learner in self.task.learners:
                learner.engine.close()

    def _run_steps(self) -> None:
        timer, throughput = CheckpointTimer(self._config.checkpoint_every), Throughput()
        while not self._done():
            step = len(self.history) + 1
            try:
                self.history.append(self._step(step, throughput))
                if self._evaluator.due(step, self.task.schedule.steps, last=self._done()):
                    self.history[-1] = self._evaluator.evaluate(self.task.learners[0].engine, self.history)

                due, stop = self._should_save_or_stop(step, timer)
                save = due or stop or self._done() or step in (self._shared_steps, self.history[-1].get(BEST_STEP))
                if self._pg.is_main:
                    self._log(step, flush=save)
                self._checkpointer.background.check()
                if save:
                    began = time.monotonic()
                    self._checkpointer.save(self.task, self.history, shareable=step == self._shared_steps)
                    timer.saved(time.monotonic() - began)
            except NotFinite as error:
                raise BatonError(
                    f"At step {step}, {error}. Nothing from that step was saved. Lower `lr`, or look at the data."
                ) from None
            if stop:
                raise Stopped(f"Stopped after step {step}, which is saved.")

    def _step(self, step: int, throughput: Throughput) -> Metrics:
        for learner in self.task.learners:
            learner.lr = learner.peak_lr * self.task.schedule.at(step)
        metrics = self.task.step(step)
        rates = throughput.update(metrics)
        rates |= gpu_metrics(self._pg, self.task.flops_per_token * rates["tokens_per_second"])
        return {"step": step, **metrics, "lr": self.task.learners[0].lr, **rates}

    def _done(self) -> bool:
        steps = len(self.history)
        return steps >= self.task.schedule.steps or (steps > 0 and self.task.early_stop(self.history[-1]) is not None)

    def _should_save_or_stop(self, step: int, timer: CheckpointTimer) -> list[bool]:
        """Clocks and files differ between ranks, so rank 0 decides for all."""
        flags = [timer.due(step), self._progress.stop_requested()] if self._pg.is_main else [False, False]
        return self._pg.all_reduce(torch.tensor(flags, dtype=torch.int32, device=self._pg.device)).bool().tolist()

    def _finish(self) -> Snapshot:
        task, history = self.task, self.history
        if self._pg.is_main and len(history) < task.schedule.steps:
            reason = task.early_stop(history[-1])
            self._progress.notify(f"Ended after step {len(history)} of {task.schedule.steps}: {reason}")
        # Evaluations, whose names have a dot, are left out: the artifact is evaluated again from its files.
        metrics = {key: value for key, value in history[-1].items() if "." not in key}
        if self._stage.best:
            best_steps = self._evaluator.best_steps(history)
            metrics[BEST_STEP] = self._checkpointer.load_best(task.learners[0], best_steps, len(history))
        summary = task.finish()
        return self._checkpointer.save_artifact(task, history, Summary(metrics | summary.metrics, summary.details))

    def _report_start(self) -> None:
        resumed = len(self.history) or None
        self._progress.report(
            step=len(self.history), steps=self.task.schedule.steps, resumed_from=resumed, checkpoint_step=resumed
        )
        self._loggers.begin(self.history)
        if self.task.data_stats:
            self._progress.notify(str(self.task.data_stats))

    def _log(self, step: int, flush: bool) -> None:
        self._loggers.log(self.history[-1])
        for kind, warning in self.task.warnings(self.history).items():
            if kind not in self._warned:
                self._warned.add(kind)
                self._progress.notify(warning)
        if flush or time.monotonic() - self._last_report > self._progress.run.poll_seconds:
            self._progress.report(step=step, metrics=self.history[-1])
            self._last_report = time.monotonic()


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model while it trains, and finds its best checkpoint."""

    stage: StageSpec
    sources: Mapping[str, Input]

    def due(self, step: int, steps: int, last: bool) -> bool:
        every = self.stage.every
        if self.stage.best:
            return last or step % (every or math.ceil(steps / _DEFAULT_EVALUATIONS)) == 0
        return every is not None and step % every == 0

    def evaluate(self, engine: Engine, history: Sequence[Metrics]) -> Metrics:
        """Evaluate the current weights, and return the last step's metrics with the results and the best step."""
        model = EvalModel(engine.spec, engine.pg, engine.setup.dtype, live=engine.unsharded())
        metrics = dict(history[-1])
        for evaluation in self.stage.evaluations:
            if evaluation.task.periodic:
                metrics |= evaluate(evaluation, model, self.sources).metrics
        if self.stage.best:
            metrics[BEST_STEP] = best_steps(self.stage.best, [*_evaluated(history[:-1]), metrics])[0]
        return metrics

    def best_steps(self, history: Sequence[Metrics]) -> list[int]:
        assert self.stage.best
        return best_steps(self.stage.best, _evaluated(history))


def _evaluated(history: Sequence[Metrics]) -> list[Metrics]:
    return [metrics for metrics in history if BEST_STEP in metrics]
