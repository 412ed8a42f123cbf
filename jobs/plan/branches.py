"""Completing a stage that has `branch` with what it leaves to its parent: inputs, and settings that Baton chose.

The parser has no store, so this adds them to the stage's block once the checkpoint is found, and parses the recipe
again. From there on a branch is a stage like any other, whose first checkpoint is among its inputs.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.config.branch import BEST_BEFORE, BRANCH, parents_input
from pipeline.config.parser import parse_recipe
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.values import Problems
from pipeline.core.errors import UsageError
from pipeline.planning.branches import check_settings, inherited_settings
from pipeline.store import Store
from pipeline.store.inputs import HubModel, Input, Stored, find_input
from pipeline.store.manifest import InputRef
from pipeline.store.names import RULE_OR_JUDGE, ArtifactRef
from pipeline.store.work import ARTIFACT, checkpoint_slot
from stages import KINDS, kind_of

_OPTIONAL_INPUTS = ("from", "reference")


def resolve_branches(
    recipe: Recipe, store: Store, versions: Mapping[str, str], problems: Problems
) -> tuple[Recipe, dict[str, Input]]:
    """Return the recipe with its branches completed, and the inputs that they take from their parents, by name."""
    parents: dict[str, Stored] = {}
    inherited: dict[str, dict[str, Any]] = {}
    for stage in recipe.stages.values():
        if BRANCH in stage.inputs:
            name = stage.inputs[BRANCH]
            with problems.at(f"stages.{stage.name}.{BRANCH}"):
                parent = _find_parent(versions.get(name, name), stage, store)
                parents[stage.name] = parent
                inherited[stage.name] = inherited_settings(stage.config, parent.snapshot.manifest)
    problems.raise_any()
    if not parents:
        return recipe, {}

    blocks = dict(recipe.document["stages"])
    for name, parent in parents.items():
        blocks[name] = _optional_inputs(recipe.stages[name], parent) | blocks[name] | inherited[name]
    completed = parse_recipe(recipe.document | {"stages": blocks}, KINDS, where=recipe.name)

    stages = {name: completed.stages[name] for name in recipe.stages}
    inputs: dict[str, Input] = {}
    for name, parent in parents.items():
        stage = replace(stages[name], inherited=sorted(inherited[name]))
        with problems.at(f"stages.{name}.{BRANCH}"):
            check_settings(stage.config, recipe.seed_of(name), parent)
            inputs |= _parents_inputs(stage, parent, store)
        best = _best_checkpoint(parent, store) if stage.best else None
        if best:
            best_name = parents_input(stage.inputs[BRANCH], "best")
            inputs[best_name] = best
            stage = replace(stage, inputs=stage.inputs | {BEST_BEFORE: best_name})
        stages[name] = stage
    problems.raise_any()
    return replace(recipe, stages=stages), inputs


def _find_parent(name: str, stage: StageSpec, store: Store) -> Stored:
    reference = ArtifactRef.parse(name)
    if not reference:
        raise UsageError(f"`{name}` does not name a checkpoint. Write NAME/STAGE@STEP, or use `from`")
    reference, checkpoint = store.open(reference)
    if checkpoint.location.stem == ARTIFACT:
        steps = ", ".join(map(str, store.work(checkpoint.fingerprint).checkpoint_steps())) or "none"
        raise UsageError(
            f"{reference} is an artifact, which has only weights. Use `from`, or name a checkpoint as "
            f"`{reference}@STEP`. Available steps: {steps}"
        )
    origin = checkpoint.manifest.origin
    kind = kind_of(stage).fingerprint(stage, origin.model_copy(update={"kind": stage.config.kind}), store).kind
    if kind != origin.kind:
        raise UsageError(f"{reference} is of the kind `{origin.kind}`, and this stage is `{kind}`. Use `from`")
    return Stored(str(reference), checkpoint)


def _optional_inputs(stage: StageSpec, parent: Stored) -> dict[str, str]:
    """The keys that the parser does not default, as a stage may do without them."""
    roles = [role for role in _OPTIONAL_INPUTS if role in parent.snapshot.manifest.origin.inputs]
    return {role: parents_input(stage.inputs[BRANCH], role) for role in roles}


def _parents_inputs(stage: StageSpec, parent: Stored, store: Store) -> dict[str, Input]:
    inputs = {}
    for role, name in stage.inputs.items():
        if name != parents_input(stage.inputs[BRANCH], role):
            continue
        ref = parent.snapshot.manifest.origin.inputs.get(role)
        if not ref or RULE_OR_JUDGE.fullmatch(ref.name):
            raise UsageError(f"{parent.name} has no model to pass on as `{role}`. Set that key")
        inputs[name] = _open_again(ref, store)
    return inputs


def _open_again(ref: InputRef, store: Store) -> Input:
    if not ref.fingerprint:
        source = find_input(ref.name, store, pin=True)
        if isinstance(source, HubModel):
            return replace(source, revision=ref.digest)
        if source.input_ref(store).digest != ref.digest:
            raise UsageError(f"{ref.name} has changed since the parent was made from it. Restore it, or name it anew")
        return source
    snapshot = store.open_input(ref)
    if not snapshot:
        raise UsageError(f"the parent was made from {ref.name}, which is not in the store. Run its recipe again")
    return Stored(ref.name, snapshot)


def _best_checkpoint(parent: Stored, store: Store) -> Stored | None:
    """The parent's best checkpoint up to the branch, unless a later and better one has had it pruned."""
    manifest = parent.snapshot.manifest
    step = manifest.details.best_step
    if not step:
        return None
    earlier = manifest.origin.inputs.get(BEST_BEFORE)
    if earlier and earlier.step == step:  # The parent is a branch too.
        name = earlier.name
        checkpoint = store.open_input(earlier)
    else:
        name = str(replace(ArtifactRef.of(parent.name), step=step))
        checkpoint = store.work(parent.snapshot.fingerprint).open(checkpoint_slot(step))
    return Stored(name, checkpoint) if checkpoint else None
