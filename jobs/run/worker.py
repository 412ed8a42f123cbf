"""What each worker does for each stage: skip or run it, evaluate the artifact, and check its gates."""

import time
from contextlib import closing

import torch

from jobs.run.job import Job
from jobs.run.stage_evaluation import evaluate_artifact, evaluate_baselines, free_memory
from jobs.run.watchdog import watching
from pipeline.config.recipe import StageSpec
from pipeline.core import fallbacks
from pipeline.core.devices import is_out_of_memory, set_determinism
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, BatonError, explain_os_errors
from pipeline.core.secrets import remember
from pipeline.evaluation.results import pin_evaluations
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Snapshot, raise_if_damaged
from pipeline.training.checkpoint_store import verify_checksums
from pipeline.training.context import StageRun
from pipeline.training.ladder import LayoutTooLarge
from pipeline.training.loggers import MetricLoggers
from pipeline.training.rollout_workers import RolloutWorkers
from pipeline.training.workers import Workers
from stages import kind_of


def run_stage(job: Job, stage: StageSpec, pg: ProcessGroup, rollout_workers: RolloutWorkers | None = None) -> None:
    """A lone worker that runs out of memory tries again by itself, with the next layout."""
    remember(job.recipe.document)
    threads = torch.get_num_threads()
    while True:
        free_memory(pg.device)
        try:
            with explain_os_errors():
                return _attempt(job, stage, pg, rollout_workers)
        except LayoutTooLarge as error:
            if pg.size > 1:  # The other ranks are waiting in a collective, so the driver must restart them all.
                raise
            job = job.after_out_of_memory(stage, error)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise BatonError(f"{stage.name} ran out of memory. {OUT_OF_MEMORY_ADVICE}") from None
            if "use_deterministic_algorithms" in str(error):
                raise BatonError(
                    f"{stage.name} needs an operation that torch cannot make deterministic: "
                    f"{str(error).split()[0]}. Set `resources.deterministic: false`."
                ) from None
            raise
        finally:
            torch.set_num_threads(threads)  # A resumed stage takes its checkpoint's number.


def _attempt(job: Job, stage: StageSpec, pg: ProcessGroup, rollout_workers: RolloutWorkers | None) -> None:
    stage_run = pg.broadcast(lambda: job.start_stage(stage))
    notify = stage_run.progress.notify if pg.is_main else print
    with closing(stage_run.progress), fallbacks.reported_to(notify):
        while pg.broadcast(lambda: job.must_wait(stage_run)):
            time.sleep(job.run.poll_seconds)
        set_determinism(stage.resources.deterministic)
        watchdog = watching(job.run, stage.resources.timeout, pg.rank, stage_run.progress if pg.is_main else None)
        with watchdog, closing(MetricLoggers(stage_run, stage.logging)) as loggers:
            artifact = pg.broadcast(stage_run.work.open)
            if not artifact:
                artifact = _make_artifact(stage_run, Workers(pg, loggers, rollout_workers))
            # Pinned again, since their data may have changed during training.
            evaluations = pg.broadcast(lambda: pin_evaluations(stage, stage_run.store, stage_run.sources))
            metrics = evaluate_artifact(stage_run, evaluations, artifact, pg)
            if metrics:
                loggers.log(metrics | {"step": artifact.manifest.step or 0})
            evaluate_baselines(stage_run, evaluations, artifact, pg)

        def finish() -> None:
            with closing(stage_run.progress):  # Before any other rank can fail on a gate, and have Ray end this one.
                job.finish_stage(stage, artifact, evaluations, stage_run.progress)

        pg.broadcast(finish)


def _make_artifact(stage_run: StageRun, workers: Workers) -> Snapshot:
    for source in stage_run.inputs.values():
        if isinstance(source, Stored):
            raise_if_damaged(source.name, verify_checksums(source.snapshot, workers.pg))
    return kind_of(stage_run.stage).run(stage_run, workers)
