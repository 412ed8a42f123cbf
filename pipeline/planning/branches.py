"""What a branch keeps of its parent's settings, and what it may not change.

A checkpoint's position in the data is just its step. So all that decides the order of the rows must stay, as must all
that decides which tensors the checkpoint has. Any other setting applies from the branch's first step.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from pipeline.config.branch import BEST_BEFORE, BRANCH, BRANCH_POINT, check_length
from pipeline.config.corpus import MIXTURE_SETTING
from pipeline.config.recipe import StageSpec
from pipeline.config.rollouts import RolloutConfig
from pipeline.config.stage import StageConfig, TrainingConfig
from pipeline.core.errors import UsageError
from pipeline.store.inputs import Input, Stored
from pipeline.store.lineage import differences
from pipeline.store.manifest import Manifest, Origin
from pipeline.store.migrations import stored_settings, unrecorded_warmups
from pipeline.store.names import RULE_OR_JUDGE

_FIXED_SETTINGS = (
    *("model", "initialisation", "lora", "optimizer", "muon"),
    *("batch_size", "held_out", "keep_disputed_pairs", "chat_template_kwargs"),
)
_FIXED_INPUTS = ("from", "model.config", "chat_template")
# A branch that leaves these out keeps them even if its parent set them.
_ALWAYS_INHERITED = ("lr", "warmup_steps")
# The default of each key depends on the other, so it is chosen anew if the branch changes that.
_FOLLOWS = {"critic_lr": "lr", "kl_coef": "kl_target", "kl_target": "kl_coef"}


class BranchPoint(BaseModel):
    """What a branch's origin records of its parent, besides the checkpoint's files."""

    fingerprint: str  # The parent's, as two runs may reach the same files with other settings.
    inherited: list[str]  # The keys whose values in the origin are the parent's.
    epochs: list[tuple[int, float]]  # For each ancestor whose length is in epochs: the step it was left at, and those.

    @classmethod
    def of(cls, origin: Origin) -> Self | None:
        return cls(**origin.settings[BRANCH_POINT]) if BRANCH_POINT in origin.settings else None

    @classmethod
    def at(cls, parent: Stored, inherited: list[str]) -> Self:
        manifest = parent.snapshot.manifest
        earlier = cls.of(manifest.origin)
        epochs = earlier.epochs if earlier else []
        settings = manifest.details.settings
        if manifest.details.account and not settings["steps"]:  # A corpus has no account, and no short batch.
            epochs.append((manifest.step or 0, settings["epochs"] or 1.0))
        return cls(fingerprint=parent.snapshot.fingerprint, inherited=inherited, epochs=epochs)


def inherited_settings(config: StageConfig, parent: Manifest) -> dict[str, Any]:
    """The parent's values of the keys that both leave out, so that no default shifts with the length or the release."""
    used = stored_settings(parent) | unrecorded_warmups(parent)
    current = config.resolved_settings()
    point = BranchPoint.of(parent.origin)
    set_by_parent = parent.origin.settings.keys() - {*_ALWAYS_INHERITED, *(point.inherited if point else ())}
    left_out = current.keys() - config.model_fields_set - set_by_parent
    if config.code:  # The defaults of a user's own keys are part of their code.
        left_out &= TrainingConfig.model_fields.keys()
    if isinstance(config, RolloutConfig):
        left_out -= config.idle_keys().keys()
    for key, other in _FOLLOWS.items():
        if current.get(other) not in (None, used.get(other)):
            left_out.discard(key)

    inherited = {key: used[key] for key in left_out if used.get(key) not in (None, current[key])}
    if config.code:
        return inherited
    if current["batch_size"] == "optimal":
        inherited["batch_size"] = used["batch_size"]
    if "model" in current:
        written = config.model_dump(mode="json", exclude_unset=True).get("model", {})
        inherited["model"] = used["model"] | written
    return inherited


def check_settings(config: StageConfig, seed: int, parent: Stored) -> None:
    """Refuse the settings that cannot apply to the parent's state."""
    assert isinstance(config, TrainingConfig)
    manifest = parent.snapshot.manifest
    used = stored_settings(manifest) | {"seed": manifest.origin.seed}
    current = config.resolved_settings() | {"seed": seed}
    fixed = ["seed", *_FIXED_SETTINGS]
    if config.code:
        fixed = ["seed", "lora", "optimizer", "batch_size", "chat_template_kwargs"]
    elif not config.layout:  # It cuts a corpus into samples.
        fixed.append("max_length")
    elif used.get("pretrain_coef") and current.get("pretrain_coef"):  # The updates so far give the corpus's position.
        fixed.append("mini_batches")
    _refuse(_changes(manifest, used, {key: current[key] for key in fixed if key in current}), parent)

    steps = _max_steps(config, manifest)
    if steps:
        check_length(steps, parent)


def check_origin(stage: StageSpec, origin: Origin, parent: Stored) -> None:
    """Refuse other data and other inputs, whose content is known only once the stage is fingerprinted."""
    manifest = parent.snapshot.manifest
    roles = set(_FIXED_INPUTS)
    keys = {"weights", "chat_template"}
    if "corpus" in origin.inputs and "corpus" in manifest.origin.inputs:
        roles.add("corpus")
        if stage.config.layout:  # Only pretraining has phases.
            keys.add(MIXTURE_SETTING)
    if len(manifest.details.updates) > 1:  # A critic is built from the reward model.
        inputs = [*origin.inputs.items(), *manifest.origin.inputs.items()]
        roles |= {role for role, ref in inputs if role.startswith("reward") and not RULE_OR_JUDGE.fullmatch(ref.name)}

    def fixed_part(whole: Origin) -> Origin:
        settings = {key: value for key, value in whole.settings.items() if key in keys}
        inputs = {role: ref for role, ref in whole.inputs.items() if role in roles}
        return whole.model_copy(update={"settings": settings, "inputs": inputs, "revision": origin.revision})

    _refuse(differences(fixed_part(manifest.origin), fixed_part(origin)), parent, f"stages.{stage.name}.{BRANCH}: ")


def describe_branch(config: StageConfig, origin: Origin, parent: Stored) -> str:
    """The reason that a plan gives, with the settings and the inputs that change."""
    manifest = parent.snapshot.manifest
    changes = _changes(manifest, stored_settings(manifest), config.resolved_settings())

    def with_inputs_of(whole: Origin) -> Origin:
        inputs = {role: ref for role, ref in whole.inputs.items() if role not in (BRANCH, BEST_BEFORE)}
        return origin.model_copy(update={"inputs": inputs})

    changes += differences(with_inputs_of(manifest.origin), with_inputs_of(origin))
    return "; ".join([f"branches from {parent.name}", *changes])


def replay_notices(stage: StageSpec, origin: Origin, start: Input | None) -> list[str]:
    """Say so if the stage's batches are those that its `from` was trained on."""
    if not isinstance(stage.config, TrainingConfig) or not isinstance(start, Stored):
        return []
    manifest = start.snapshot.manifest
    if _data_order(manifest.origin) != _data_order(origin):
        return []
    if not stage.config.layout and not _has_same_sample_length(stage, manifest):
        return []
    checkpoint = start.name if "@" in start.name else f"{start.name}@{manifest.step}"
    return [
        f"Warning: `from` takes only the weights of {start.name}. With the same data and seed, this stage replays the "
        f"batches of steps 1 to {manifest.step:,}. To go on where that left off, set `{BRANCH}: {checkpoint}` instead. "
        "For another order, change `seed`."
    ]


def _data_order(origin: Origin) -> tuple[object, ...]:
    data = origin.data or [ref for role, ref in origin.inputs.items() if role == "corpus"]
    return origin.kind, origin.seed, [ref.digest for ref in data]


def _has_same_sample_length(stage: StageSpec, start: Manifest) -> bool:
    """Another length cuts a corpus into other samples."""
    assert isinstance(stage.config, TrainingConfig)
    length = stage.config.max_length or stage.shape.context
    if not length:  # It is the context of `start`.
        return "max_length" not in start.origin.settings
    return start.metrics.get("tokens") == length * stored_settings(start).get("batch_size", 0)


def _max_steps(config: TrainingConfig, parent: Manifest) -> int | None:
    """The stage's length as far as the parent's records show it. The loop checks the exact one."""
    if config.steps:
        return config.steps
    if parent.details.account:
        return math.ceil(config.rows_to_train(parent.details.account.kept) / config.batch_size)
    tokens = config.resolved_settings().get("tokens")
    return math.ceil(tokens / parent.metrics["tokens"]) if isinstance(tokens, int) else None


def _changes(parent: Manifest, used: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe the differences in the keys that both have. A key may be newer than the parent."""
    keys = [key for key in current if key in used]

    def origin_with(values: Mapping[str, Any]) -> Origin:
        settings = {key: values[key] for key in keys if values[key] is not None}
        return parent.origin.model_copy(update={"settings": settings})

    return differences(origin_with(used), origin_with(current))


def _refuse(changes: list[str], parent: Stored, where: str = "") -> None:
    if changes:
        raise UsageError(
            f"{where}The state of {parent.name} does not fit these changes: {'; '.join(changes)}. "
            "Undo them, or take only its weights with `from`."
        )
