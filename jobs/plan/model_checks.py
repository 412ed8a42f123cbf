"""Checking, while planning, that each stage can train the published model that it descends from."""

from collections.abc import Mapping

from jobs.plan.checks import Checks
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.stage import TrainingConfig
from pipeline.models.architecture import FAMILIES
from pipeline.store.folders import read_model_config
from pipeline.store.inputs import Input
from stages.pretrain.config import PretrainConfig


def check_starting_model(stage: StageSpec, recipe: Recipe, outside: Mapping[str, Input], checks: Checks) -> None:
    """This imports torch, unless the model is of a family that Baton itself pretrains."""
    config, name = stage.config, stage.inputs.get("from")
    while name in recipe.stages:
        name = recipe.stages[name].inputs.get("from")
    if name is None or not isinstance(config, TrainingConfig):
        return
    folder = outside[name].folder(weights=False)
    source = read_model_config(folder)
    changes = config.model.changes_to(source) if isinstance(config, PretrainConfig) else {}
    if source["model_type"] in FAMILIES and "quantization_config" not in source and not changes:
        return

    from pipeline.models.spec import ModelSpec
    from pipeline.models.trainability import check_trainable

    scores = config.product == "reward"
    spec = ModelSpec(folder, config.product, new_head=scores, config_changes=changes, lora=config.adapter)
    checks.once(check_trainable, spec)
