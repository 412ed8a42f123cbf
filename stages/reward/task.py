"""A reward model on groups: Bradley-Terry on their order (Ouyang et al., 2022), or regression on scores."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schedule import Schedule
from pipeline.config.stage import size_scale
from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.examples import Examples
from pipeline.data.sequences import RankedGroup, encode_ranking
from pipeline.models.batch import PackedBatch
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.data_loader import Batches
from pipeline.training.learner import LossSums, LossTerm, build_learner
from pipeline.training.optimizer import WEIGHTS
from pipeline.training.source import starting_model
from pipeline.training.task import StepMetrics, Task
from stages.reward.config import RewardConfig

_CALIBRATION_GROUPS = 512
_MAX_SCALE_RATIO = 2  # Of all the scores' standard deviation to one source's.


class ScoreScale(NamedTuple):
    mean: float
    std: float


def ranking_loss(rewards: Tensor, preferences: Sequence[np.ndarray], regressed: Sequence[bool] = ()) -> LossSums:
    """The Bradley-Terry loss, -log sigmoid(r_chosen - r_rejected), averaged within each group and summed over groups.

    Every group therefore weighs the same, however many pairs it has. `rewards` holds the groups' completions
    concatenated. In each preference matrix, [i, j] is true if completion i is preferred to completion j. The groups
    that are `regressed` on their scores count only towards the accuracy.
    """
    chosen = []
    rejected = []
    weights = []  # Each pair's, in the accuracy and in the loss.
    start = 0
    for preferred, has_own_loss in zip(preferences, regressed or [False] * len(preferences), strict=True):
        winners, losers = preferred.nonzero()
        chosen += (winners + start).tolist()
        rejected += (losers + start).tolist()
        weights += [(1 / len(winners), 0 if has_own_loss else 1 / len(winners))] * len(winners)
        start += len(preferred)
    pairs = to_device(np.array([chosen, rejected], np.int64), rewards.device)
    weight, loss_weight = to_device(np.array(weights, np.float32).reshape(-1, 2).T.copy(), rewards.device)
    margins = rewards[pairs[0]] - rewards[pairs[1]]
    return {"loss": -(loss_weight * F.logsigmoid(margins)).sum(), "accuracy": (weight * (margins > 0)).sum()}


def regression_loss(rewards: Tensor, groups: Sequence[RankedGroup], scale: ScoreScale, offset_weight: float) -> Tensor:
    """(var(errors) + offset_weight * mean(errors) ** 2) / 2 for each group that has scores, summed over the groups.

    The errors are against the standardised scores, so with a weight of 1 this is half the mean squared error. A small
    model needs the second term to compare completions across prompts, but it slows a large pretrained model's learning
    of the order.
    """
    sizes = np.array([len(group.rows) for group in groups], np.int64)
    has_scores = np.array([group.ratings is not None for group in groups])
    averaging = np.diag(has_scores / sizes).repeat(sizes, 1)  # [groups, completions]
    scores: list[float] = []
    for group in groups:
        scores.extend([0] * len(group.rows) if group.ratings is None else group.ratings)
    standardised = (np.array(scores) - scale.mean) / scale.std
    average = to_device(averaging.astype(np.float32), rewards.device)
    targets = to_device(standardised.astype(np.float32), rewards.device)
    errors = rewards - targets
    return (average @ errors**2 - (1 - offset_weight) * (average @ errors) ** 2).sum() / 2


def score_scale(sources: Sequence[Examples[RankedGroup]], notify: Callable[[str], None]) -> ScoreScale | None:
    """Measure the data's scores. Return None if it has none, or if its sources do not share a scale.

    Scores of only two values, such as 0 and 1, say no more than the order does.
    """
    by_source = []
    for source in sources:
        ratings = [group.ratings for group in _sample(source) if group.ratings is not None]
        scores = np.concatenate(ratings) if ratings else np.zeros(0)
        if len(set(scores)) > 1:
            by_source.append(scores)
    if not by_source:
        return None
    pooled = np.concatenate(by_source)
    if len(set(pooled)) < 3:
        return None
    if pooled.std() > _MAX_SCALE_RATIO * min(scores.std() for scores in by_source):
        notify("The sources' scores are on different scales, so only their order is learned.")
        return None
    return ScoreScale(float(pooled.mean()), float(pooled.std()))


def _sample(examples: Examples[RankedGroup]) -> list[RankedGroup]:
    return [examples[index] for index in permutation(("scale",), len(examples))[:_CALIBRATION_GROUPS]]


class RewardModelling(Task):
    """Trains a scalar reward head and its backbone on ranked groups."""

    def __init__(self, context: StageContext[RewardConfig]) -> None:
        spec = starting_model(context, "reward", DEFAULT_CHAT_TEMPLATE, new_head=True, seed=context.seed)
        encode = partial(encode_ranking, spec.chat, context.config.row_length(spec.context))
        self.batches = Batches(context, encode, length=lambda group: group.tokens)
        self.schedule = Schedule.of(context.config, self.batches.steps)
        self.embedding_lr_factor = context.config.embedding_factor(spec.parameters)
        data = self.batches.profile(lambda group: group.rows)
        self.learner = build_learner(context, spec, data, embedding_lr_factor=self.embedding_lr_factor)
        self.offset_weight = size_scale(spec.parameters, 1)
        self.learner.engine.model.hf_model.config.score_scale = 1.0  # Reset any scale from an earlier reward model.
        self.learners = [self.learner]
        self.data_stats = self.batches.stats
        self.chance_loss = math.log(2)
        self.scale = None
        if context.config.use_scores:
            self.scale = score_scale(self.batches.sources, self.batches.stats.notices.append)

    def step(self, step: int) -> StepMetrics:
        batch = self.batches.at(step)
        metrics = self.learner.update(self.term(batch))
        return metrics | {"tokens": sum(group.tokens for group in batch), "examples": len(batch)}

    def validate(self) -> Metrics:
        return self.learner.validate(map(self.term, self.batches.held_out()))

    def resolved_settings(self) -> dict[str, Any]:
        return super().resolved_settings() | {"embedding_lr_factor": self.embedding_lr_factor}

    def term(self, groups: list[RankedGroup]) -> LossTerm[RankedGroup]:
        return LossTerm(groups, lambda group: group.rows, self.loss, count=len(groups))

    def loss(self, groups: Sequence[RankedGroup], batch: PackedBatch) -> LossSums:
        rewards = self.learner(batch)
        preferences = [group.preferred for group in groups]
        if not self.scale:
            return ranking_loss(rewards, preferences)
        sums = ranking_loss(rewards, preferences, [group.ratings is not None for group in groups])
        return {**sums, "loss": sums["loss"] + regression_loss(rewards, groups, self.scale, self.offset_weight)}

    def finish(self) -> Summary:
        """Normalise rewards to mean 0 and standard deviation 1 on the training data, since the loss fixes neither."""
        config = self.learner.engine.model.hf_model.config
        completions = [row for group in _sample(self.batches.examples) for row in group.rows]
        rewards = np.concatenate(self.learner.score(self.learner, completions, compiled=False))
        logits = torch.from_numpy(rewards) + getattr(config, "score_offset", 0.0)
        std = max(float(logits.std()), 1e-6)
        config.score_offset = float(logits.mean()) / std
        config.score_scale = std
        for shard, views in self.learner.engine.optimizer.shards():
            if shard.name == "score.weight":
                views[WEIGHTS] /= std
        return Summary()
