"""Checking, while planning, that a stage can train the published model that it descends from."""

from collections.abc import Callable, Mapping
from typing import Any

from pipeline.config.recipe import StageSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Dimensions
from pipeline.config.stage import TrainingConfig
from pipeline.models.architecture import FAMILIES
from pipeline.planning.checks import CheckContext
from pipeline.store.folders import read_model_config
from pipeline.training.ladder import split_refusal
from pipeline.training.workloads import model_shape


def check_starting_model(
    stage: StageSpec, context: CheckContext, changes_to: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> None:
    """This imports torch, unless the model is of a family that Baton itself pretrains.

    `changes_to` takes the model's config, and returns what the stage changes in it.
    """
    config = stage.config
    assert isinstance(config, TrainingConfig)
    name = stage.inputs.get("from")
    while name in context.recipe.stages:
        name = context.recipe.stages[name].inputs.get("from")
    if name is None:
        _check_sequence_parallel(stage.resources, stage.shape.dimensions)
        return
    folder = context.ready[name].folder(weights=False)
    model_config = read_model_config(folder)
    _check_sequence_parallel(stage.resources, context.checks.once(model_shape, context.ready[name]).dimensions)
    changes = changes_to(model_config)
    if model_config["model_type"] in FAMILIES and "quantization_config" not in model_config and not changes:
        return

    from pipeline.models.spec import ModelSpec
    from pipeline.models.trainability import check_splittable, check_trainable

    # A base model and a chat model are built alike, so their stages share one miniature.
    scores = config.product == "reward"
    product = config.product if scores else "chat"
    spec = ModelSpec(folder, product, new_head=scores, config_changes=changes, lora=config.adapter)
    context.checks.once(check_trainable, spec)
    if (stage.resources.sequence_parallel or 1) > 1:
        check_splittable(spec)


def _check_sequence_parallel(resources: Resources, dimensions: Dimensions | None) -> None:
    size = resources.sequence_parallel or 1
    reason = dimensions.why_not_split(size) if dimensions else None
    if resources.worker_range:
        least, most = resources.worker_range
        if resources.in_whole_groups(most) < least:
            counts = most if least == most else f"{least} to {most}"
            reason = f"it must divide the number of workers, which is {counts}"
    if reason:
        raise split_refusal(size, reason)
