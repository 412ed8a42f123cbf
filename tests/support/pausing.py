"""Pausing a real run at a known step, so that a test can kill it there without training for long."""

import json
import shutil

from pipeline.config.parser import load_recipe
from pipeline.store import Store
from stages import KINDS
from tests.support.command import wait_until
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits
from tests.support.small import run_stages

STEPS, STEPS_BEFORE_PAUSE = 12, 3

# A user's own stage. Each rank has one row of a batch, or both if it is alone, and counts the steps that it has begun.
_STAGE = f"""
import os
import time
from itertools import count
from pathlib import Path

from baton import Stage

calls = count()


class Paused(Stage):
    def conversations(self, row):
        return [row.messages]

    def loss(self, row, logprobs, reference):
        hold = Path(HOLD)
        if next(calls) * int(os.environ.get("WORLD_SIZE", 1)) == 2 * {STEPS_BEFORE_PAUSE} and hold.exists():
            (mine := hold / str(os.getpid())).touch()
            while mine.exists():
                time.sleep(0.05)
        return -logprobs[0].mean()
"""


class Pause:
    """A recipe of one stage, `paused`. Each new worker trains a few steps, and then waits to be released."""

    def __init__(self, folder, data, model):
        self._hold = folder / "hold"
        (folder / "paused.py").write_text(_STAGE.replace("HOLD", repr(str(self._hold))))
        self.stage = {
            "kind": f"{folder / 'paused.py'}:Paused",
            "from": str(model),
            "data": str(data / "sft.jsonl"),
            "steps": STEPS,
            "batch_size": 2,
            "checkpoint_every": 2,
        }
        self.recipe = folder / "small.yaml"
        resources = {"precision": "fp32", "device": "cpu", "cpus_per_worker": 1}
        self.recipe.write_text(json.dumps({"resources": resources, "stages": {"paused": self.stage}}))

    def enable(self):
        self._hold.mkdir(exist_ok=True)

    def wait(self, workers, process=None):
        """The process ids of so many workers, once all have paused."""
        wait_until(lambda: len(list(self._hold.iterdir())) == workers, process)
        return sorted(int(path.name) for path in self._hold.iterdir())

    def release(self):
        """Let the paused workers go on. Later ones pause again."""
        for path in self._hold.iterdir():
            path.unlink()

    def disable(self):
        """Let the paused workers go on, and pause no more."""
        shutil.rmtree(self._hold, ignore_errors=True)

    def assert_same_as_unbroken(self, store, workers, overrides):
        self.disable()
        unbroken = Store(store.root.with_name("unbroken"))
        on_ranks(workers, run_stages, load_recipe(self.recipe, KINDS, overrides), unbroken)
        assert_same_bits(store, unbroken, ["paused"])
