"""The pilots of a forecast: smaller and shorter runs of a `pretrain` stage."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from pipeline.config.corpus import MixturePhase
from pipeline.config.recipe import StageSpec
from pipeline.config.shapes import Dimensions
from pipeline.core.errors import UsageError
from pipeline.models.architecture import WIDE
from pipeline.planning.estimates import Estimate
from stages.pretrain.config import PretrainConfig

_SHRINKS = (1, 1 / 2, 1 / 4)  # The pilots' parameters, and their tokens, relative to the largest pilot's.
_MIN_STEPS = 30
_MIN_WARMUP = 10
_FINE_WIDTH_STEPS = (16, 8)


def pilot_settings(stage: StageSpec, estimate: Estimate, ratio: float) -> list[dict[str, Any]]:
    """A grid of three sizes and three lengths. All keep the real run's batch, context and weight decay."""
    config = stage.config
    assert isinstance(config, PretrainConfig)
    settings = estimate.settings
    if not (estimate.parameters and estimate.tokens and settings):
        raise UsageError("A forecast needs the model's size and its tokens. Give `tokens` or `steps`.")
    dims = stage.shape.dimensions
    if not dims:
        raise UsageError("A forecast needs a `tokenize` stage with its own `vocab_size`.")
    shrink = ratio**-0.5
    real_steps = estimate.tokens / settings["batch_size"] / config.row_length(dims.context)
    if real_steps * shrink * _SHRINKS[-1] < _MIN_STEPS:
        raise UsageError(f"The shortest pilot would have under {_MIN_STEPS} steps. Lower `--ratio`, or `batch_size`.")
    shapes = _shapes(dims, config, [estimate.parameters * shrink * share for share in _SHRINKS])
    warmup = settings["warmup_steps"]
    pilots = []
    for shape, share in product(shapes, _SHRINKS):
        steps = round(real_steps * shrink * share)
        block = {
            "model": config.model.model_dump(exclude_none=True) | shape,  # Whole, as the recipe may have `model: gpt2`.
            "tokens": None,
            "epochs": None,
            "batch_size": settings["batch_size"],
            "weight_decay": settings["weight_decay"],
            "warmup_steps": max(min(warmup, _MIN_WARMUP), round(warmup * shrink * share)),
            "steps": steps,
        }
        if config.mixture:
            block["mixture"] = [_rescaled(phase, real_steps, steps) for phase in config.mixture]
        pilots.append(block)
    return pilots


def _rescaled(phase: MixturePhase, real_steps: float, steps: int) -> dict[str, Any]:
    """The phase in a pilot of `steps`, where it begins after the same share of the run."""
    at = min(round(phase.at * steps / real_steps), steps - 1) if isinstance(phase.at, int) else phase.at
    return {"at": at, "weights": phase.weights}


def _shapes(dims: Dimensions, config: PretrainConfig, sizes: Sequence[float]) -> list[dict[str, int | None]]:
    """A different model for each size. They keep the real one's head dimension, unless it has too few heads."""
    head_dims = [dims.width // dims.heads] if dims.heads >= 12 or dims.width >= WIDE else []
    for step in (*head_dims, *_FINE_WIDTH_STEPS):
        if step * len(sizes) <= dims.width:
            shapes = [_shape_near(dims, config, size, step) for size in sizes]
            if len({shape["width"] for shape in shapes}) == len(sizes):
                return shapes
    raise UsageError(
        f"A model of width {dims.width} is too narrow to shrink to {len(sizes)} different pilots, the smallest with "
        f"{sizes[-1]:,.0f} parameters. Lower `--ratio`, or raise `model.width`."
    )


def _shape_near(dims: Dimensions, config: PretrainConfig, parameters: float, step: int) -> dict[str, int | None]:
    """The narrower and shallower model of about this size, whose width is a multiple of `step`."""
    shapes = []
    for width in range(step, dims.width + 1, step):
        most_heads = max(1, width * dims.heads // dims.width)
        heads = max(count for count in range(1, most_heads + 1) if width % (2 * count) == 0)
        layers = max(min(2, dims.layers), round(dims.layers * (width / dims.width) ** 0.5))
        shapes.append({"layers": layers, "width": width, "heads": heads, "kv_heads": None})

    def distance(shape: dict[str, int | None]) -> float:
        smaller = Dimensions.of(config.model.model_copy(update=shape).hf_config(dims.vocab_size))
        return abs(math.log(smaller.parameters / parameters)) if smaller else math.inf

    return min(shapes, key=distance)
