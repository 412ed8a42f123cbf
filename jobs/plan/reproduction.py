"""Writing a recipe that makes a stored result again, in an empty store.

Each ancestor becomes a stage. Its block is what its own recipe said, overlaid with the settings and the resources
that it ran with, so that no default has a say. Its inputs are then renamed to the stages of the new recipe.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import chain, count

from jobs.plan.changed_data import data_caveats
from jobs.plan.published import LocalNames
from jobs.plan.recipe_text import RepeatedStage, render_recipe
from jobs.plan.stage_recipes import Block, evaluation_data, find_stage_recipe, guess_stage_recipe
from pipeline.core.errors import Damaged
from pipeline.store import Store
from pipeline.store.details import StageRecipe, StoredSetup
from pipeline.store.inputs import BUILTIN_REWARDS, Builtin, hub_name_at_commit
from pipeline.store.manifest import InputRef, Manifest, Snapshot
from pipeline.store.migrations import stored_settings
from pipeline.store.names import BUILTIN, JUDGE, ArtifactRef
from pipeline.store.work import ARTIFACT
from stages import KINDS
from stages.upgrades import targets_without_experts

_KEEP_ALL = 1_000_000
_EXPERT_MATRICES = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}


def recipe_text(name: str, snapshot: Snapshot, store: Store, published: bool = False) -> str:
    """Return the recipe as YAML. If it will be `published`, paths and URLs are reduced to their base names."""
    reference = ArtifactRef.of(name)
    tag = f"for-{snapshot.fingerprint[:8]}"
    builder = _Builder(store, ArtifactRef(reference.name, reference.stage), tag, checks_data=not published)
    last = builder.add_stage(name, snapshot, is_last=True)
    result = builder.result
    if snapshot.location.stem != ARTIFACT:
        assert snapshot.manifest.step
        _keep_checkpoint(last, snapshot.manifest.step)
        result = replace(result, step=snapshot.manifest.step)
    stages = list(builder.stages.values())
    heading = [f"Makes {name} again, as {result}."]
    parents = [stage.name for stage in stages if stage.checkpoints and stage is not last]
    if parents:
        heading.append("A checkpoint must be in the store before a stage can name it, so run these in turn:")
        heading += [f"  baton run FILE --until {parent} --tag {tag}" for parent in parents]
        heading.append("  baton run FILE")
    return render_recipe(heading, builder.top_level(), stages, LocalNames() if published else None)


@dataclass
class _Builder:
    """Collects a result's ancestors as the stages of one recipe, each after its inputs."""

    store: Store
    result: ArtifactRef  # The new recipe's name, and its last stage's.
    tag: str  # Checkpoints are named through it. A bare name could mean another run's, in a store that is not empty.
    checks_data: bool  # Whether to say how the local files have changed since.
    stages: dict[tuple[str, str], RepeatedStage] = field(default_factory=dict)  # By fingerprint and source weights.
    judges: dict[str, Block] = field(default_factory=dict)

    def add_stage(
        self, name: str, snapshot: Snapshot, sources: Sequence[Block] = (), is_last: bool = False
    ) -> RepeatedStage:
        """For a corpus, `sources` has the names and weights that the stage which reads it went by."""
        manifest = snapshot.manifest
        found = find_stage_recipe(manifest, snapshot.fingerprint, self.store)
        record = found or guess_stage_recipe(manifest)
        block = _resolved_block(record, manifest)
        if sources and found:
            block["data"] = [_reweighted(source, used) for source, used in zip(block["data"], sources, strict=True)]
        key = (snapshot.fingerprint, repr(block.get("data")))
        if key in self.stages:
            return self.stages[key]

        stage = RepeatedStage("", name, block, manifest, record, _caveats(manifest, is_recorded=bool(found)))
        _keep_experts_frozen(stage, snapshot)
        if found and self.checks_data:
            stage.caveats += data_caveats(block.get("data", []), manifest.origin.data, self.store)
        inputs = {role: ref for role, ref in manifest.origin.inputs.items() if _has_key(block, role)}
        _rename_inputs(block, {role: self._input(role, ref, stage) for role, ref in inputs.items()})
        for role, stored_ref in record.evaluation_inputs.items():
            block["evaluate"][role] = self._input(role, InputRef(**stored_ref), stage)
        stage.name = self.result.stage if is_last else self._free_name(ArtifactRef.of(name))
        self.stages[key] = stage
        return stage

    def top_level(self) -> Block:
        """The keys besides `stages`. The resources that all stages share move here."""
        stages = list(self.stages.values())
        seed = stages[-1].manifest.origin.seed
        on_workers = [stage for stage in stages if "resources" in stage.block]
        keys = {
            "seeds": {stage.name: stage.seed for stage in on_workers if stage.seed != seed},
            "resources": _hoist_shared([stage.block["resources"] for stage in on_workers]),
            "judges": self.judges,
            "trust_remote_code": any(stage.record.trust_remote_code for stage in stages),
            "evaluate": self._test_sets(),
        }
        return {"name": self.result.name, "seed": seed} | {key: value for key, value in keys.items() if value}

    def _test_sets(self) -> Block:
        """`decontaminate: true` means all of a recipe's evaluation data, so this recipe must have the same."""
        stages = list(self.stages.values())
        test_sets = evaluation_data([stage.record.test_sets for stage in stages])
        in_recipe = evaluation_data([test_sets, *(stage.block["evaluate"] for stage in stages)])
        for stage in stages:
            if stage.record.test_sets and stage.record.test_sets != in_recipe:
                stage.caveats.append("It was decontaminated against only some of this recipe's evaluation data.")
        return test_sets

    def _input(self, role: str, ref: InputRef, stage: RepeatedStage) -> str:
        """Return what the new recipe calls one of a stage's inputs."""
        if ref.fingerprint:
            return self._ancestor(role, ref, stage)
        if ref.name.startswith(JUDGE):
            stage.caveats.append(f"`{ref.name}` is behind an API, whose verdicts may differ.")
            return self._judge(ref.name.removeprefix(JUDGE), stage.record)
        if ref.name.startswith(BUILTIN):
            builtin = Builtin(ref.name.removeprefix(BUILTIN))
            if builtin.attribute not in BUILTIN_REWARDS or builtin.input_ref(self.store) != ref:
                stage.caveats.append(f"It used an earlier revision of `{ref.name}`, whose scores may differ.")
            return ref.name
        pinned = hub_name_at_commit(ref)
        if not pinned:
            stage.files.append(ref)
        return pinned or ref.name

    def _ancestor(self, role: str, ref: InputRef, stage: RepeatedStage) -> str:
        snapshot = self._snapshot_of(ref)
        if not snapshot:
            stage.caveats.append(f"{ref.name} is not in the store, so how it was made is unknown.")
            stage.files.append(ref)
            return ref.name
        if snapshot.manifest.product == "samples" and role.startswith("data"):
            stage.caveats.append(
                f"It learned from people's rankings of {ref.name}. Rank the samples again with `baton label`, or "
                f"give it as `data` the rankings that `baton export {ref.name}` writes."
            )
        sources = stage.record.corpus if role == "corpus" else ()
        parent = self.add_stage(ref.name, snapshot, sources)
        if ref.step is None:
            return parent.name
        _keep_checkpoint(parent, ref.step)
        return str(ArtifactRef(self.result.name, parent.name, self.tag, ref.step))

    def _snapshot_of(self, ref: InputRef) -> Snapshot | None:
        """If it has gone, what `baton rm` has left, or the artifact that it led to, says how it was made."""
        assert ref.fingerprint
        work = self.store.work(ref.fingerprint)
        try:
            return self.store.open_input(ref) or self.store.removed_input(ref) or work.open()
        except Damaged:
            return None

    def _judge(self, name: str, record: StageRecipe) -> str:
        """Two recipes may have given one name to different judges."""
        keys = record.judges.get(name)
        if not keys:
            return JUDGE + name
        candidates = chain([name], (f"{name}-{number}" for number in count(2)))
        free = next(candidate for candidate in candidates if self.judges.get(candidate, keys) == keys)
        self.judges[free] = keys
        return JUDGE + free

    def _free_name(self, reference: ArtifactRef) -> str:
        taken = {self.result.stage, *(stage.name for stage in self.stages.values())}
        qualified = f"{reference.name}-{reference.stage}"[:90]
        candidates = chain([reference.stage, qualified], (f"{qualified}-{number}" for number in count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)


def _keep_checkpoint(stage: RepeatedStage, step: int) -> None:
    """The stage still runs to its end, since its schedule depends on its length."""
    stage.checkpoints.add(step)
    stage.block["checkpoint_every"] = math.gcd(*stage.checkpoints)
    stage.block["keep_checkpoints"] = _KEEP_ALL


def _keep_experts_frozen(stage: RepeatedStage, snapshot: Snapshot) -> None:
    """The default `targets` would also adapt a mixture's experts."""
    targets = targets_without_experts(snapshot)
    if not targets:
        return
    stage.block["lora"]["targets"] = stage.block["lora"].get("targets") or targets
    if _EXPERT_MATRICES.intersection(targets):
        stage.caveats.append("Its LoRA left any stacked experts as they were, and these `targets` reach them too.")


def _resolved_block(record: StageRecipe, manifest: Manifest) -> Block:
    """A stage's block, with the settings and resources that it ran with. Gates may name other stages, so they go."""
    block = {"kind": record.block["kind"]} | deepcopy(record.block)
    block.pop("require", None)
    resources = block.pop("resources", {})
    settings = {key: value for key, value in deepcopy(stored_settings(manifest)).items() if value is not None}
    kind = KINDS.get(manifest.origin.kind)
    if kind:
        keys = kind.config.recipe_keys()
        block = kind.recipe_block(block | {key: value for key, value in settings.items() if key in keys}, manifest)
    else:
        block |= settings
    if not kind or kind.on_workers:
        block["resources"] = resources | _resources_used(manifest.details.setup)
    return {key: value for key, value in block.items() if value is not None}


def _resources_used(setup: StoredSetup | None) -> Block:
    if not setup:
        return {}
    resources: Block = {
        "engine": setup.engine,
        "device": "cpu" if setup.device == "cpu" else "gpu",
        "workers": setup.workers,
        "precision": setup.precision,
    }
    if setup.zero:
        resources["zero"] = setup.zero
    if setup.sequence_parallel > 1:
        resources["sequence_parallel"] = setup.sequence_parallel
    if setup.activation_checkpointing:
        resources["activation_checkpointing"] = True
    if setup.offload_optimizer:
        resources["offload_optimizer"] = True
    if setup.compile:
        resources["compile"] = True
    return resources


def _reweighted(source: Block, used: Block) -> Block:
    source = {key: value for key, value in source.items() if key != "weight"}
    return source | {key: value for key, value in used.items() if value}


def _hoist_shared(blocks: Sequence[Block]) -> Block:
    """Remove the keys on which all the blocks agree, and return them."""
    first = blocks[0] if blocks else {}
    shared = {key: value for key, value in first.items() if all(block.get(key) == value for block in blocks)}
    for block in blocks:
        for key in shared:
            del block[key]
    return shared


def _caveats(manifest: Manifest, is_recorded: bool) -> list[str]:
    """What may keep a stage from giving the same result again."""
    origin = manifest.origin
    caveats = []
    if not is_recorded:
        caveats.append(
            "No record of its recipe is in this store. Add any columns, splits, filters, judges and evaluation that "
            "it had, and group its files by source, with the weights that `baton show` gives."
        )
    kind = KINDS.get(origin.kind)
    if kind and kind.config.revision != origin.revision:
        caveats.append(f"Revision {origin.revision} of `{origin.kind}` made it, and the current one may differ.")
    elif manifest.details.setup and not manifest.details.recipe:
        caveats.append("An earlier version of Baton trained it, and this one rounds and samples differently.")
    setup = manifest.details.setup
    if setup and setup.out_of_memory_at:
        caveats.append("It ran out of memory and went on under another layout, which rounds differently.")
    return caveats


def _has_key(block: Block, role: str) -> bool:
    """A role is a key, as `from`; an item of one, as `reward.2`; or a key in one, as `model.config`.

    Any other, such as `branch.best`, follows from the rest.
    """
    key, _, part = role.partition(".")
    return not part or part.isdecimal() or isinstance(block.get(key), dict)


def _rename_inputs(block: Block, names: Mapping[str, str]) -> None:
    """Put each input's name, given by role, in the place that the block has for it."""
    weighted: dict[str, list[str]] = {}
    for role, name in names.items():
        key, _, part = role.partition(".")
        value = block.get(key)
        if key == "filter":  # Filters are numbered across the sources. They are functions, which keep their names.
            continue
        if not value or isinstance(value, str):
            block[key] = name
        elif isinstance(value, list):
            index = int(part or 1) - 1
            value[index] = value[index] | {"source": name} if isinstance(value[index], dict) else name
        elif part and not part.isdecimal():
            value[part] = name
        else:
            weighted.setdefault(key, []).append(name)
    for key, new_names in weighted.items():
        weights: dict[str, float] = {}
        for name, weight in zip(new_names, block[key].values(), strict=True):
            weights[name] = weights.get(name, 0) + weight  # Two names may have meant one model.
        block[key] = weights
