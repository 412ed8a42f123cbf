"""DPO (Rafailov et al., 2023), which by default minimises:

loss = -log sigmoid(beta * (log_ratio(chosen) - log_ratio(rejected)))
log_ratio(y) = log policy(y | prompt) - log reference(y | prompt)
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pipeline.config.schedule import Schedule
from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.core.timing import timed
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import Ranking
from pipeline.data.sequences import TokenSequence, encode_completions
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.batch import PackedBatch
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.data_loader import Batches
from pipeline.training.learner import LossSums, LossTerm, build_learner
from pipeline.training.reference import Reference
from pipeline.training.source import starting_model
from pipeline.training.task import StepMetrics, Task
from stages.dpo.config import DPOConfig
from stages.dpo.stopping import PROMPTS, check_stopping


@dataclass(frozen=True)
class PairedGroup:
    """The completions of one prompt. Each is run once, however many pairs it is in."""

    sequences: list[TokenSequence]
    pairs: np.ndarray  # [pairs, 2]: the indices of the chosen and the rejected sequence.

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)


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


def encode_pairs(chat: ChatTokenizer, max_length: int, extremes: bool, ranking: Ranking) -> tuple[PairedGroup, bool]:
    """Encode a ranking with its pairs, and return whether it was truncated."""
    group, truncated = encode_completions(chat, max_length, ranking)
    pairs = np.argwhere(group.preferred).tolist()
    if extremes:
        pairs = [max(pairs, key=lambda pair: ranking.scores[pair[0]] - ranking.scores[pair[1]])]
    paired, indices = np.unique(pairs, return_inverse=True)
    return PairedGroup([group.rows[index] for index in paired], indices.reshape(-1, 2)), truncated


class DPO(Task):
    """Trains the policy on preference pairs, against a frozen reference model."""

    def __init__(self, context: StageContext[DPOConfig]) -> None:
        self.config = config = context.config
        spec = starting_model(context, "chat", CONTINUATION_TEMPLATE)
        encode = partial(encode_pairs, spec.chat, config.row_length(spec.context), config.pairs == "extremes")
        self.batches = Batches(context, encode, length=lambda group: group.tokens)
        self.schedule = Schedule.of(config, self.batches.steps)
        self.policy = build_learner(context, spec, self.batches.profile(lambda group: group.sequences))
        self.reference = Reference(context, spec, self.policy)
        self.notices = [f"The log-ratios are measured from {self.reference.name}."]
        self.learners = [self.policy]
        self.data_stats = self.batches.stats
        self.chance_loss = math.log(2)
        self._seed = context.seed
        self._warnings: dict[str, str] = {}

    def step(self, step: int) -> StepMetrics:
        groups = self.batches.at(step)
        metrics = self.policy.update(self.term(groups))
        return metrics | {"tokens": sum(group.tokens for group in groups), "examples": len(groups)}

    def validate(self) -> Metrics:
        return self.policy.validate(map(self.term, self.batches.held_out()))

    def finish(self) -> Summary:
        stopping = check_stopping(self.policy.engine, list(islice(self._examples(), PROMPTS)), self._seed)
        if stopping.warning:
            self._warnings["stopping"] = stopping.warning
        return Summary(stopping.metrics)

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        return dict(self._warnings)

    def _examples(self) -> Iterator[list[TokenSequence]]:
        """Yield the training groups' sequences without end. A batch is sorted by length, so it is shuffled."""
        for step in count(1):
            groups = self.batches.load(step)
            for index in permutation((self._seed, "stopping", step), len(groups)):
                yield groups[index].sequences

    def term(self, groups: list[PairedGroup]) -> LossTerm[PairedGroup]:
        pairs = sum(len(group.pairs) for group in groups)
        return LossTerm(groups, lambda group: group.sequences, self.loss, count=pairs)

    def loss(self, groups: Sequence[PairedGroup], batch: PackedBatch) -> LossSums:
        with timed("scoring"):
            reference = self.reference(batch, 1.0)
        by_sequence = batch.sum_by_sequence(self.policy(batch, 1.0) - reference)
        pairs = pairs_in_batch(groups)
        log_ratios = by_sequence[to_device(pairs, batch.device)]
        lengths = to_device(np.array(batch.lengths, np.int64)[pairs], batch.device)
        losses = LOSSES[self.config.loss](log_ratios, lengths, self.config.beta)
        margins = self.config.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        return {"loss": losses.sum(), "accuracy": (margins > 0).sum(), "margin": margins.sum()}


def pairs_in_batch(groups: Sequence[PairedGroup]) -> np.ndarray:
    """All the groups' pairs, as indices into all their sequences."""
    pairs = [np.zeros((0, 2), np.int64)]
    start = 0
    for group in groups:
        pairs.append(group.pairs + start)
        start += len(group.sequences)
    return np.concatenate(pairs)
