"""Loads what the store holds on a run, finished or in progress."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pipeline.core.errors import Damaged, UsageError, suggest
from pipeline.core.paths import AnyPath
from pipeline.store import Store
from pipeline.store.manifest import HISTORY, Metrics, Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.rollouts import KeptRollout, kept_steps, read_step
from pipeline.store.runs import Run, RunHeader, RunStatus, StageStatus
from pipeline.store.work import checkpoint_slot

_ROLLOUTS_SHOWN = 4


@dataclass(frozen=True)
class StageView:
    """One stage of a run, as the report needs it."""

    name: str
    status: StageStatus
    recipe_block: dict[str, Any]
    artifact: Snapshot | None
    checkpoint: Snapshot | None  # The latest checkpoint, if there is no artifact.
    history: list[Metrics]
    rollouts: list[KeptRollout]  # A few of the first kept step, and of the last.

    @property
    def details(self) -> dict[str, Any]:
        return snapshot.manifest.details if (snapshot := self.artifact or self.checkpoint) else {}


@dataclass(frozen=True)
class RunView:
    """A run and its stages, as the report needs them."""

    label: str
    header: RunHeader
    status: RunStatus
    stages: list[StageView]

    def settings(self, stage_names: Collection[str]) -> dict[str, Any]:
        """Return the recipe of these stages, with defaults filled in for those whose settings are stored."""
        stages = {stage.name: stage.details.get("settings", {}) | stage.recipe_block for stage in self.stages}
        stages = {name: block for name, block in stages.items() if name in stage_names}
        return {"seed": 0, **self.header.recipe, "stages": stages}


def find_run(store: Store, text: str | None) -> Run:
    """Resolve NAME, NAME:TAG, NAME/RUN or an artifact to a run.

    An artifact's tag resolves to the run with that tag, and a version to the run that made it.
    """
    name, _, tag = (text or "").partition(":")
    if not (reference := ArtifactRef.parse(text or "")):
        latest = store.latest_run(name or None)
        if not tag or tag == "latest":
            return latest
        tagged = {run.header().tag or "": run for run in reversed(store.runs(name))}
        if tag not in tagged:
            raise UsageError(f"No run of {name} has the tag `{tag}`. {suggest(tag, filter(None, tagged))}")
        return tagged[tag]
    runs = store.runs(reference.name)
    if by_id := [run for run in runs if run.id == reference.stage]:
        return by_id[0]
    fingerprint = store.open(reference)[1].fingerprint
    if not (matching := [run for run in runs if run.stage(reference.stage).fingerprint == fingerprint]):
        raise UsageError(f"The store has no record of a run that made {text}.")
    tagged_runs = (run for run in matching if reference.label and run.header().tag == reference.label)
    makers = (run for run in matching if run.stage(reference.stage).state in ("done", "gated"))
    return next(chain(tagged_runs, makers), matching[-1])


def view_of(store: Store, run: Run, label: str) -> RunView:
    header, status = run.header(), run.status()
    stages = [
        _stage_view(store, run, name, stage, header.recipe["stages"][name]) for name, stage in status.stages.items()
    ]
    return RunView(label, header, status, stages)


def _stage_view(store: Store, run: Run, name: str, status: StageStatus, recipe_block: dict[str, Any]) -> StageView:
    artifact = checkpoint = None
    with suppress(Damaged):
        if status.fingerprint and not (artifact := (work := store.work(status.fingerprint)).open()):
            checkpoint = work.open(checkpoint_slot(max(work.checkpoint_steps(), default=0)))
    metrics_path = artifact.path(HISTORY) if artifact and HISTORY in artifact.manifest.files else run.metrics_log(name)
    return StageView(
        name, status, recipe_block, artifact, checkpoint, _read_history(metrics_path), _rollouts(store, status)
    )


def _rollouts(store: Store, status: StageStatus) -> list[KeptRollout]:
    """Evenly spaced in order of reward, so that they show its range."""
    work, chosen = store.work(status.fingerprint or "none"), []
    steps = kept_steps(work)
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        ranked = sorted(read_step(work, step), key=lambda rollout: -rollout.reward)
        places = {round(place * (len(ranked) - 1) / (_ROLLOUTS_SHOWN - 1)) for place in range(_ROLLOUTS_SHOWN)}
        chosen += [rollout for place, rollout in enumerate(ranked) if place in places]
    return chosen


def _read_history(path: AnyPath) -> list[Metrics]:
    """Read a metrics log up to its first invalid line, since the last line may be partly written."""
    history = []
    with suppress(OSError, ValueError):
        for line in path.read_bytes().splitlines():
            history.append(json.loads(line))
    return history
