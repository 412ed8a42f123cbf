"""PPO-ptx (Ouyang et al., 2022): mixing the pretraining loss into the policy's updates, to limit forgetting."""

import math
from collections.abc import Sequence

from pipeline.config.corpus import first_steps
from pipeline.core.errors import UsageError
from pipeline.core.rng import seed_of
from pipeline.data.sequences import TokenSequence
from pipeline.data.shard_files import TRAIN
from pipeline.data.shards import Shards
from pipeline.models.batch import PackedBatch
from pipeline.models.vocabulary import corpus_for
from pipeline.store.inputs import Stored
from pipeline.training.context import StageContext
from pipeline.training.learner import Learner, LossSums, LossTerm
from stages.ppo.config import PPOConfig


class PretrainingLoss:
    """Draws rows of `length` tokens from the corpus, as many for an update as it has episodes."""

    def __init__(self, context: StageContext[PPOConfig], policy: Learner, length: int) -> None:
        config = context.config
        self._weight = config.pretrain_coef
        self._policy = policy
        self._length = length
        self._batch_size = math.ceil(config.batch_size / config.mini_batches)
        corpus = context.inputs.get("corpus")
        if isinstance(corpus, Stored):
            self._shards = Shards(corpus_for(policy.engine.spec, corpus), TRAIN, length)
            if not any(self._shards.sizes):
                raise UsageError(f"No shard of {corpus.name} has {length + 1} tokens, which `pretrain_coef` needs.")
            seed = seed_of((context.seed, "rehearsal"))
            self._sampler = self._shards.sampler(seed, first_steps(context.mixture, 1, 1))

    def terms(self) -> list[LossTerm[TokenSequence]]:
        """Return the extra loss term for the policy's next update, or none if `pretrain_coef` is 0.

        The optimizer's update count gives the position in the corpus, because every checkpoint already stores it.
        """
        if not self._weight:
            return []
        update = self._policy.engine.optimizer.updates + 1
        self._shards.prefetch(self._sampler, (update - 1) * self._batch_size)
        samples = self._sampler.batch(update, self._batch_size, update * self._batch_size)
        rows = [TokenSequence.for_lm(self._shards.read(*sample)) for sample in samples]
        return [LossTerm(rows, lambda row: [row], self._loss, len(rows) * self._length, self._weight, "pretrain_")]

    def _loss(self, rows: Sequence[TokenSequence], batch: PackedBatch) -> LossSums:
        return {"loss": self._policy(batch)}
