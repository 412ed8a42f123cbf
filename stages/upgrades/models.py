"""The faults in how earlier releases loaded and saved models."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pipeline.config.shapes import Dimensions
from pipeline.core.errors import Damaged, UsageError
from pipeline.data.template_variables import split_defaults, variables_read_by
from pipeline.models.architecture import FAMILIES
from pipeline.store.folders import ADAPTER_CONFIG, read_json
from pipeline.store.inputs import Stored
from pipeline.store.manifest import Snapshot
from pipeline.store.migrations import predates_conversion
from stages.pretrain.config import PretrainConfig
from stages.upgrades.work import StoredStage, StoredWork

_TEMPLATE = "chat_template.jinja"
_ADAPTER_WEIGHTS = "adapter/adapter_model.safetensors"


def misloaded_source(work: StoredWork) -> str | None:
    if not _is_unconverted(work) or not work.start:
        return None
    config = _config(work)
    with suppress(UsageError):  # A model must stay usable once its source is out of reach.
        source = work.start.folder(weights=False)
        source_config = read_json(source / "config.json")
        if "quantization_config" in source_config:
            return "its source's quantised weights were read without their scales"
        if (source / ADAPTER_CONFIG).exists():
            return "its source's adapter was left out"
        if "vision_config" in source_config and "vision_config" not in config:
            return "its source's vision tower was left out"
    return None


def ignored_positions(work: StoredWork) -> str | None:
    if not _is_unconverted(work):
        return None
    config = _config(work)
    requested = work.manifest.origin.settings.get("model") or {}
    rope = config.get("rope_parameters") or {}
    actual = {"context": config.get("max_position_embeddings"), "rope_base": rope.get("rope_theta")}
    if any(value and requested.get(key) not in (None, value) for key, value in actual.items()):
        return "`model.context` and `model.rope_base` were ignored"
    return None


def ignored_text_config(work: StoredStage) -> str | None:
    """A checkpoint has that fault even without other `model` keys, since it has the source's vocabulary."""
    config = work.current.stage.config
    if not isinstance(config, PretrainConfig) or config.start or not predates_conversion(work.manifest):
        return None
    if not work.is_resumed and config.model.model_fields_set == {"config"}:
        return None
    named = work.current.sources.get("model.config")
    source = read_json(named.folder(weights=False) / "config.json") if named else config.model.config
    if isinstance(source, dict) and source.get("text_config"):
        return "the text model in `model.config` did not get the corpus's vocabulary or the other `model` keys"
    return None


def lost_buffers(work: StoredWork) -> str | None:
    """This imports torch, unless the model is of a family that Baton itself pretrains."""
    if work.is_resumed:  # It takes the buffers from the source.
        return None
    if not _is_unconverted(work) or _config(work).get("model_type") in FAMILIES:
        return None

    from pipeline.models.conversion import persistent_buffers
    from pipeline.models.spec import ModelSpec

    buffers = list(persistent_buffers(ModelSpec(_folder(work), work.manifest.product).skeleton))
    return f"it was saved without its buffers, such as `{buffers[0]}`" if buffers else None


def unmerged_experts(work: StoredWork) -> str | None:
    """PEFT also adapts the stacked experts of some mixtures if `down_proj` names a shared expert or a dense layer."""
    if work.is_resumed:  # It goes on from its adapter, which is whole.
        return None
    if not targets_without_experts(work.snapshot):
        return None
    with suppress(SafetensorError, OSError), safe_open(work.snapshot.path(_ADAPTER_WEIGHTS), "numpy") as adapter:
        if any(".experts.lora_" in name for name in adapter.keys()):  # noqa: SIM118  It is not a mapping.
            return "LoRA trained its experts, and their update was left out of the merged model"
    return None


def targets_without_experts(snapshot: Snapshot) -> list[str]:
    """The layers that LoRA adapted, if the model is a mixture and its adapter names none of the stacked experts.

    Earlier releases named none, even with the default `targets`, under the fingerprint that has them today.
    """
    if snapshot.manifest.origin.kind == "trl" or _ADAPTER_WEIGHTS not in snapshot.manifest.files:
        return []
    with suppress(Damaged, UsageError, OSError):  # `baton rm` may have taken its files.
        dimensions = Dimensions.of(read_json(Stored("", snapshot).folder(weights=False) / "config.json"))
        adapter = read_json(snapshot.path(f"adapter/{ADAPTER_CONFIG}"))
        if dimensions and dimensions.experts_per_token and "target_parameters" not in adapter:
            return sorted({name.rpartition(".")[2] for name in adapter["target_modules"]})
    return []


def reuse_warnings(artifact: Snapshot) -> list[str]:
    """Say how a cached model, which has no fault, differs from what its recipe would make today."""
    warnings = [
        f"Warning: an earlier version of Baton did not save `{name}` as this model's default. "
        "Pass it in `chat_template_kwargs` wherever you use the model."
        for name in _unsaved_template_variables(artifact)
    ]
    lora = artifact.manifest.details.settings.get("lora")
    if lora and not lora["targets"] and predates_conversion(artifact.manifest) and targets_without_experts(artifact):
        warnings.append(
            "Warning: an earlier version of Baton left this mixture's experts frozen. "
            "To train them too, list the layers in `lora.targets`, with `experts`."
        )
    return warnings


def _unsaved_template_variables(artifact: Snapshot) -> list[str]:
    """The `chat_template_kwargs` that a model was trained with and does not default to. Its weights are right."""
    trained_with = artifact.manifest.origin.settings.get("chat_template_kwargs")
    if not trained_with or _TEMPLATE not in artifact.manifest.files or artifact.faults([_TEMPLATE]):
        return []
    template, defaults = split_defaults(artifact.path(_TEMPLATE).read_text(encoding="utf-8"))
    return sorted(variables_read_by(template, trained_with).keys() - defaults.keys())


def _is_unconverted(work: StoredWork) -> bool:
    """Whether Baton itself loaded another model and saved this one. In a `trl` stage, TRL did."""
    origin = work.manifest.origin
    is_model = work.manifest.product in ("base", "chat", "reward")
    return is_model and "from" in origin.inputs and origin.kind != "trl" and predates_conversion(work.manifest)


def _folder(work: StoredWork) -> Path:
    return Stored("", work.snapshot).folder(weights=False)


def _config(work: StoredWork) -> dict[str, Any]:
    return read_json(_folder(work) / "config.json")
