"""A bounded sample of an RL stage's rollouts, kept in its work directory for people to read.

They are in no manifest, so they are no part of the artifact or its digest, and losing some harms nothing.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Self

from pydantic import BaseModel

from pipeline.io.paths import AnyPath, remove
from pipeline.store.records import Record
from pipeline.store.work import WorkDir

MAX_STEPS = 100
_MAX_EPISODES = 64
_MAX_STEP_CHARACTERS = 2**18
_MAX_TEXT_CHARACTERS = 2**14


class KeptRollout(BaseModel):
    """One episode. `reward` is the weighted sum of `rewards`, before any penalty or scaling."""

    step: int
    prompt: str
    completion: str
    reward: float
    rewards: dict[str, float | None]
    advantage: float

    @classmethod
    def of(
        cls, step: int, prompt: str, text: str, reward: float, rewards: Mapping[str, float | None], advantage: float
    ) -> Self:
        return cls(
            step=step,
            prompt=_shortened(prompt),
            completion=_shortened(text),
            reward=reward,
            rewards=dict(rewards),
            advantage=advantage,
        )


class _Step(Record):
    rollouts: list[KeptRollout]


def keep(work: WorkDir, rollouts: Sequence[KeptRollout], steps: int) -> None:
    """Store one step's rollouts. Of the earlier steps, the first and about `MAX_STEPS` evenly spaced ones remain."""
    step = rollouts[0].step
    sizes = [len(rollout.prompt) + len(rollout.completion) for rollout in rollouts[:_MAX_EPISODES]]
    fitting = sum(total <= _MAX_STEP_CHARACTERS for total in accumulate(sizes))
    _Step(rollouts=list(rollouts[:fitting])).replace(_path(work, step))
    interval = math.ceil(steps / MAX_STEPS)
    if interval > 1:
        for earlier in kept_steps(work):
            if 1 < earlier < step and earlier % interval:
                remove(_path(work, earlier))


def kept_steps(work: WorkDir) -> list[int]:
    return sorted(int(path.stem) for path in work.root.glob("rollouts/[0-9]*.json"))


def read_step(work: WorkDir, step: int) -> list[KeptRollout]:
    record = _Step.read_if_intact(_path(work, step))
    return record.rollouts if record else []


def copy_steps(source: WorkDir, destination: WorkDir) -> None:
    for step in kept_steps(source):
        record = _Step.read_if_intact(_path(source, step))
        if record:
            record.create(_path(destination, step))


def _path(work: WorkDir, step: int) -> AnyPath:
    return work.root / "rollouts" / f"{step:09d}.json"


def _shortened(text: str) -> str:
    """Cut out the middle, since a completion's answer is at its end."""
    half = _MAX_TEXT_CHARACTERS // 2
    return text if len(text) <= _MAX_TEXT_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
