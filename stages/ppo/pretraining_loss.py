"""The pretraining loss mixed into PPO, so that the policy keeps what it knew (Ouyang et al., 2022)."""

import math
from collections.abc import Sequence

from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.sequences import TokenSequence
from pipeline.data.shards import TRAIN, Shards
from pipeline.models.spec import corpus_for
from pipeline.store.inputs import Stored
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner, LossSums, LossTerm
from stages.ppo.config import PPOConfig


class PretrainingLoss:
    def __init__(self, context: StageContext[PPOConfig], policy: Learner, length: int) -> None:
        config = context.config
        self._weight, self._policy, self._length = config.pretrain_coef, policy, length
        self._size = math.ceil(config.batch_size / config.mini_batches)
        if isinstance(corpus := context.inputs.get("corpus"), Stored):
            self._shards = Shards(corpus_for(policy.engine.spec, corpus), TRAIN, length)
            if not any(self._shards.sizes):
                raise UsageError(f"No shard of {corpus.name} has {length + 1} tokens, which `pretrain_coef` needs.")
            self._sampler = self._shards.sampler(seed_of((context.seed, "rehearsal")))

    def terms(self) -> list[LossTerm]:
        """For the policy's next update. Their count is in every checkpoint, so it serves as the place in the corpus."""
        if not self._weight:
            return []
        update = self._policy.engine.optimizer.updates + 1
        self._shards.fetch_ahead(self._sampler, (update - 1) * self._size)
        batch = self._sampler.batch(update, self._size, update * self._size)
        return [LossTerm(batch, self._loss, self._size * self._length, self._weight, "pretrain_")]

    def _loss(self, samples: Sequence[tuple[int, int]]) -> LossSums:
        return {"loss": self._policy([TokenSequence.for_lm(self._shards.read(*sample)) for sample in samples])}
