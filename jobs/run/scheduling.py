"""The order in which a driver runs its jobs' stages: one job's in turn, and several jobs side by side."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from jobs.run.job import Job
from jobs.run.launcher import Launcher
from jobs.run.placement import groups_that_fit
from jobs.run.restarts import run_with_restarts
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError, Stopped, explain_os_errors
from pipeline.store.inputs import Stored
from pipeline.store.manifest import raise_if_damaged
from pipeline.training.context import TaskPool
from stages import kind_of


def run_unfinished(jobs: Sequence[Job], launcher: Launcher) -> None:
    """Run each job's unfinished stages in order. Several jobs run side by side, as far as the cluster has room."""
    on_workers = [(job, stage) for job in jobs for stage in job.unfinished() if kind_of(stage).on_workers]
    for job, stage in on_workers:
        if stage.resources.workers not in (None, 1) and not stage.resources.on_deepspeed:
            job.run.notify(stage.name, "Training on one worker, as the plain torch engine takes no more.")
    if len(jobs) == 1:
        while jobs[0].unfinished():
            _advance(jobs, launcher)
        return

    # The stages that run as tasks come first, since they need the CPUs that workers would hold.
    _run_in_turn(jobs, launcher, lambda stage: not kind_of(stage).on_workers)
    lanes = min(len(jobs), groups_that_fit([stage.resources for _, stage in on_workers], launcher.nodes()))
    with ThreadPoolExecutor(lanes) as threads:
        running = [threads.submit(_run_in_turn, jobs[lane::lanes], launcher, lambda _: True) for lane in range(lanes)]
        for future in running:
            future.result()


def _run_in_turn(jobs: Sequence[Job], launcher: Launcher, wanted: Callable[[StageSpec], bool]) -> None:
    """Advance the jobs for as long as their next stage is `wanted`. One that fails is recorded, and the rest go on."""

    def is_pending(job: Job) -> bool:
        remaining = job.unfinished()
        return bool(remaining) and wanted(remaining[0]) and not job.run.failure()

    while True:
        queue = list(filter(is_pending, jobs))
        if not queue:
            return
        try:
            with explain_os_errors():
                _advance(queue, launcher)
        except Stopped:
            raise
        except BatonError as error:
            # The workers may have gone on from the first job to later ones.
            failed = next((job for job in queue if job.unfinished()), queue[0])
            failed.run.write_driver_record(error=error)


def _advance(jobs: Sequence[Job], launcher: Launcher) -> None:
    """Run the first job's next stages, on workers or as tasks. Its workers may go on to the other jobs."""
    job, *later = jobs
    remaining = job.unfinished()
    if kind_of(remaining[0]).on_workers:
        launcher.check_capacity(remaining)
        run_with_restarts(job, later, launcher)
    else:
        run_task_stage(job, remaining[0], launcher.task_pool(job))


def run_task_stage(job: Job, stage: StageSpec, pool: TaskPool) -> None:
    """Run a stage that needs no worker group, such as tokenizing, as parallel tasks."""
    stage_run = job.start_stage(stage)
    with closing(stage_run.progress):
        while job.must_wait(stage_run):
            time.sleep(job.run.poll_seconds)
        artifact = stage_run.work.open()
        if not artifact:
            for source in stage_run.inputs.values():
                if isinstance(source, Stored):
                    raise_if_damaged(source.name, source.snapshot.faults(checksums=not source.snapshot.remote))
            artifact = kind_of(stage).run(stage_run, pool)
        job.finish_stage(stage, artifact, stage_run.evaluations, stage_run.progress)
