"""Ray's driver, in a process of its own.

That keeps Ray's signal handlers, its chatter and its habit of putting the working folder on the import path away from
the user's process. The job comes down standard input, whose closing means that the supervisor has died. Standard
output carries back the outcome, which must get through even when the disk is full.
"""

import json
import os
import pickle
import shutil
import sys
import threading
import traceback
from importlib import import_module
from itertools import takewhile
from pathlib import Path

from pipeline.errors import BatonError, explained
from pipeline.recipe.stage import TrainingSettings
from pipeline.runner import cluster
from pipeline.runner.job import Job
from pipeline.runner.placement import place
from pipeline.runner.processes import end_session
from pipeline.runner.tasks import RayPool, carry_out_tasks


def drive(job: Job, address: str | None, scratch: Path) -> None:
    training = [stage for stage in job.unfinished() if isinstance(stage.settings, TrainingSettings)]
    wanted = [stage.resources.workers or 1 for stage in training if stage.resources.on_deepspeed]
    cluster.connect(address, scratch, max(wanted, default=1))
    nodes = cluster.nodes()
    if training:  # It takes seconds, which can pass while tasks tokenize.
        threading.Thread(target=import_module, args=("pipeline.runner.ray_train",), daemon=True).start()
    placements = {stage.name: place(stage.resources, nodes) for stage in training}
    for stage in training:
        if (stage.resources.workers or 1) > placements[stage.name].workers:
            job.run.notify(stage.name, "Training on one worker, as the plain torch engine takes no more.")

    while left := job.unfinished():
        if placement := placements.get(left[0].name):
            from pipeline.runner.ray_train import train_on_ray

            alike = takewhile(lambda stage: placements.get(stage.name) == placement, left)
            train_on_ray(job, list(alike), placement)
        else:
            carry_out_tasks(job, left[0], RayPool(sum(node.cpus for node in nodes)))


def _follow_supervisor_out(scratch: Path) -> None:
    os.read(0, 1)
    end_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    outcome = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job, address, scratch = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_follow_supervisor_out, args=(scratch,), daemon=True).start()
    failure = None
    try:
        with explained():
            drive(job, address, scratch)
    except BatonError as error:
        failure = [type(error).__name__, str(error)]
    except Exception as error:
        traceback.print_exc()
        summary = str(error).strip().rpartition("\n")[2]
        failure = [BatonError.__name__, f"{type(error).__name__}: {summary:.500}"]
    print(json.dumps(failure), file=outcome, flush=True)
    # All is committed by now. The supervisor ends Ray faster than its own shutdown would.
    threading.Event().wait()


if __name__ == "__main__":
    main()
