"""The kind of the stages that run frozen models to write rows."""

from pipeline.planning.kind import Kind
from pipeline.store.manifest import Snapshot
from pipeline.training.context import StageRun
from pipeline.training.workers import Workers


class InferenceKind(Kind[Workers]):
    """Its task is an `InferenceTask`."""

    def run(self, stage_run: StageRun, workers: Workers) -> Snapshot:
        from pipeline.data.writer import InferenceTask, RowWriter

        task: InferenceTask = self.load_task()(stage_run.context(workers.pg))
        config = stage_run.stage.config
        return RowWriter(task, config, stage_run.origin, stage_run.work, stage_run.progress, workers.pg).write()
