"""DPO (Rafailov et al., 2023). TRL computes the DPO loss, which by default is:

loss = -log sigmoid(beta * (log_ratio(chosen) - log_ratio(rejected)))
log_ratio(y) = log policy(y | prompt) - log reference(y | prompt)
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import trl

from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Ranking
from pipeline.data.sequences import TokenSequence, encode_completions
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm, build_learner, load_reference
from pipeline.training.task import Batches, Schedule, StepMetrics, Task
from pipeline.training.trl_adapter import LossOnly, TRLLoss
from stages.dpo.config import DPOConfig

Pair = tuple[TokenSequence, TokenSequence]  # (chosen, rejected)

# Baton's metric names, mapped to TRL's.
_TRL_METRICS = {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}


def encode_pairs(chat: ChatTokenizer, max_length: int, extremes: bool, ranking: Ranking) -> tuple[list[Pair], bool]:
    """Encode a ranking as (chosen, rejected) pairs, and return whether it was truncated."""
    group, truncated = encode_completions(chat, max_length, ranking)
    index_pairs = list(zip(*group.preferred.nonzero(), strict=True))
    if extremes:
        index_pairs = [max(index_pairs, key=lambda pair: ranking.scores[pair[0]] - ranking.scores[pair[1]])]
    return [(group.rows[chosen], group.rows[rejected]) for chosen, rejected in index_pairs], truncated


def count_tokens(pair: Pair) -> int:
    return sum(len(row.ids) for row in pair)


class _Trainer(LossOnly, trl.DPOTrainer):
    pass


class _Args(trl.DPOConfig):
    place_model_on_device = False


class DPO(Task):
    """Trains the policy on preference pairs, against a frozen reference model."""

    def __init__(self, context: StageContext[DPOConfig]) -> None:
        config = context.config
        spec = ModelSpec(context.inputs["from"].folder(), "chat", template=CONTINUATION_TEMPLATE)
        encode = partial(encode_pairs, spec.chat, config.row_length(spec.context), config.pairs == "extremes")
        self.batches = Batches(context, encode, length=lambda pairs: max(map(count_tokens, pairs)))
        self.schedule = Schedule.of(config, self.batches.steps)
        self.policy = build_learner(context, replace(spec, padded=True), self.batches.longest)
        self.reference = load_reference(spec, self.policy)
        self.learners, self.data_stats = [self.policy], self.batches.stats
        self.chance_loss = math.log(2)
        args = {"beta": config.beta, "loss_type": config.loss, "max_length": None, "precompute_ref_log_probs": True}
        self.trainer = TRLLoss(_Trainer, _Args, self.policy, args)

    def step(self, step: int) -> StepMetrics:
        term = self.term(groups := self.batches.at(step))
        metrics = self.policy.update(term.batch, term.loss, term.count)
        return metrics | {"tokens": sum(map(count_tokens, chain(*groups))), "examples": len(groups)}

    def validate(self) -> Metrics:
        return self.policy.validate(map(self.term, self.batches.held_out()))

    def term(self, groups: list[list[Pair]]) -> LossTerm:
        examples = self.policy.map(self.examples, list(chain(*groups)))
        return LossTerm(examples, partial(self.loss, examples[-1]), count=len(examples))

    def examples(self, pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        """Convert pairs to TRL's format, with the reference model's log-probabilities precomputed."""
        logprobs = iter(self.reference.logprobs([row for pair in pairs for row in pair]))
        return [
            {
                "prompt_ids": chosen.ids[: chosen.loss_positions[0] + 1].tolist(),
                "chosen_ids": chosen.ids[chosen.loss_positions + 1].tolist(),
                "rejected_ids": rejected.ids[rejected.loss_positions + 1].tolist(),
                "ref_chosen_logps": float(next(logprobs).sum()),
                "ref_rejected_logps": float(next(logprobs).sum()),
            }
            for chosen, rejected in pairs
        ]

    def loss(self, filler: dict[str, Any], examples: Sequence[dict[str, Any]]) -> LossSums:
        """Sum the DPO loss over a micro-batch. An empty one runs `filler` with zero weight, to keep ranks in sync."""
        return self.trainer.sums(self.trainer.collate(list(examples) or [filler]), len(examples), _TRL_METRICS)
