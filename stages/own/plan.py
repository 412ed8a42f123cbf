"""The kind of every `kind: file.py:Name`, whose result also depends on the user's code."""

from pipeline.config.recipe import StageSpec
from pipeline.core.errors import InputChanged
from pipeline.planning.training import TrainingKind
from pipeline.store import Store
from pipeline.store.code.files import PinnedFiles
from pipeline.store.manifest import Origin, Snapshot
from pipeline.training.context import StageRun
from pipeline.training.workers import Workers


class UserKind(TrainingKind):
    def fingerprint(self, stage: StageSpec, origin: Origin, store: Store) -> Origin:
        code = stage.config.code
        assert code
        settings = origin.settings | {"code": code.digest(PinnedFiles.of(code.project, store.root))}
        return origin.model_copy(update={"kind": f"own:{code.name}", "settings": settings})

    def run(self, stage_run: StageRun, workers: Workers) -> Snapshot:
        """The class was loaded with the recipe, before there was a fingerprint to check the files that it read."""
        code = stage_run.stage.config.code
        assert code
        files = workers.pg.broadcast(lambda: PinnedFiles.of(code.project, stage_run.store.root))
        if code.digest(files) != stage_run.origin.settings["code"]:
            raise InputChanged.of(f"A file that {code.project.file} reads")
        code.loaded.tracer.check_against(files)
        return super().run(stage_run, workers)
