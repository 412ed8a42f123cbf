"""The training loop, which every training stage shares. It needs a process group, and knows nothing of Ray."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.config.evaluation import EVALUATIONS
from pipeline.config.recipe import StageSpec
from pipeline.config.stage import TrainingConfig, held_out_fraction
from pipeline.core import activity
from pipeline.core.devices import is_out_of_memory
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, Diverged, MicroBatchTooLarge, Stopped
from pipeline.core.rng import seed_of
from pipeline.core.timing import StepTimer
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.gates import best_steps
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.models.lora import has_fused_experts
from pipeline.store.manifest import BEST_STEP, DIVERGENCE, Metrics, Snapshot, Summary
from pipeline.training.checkpoint_store import CheckpointTimer, read_history
from pipeline.training.checkpoints import Checkpointer
from pipeline.training.context import StageRun
from pipeline.training.divergence import DivergenceMonitor
from pipeline.training.engine import Engine
from pipeline.training.loggers import MetricLoggers
from pipeline.training.profiler import Profiler
from pipeline.training.state import NotFinite
from pipeline.training.task import SharedSteps, StepMetrics, Task
from pipeline.training.throughput import Throughput, gpu_metrics

# After a failure, how long to wait for a checkpoint that is still being written. A peer may have died, or hang.
_GRACE_SECONDS = 120

_DEFAULT_EVALUATIONS = 10  # In a stage that has `best` or `held_out`, and no `evaluate.every`.
_OVERFITTING = 1.05  # How far the held-out loss may end above its lowest without a warning.


class Trainer:
    """Trains one stage, from its last intact checkpoint to its artifact."""

    def __init__(self, task_class: type[Task], stage_run: StageRun, pg: ProcessGroup, loggers: MetricLoggers) -> None:
        self._stage, self._progress, self._pg, self._loggers = stage_run.stage, stage_run.progress, pg, loggers
        self._evaluator = Evaluator(stage_run.stage, stage_run.evaluations)
        context = stage_run.context(pg)
        self._config: TrainingConfig = context.config
        self._seed, self._control_pg = context.seed, pg.on_host("control")
        # With `best`, a run cannot start from another's checkpoint, since the best step may be one that it lacks.
        trunk = SharedSteps() if stage_run.stage.best else task_class.trunk(context)
        self._shared_steps, self._checkpointer = trunk.steps, Checkpointer(stage_run, pg, trunk)
        checkpoint = self._checkpointer.latest()

        self.task = task_class(replace(context, checkpoint=checkpoint))
        self.history = read_history(checkpoint)
        if checkpoint:
            self.task.load_state_dict(checkpoint.manifest.details["task"])
        self._divergence = DivergenceMonitor(self.task.chance_loss or 0.0)
        for metrics in self.history:
            self._watch_loss(metrics)
        self._validated = held_out_fraction(self._config) > 0
        self._profiler = Profiler(stage_run, pg, range(len(self.history) + 1, self.task.schedule.steps + 1))
        self._last_report = 0.0
        self._warned: set[str] = set()

    def train(self) -> Snapshot:
        try:
            if self._pg.is_main:
                self._report_start()
            with activity.phase("training"):
                self._run_steps()
            with activity.phase("saving"):
                return self._finish()
        except Stopped:
            with activity.phase("saving"):
                self._checkpointer.background.wait()
            raise
        except Exception as error:
            with suppress(Exception):
                self._checkpointer.background.wait(_GRACE_SECONDS)
            if is_out_of_memory(error) and (rows := self.task.learners[0].micro_batches.halved()):
                raise MicroBatchTooLarge(self._stage.name, rows) from None
            raise
        finally:
            self._profiler.close()
            for learner in self.task.learners:
                learner.engine.close()

    def _run_steps(self) -> None:
        timer, throughput = CheckpointTimer(self._config.checkpoint_every), Throughput()
        compiling = self.task.learners[0].engine.setup.compile
        while not self._done():
            step = len(self.history) + 1
            try:
                with activity.phase("compiling" if compiling else "training"):
                    self.history.append(self._step(step, throughput))
                compiling = False
                self._watch_loss(self.history[-1])
                resumable = self.task.can_resume_after(self.history)
                if self._validated and (self._done() or step % self._evaluator.interval(self.task.schedule.steps) == 0):
                    self.history[-1] |= self._validate()
                if self._evaluator.due(step, self.task.schedule.steps, last=self._done()):
                    self.history[-1] = self._evaluator.evaluate(self.task.learners[0].engine, self.history)

                due, stop = self._should_save_or_stop(step, timer)
                save = due or stop or self._done() or step in (self._shared_steps, self.history[-1].get(BEST_STEP))
                if self._pg.is_main:
                    self._log(step, flush=save)
                self._checkpointer.background.check()
                if self._config.stop_on_divergence and self._divergence.is_lasting(at_end=self._done()):
                    raise Diverged.of(self._describe_divergence(lasting=True))
                self.task.check(self.history, at_end=self._done())
                if save and resumable:
                    self._save(step, timer)
            except NotFinite as error:
                raise BatonError(
                    f"At step {step}, {error}: training has diverged. {_name_checkpoint(self._last_good_step(step))} "
                    "Lower `lr`, or look at the data."
                ) from None
            if stop:
                raise Stopped(f"Stopped after step {step}, which {'is saved' if resumable else 'will be taken again'}.")

    def _save(self, step: int, timer: CheckpointTimer) -> None:
        began, last_good = time.monotonic(), self._last_good_step(step) if self._divergence.ongoing else None
        with activity.phase("saving"):
            self._checkpointer.save(self.task, self.history, step == self._shared_steps, last_good)
        timer.saved(time.monotonic() - began)

    def _watch_loss(self, metrics: Metrics) -> None:
        if self.task.chance_loss is not None:
            self._divergence.update(metrics["loss"])

    def _last_good_step(self, step: int) -> int | None:
        """The last checkpoint from before the loss rose. A step's loss is that of the weights of the step before."""
        before = spike.first_step - 1 if (spike := self._divergence.ongoing) else step
        return max((saved for saved in self._checkpointer.steps_saved if saved < before), default=None)

    def _describe_divergence(self, lasting: bool) -> str:
        spike = self._divergence.last_divergence
        assert spike
        rise = (
            f"The loss diverged at step {spike.first_step}, from about {spike.normal_loss:.3g} to {spike.peak_loss:.3g}"
        )
        if not lasting:
            return f"{rise}, and recovered after step {spike.last_step}."
        last_good = _name_checkpoint(self._last_good_step(len(self.history)))
        return f"{rise}, and was still high at step {spike.last_step}. {last_good}"

    def _step(self, step: int, throughput: Throughput) -> Metrics:
        for learner in self.task.learners:
            learner.lr = learner.peak_lr * self.task.schedule.at(step)
        # For layers that are random in training, such as some routers.
        torch.manual_seed(seed_of((self._seed, "step", step, self._pg.rank)))
        with self._profiler.at(step), StepTimer(self._pg.device) as timer:
            metrics = _on_host(self.task.step(step), self._pg.device)
        for learner in self.task.learners:
            learner.check_finite()
        rates = throughput.update(metrics)
        rates |= gpu_metrics(self._pg, self.task.flops_per_token * rates["tokens_per_second"])
        return {"step": step, **metrics, "lr": self.task.learners[0].lr, **rates, **timer.metrics()}

    def _validate(self) -> Metrics:
        with activity.phase("evaluating"):
            return {f"held_out_{name}": value for name, value in self.task.validate().items()}

    def _done(self) -> bool:
        steps = len(self.history)
        return steps >= self.task.schedule.steps or (steps > 0 and self.task.early_stop(self.history[-1]) is not None)

    def _should_save_or_stop(self, step: int, timer: CheckpointTimer) -> list[bool]:
        """Clocks and files differ between ranks, so rank 0 decides for all."""
        # While the store is down, train on instead of waiting for the last checkpoint to be committed.
        postponed = self._progress.store_is_down and self._checkpointer.background.busy
        flags = (
            [timer.due(step) and not postponed, self._progress.stop_requested()] if self._pg.is_main else [False, False]
        )
        return self._control_pg.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def _finish(self) -> Snapshot:
        task, history = self.task, self.history
        if self._pg.is_main and len(history) < task.schedule.steps:
            reason = task.early_stop(history[-1])
            self._progress.notify(f"Ended after step {len(history)} of {task.schedule.steps}: {reason}")
        # Evaluations are left out: the artifact is evaluated again from its files.
        metrics = {key: value for key, value in history[-1].items() if key.partition(".")[0] not in EVALUATIONS}
        if self._stage.best:
            best_steps = self._evaluator.best_steps(history)
            metrics[BEST_STEP] = self._checkpointer.load_best(task.learners[0], best_steps, len(history))
            metrics |= self._validate() if self._validated else {}
        elif self._validated and self._pg.is_main and (warning := _overfitting(history)):
            self._progress.notify(warning)
        summary = task.finish()
        if self._pg.is_main:
            self._warn(task.warnings(history))
        details = dict(summary.details)
        if self._divergence.last_divergence:
            lasting = self._divergence.is_lasting(at_end=True)
            details[DIVERGENCE] = {"lasting": lasting, "message": self._describe_divergence(lasting)}
        return self._checkpointer.save_artifact(task, history, Summary(metrics | summary.metrics, details))

    def _report_start(self) -> None:
        resumed = len(self.history) or None
        self._progress.report(
            step=len(self.history), steps=self.task.schedule.steps, resumed_from=resumed, checkpoint_step=resumed
        )
        self._loggers.begin(self.history)
        learner = self.task.learners[0]
        if learner.engine.setup.out_of_memory_at:
            tokens = learner.micro_batches.max_tokens
            self._progress.notify(f"Ran out of memory, and went on with micro-batches of up to {tokens:,} tokens.")
        if self.task.data_stats:
            self._progress.notify(str(self.task.data_stats))
        if self._config.adapter and has_fused_experts(self.task.learners[0].engine.model.hf_model):
            self._progress.notify("LoRA does not adapt this model's experts. They stay frozen unless `lora` is unset.")

    def _log(self, step: int, flush: bool) -> None:
        self._loggers.log(self.history[-1])
        if self.task.rollouts:
            self._loggers.log_rollouts(self.task.rollouts, self.task.schedule.steps)
        warnings = self.task.warnings(self.history)
        if (spike := self._divergence.last_divergence) and spike is self._divergence.ongoing:
            warnings[f"divergence {spike.first_step}"] = (
                f"Warning: the loss is diverging. It has been high since step {spike.first_step}, "
                f"and is {self.history[-1]['loss']:.3g} at step {step}."
            )
        self._warn(warnings)
        if flush or time.monotonic() - self._last_report > self._progress.run.poll_seconds:
            self._progress.report(step=step, metrics=self.history[-1])
            self._last_report = time.monotonic()

    def _warn(self, warnings: Mapping[str, str]) -> None:
        for kind, warning in warnings.items():
            if kind not in self._warned:
                self._warned.add(kind)
                self._progress.notify(warning)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model while it trains, and finds its best checkpoint."""

    stage: StageSpec
    evaluations: Sequence[PinnedEvaluation]

    def interval(self, steps: int) -> int:
        return self.stage.every or math.ceil(steps / _DEFAULT_EVALUATIONS)

    def due(self, step: int, steps: int, last: bool) -> bool:
        if self.stage.best:
            return last or step % self.interval(steps) == 0
        return self.stage.every is not None and step % self.stage.every == 0

    def evaluate(self, engine: Engine, history: Sequence[Metrics]) -> Metrics:
        """Evaluate the current weights, and return the last step's metrics with the results and the best step."""
        metrics = dict(history[-1])
        periodic = [pinned for pinned in self.evaluations if pinned.evaluation.task.periodic]
        if periodic:  # Under ZeRO 3, they need a whole copy of the model.
            metrics |= self._measure(engine, periodic)
        if self.stage.best:
            metrics[BEST_STEP] = best_steps(self.stage.best, [*_evaluated(history[:-1]), metrics])[0]
        return metrics

    def _measure(self, engine: Engine, evaluations: Sequence[PinnedEvaluation]) -> Metrics:
        """An evaluation shrinks its own batches. If it still runs out of memory, training's are not the cause."""
        metrics: Metrics = {}
        try:
            model = EvalModel(engine.spec, engine.pg, engine.setup.dtype, live=engine.unsharded())
            for pinned in evaluations:
                metrics |= evaluate(pinned, model).metrics
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise BatonError(
                f"{self.stage.name} has no memory left for the models that its evaluations load. Unset "
                "`evaluate.every` and `best`, or make room with `resources.offload_optimizer: true` or more workers."
            ) from None
        return metrics

    def best_steps(self, history: Sequence[Metrics]) -> list[int]:
        assert self.stage.best
        return best_steps(self.stage.best, _evaluated(history))


def _on_host(metrics: StepMetrics, device: torch.device) -> Metrics:
    tensors = {key: value.to(device).double() for key, value in metrics.items() if isinstance(value, Tensor)}
    values = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True)) if tensors else {}
    return {key: values.get(key, value) for key, value in metrics.items()}


def _overfitting(history: Sequence[Metrics]) -> str | None:
    losses = {metrics["step"]: metrics["held_out_loss"] for metrics in history if "held_out_loss" in metrics}
    best, last = min(losses, key=losses.__getitem__), max(losses)
    if losses[last] <= _OVERFITTING * losses[best]:
        return None
    return (
        f"Warning: the model has overfitted. Its held-out loss rose from {losses[best]:.3g} at step {best} to "
        f"{losses[last]:.3g}. Train for fewer steps, or set `best: held_out_loss`."
    )


def _name_checkpoint(step: int | None) -> str:
    return f"The last good checkpoint is at step {step}." if step else "There is no good checkpoint from before that."


def _evaluated(history: Sequence[Metrics]) -> list[Metrics]:
    return [metrics for metrics in history if BEST_STEP in metrics]
