"""A sweep in this process, without Ray."""

import uuid
from contextlib import suppress

from jobs.experiments.leaderboard import Leaderboard
from pipeline.core.errors import BatonError
from pipeline.store.runs import SweepPoint
from tests.support.small import run_here


def sweep_here(sweep, store):
    runs, name = [], uuid.uuid4().hex
    for point in sweep.points:
        place = SweepPoint(sweep=name, by=sweep.by, settings=point.settings)
        with suppress(BatonError):
            run_here(point.plan.recipe, store, tag=point.tag, sweep=place)
        runs.append(store.latest_run())
    return Leaderboard.of(runs, store)
