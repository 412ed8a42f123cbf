"""Finding and checking the versions that a stage's gates compare it with."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from pipeline.config.gates import Gate
from pipeline.config.inputs import InputSpec
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.core.errors import Damaged, UsageError, suggest
from pipeline.evaluation.baselines import version_key
from pipeline.store import Store
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import Snapshot, raise_if_damaged
from pipeline.store.names import ArtifactRef


def compared_versions(
    stage: StageSpec, recipe: Recipe, store: Store, pinned: Mapping[str, str], own: Snapshot | None
) -> dict[str, Input]:
    """Resolve the versions that the gates name, by `version_key`.

    `pinned` has those of a run that is resumed. `own` is the stage's artifact, if the store has it already.
    """
    earlier = list(recipe.until(stage.name).stages)[:-1]
    versions: dict[str, Input] = {}
    for gate in stage.gates:
        if not gate.version:
            continue
        comparable = _comparable_models(stage, gate)
        if gate.version in earlier:
            comparable.check(gate.version, recipe.stages[gate.version].config.product, f"`{gate.metric}`")
            continue
        key = version_key(stage, gate.version)
        reference = ArtifactRef.parse(pinned.get(key, gate.version))
        if not reference:
            raise UsageError(
                f"`{gate.version}` is not `the start`, an earlier stage, or a version such as "
                f"`{recipe.name}/{stage.name}:v1`. {suggest(gate.version, earlier)}"
            )
        is_of_this_stage = (reference.name, reference.stage, reference.step) == (recipe.name, stage.name, None)
        if is_of_this_stage and reference.label in (None, "latest"):
            version = _previous_version(reference, key, store, own)
        else:
            version = _open(reference, store)
        comparable.check(version.name, version.product(), f"`{gate.metric}`")
        raise_if_damaged(version.name, version.snapshot.faults(checksums=False))
        versions[key] = version
    return versions


def _comparable_models(stage: StageSpec, gate: Gate) -> InputSpec:
    for evaluation in stage.evaluations:
        if gate.metric in evaluation.metrics and evaluation.task.has_baseline:
            return InputSpec(None, evaluation.task.fits)
    raise UsageError(f"`{gate.metric}` cannot be measured on {gate.version}. Use a metric such as `text.bits_per_byte`")


def _open(reference: ArtifactRef, store: Store) -> Stored:
    exact, snapshot = store.open(reference)
    return Stored(str(exact), snapshot)


def _previous_version(reference: ArtifactRef, key: str, store: Store, own: Snapshot | None) -> Stored:
    """A run moves its stage's name even if the gate fails, and a second run must not then compare it with itself."""
    for candidate in _candidates(reference, key, store):
        with suppress(UsageError, Damaged):  # It has been discarded.
            version = _open(ArtifactRef.of(candidate), store)
            if not own or version.snapshot.fingerprint != own.fingerprint:
                return version
    return _open(reference, store)


def _candidates(reference: ArtifactRef, key: str, store: Store) -> Iterator[str]:
    """Yield what a stage's own name may mean, best first. A bare name means a version that passed its gates."""
    if reference.label == "latest":
        index = store.version_index(reference.name, reference.stage)
        yield from (str(index.reference(number)) for number in reversed(index.numbers()))
        return
    for run in store.plain_runs(reference.name):
        status = run.stage(reference.stage)
        if status.finished and status.artifact:
            yield status.artifact
        if key in run.header().versions:
            yield run.header().versions[key]
