"""A Bradley-Terry reward model on groups of ranked responses, as in InstructGPT (Ouyang et al., 2022)."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.sequences import RankedGroup, encode_ranking
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm, build_learner
from pipeline.training.optimizer import WEIGHTS
from pipeline.training.task import Batches, Schedule, StepMetrics, Task
from stages.reward.config import RewardConfig

_CALIBRATION_GROUPS = 512


def ranking_loss(rewards: Tensor, preferences: Sequence[np.ndarray]) -> LossSums:
    """The Bradley-Terry loss, -log sigmoid(r_chosen - r_rejected), averaged within each group and summed over groups.

    Every group therefore weighs the same, however many pairs it has. `rewards` holds the groups' responses
    concatenated. In each preference matrix, [i, j] is true if response i is preferred to response j.
    """
    chosen, rejected, weights, start = [], [], [], 0
    for preferred in preferences:
        winners, losers = preferred.nonzero()
        chosen += (winners + start).tolist()
        rejected += (losers + start).tolist()
        weights += [1 / len(winners)] * len(winners)
        start += len(preferred)
    pairs = to_device(np.array([chosen, rejected], np.int64), rewards.device)
    weight = to_device(np.array(weights, np.float32), rewards.device)
    margins = rewards[pairs[0]] - rewards[pairs[1]]
    return {"loss": -(weight * F.logsigmoid(margins)).sum(), "accuracy": (weight * (margins > 0)).sum()}


class RewardModelling(Task):
    """Trains a scalar reward head and its backbone on ranked groups."""

    def __init__(self, context: StageContext[RewardConfig]) -> None:
        spec = ModelSpec(
            context.inputs["from"].folder(), "reward", new_head=True, seed=context.seed, template=DEFAULT_CHAT_TEMPLATE
        )
        encode = partial(encode_ranking, spec.chat, context.config.row_length(spec.context))
        self.batches = Batches(context, encode, length=lambda group: group.tokens)
        self.schedule = Schedule.of(context.config, self.batches.steps)
        self.learner = build_learner(context, spec, self.batches.longest)
        self.learner.engine.model.hf_model.config.score_scale = 1.0  # Reset any scale from an earlier reward model.
        self.learners, self.data_stats = [self.learner], self.batches.stats
        self.chance_loss = math.log(2)

    def step(self, step: int) -> StepMetrics:
        batch = self.batches.at(step)
        metrics = self.learner.update(batch, self.loss, count=len(batch))
        return metrics | {"tokens": sum(group.tokens for group in batch), "examples": len(batch)}

    def validate(self) -> Metrics:
        return self.learner.validate(LossTerm(batch, self.loss, len(batch)) for batch in self.batches.held_out())

    def loss(self, groups: Sequence[RankedGroup]) -> LossSums:
        return ranking_loss(self.rewards(groups), [group.preferred for group in groups])

    def rewards(self, groups: Sequence[RankedGroup]) -> Tensor:
        return self.learner([row for group in groups for row in group.rows])

    def finish(self) -> Summary:
        """Normalise rewards to mean 0 and standard deviation 1 on training responses, since the loss fixes neither."""

        def by_group(groups: Sequence[RankedGroup]) -> Sequence[Tensor]:
            return self.rewards(groups).cpu().split([len(group.rows) for group in groups])[: len(groups)]

        examples = self.batches.examples
        sample = [examples[index] for index in permutation(("scale",), len(examples))[:_CALIBRATION_GROUPS]]
        config = self.learner.engine.model.hf_model.config
        logits = torch.cat(self.learner.map(by_group, sample)) + getattr(config, "score_offset", 0.0)
        std = max(float(logits.std()), 1e-6)
        config.score_offset, config.score_scale = float(logits.mean()) / std, std
        for shard, views in self.learner.engine.optimizer.shards():
            if shard.name == "score.weight":
                views[WEIGHTS] /= std
        return Summary()
