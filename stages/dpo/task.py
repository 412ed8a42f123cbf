"""DPO (Rafailov et al., 2023), which by default minimises:

loss = -log sigmoid(beta * (log_ratio(chosen) - log_ratio(rejected)))
log_ratio(y) = log policy(y | prompt) - log reference(y | prompt)
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schedule import Schedule
from pipeline.core.devices import to_device
from pipeline.core.timing import timed
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Ranking
from pipeline.data.sequences import TokenSequence, encode_completions
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm, build_learner, load_reference
from pipeline.training.task import Batches, StepMetrics, Task
from stages.dpo.config import DPOConfig

Pair = tuple[TokenSequence, TokenSequence]  # (chosen, rejected)


def sigmoid_loss(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """Take [pairs, 2] sums of log-ratios and numbers of tokens, chosen first, and return each pair's loss."""
    return -F.logsigmoid(beta * (log_ratios[:, 0] - log_ratios[:, 1]))


def hinge_loss(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """SLiC (Zhao et al., 2023)."""
    return F.relu(1 - beta * (log_ratios[:, 0] - log_ratios[:, 1]))


def ipo_loss(log_ratios: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """IPO (Azar et al., 2023), on the log-ratios per token."""
    per_token = log_ratios / lengths
    return (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)) ** 2


LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "sigmoid": sigmoid_loss,
    "hinge": hinge_loss,
    "ipo": ipo_loss,
}


def encode_pairs(chat: ChatTokenizer, max_length: int, extremes: bool, ranking: Ranking) -> tuple[list[Pair], bool]:
    """Encode a ranking as (chosen, rejected) pairs, and return whether it was truncated."""
    group, truncated = encode_completions(chat, max_length, ranking)
    index_pairs = list(zip(*group.preferred.nonzero(), strict=True))
    if extremes:
        index_pairs = [max(index_pairs, key=lambda pair: ranking.scores[pair[0]] - ranking.scores[pair[1]])]
    return [(group.rows[chosen], group.rows[rejected]) for chosen, rejected in index_pairs], truncated


def count_tokens(pair: Pair) -> int:
    return sum(len(row.ids) for row in pair)


class DPO(Task):
    """Trains the policy on preference pairs, against a frozen reference model."""

    def __init__(self, context: StageContext[DPOConfig]) -> None:
        self.config = config = context.config
        spec = ModelSpec(context.inputs["from"].folder(), "chat", template=CONTINUATION_TEMPLATE)
        encode = partial(encode_pairs, spec.chat, config.row_length(spec.context), config.pairs == "extremes")
        self.batches = Batches(context, encode, length=lambda pairs: max(map(count_tokens, pairs)))
        self.schedule = Schedule.of(config, self.batches.steps)
        self.policy = build_learner(context, spec, self.batches.longest)
        self.reference = load_reference(spec, self.policy)
        self.learners, self.data_stats = [self.policy], self.batches.stats
        self.chance_loss = math.log(2)

    def step(self, step: int) -> StepMetrics:
        term = self.term(groups := self.batches.at(step))
        metrics = self.policy.update(term.batch, term.loss, term.count)
        return metrics | {"tokens": sum(map(count_tokens, chain(*groups))), "examples": len(groups)}

    def validate(self) -> Metrics:
        return self.policy.validate(map(self.term, self.batches.held_out()))

    def term(self, groups: list[list[Pair]]) -> LossTerm:
        return LossTerm(pairs := list(chain(*groups)), self.loss, count=len(pairs))

    def loss(self, pairs: Sequence[Pair]) -> LossSums:
        """Sum over a micro-batch. With prefix sharing, a response that is in several pairs runs only once."""
        sequences = list(chain(*pairs))
        with timed("scoring"):
            reference = np.array([logprobs.sum() for logprobs in self.reference.logprobs(sequences)], np.float32)
        logprobs, lengths = self.policy(sequences, 1.0), np.array([len(each.loss_positions) for each in sequences], int)
        owners = to_device(np.arange(len(sequences)).repeat(lengths), logprobs.device)
        sums = logprobs.new_zeros(len(sequences)).index_add(0, owners, logprobs)
        log_ratios = (sums - to_device(reference, logprobs.device)).view(-1, 2)
        losses = LOSSES[self.config.loss](log_ratios, to_device(lengths, logprobs.device).view(-1, 2), self.config.beta)
        margins = self.config.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        return {"loss": losses.sum(), "accuracy": (margins > 0).sum(), "margin": margins.sum()}
