"""Running stages on workers, and starting new workers when some are lost."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise, takewhile

from jobs.run.elasticity import scaling_up, wait_for_placement
from jobs.run.job import Job
from jobs.run.launcher import Launcher, Role, Service, StartTimeout, WorkersFailed, describe_failure, has_died
from jobs.run.placement import InsufficientCapacity, Node, Placement, choose_placement
from jobs.run.ranks import Rank, join_process_group, lift_collective_timeouts, long_lived_imports, prepare_process
from jobs.run.rollout_workers import rollout_service
from jobs.run.watchdog import clear_stalls, describe_stalls, read_stalls
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import OUT_OF_MEMORY_ADVICE, BatonError, Stopped
from pipeline.training.ladder import LayoutTooLarge
from stages import kind_of

_ROLLOUT_WORKERS = "rollout_workers"


def run_with_restarts(job: Job, later: Sequence[Job], launcher: Launcher) -> None:
    """Run the job's next stages, for as long as they run on workers.

    Workers that finish the job go on to those of the `later` jobs that need the same, which saves their start-up.
    """
    failures = 0  # Since the last checkpoint.
    last_saved = None
    while True:
        remaining = list(takewhile(lambda stage: kind_of(stage).on_workers, job.unfinished()))
        if not remaining:
            return
        if job.run.stop_requested():
            raise Stopped("Stopped.")
        try:
            _launch(remaining[0], [job, *later], launcher)
        except StartTimeout:
            job.run.notify(remaining[0].name, "Waiting for the workers' resources to be free.")
        except WorkersFailed as failure:
            stage = next(iter(job.unfinished()), remaining[-1])
            too_large = [cause for cause in failure.causes if isinstance(cause, LayoutTooLarge)]
            if too_large:
                job = job.after_out_of_memory(stage, too_large[0])
                continue
            explained = [cause for cause in failure.causes if isinstance(cause, BatonError)]
            if explained:  # It would come again.
                raise explained[0] from None
            for cause in failure.causes:
                traceback.print_exception(cause)
            if later and not job.unfinished():  # A later job failed. It will get restarts of its own.
                return
            saved = (stage.name, job.run.stage(stage.name).checkpoint_step)
            failures = failures + 1 if saved == last_saved else 1
            last_saved = saved
            _announce_or_give_up(job, stage, failure.causes, failures)
            clear_stalls(job.run)


def _launch(stage: StageSpec, jobs: Sequence[Job], launcher: Launcher) -> None:
    """Start workers for the first job's next stage, and wait until they end."""
    placement = wait_for_placement(jobs[0], stage, launcher)
    stages = _sharing_workers(jobs, placement, launcher.nodes())
    roles: dict[str, Role | Service] = {"trainers": Role(placement, partial(_trainer_main, stages, placement))}
    if placement.rollout_workers:
        roles[_ROLLOUT_WORKERS] = rollout_service(jobs[0], stage, placement.rollout)
    with scaling_up(jobs[0].run, stage, placement, launcher):
        launcher.launch(roles)


def _sharing_workers(jobs: Sequence[Job], placement: Placement, nodes: Sequence[Node]) -> list[tuple[Job, StageSpec]]:
    """The first job's next stage, and those after it that can use its workers."""
    queue = [(job, stage) for job in jobs for stage in job.unfinished()]
    sharing = queue[:1]
    if placement.rollout_workers:  # They report to one stage of one run.
        return sharing
    with suppress(InsufficientCapacity):
        for (_, before), (job, stage) in pairwise(queue):
            if not (kind_of(stage).on_workers and kind_of(stage).shares_workers and kind_of(before).shares_workers):
                break
            if choose_placement(stage.resources, nodes) != placement:
                break
            if placement.missing and job is not jobs[0]:  # Only the first job's run is watched for more capacity.
                break
            sharing.append((job, stage))
    return sharing


def _announce_or_give_up(job: Job, stage: StageSpec, causes: Sequence[BaseException], failures: int) -> None:
    stalls = read_stalls(job.run)
    what = describe_failure("A worker", causes, has_stalled=bool(stalls))
    hint = ""
    if stalls:
        hint = f"\n{describe_stalls(stalls)}"
    elif has_died(causes):
        hint = f" If the system killed it for memory: {OUT_OF_MEMORY_ADVICE}"

    if any(stall.in_user_code for stall in stalls):  # It would hang there again.
        raise BatonError(f"{stage.name} made no progress for {stage.resources.timeout} (`resources.timeout`).{hint}")
    limit = stage.resources.max_restarts
    if failures > limit:
        raise BatonError(f"{what} in {stage.name}, and `resources.max_restarts` ({limit}) is used up.{hint}")
    step = job.run.stage(stage.name).checkpoint_step
    since = f"step {step}" if step else "the start"
    job.run.notify(stage.name, f"{what}. Starting new workers from {since} (restart {failures} of {limit}).")


def _trainer_main(stages: Sequence[tuple[Job, StageSpec]], placement: Placement, rank: Rank) -> None:
    """What each trainer runs."""
    with long_lived_imports():
        prepare_process(placement.shares_cores)
        pg = join_process_group(rank, placement.timeout)
        lift_collective_timeouts()
        from jobs.run.worker import run_stage

    with suppress(Stopped):  # Every rank stops at the same step, which is no failure.
        for job, stage in stages:
            run_stage(job, stage, pg, rank.services.get(_ROLLOUT_WORKERS))
