"""Averaging models tensor by tensor. The ranks take turns to write the files, and each holds one file at a time."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.models.conversion import persistent_buffers
from pipeline.models.spec import ModelSpec
from pipeline.store.details import Details, Environment
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import ARTIFACT, new_prefix
from pipeline.training import state
from pipeline.training.checkpoint_store import commit_files
from pipeline.training.context import StageRun
from pipeline.training.workers import Workers
from stages.average.compatibility import check_models, leading_model
from stages.average.config import AverageConfig

_SCORE_HEAD = "score.weight"


class Ingredient(NamedTuple):
    name: str
    spec: ModelSpec
    share: float

    def read(self, tensor_name: str, shape: torch.Size) -> Tensor:
        assert self.spec.stored
        if not self.spec.stored.shapes:
            raise UsageError(f"`{self.name}` has no weights in safetensors files. Save it again with transformers.")
        tensor = self.spec.stored.read(tensor_name)
        if tensor is None or tensor.shape != shape:
            raise UsageError(f"The safetensors files of `{self.name}` have no `{tensor_name}` of shape {list(shape)}.")
        return tensor


def mean_tensor(ingredients: Sequence[Ingredient], name: str, shape: torch.Size) -> Tensor:
    """The sum is in fp64, so that a tensor which all the models share keeps its bits."""
    activity.tick()
    first, *others = ingredients
    tensor = first.read(name, shape)
    if not tensor.is_floating_point():
        differing = [other.name for other in others if not torch.equal(other.read(name, shape), tensor)]
        if differing:
            raise UsageError(f"`{first.name}` and `{differing[0]}` differ in `{name}`, whose integers have no mean.")
        return tensor
    total = tensor.double().mul_(first.share)
    for other in others:
        total.add_(other.read(name, shape), alpha=other.share)
    return total.float()


def _average_calibration(ingredients: Sequence[Ingredient], config: PreTrainedConfig) -> list[Ingredient]:
    """Set a reward model's scale and offset, and return the ingredients with the shares that their heads get.

    A finished model's head has been divided by its `score_scale`, and a checkpoint's has not. These shares give the
    mean of the heads as they were trained, divided by the mean scale.
    """
    scaled = [model.share * getattr(model.spec.config, "score_scale", 1.0) for model in ingredients]
    heads = [model._replace(share=share / sum(scaled)) for model, share in zip(ingredients, scaled, strict=True)]
    config.score_scale = sum(scaled)
    config.score_offset = sum(head.share * getattr(head.spec.config, "score_offset", 0.0) for head in heads)
    return heads


def average(stage_run: StageRun, workers: Workers) -> Snapshot:
    """Nothing is committed until every file is written, so a stage that is killed starts again."""
    config = stage_run.stage.config
    assert isinstance(config, AverageConfig)
    pg = workers.pg.on_host("checkpoints")
    names = list(stage_run.stage.inputs.values())
    models = {name: stage_run.sources[name] for name in names}
    warnings = pg.broadcast(lambda: check_models(models, config.allow_different_configs))
    if pg.is_main:
        stage_run.progress.report(step=0)
        for warning in warnings:
            stage_run.progress.notify(f"Warning: {warning}")

    specs = {name: ModelSpec(model.folder(), model.product()) for name, model in models.items()}
    ingredients = [Ingredient(name, specs[name], share) for name, share in zip(names, config.shares(), strict=True)]
    leader = specs[leading_model(specs)]
    model = copy.deepcopy(leader.skeleton)
    head_ingredients = _average_calibration(ingredients, model.config) if leader.product == "reward" else ingredients
    entries = {}
    for name, tensor in (dict(model.named_parameters()) | persistent_buffers(model)).items():
        sources = head_ingredients if name == _SCORE_HEAD else ingredients
        entries[name] = state.Entry(tensor.shape, [], partial(mean_tensor, sources, name, tensor.shape))

    details = Details(
        settings=config.resolved_settings(),
        parameters=leader.parameters,
        environment=Environment.current(),
        whole_model=True,
    )
    with activity.phase("saving"):
        with stage_run.work.staging(pg.broadcast(new_prefix)) as staging:
            files = state.model_files(leader, model, entries, staging.folder, pg)
            written = []
            if pg.is_main:  # It has written the config and the tokenizer.
                written = [path for path in staging.folder.rglob("*") if path.is_file()]
            pg.all_gather(None)  # So that those are listed before another rank writes beside them.
            written += state.write_files(files, pg)
        manifest = Manifest(
            origin=stage_run.origin, product=leader.product, prefix=staging.prefix, files={}, details=details
        )
        return commit_files(stage_run.work, ARTIFACT, manifest, written, pg)
