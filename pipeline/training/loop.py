"""The training loop, which every training stage shares. It needs a process group, and knows nothing of Ray."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.config.evaluation_tasks import EVALUATIONS
from pipeline.config.stage import TrainingConfig, held_out_fraction
from pipeline.core import activity
from pipeline.core.devices import is_out_of_memory
from pipeline.core.errors import BatonError, Diverged, Stopped
from pipeline.core.rng import seed_of
from pipeline.core.timing import StepTimer
from pipeline.models.lora import leaves_experts_frozen
from pipeline.store.details import Details, Divergence
from pipeline.store.manifest import BEST_STEP, Metrics, Snapshot, Summary
from pipeline.training.branch import begin_branch
from pipeline.training.checkpoint_store import CheckpointTimer
from pipeline.training.checkpoints import Checkpointer
from pipeline.training.context import StageRun
from pipeline.training.divergence import DivergenceMonitor
from pipeline.training.evaluator import Evaluator
from pipeline.training.history import History
from pipeline.training.ladder import LayoutTooLarge
from pipeline.training.profiler import Profiler
from pipeline.training.state import NotFinite
from pipeline.training.task import SharedSteps, StepMetrics, Task
from pipeline.training.throughput import Throughput, gpu_metrics
from pipeline.training.workers import Workers

# After a failure, how long to wait for a checkpoint that is still being written. A peer may have died, or hang.
_GRACE_SECONDS = 120
# After a request to stop, how long a checkpoint may wait for the task's work in flight.
_IN_FLIGHT_SECONDS = 60

_OVERFITTING = 1.05  # How far the held-out loss may end above its lowest without a warning.


class Trainer:
    """Trains one stage, from its last intact checkpoint to its artifact."""

    def __init__(self, task_class: type[Task], stage_run: StageRun, workers: Workers) -> None:
        pg = workers.pg
        self._stage = stage_run.stage
        self._progress = stage_run.progress
        self._pg = pg
        self._loggers = workers.loggers
        self._evaluator = Evaluator(stage_run.stage, stage_run.evaluations)
        context = stage_run.context(pg)
        self._config: TrainingConfig = context.config
        self._seed = context.seed
        self._control_pg = pg.on_host("control")
        # With `best`, the best step may be one that another run's checkpoint lacks. Work of an earlier revision
        # resumes with settings that its fingerprint does not show.
        can_share = not stage_run.stage.best and stage_run.origin.revision == self._config.revision
        shared = task_class.shared_steps(context) if can_share else SharedSteps()
        self._last_shared_step = shared.steps
        self._checkpointer = Checkpointer(stage_run, pg, shared)
        checkpoint = self._checkpointer.latest()

        self.task = task_class(replace(context, checkpoint=checkpoint, rollout_workers=workers.rollout_workers))
        keep_best = True
        if checkpoint:
            self.task.load_state_dict(checkpoint.manifest.details.task)
            keep_best = begin_branch(stage_run, checkpoint, self.task)
        self.history = History.at(checkpoint, stage_run, pg, keep_best)
        self._divergence = DivergenceMonitor(self.task.chance_loss or 0.0)
        if checkpoint and self.task.chance_loss is not None:
            state = checkpoint.manifest.details.loss_monitor or pg.broadcast(self._replay_losses)
            self._divergence.load_state_dict(state)
        self._has_held_out = held_out_fraction(self._config) > 0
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
            if is_out_of_memory(error):
                learner = self.task.learners[0]
                raise LayoutTooLarge(learner.engine.setup.layout, learner.micro_batches.halved()) from None
            raise
        finally:
            self._profiler.close()
            self.task.close()

    def _run_steps(self) -> None:
        timer = CheckpointTimer(self._config.checkpoint_every)
        throughput = Throughput()
        compiling = self.task.learners[0].engine.setup.compile
        while not self._done():
            step = len(self.history) + 1
            try:
                with activity.phase("compiling" if compiling else "training"):
                    self.history.append(self._step(step, throughput))
                compiling = False
                self._watch_loss(self.history[-1])
                resumable = self.task.can_resume_after(self.history)
                self._evaluate_if_due(step)

                due, stop = self._should_save_or_stop(step, timer)
                is_best = step == self.history[-1].get(BEST_STEP)
                save = due or stop or self._done() or is_best or step == self._last_shared_step
                if self._pg.is_main:
                    self._log(step, flush=save)
                self._checkpointer.background.check()
                if self._config.stop_on_divergence and self._divergence.is_lasting(at_end=self._done()):
                    raise Diverged.of(self._describe_divergence(lasting=True))
                self.task.check(self.history, at_end=self._done())
                if save and resumable:
                    resumable = self._save(step, timer)
            except NotFinite as error:
                raise BatonError(
                    f"At step {step}, {error}: training has diverged. {_name_checkpoint(self._last_good_step(step))} "
                    "Lower `lr`, or look at the data."
                ) from None
            if stop:
                raise Stopped(f"Stopped after step {step}, which {'is saved' if resumable else 'will be taken again'}.")

    def _evaluate_if_due(self, step: int) -> None:
        steps = self.task.schedule.steps
        if self._has_held_out and (self._done() or step % self._evaluator.interval(steps) == 0):
            self.history.amend(self._validate())
        if self._evaluator.due(step, steps, last=self._done()):
            self.history.amend(self._evaluator.evaluate(self.task.learners[0].engine, self.history))

    def _save(self, step: int, timer: CheckpointTimer) -> bool:
        """Return whether the step was fit to be saved. The wait for work in flight counts as the checkpoint's cost."""
        began = time.monotonic()
        self.task.finish_in_flight(partial(self._stop_if_overdue, step, began + _IN_FLIGHT_SECONDS))
        if not self.task.can_resume_after(self.history):
            return False
        details = Details()
        if self.task.chance_loss is not None:
            details.loss_monitor = self._divergence.state_dict()
        if self._divergence.ongoing:
            details.last_good_step = self._last_good_step(step)
        with activity.phase("saving"):
            self._checkpointer.save(self.task, self.history, details, shareable=step == self._last_shared_step)
        timer.saved(time.monotonic() - began)
        return True

    def _stop_if_overdue(self, step: int, deadline: float) -> None:
        if self._control_pg.broadcast(lambda: time.monotonic() > deadline and self._progress.stop_requested()):
            raise Stopped(
                f"Stopped after step {step}, which is not saved, as episodes were still in flight. "
                "The run resumes from its last checkpoint."
            )

    def _watch_loss(self, metrics: Metrics) -> None:
        if self.task.chance_loss is not None:
            self._divergence.update(metrics["loss"])

    def _replay_losses(self) -> dict[str, Any]:
        """The divergence monitor's state, for a checkpoint that has none."""
        for metrics in self.history.since(1):
            self._watch_loss(metrics)
        return self._divergence.state_dict()

    def _last_good_step(self, step: int) -> int | None:
        """The last checkpoint from before the loss rose. A step's loss is that of the weights of the step before."""
        spike = self._divergence.ongoing
        before = spike.first_step - 1 if spike else step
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
        # For what is random in training, such as some routers or a user's loss. A sequence group computes one loss.
        data_rank = self.task.learners[0].engine.mesh.data.rank
        torch.manual_seed(seed_of((self._seed, "step", step, data_rank)))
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
        flags = [False, False]
        if self._pg.is_main:
            # While the store is down, train on instead of waiting for the last checkpoint to be committed.
            postponed = self._progress.store_is_down and self._checkpointer.background.busy
            flags = [timer.due(step) and not postponed, self._progress.stop_requested()]
        return self._control_pg.all_reduce(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def _finish(self) -> Snapshot:
        task = self.task
        history = self.history
        self._checkpointer.background.wait()
        if self._pg.is_main and len(history) < task.schedule.steps:
            reason = task.early_stop(history[-1])
            self._progress.notify(f"Ended after step {len(history)} of {task.schedule.steps}: {reason}")
        # Evaluations are left out: the artifact is evaluated again from its files.
        metrics = {key: value for key, value in history[-1].items() if key.partition(".")[0] not in EVALUATIONS}
        if self._stage.best:
            best_steps = self._pg.broadcast(lambda: self._evaluator.best_steps(history))
            metrics[BEST_STEP] = self._checkpointer.load_best(task.learners[0], best_steps, len(history))
            if self._has_held_out:
                metrics |= self._validate()
        elif self._has_held_out and self._pg.is_main:
            self._warn(_overfitting_warnings(history.since(1)))
        summary = task.finish()
        if self._pg.is_main:
            self._warn(task.warnings(history))
        details = summary.details.model_copy()
        if self._divergence.last_divergence:
            lasting = self._divergence.is_lasting(at_end=True)
            details.divergence = Divergence(lasting=lasting, message=self._describe_divergence(lasting))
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
            layout = f"{learner.engine.setup.layout}, with micro-batches of up to {tokens:,} tokens"
            self._progress.notify(f"Ran out of memory, and went on under {layout}.")
        if self.task.data_stats:
            self._progress.notify(str(self.task.data_stats))
        if self._config.adapter and leaves_experts_frozen(self.task.learners[0].engine.model.hf_model):
            self._progress.notify("LoRA does not adapt this model's experts. They stay frozen.")
        for notice in self.task.notices:
            self._progress.notify(notice)

    def _log(self, step: int, flush: bool) -> None:
        self._loggers.log(self.history[-1])
        if self.task.rollouts:
            self._loggers.log_rollouts(self.task.rollouts, self.task.schedule.steps)
        warnings = self.task.warnings(self.history)
        spike = self._divergence.last_divergence
        if spike and spike is self._divergence.ongoing:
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


def _on_host(metrics: StepMetrics, device: torch.device) -> Metrics:
    """Read all the tensors in one transfer."""
    tensors = {key: value.to(device).double() for key, value in metrics.items() if isinstance(value, Tensor)}
    values = dict(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True)) if tensors else {}
    return {key: values.get(key, value) for key, value in metrics.items()}


def _overfitting_warnings(history: Iterable[Metrics]) -> dict[str, str]:
    losses = {metrics["step"]: metrics["held_out_loss"] for metrics in history if "held_out_loss" in metrics}
    if not losses:
        return {}
    best = min(losses, key=losses.__getitem__)
    last = max(losses)
    if losses[last] <= _OVERFITTING * losses[best]:
        return {}
    warning = (
        f"Warning: the model has overfitted. Its held-out loss rose from {losses[best]:.3g} at step {best} to "
        f"{losses[last]:.3g}. Train for fewer steps, or set `best: held_out_loss`."
    )
    return {"overfitting": warning}


def _name_checkpoint(step: int | None) -> str:
    return f"The last good checkpoint is at step {step}." if step else "There is no good checkpoint from before that."
