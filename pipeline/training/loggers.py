"""Where each step's metrics go as they are made: the run's journal, TensorBoard, and by choice Weights & Biases."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from pipeline.config.recipe import Logging
from pipeline.core.paths import AnyPath, local_staging, publish, remove
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageRun

_MIRROR_SECONDS, _MIRROR_SHARE = 30, 0.005
_FLUSH_SECONDS = 5


class MetricLogger(Protocol):
    def log(self, step: int, metrics: Metrics) -> None: ...
    def close(self) -> None: ...


class _Mirror:
    """An object cannot be added to, so a remote store is given the whole file, as seldom as keeps that cheap."""

    def __init__(self, place: AnyPath) -> None:
        self._place, self.path, self._due = place, local_staging(place), time.monotonic() + _MIRROR_SECONDS

    def now_and_then(self) -> None:
        if (began := time.monotonic()) >= self._due:
            publish(self._place)
            self._due = began + max(_MIRROR_SECONDS, (time.monotonic() - began) / _MIRROR_SHARE)

    def close(self) -> None:
        publish(self._place)
        if self.path != self._place:
            remove(self.path)


class JsonlLogger:
    """For the report on a run in progress."""

    def __init__(self, stage_run: StageRun) -> None:
        self._mirror = _Mirror(stage_run.progress.run.metrics_log(stage_run.stage.name))
        self._mirror.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._mirror.path.open("w", buffering=1)

    def log(self, step: int, metrics: Metrics) -> None:
        self._file.write(json.dumps({"step": step, **metrics}) + "\n")
        self._mirror.now_and_then()

    def close(self) -> None:
        self._file.close()
        self._mirror.close()


class TensorBoardLogger:
    def __init__(self, stage_run: StageRun) -> None:
        # Not SummaryWriter, whose queue blocks for ever once its thread has met a full disk.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        run, self._event = stage_run.progress.run, Event
        series = stage_run.store.root / "tensorboard" / run.name / stage_run.stage.name
        remove(place := series / stage_run.work.fingerprint[:8])  # It may have steps that were lost with a worker.
        self._mirror = _Mirror(place)
        (folder := self._mirror.path).mkdir(parents=True, exist_ok=True)
        self._writer, self._flushed = EventsWriter(str(folder / "events")), 0.0
        self._writer.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))

    def log(self, step: int, metrics: Metrics) -> None:
        values = [{"tag": name.replace(".", "/", 1), "simple_value": value} for name, value in metrics.items()]
        self._writer.write_event(self._event(wall_time=time.time(), step=step, summary={"value": values}))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:  # It waits for the disk.
            self._writer.flush()
            self._flushed = time.monotonic()
        self._mirror.now_and_then()

    def close(self) -> None:
        self._writer.close()
        self._mirror.close()


class WandbLogger:
    def __init__(self, stage_run: StageRun, project: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        entity, _, project = project.rpartition("/")
        stage, run = stage_run.stage, stage_run.progress.run
        run.logs.mkdir(parents=True, exist_ok=True)
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            group=run.name,
            job_type=stage_run.origin.kind,
            name=f"{run.name}/{stage.name}",
            id=stage_run.work.fingerprint,
            resume="allow",
            config=stage.config.in_full() | {"seed": stage_run.origin.seed},
            dir=run.logs,
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )
        self._next = self._run.step

    def log(self, step: int, metrics: Metrics) -> None:
        if step >= self._next:  # It keeps what it has, and would warn of each earlier step.
            self._run.log(metrics, step=step, commit=False)

    def close(self) -> None:
        self._run.finish()


class MetricLoggers:
    """On the leader. One that fails is given up with a notice, as training is worth more than its curves."""

    def __init__(self, stage_run: StageRun, wanted: Logging) -> None:
        self._stage_run, self._wanted = stage_run, wanted
        self._open: dict[str, MetricLogger] = {}

    def begin(self, history: Sequence[Metrics]) -> None:
        stage_run, project = self._stage_run, self._wanted.wandb
        self._start("the journal", lambda: JsonlLogger(stage_run))
        if self._wanted.tensorboard:
            self._start("TensorBoard", lambda: TensorBoardLogger(stage_run))
        if project:
            self._start("Weights & Biases", lambda: WandbLogger(stage_run, project))
        for metrics in history:
            self.log(metrics)

    def log(self, metrics: Metrics) -> None:
        for name, logger in list(self._open.items()):
            try:
                logger.log(int(metrics["step"]), {key: value for key, value in metrics.items() if key != "step"})
            except Exception as error:
                self._give_up(name, error)

    def close(self) -> None:
        while self._open:
            with suppress(Exception):
                self._open.popitem()[1].close()

    def _start(self, name: str, start: Callable[[], MetricLogger]) -> None:
        try:
            self._open[name] = start()
        except Exception as error:
            self._give_up(name, error)

    def _give_up(self, name: str, error: Exception) -> None:
        self._open.pop(name, None)
        self._stage_run.progress.notify(f"Metrics do not go to {name}, and training goes on: {error!s:.200}")
