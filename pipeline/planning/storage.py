"""How much a stage adds to the store."""

import math

from pipeline.config.stage import StageConfig, TrainingConfig
from pipeline.config.values import parse_duration
from pipeline.data.shard_files import token_bytes
from pipeline.planning.estimates import Estimate, Output
from pipeline.store.work import CHECKPOINT_SECONDS

WEIGHT_BYTES = 4  # Artifacts are in fp32.


def stored_bytes(config: StageConfig, estimate: Estimate, output: Output) -> int | None:
    """Estimate the artifact and the checkpoints that are left at the stage's end, or return None if that is unknown."""
    if config.product == "tokens" and estimate.tokens and output.shape.vocab_size:
        return estimate.tokens * token_bytes(output.shape.vocab_size)
    dimensions = output.shape.dimensions
    if config.product not in ("base", "chat", "reward") or not dimensions:
        return None
    checkpoints = _checkpoints_kept(config, estimate.seconds) if isinstance(config, TrainingConfig) else 0
    return WEIGHT_BYTES * dimensions.parameters + checkpoints * (estimate.checkpoint_bytes or 0)


def _checkpoints_kept(config: TrainingConfig, seconds: float | None) -> int:
    every = config.checkpoint_every
    saved = config.keep_checkpoints
    if isinstance(every, int):
        if config.steps:
            saved = math.ceil(config.steps / every)
    elif seconds:
        saved = 1 + int(seconds / (parse_duration(every) if every else CHECKPOINT_SECONDS))
    is_pretraining = config.product == "base"  # It also keeps the checkpoint before its decay.
    return min(saved, config.keep_checkpoints) + is_pretraining + bool(config.best)
