"""What was wrong with models that earlier versions of Baton trained, as far as the store shows it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config.unscored import UNSCORED, unscored_fault, unscored_shares
from pipeline.core.errors import UsageError
from pipeline.models.architecture import FAMILIES
from pipeline.store import rollouts
from pipeline.store.folders import ADAPTER_CONFIG, read_json
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import WHOLE_MODEL, Product, Snapshot
from pipeline.store.names import JUDGE
from pipeline.store.work import ARTIFACT, WorkDir

# In the settings of a stage that is made anew because its earlier work has a fault. It gives a new fingerprint.
CORRECTED = "corrected"
_KEPT_STEPS_READ = 16


class Faulty(UsageError):
    """A run would build on stored work that has a fault."""


def fault_of(snapshot: Snapshot, source: Input | None) -> str | None:
    """Say what is wrong with an artifact or a checkpoint. `source` is its `from`, if that is at hand."""
    return _unscored_fault(snapshot) or _conversion_fault(snapshot, source)


def _unscored_fault(snapshot: Snapshot) -> str | None:
    """An RL stage that did not measure its unscored share may have learned from hardly anything. Its rollouts tell."""
    manifest = snapshot.manifest
    if manifest.origin.kind not in ("ppo", "grpo") or UNSCORED in manifest.metrics:
        return None
    work = WorkDir(snapshot.files_root.parent)
    steps = [step for step in rollouts.kept_steps(work) if step <= (manifest.step or 0)]
    spaced = steps[:: len(steps) // _KEPT_STEPS_READ + 1]
    completions = [rollout.rewards for step in spaced for rollout in rollouts.read_step(work, step)]
    if not completions:
        return None
    judges = []
    for number, name in enumerate(completions[0], 1):
        reward = manifest.origin.inputs.get(f"reward.{number}") or manifest.origin.inputs["reward"]
        if reward.name.startswith(JUDGE):
            judges.append(name)
    return unscored_fault(unscored_shares(completions, judges), judges)


def _conversion_fault(snapshot: Snapshot, source: Input | None) -> str | None:
    """The faults of models that were not loaded and saved through transformers' own conversion."""
    manifest = snapshot.manifest
    is_model = manifest.product in ("base", "chat", "reward")
    if not is_model or WHOLE_MODEL in manifest.details or manifest.origin.kind == "trl":
        return None
    folder = Stored("", snapshot).folder(weights=False)
    config = read_json(folder / "config.json")
    fault = None
    with suppress(UsageError):  # A model must stay usable once its source is out of reach.
        fault = _loading_fault(source.folder(weights=False), config) if source else None
    if fault:
        return fault
    if "from" in manifest.origin.inputs and _ignored_positions(snapshot, config):
        return "`model.context` and `model.rope_base` were ignored"
    if snapshot.location.stem != ARTIFACT:  # A checkpoint that is resumed takes its buffers from its source.
        return None
    buffer = _lost_buffer(folder, config, manifest.product)
    return buffer and f"it was saved without its buffers, such as `{buffer}`"


def _loading_fault(source: Path, config: dict[str, Any]) -> str | None:
    source_config = read_json(source / "config.json")
    if "quantization_config" in source_config:
        return "its source's quantised weights were read without their scales"
    if (source / ADAPTER_CONFIG).exists():
        return "its source's adapter was left out"
    if "vision_config" in source_config and "vision_config" not in config:
        return "its source's vision tower was left out"
    return None


def _ignored_positions(snapshot: Snapshot, config: dict[str, Any]) -> bool:
    wanted = snapshot.manifest.origin.settings.get("model") or {}
    rope = config.get("rope_parameters") or {}
    actual = {"context": config.get("max_position_embeddings"), "rope_base": rope.get("rope_theta")}
    return any(value and wanted.get(key) not in (None, value) for key, value in actual.items())


def _lost_buffer(folder: Path, config: dict[str, Any], product: Product) -> str | None:
    """This imports torch, unless the model is of a family that Baton itself pretrains."""
    if config.get("model_type") in FAMILIES:
        return None

    from pipeline.models.conversion import persistent_buffers
    from pipeline.models.spec import ModelSpec

    return next(iter(persistent_buffers(ModelSpec(folder, product).skeleton)), None)
