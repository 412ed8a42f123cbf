"""What the store knows of a run, finished or not."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import Damaged, UsageError, suggest
from pipeline.core.paths import AnyPath
from pipeline.store import Store
from pipeline.store.manifest import HISTORY, Metrics, Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.runs import Run, RunHeader, RunStatus, StageStatus
from pipeline.store.work import checkpoint_slot


@dataclass(frozen=True)
class StageView:
    name: str
    status: StageStatus
    written: dict[str, Any]  # Its block of the recipe.
    artifact: Snapshot | None
    checkpoint: Snapshot | None  # The latest, where there is no artifact.
    history: list[Metrics]

    @property
    def details(self) -> dict[str, Any]:
        return snapshot.manifest.details if (snapshot := self.artifact or self.checkpoint) else {}


@dataclass(frozen=True)
class RunView:
    label: str
    header: RunHeader
    status: RunStatus
    stages: list[StageView]

    def settings(self) -> dict[str, Any]:
        """The recipe, with the defaults that were taken where the store has them."""
        stages = {each.name: each.details.get("settings", {}) | each.written for each in self.stages}
        return {"seed": 0, **self.header.recipe, "stages": stages}


def find_run(store: Store, text: str | None) -> Run:
    """NAME, NAME:TAG, NAME/RUN, or an artifact, for the latest run that went no further than it."""
    name, _, tag = (text or "").partition(":")
    if not (reference := ArtifactRef.parse(text or "")):
        latest = store.latest_run(name or None)
        if not tag or tag == "latest":
            return latest
        tagged = {each.header().tag or "": each for each in reversed(store.runs(name))}
        if tag not in tagged:
            raise UsageError(f"No run of {name} has the tag `{tag}`. {suggest(tag, filter(None, tagged))}")
        return tagged[tag]
    runs = store.runs(reference.name)
    if by_id := [run for run in runs if run.id == reference.stage]:
        return by_id[0]
    fingerprint = store.open(reference)[1].fingerprint
    if not (having := [run for run in runs if run.stage(reference.stage).fingerprint == fingerprint]):
        raise UsageError(f"The store has no record of a run that made {text}.")
    return next((run for run in having if run.header().stages[-1] == reference.stage), having[0])


def view_of(store: Store, run: Run, label: str) -> RunView:
    header, status = run.header(), run.status()
    stages = [_stage(store, run, name, each, header.recipe["stages"][name]) for name, each in status.stages.items()]
    return RunView(label, header, status, stages)


def _stage(store: Store, run: Run, name: str, status: StageStatus, written: dict[str, Any]) -> StageView:
    artifact = checkpoint = None
    with suppress(Damaged):
        if status.fingerprint and not (artifact := (work := store.work(status.fingerprint)).open()):
            checkpoint = work.open(checkpoint_slot(max(work.checkpoint_steps(), default=0)))
    steps = artifact.path(HISTORY) if artifact and HISTORY in artifact.manifest.files else run.metrics_log(name)
    return StageView(name, status, written, artifact, checkpoint, _history(steps))


def _history(path: AnyPath) -> list[Metrics]:
    """A journal's last line may be half written."""
    history = []
    with suppress(OSError, ValueError):
        for line in path.read_bytes().splitlines():
            history.append(json.loads(line))
    return history
