"""A Bradley-Terry reward model on groups of ranked responses, as in InstructGPT (Ouyang et al., 2022)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.data.chat_template import TURNS
from pipeline.data.sequences import RankedGroup, encode_ranking
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, build_learner
from pipeline.training.optimizer import WEIGHTS
from pipeline.training.task import Batches, Schedule, Task
from stages.reward.config import RewardConfig

_GROUPS_FOR_SCALE = 512


def ranking_loss(rewards: Tensor, preferences: Sequence[np.ndarray]) -> LossSums:
    """For each group, the mean over its ordered pairs of -log sigmoid(better - worse), so that groups weigh equally.

    `rewards` has the groups' responses end to end, and each preference matrix is true where row beats column.
    """
    better, worse, weights, start = [], [], [], 0
    for preferred in preferences:
        winners, losers = preferred.nonzero()
        better += (winners + start).tolist()
        worse += (losers + start).tolist()
        weights += [1 / len(winners)] * len(winners)
        start += len(preferred)
    pairs = to_device(np.array([better, worse], np.int64), rewards.device)
    weight = to_device(np.array(weights, np.float32), rewards.device)
    margins = rewards[pairs[0]] - rewards[pairs[1]]
    return {"loss": -(weight * F.logsigmoid(margins)).sum(), "accuracy": (weight * (margins > 0)).sum()}


class RewardModelling(Task):
    def __init__(self, context: StageContext[RewardConfig]) -> None:
        spec = ModelSpec(context.inputs["from"].folder(), "reward", new_head=True, seed=context.seed, template=TURNS)
        encode = partial(encode_ranking, spec.chat, context.config.row_length(spec.context))
        self.batches = Batches(context, encode, length=lambda group: group.tokens)
        self.schedule = Schedule.for_fine_tuning(self.batches.steps)
        self.model = build_learner(context, spec, self.batches.longest)
        self.model.engine.model.hf_model.config.score_scale = 1.0  # Whatever an earlier reward model had.
        self.learners, self.data_stats = [self.model], self.batches.stats

    def step(self, step: int) -> Metrics:
        batch = self.batches.at(step)
        metrics = self.model.update(batch, self.loss, count=len(batch))
        return metrics | {"tokens": sum(group.tokens for group in batch), "examples": len(batch)}

    def loss(self, groups: Sequence[RankedGroup]) -> LossSums:
        return ranking_loss(self.rewards(groups), [group.preferred for group in groups])

    def rewards(self, groups: Sequence[RankedGroup]) -> Tensor:
        return self.model([row for group in groups for row in group.rows])

    def finish(self) -> Summary:
        """The loss fixes neither the rewards' centre nor their spread. Make them 0 and 1 on the training responses."""

        def by_group(groups: Sequence[RankedGroup]) -> Sequence[Tensor]:
            return self.rewards(groups).cpu().split([len(group.rows) for group in groups])[: len(groups)]

        everything = self.batches.examples
        sample = [everything[index] for index in permutation(("scale",), len(everything))[:_GROUPS_FOR_SCALE]]
        config = self.model.engine.model.hf_model.config
        logits = torch.cat(self.model.map(by_group, sample)) + getattr(config, "score_offset", 0.0)
        spread = max(float(logits.std()), 1e-6)
        config.score_offset, config.score_scale = float(logits.mean()) / spread, spread
        for piece, views in self.model.engine.optimizer.shards():
            if piece.name == "score.weight":
                views[WEIGHTS] /= spread
        return Summary()
