"""DPO (Rafailov et al., 2023): raise the better reply's likelihood, against the reference's, above the worse one's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import trl

from pipeline.data.chat_template import CONTINUATION, ChatTokenizer
from pipeline.data.rows import Ranking
from pipeline.data.sequences import TokenSequence, encode_ranking
from pipeline.models.attention import common_length
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, build_learner, load_reference
from pipeline.training.task import Batches, Schedule, Task
from pipeline.training.trl_adapter import LossOnly, TRLLoss
from stages.dpo.config import DPOConfig

Pair = tuple[TokenSequence, TokenSequence]  # The better, and the worse.

_LOGGED = {"accuracy": "rewards/accuracies", "margin": "rewards/margins"}


def pairs_in(chat: ChatTokenizer, max_length: int, extremes: bool, ranking: Ranking) -> tuple[list[Pair], bool]:
    group, cut = encode_ranking(chat, max_length, ranking)
    # The prompt's last token may merge with a reply's first.
    prompt = np.array(chat.prompt(ranking.prompt))
    given = max(1, min(common_length(prompt, row.ids) for row in group.rows))
    rows = [TokenSequence.for_lm(row.ids, given) for row in group.rows]
    ordered = list(zip(*group.preferred.nonzero(), strict=True))
    if extremes:
        ordered = [max(ordered, key=lambda pair: ranking.scores[pair[0]] - ranking.scores[pair[1]])]
    return [(rows[better], rows[worse]) for better, worse in ordered], cut


def tokens_in(pair: Pair) -> int:
    return sum(len(row.ids) for row in pair)


class _Trainer(LossOnly, trl.DPOTrainer):
    pass


class _Args(trl.DPOConfig):
    place_model_on_device = False


class DPO(Task):
    def __init__(self, context: StageContext[DPOConfig]) -> None:
        config = context.config
        start = ModelSpec(context.inputs["from"].folder(), "chat", template=CONTINUATION)
        encode = partial(pairs_in, start.chat, config.row_length(start.context), config.pairs == "extremes")
        self.batches = Batches(context, encode, length=lambda pairs: max(map(tokens_in, pairs)))
        self.schedule = Schedule.for_fine_tuning(self.batches.steps)
        self.policy = build_learner(context, replace(start, padded=True), self.batches.longest)
        self.reference = load_reference(start, self.policy)
        self.learners, self.data_stats = [self.policy], self.batches.stats
        args = {"beta": config.beta, "loss_type": config.loss, "max_length": None, "precompute_ref_log_probs": True}
        self.trainer = TRLLoss(_Trainer, _Args, self.policy, args)

    def step(self, step: int) -> Metrics:
        groups = self.batches.at(step)
        pairs = [pair for group in groups for pair in group]
        examples = self.policy.map(self.examples, pairs)
        metrics = self.policy.update(examples, partial(self.loss, examples[-1]), count=len(pairs))
        return metrics | {"tokens": sum(map(tokens_in, pairs)), "examples": len(groups)}

    def examples(self, pairs: Sequence[Pair]) -> list[dict[str, Any]]:
        """As TRL takes them, with the reference's likelihoods."""
        likelihoods = iter(self.reference.logprobs([row for pair in pairs for row in pair]))
        return [
            {
                "prompt_ids": better.ids[: better.loss_positions[0] + 1].tolist(),
                "chosen_ids": better.ids[better.loss_positions + 1].tolist(),
                "rejected_ids": worse.ids[worse.loss_positions + 1].tolist(),
                "ref_chosen_logps": float(next(likelihoods).sum()),
                "ref_rejected_logps": float(next(likelihoods).sum()),
            }
            for better, worse in pairs
        ]

    def loss(self, filler: dict[str, Any], examples: Sequence[dict[str, Any]]) -> LossSums:
        return self.trainer.sums(self.trainer.collate(list(examples) or [filler]), len(examples), _LOGGED)
