"""Reward functions: one interface for scoring completions in RL, ranking and evaluation.

A reward is a reward model, any other classifier, a generative judge, a user's Python function, a built-in one, or a
weighted sum of these. Each takes text, so it need not share the policy's tokenizer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch

from pipeline.config.rewards import RewardsConfig
from pipeline.config.unscored import Scores, is_scored, unscored_fault, unscored_shares
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.core.timing import timed
from pipeline.data.rows import PromptCompletion
from pipeline.models.frozen import FrozenModel, spec_of
from pipeline.models.spec import ModelSpec
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.models import ClassifierReward, RewardModel, reads_conversations
from pipeline.store.inputs import AnyFunction, Input, Judge
from pipeline.store.manifest import Metrics

# Gives each completion a score, or None. `pipeline.config.unscored` says what a None means.
RewardFunction = Callable[[Sequence[PromptCompletion]], Sequence[float | None]]
Loader = Callable[[ModelSpec], FrozenModel]


def load_reward(source: Input, dtype: torch.dtype, device: torch.device, load: Loader | None = None) -> RewardFunction:
    """Load any kind of reward. `load` may shard a reward model."""
    if isinstance(source, AnyFunction):
        return PythonReward(source)
    if isinstance(source, Judge):
        from pipeline.rewards.judge import JudgeReward  # The OpenAI client is slow to import.

        return JudgeReward(source)
    if reads_conversations(spec := spec_of(source)):
        return RewardModel(load(spec) if load else FrozenModel(spec, dtype, device))
    return ClassifierReward(spec, dtype, device)


@dataclass(frozen=True)
class Rewards:
    """A stage's rewards, with their short names and their weights."""

    names: list[str]
    weights: list[float]
    functions: list[RewardFunction]

    @classmethod
    def load(
        cls,
        config: RewardsConfig,
        inputs: Mapping[str, Input],
        dtype: torch.dtype,
        device: torch.device,
        load: Loader | None = None,
    ) -> Self:
        weights = config.reward_weights()
        functions = [load_reward(inputs[role], dtype, device, load) for role in weights]
        return cls(config.reward_names(), list(weights.values()), functions)

    @property
    def is_learned(self) -> bool:
        """Whether a model gives any of the scores, so that they can be hacked."""
        return bool(self.required)

    @property
    def required(self) -> list[str]:
        """The names of the judges and the models, which apply to every completion."""
        named = zip(self.names, self.functions, strict=True)
        return [name for name, function in named if not isinstance(function, PythonReward)]

    @property
    def reward_model(self) -> RewardModel | None:
        """The reward model, if it is the whole reward."""
        first = self.functions[0]
        return first if isinstance(first, RewardModel) and self.weights == [1] else None

    @torch.no_grad()
    @timed("scoring")
    def by_name(
        self, samples: Sequence[PromptCompletion], pg: ProcessGroup, micro_batch: int
    ) -> list[dict[str, float | None]]:
        """Score the samples, sharded over the ranks."""
        columns = [_sharded_scores(function, samples, pg, micro_batch) for function in self.functions]
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def total(self, parts: Scores) -> float:
        """The weighted sum of the rewards that apply."""
        return sum(weight * (parts[name] or 0.0) for name, weight in zip(self.names, self.weights, strict=True))

    def is_scored(self, parts: Scores) -> bool:
        return is_scored(parts, self.required)

    def unscored_shares(self, completions: Sequence[Scores]) -> Metrics:
        return unscored_shares(completions, self.required)

    def check_scored(self, shares: Metrics, which: str) -> None:
        """Raise if too much is unscored. `which` says which completions these are, as in "of step 3"."""
        fault = unscored_fault(shares, self.required)
        if fault:
            raise UsageError(f"Too much is unscored: {fault} {which}. {self.advice()}")

    def advice(self) -> str:
        """Say why completions may have gone unscored, as far as this rank has seen."""
        for name, function in zip(self.names, self.functions, strict=True):
            failure = getattr(function, "last_failure", None)
            if failure:
                return f"`{name}` last gave {failure}"
        if self.required:
            return f"See what {' and '.join(f'`{name}`' for name in self.required)} gives for such a completion."
        return (
            "A function's None means that it does not apply to the row. Return 0 for a wrong completion, "
            "and remove the rows that no reward applies to."
        )


def _sharded_scores(
    function: RewardFunction, samples: Sequence[PromptCompletion], pg: ProcessGroup, micro_batch: int
) -> list[float | None]:
    """A function or a judge gets a rank's whole shard at once. A batched function gets whole groups, to compare."""
    if not (isinstance(function, PythonReward) and function.is_batched):
        is_model = isinstance(function, RewardModel | ClassifierReward)
        return pg.map(function, samples, micro_batch if is_model else len(samples))

    def score(groups: Sequence[list[PromptCompletion]]) -> list[list[float | None]]:
        scores = iter(function([sample for group in groups for sample in group]))
        return [[next(scores) for _ in group] for group in groups]

    groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample[0].prompt)]
    return [each for scores in pg.map(score, groups, len(groups)) for each in scores]


def approximate_tokens(sample: PromptCompletion) -> int:
    """Estimate a sample's token count, to size micro-batches without the reward's tokenizer."""
    row, completion = sample
    return 16 + (sum(len(turn["content"]) for turn in row.prompt) + len(completion)) // 3
