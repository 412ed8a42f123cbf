"""Breaking a run off, and comparing it with one that was not."""

import os
import signal
from itertools import count

import pytest

from pipeline.core.errors import Stopped
from pipeline.store.progress import Progress
from tests.support.command import wait_until
from tests.support.small import TRAINING, checksums, history, run_stages


def run_until_step(pg, recipe, store, stage, step, kill=False):
    """After that step's update: die, or ask to stop. The leader asks once before a stage and once in each step."""
    asked = count()

    def stop_requested(progress):
        now = progress.stage == stage and next(asked) + (progress.status.resumed_from or 0) == step
        if now and kill:
            wait_until(lambda: progress.run.stage(stage).checkpoint_step == step - 1)  # It is written meanwhile.
            os.kill(os.getpid(), signal.SIGKILL)
        return now

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "stop_requested", stop_requested)
        with pytest.raises(Stopped):
            run_stages(pg, recipe, store)


def assert_same_bits(store, unbroken, names=TRAINING):
    for name in names:
        assert history(store, name) == history(unbroken, name)
        assert [step["step"] for step in history(store, name)] == list(range(1, len(history(store, name)) + 1))
        assert checksums(store, name) == checksums(unbroken, name)
        last = f"{name}@{len(history(store, name))}"
        assert checksums(store, last) == checksums(unbroken, last)  # The optimizers and the critic too.
