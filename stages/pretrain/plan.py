"""Planning a `pretrain` stage: the settings that follow from its scale, and how often it reads each source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pipeline.config.corpus import CorpusSources, Mixture, first_steps
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.shapes import Dimensions
from pipeline.core.errors import UsageError
from pipeline.models.architecture import FAMILIES
from pipeline.planning.estimates import Estimate, EstimateContext, Output
from pipeline.planning.training import TrainingKind
from stages.pretrain.config import PretrainConfig
from stages.pretrain.pilots import pilot_settings

_MANY_EPOCHS = 4  # Muennighoff et al., 2023.


class PretrainKind(TrainingKind):
    shown_settings = (*TrainingKind.shown_settings, "tokens", "warmup_steps", "weight_decay", "beta2")

    def estimate(self, stage: StageSpec, context: EstimateContext) -> tuple[Estimate, Output]:
        context = _with_exact_dimensions(_config_of(stage), context)
        estimate, output = super().estimate(stage, context)
        dimensions = context.shape.dimensions
        sizes = context.inputs["corpus"].source_tokens
        if not (dimensions and estimate.tokens and stage.corpus_sources and any(sizes)):
            return estimate, output
        config = self.resolved_config(stage, dimensions, context)
        steps = math.ceil(estimate.tokens / config.batch_size / (config.max_length or dimensions.context))
        epochs = _epochs(config, stage.corpus_sources, sizes, estimate.tokens, steps)
        warnings = [
            f"It reads `{name}` {count:.3g} times. Beyond about {_MANY_EPOCHS}, repeated text teaches little."
            for name, count in epochs.items()
            if count > _MANY_EPOCHS
        ]
        return replace(estimate, epochs=epochs, warnings=estimate.warnings + warnings), output

    def mixture(self, stage: StageSpec) -> Mixture:
        return _config_of(stage).mixture

    def has_pilots(self, stage: StageSpec) -> bool:
        config = _config_of(stage)
        return not config.start and not config.model.config

    def pilots(self, stage: StageSpec, recipe: Recipe, estimate: Estimate, ratio: float) -> list[dict[str, Any]]:
        corpus = recipe.stages.get(stage.inputs["corpus"])
        if corpus and corpus.config.resolved_settings().get("held_out") == 0:
            raise UsageError(
                f"A forecast fits held-out losses, and `stages.{corpus.name}.held_out` is 0. Remove that key."
            )
        return pilot_settings(stage, estimate, ratio)

    def resolved_settings(self, stage: StageSpec, parameters: int | None) -> dict[str, Any]:
        """With `from`, the default rate depends on the model's ancestry too, so its size does not give it."""
        return super().resolved_settings(stage, None if _config_of(stage).start else parameters)

    def model_changes(self, stage: StageSpec, model_config: dict[str, Any]) -> Mapping[str, Any]:
        return _config_of(stage).model.changes_to(model_config)

    def resolved_config(self, stage: StageSpec, dimensions: Dimensions, context: EstimateContext) -> PretrainConfig:
        config = _config_of(stage)
        is_published = context.inputs.get("from", Output()).is_published
        length = config.max_length or dimensions.context
        return config.resolved(dimensions, length, context.data_tokens or 0, is_published)


def _config_of(stage: StageSpec) -> PretrainConfig:
    assert isinstance(stage.config, PretrainConfig)
    return stage.config


def _with_exact_dimensions(config: PretrainConfig, context: EstimateContext) -> EstimateContext:
    """A new model's config may have layers that `Dimensions` cannot count. Counting those imports torch."""
    vocab_size = context.shape.vocab_size
    if config.start or not vocab_size:
        return context
    model_config = config.model.hf_config(vocab_size, context.inputs.get("model.config", Output()).shape.config)
    if model_config.get("model_type") in FAMILIES and context.shape.dimensions:
        return context
    from pipeline.models.spec import new_model_dimensions

    return replace(context, shape=replace(context.shape, dimensions=new_model_dimensions(model_config)))


def _epochs(
    config: PretrainConfig, sources: CorpusSources, sizes: Sequence[float], tokens: int, steps: int
) -> dict[str, float]:
    """How many times the mixture reads each source, whose tokens are `sizes`."""
    later_phases = first_steps(sources.phases(config.mixture), steps, config.lr_schedule(steps).last_undecayed)
    phases = [(0, sizes), *later_phases, (steps, sizes)]
    shares = [0.0] * len(sizes)
    for (start, weights), (end, _) in pairwise(phases):
        shares = [
            share + (end - start) / steps * weight / sum(weights)
            for share, weight in zip(shares, weights, strict=False)
        ]
    return {
        name: tokens * share / size for name, share, size in zip(sources.names, shares, sizes, strict=False) if size
    }
