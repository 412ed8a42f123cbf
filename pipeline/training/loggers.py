"""Metric loggers for a running stage: the run's JSONL log, TensorBoard and, optionally, Weights & Biases."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from pipeline.config.recipe import Logging
from pipeline.core.background import BackgroundThread
from pipeline.core.errors import BatonError
from pipeline.io.paths import AnyPath, local_staging, publish, remove
from pipeline.store import rollouts
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageRun

_UPLOAD_SECONDS = 30  # The least time between two uploads.
_MAX_UPLOAD_OVERHEAD = 0.005  # The fraction of the wall time that uploads may take.
_MAX_UPLOAD_SECONDS = 900  # Or else one upload that met an outage would put off the next for hours.
_FLUSH_SECONDS = 5


class MetricLogger(Protocol):
    def log(self, step: int, metrics: Metrics) -> None: ...
    def close(self) -> None: ...


class _Mirror:
    """A local copy of a log that is uploaded in full from time to time, since object storage cannot append."""

    def __init__(self, destination: AnyPath) -> None:
        self._destination = destination
        self.path = local_staging(destination)
        self._next_upload = time.monotonic() + _UPLOAD_SECONDS
        self._uploads = BackgroundThread()  # The store may be slow, or down.

    def upload_if_due(self) -> None:
        if not self._uploads.busy and time.monotonic() >= self._next_upload:
            self._uploads.start(self._upload)

    def close(self) -> None:
        self._uploads.wait()
        publish(self._destination)
        if self.path != self._destination:
            remove(self.path)

    def _upload(self) -> None:
        began = time.monotonic()
        with suppress(BatonError, OSError):  # The file may grow meanwhile. The next upload makes up for it.
            publish(self._destination)
        seconds = time.monotonic() - began
        interval = max(_UPLOAD_SECONDS, seconds / _MAX_UPLOAD_OVERHEAD)
        self._next_upload = began + min(interval, _MAX_UPLOAD_SECONDS)


class JsonlLogger:
    """Writes one JSON line a step, which `baton report` reads while the run is in progress."""

    def __init__(self, stage_run: StageRun) -> None:
        self._mirror = _Mirror(stage_run.progress.run.metrics_log(stage_run.stage.name))
        self._mirror.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._mirror.path.open("w", buffering=1)

    def log(self, step: int, metrics: Metrics) -> None:
        self._file.write(json.dumps({"step": step, **metrics}) + "\n")
        self._mirror.upload_if_due()

    def close(self) -> None:
        self._file.close()
        self._mirror.close()


class TensorBoardLogger:
    def __init__(self, stage_run: StageRun) -> None:
        # SummaryWriter is avoided: its queue blocks for ever once its thread has hit a full disk.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._event = Event
        series = stage_run.store.root / "tensorboard" / stage_run.progress.run.name / stage_run.stage.name
        destination = series / stage_run.work.fingerprint[:8]
        remove(destination)  # Old event files may hold steps that were lost when a worker died.
        self._mirror = _Mirror(destination)
        self._mirror.path.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(self._mirror.path / "events"))
        self._last_flush = 0.0
        self._writer.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))

    def log(self, step: int, metrics: Metrics) -> None:
        values = [{"tag": name.replace(".", "/", 1), "simple_value": value} for name, value in metrics.items()]
        self._writer.write_event(self._event(wall_time=time.time(), step=step, summary={"value": values}))
        if time.monotonic() - self._last_flush > _FLUSH_SECONDS:  # Flushing blocks on the disk.
            self._writer.flush()
            self._last_flush = time.monotonic()
        self._mirror.upload_if_due()

    def close(self) -> None:
        self._writer.close()
        self._mirror.close()


class WandbLogger:
    def __init__(self, stage_run: StageRun, project: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        entity, _, project = project.rpartition("/")
        stage = stage_run.stage
        run = stage_run.progress.run
        run.logs.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            group=run.name,
            job_type=stage_run.origin.kind,
            name=f"{run.name}/{stage.name}",
            id=stage_run.work.fingerprint,
            resume="allow",
            config=stage.config.resolved_settings() | {"seed": stage_run.origin.seed},
            dir=run.logs,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
        self._next_step = self._run.step

    def log(self, step: int, metrics: Metrics) -> None:
        if step >= self._next_step:  # W&B keeps the steps it has, and would warn about each one logged again.
            self._run.log(metrics, step=step, commit=False)

    def close(self) -> None:
        self._run.finish()


class MetricLoggers:
    """A stage's loggers, opened on rank 0. One that fails is disabled with a notice, and training continues."""

    def __init__(self, stage_run: StageRun, config: Logging) -> None:
        self._stage_run = stage_run
        self._config = config
        self._loggers: dict[str, MetricLogger] = {}
        self._rollout_writer = BackgroundThread()

    def begin(self, history: Sequence[Metrics]) -> None:
        """Open the loggers, and replay the history of a resumed stage into them."""
        stage_run = self._stage_run
        project = self._config.wandb
        self._start("the JSONL log", lambda: JsonlLogger(stage_run))
        if self._config.tensorboard:
            self._start("TensorBoard", lambda: TensorBoardLogger(stage_run))
        if project:
            self._start("Weights & Biases", lambda: WandbLogger(stage_run, project))
        for metrics in history:
            self.log(metrics)

    def log(self, metrics: Metrics) -> None:
        for name, logger in list(self._loggers.items()):
            try:
                logger.log(int(metrics["step"]), {key: value for key, value in metrics.items() if key != "step"})
            except Exception as error:
                self._disable(name, error)

    def log_rollouts(self, kept: Sequence[rollouts.KeptRollout], steps: int) -> None:
        """Keep a step's rollouts in the background. While the store is down, they are skipped."""

        def write() -> None:
            with suppress(BatonError, OSError):
                rollouts.keep(self._stage_run.work, kept, steps)

        if not (self._rollout_writer.busy and self._stage_run.progress.store_is_down):
            self._rollout_writer.start(write)

    def close(self) -> None:
        self._rollout_writer.wait()
        while self._loggers:
            _, logger = self._loggers.popitem()
            with suppress(Exception):
                logger.close()

    def _start(self, name: str, start: Callable[[], MetricLogger]) -> None:
        try:
            self._loggers[name] = start()
        except Exception as error:
            self._disable(name, error)

    def _disable(self, name: str, error: Exception) -> None:
        self._loggers.pop(name, None)
        self._stage_run.progress.notify(f"Metrics do not go to {name}, and training continues: {error!s:.200}")
