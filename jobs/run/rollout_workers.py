"""A stage's rollout workers as a service: what each of them runs, and what the driver does when one is lost."""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jobs.run.job import Job
from jobs.run.launcher import Service, describe_failure
from jobs.run.placement import Placement
from jobs.run.ranks import long_lived_imports, prepare_process, take_device
from jobs.run.watchdog import describe_stalls, pop_stall, watching
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError
from pipeline.core.secrets import remember

_ROLE = "Rollout worker"


def rollout_service(job: Job, stage: StageSpec, placement: Placement) -> Service:
    main = partial(_rollout_main, job, stage, placement)
    return Service(placement, main, on_lost=_Restarts(job, stage).announce_or_give_up)


def _rollout_main(job: Job, stage: StageSpec, placement: Placement, index: int, publish: Callable[[Any], None]) -> None:
    """What each rollout worker runs. The trainers send it the models, the rewards and the settings."""
    remember(job.recipe.document)
    prepare_process(placement.shares_cores)
    with watching(job.run, stage.resources.timeout, index, role=_ROLE):
        with long_lived_imports():
            device = take_device(0 if placement.gpu else None)
            from pipeline.rl.worker import RolloutWorker

        worker = RolloutWorker(device)
        publish(worker)
        worker.serve()


@dataclass
class _Restarts:
    """They are counted for each worker apart, so a lost node costs one try, however many workers it had."""

    job: Job
    stage: StageSpec
    counts: Counter[tuple[int, int | None]] = field(default_factory=Counter)  # By index, and by the last checkpoint.

    def announce_or_give_up(self, index: int, cause: BaseException) -> None:
        if isinstance(cause, BatonError):  # It would come again.
            raise cause from None
        traceback.print_exception(cause)
        run = self.job.run
        stall = pop_stall(run, _ROLE, index)
        where = f"\n{describe_stalls([stall])}" if stall else ""
        what = describe_failure(f"{_ROLE} {index}", [cause], has_stalled=bool(stall))

        name = self.stage.name
        status = run.stage(name)
        self.counts[index, status.checkpoint_step] += 1
        restarts = self.counts[index, status.checkpoint_step]
        limit = self.stage.resources.max_restarts
        if restarts > limit:
            raise BatonError(f"{what} in {name}, and `resources.max_restarts` ({limit}) is used up.{where}")
        when = f"after step {status.step}" if status.step else "at the start"
        notice = f"{what} {when}. Replacing it while the trainers go on (restart {restarts} of {limit})."
        run.notify(name, notice + where)
