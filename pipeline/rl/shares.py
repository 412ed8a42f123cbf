"""One process's share of a request for episodes: dealing it, running it and scoring it.

That is the same on a trainer and on a rollout worker. An episode's noise is keyed by its place in the whole request,
so it does not depend on which process runs it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.config.rollouts import RolloutConfig
from pipeline.core.devices import align_on_host
from pipeline.core.distributed import ProcessGroup
from pipeline.core.rng import RngKey
from pipeline.data.rows import PromptCompletion
from pipeline.episodes.runner import Episode, EpisodeRunner
from pipeline.episodes.toolbox import Toolbox
from pipeline.generation.generator import Generator
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.text import EncodedPrompt
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from pipeline.rewards.functions import PythonReward
from pipeline.rewards.loading import RewardFunction
from pipeline.rewards.models import ClassifierReward, RewardModel
from pipeline.rewards.weighted import WeightedRewards
from pipeline.rl.prompts import RolloutPrompt
from pipeline.rl.rollout import ScoredEpisode

BLOCK_EPISODES = 8

Share = dict[int, Episode]  # By their indices in the request.
ScoredShare = dict[int, ScoredEpisode]


@dataclass(frozen=True)
class EpisodeRequest:
    """A request for a group of episodes on each prompt."""

    prompts: Sequence[RolloutPrompt]
    key: RngKey  # No two requests in flight have the same.
    version: int  # Of the weights.
    group_size: int = 1
    needs_scores: bool = False

    def share(self, indices: Iterable[int]) -> Share:
        episodes = {}
        for index in indices:
            prompt = self.prompts[index // self.group_size]
            encoded = EncodedPrompt(prompt.ids, tools=prompt.row.tools)
            episodes[index] = Episode(prompt.row, encoded, (*self.key, index), self.version)
        return episodes


@dataclass(frozen=True)
class Scorer:
    """A stage's rewards, if it has any, and what they ask of the way in which episodes are dealt out.

    A model's scores round with their micro-batch. With `batch_invariant`, episodes are dealt in blocks that depend only
    on the request, and no micro-batch spans two blocks.
    """

    rewards: WeightedRewards | None
    micro_batch: int  # Of a reward model.
    batch_invariant: bool

    @property
    def functions(self) -> list[RewardFunction]:
        return self.rewards.functions if self.rewards else []

    def deal(self, request: EpisodeRequest, among: ProcessGroup) -> list[int]:
        """The indices of the episodes that one of several processes runs."""
        groups = len(request.prompts)
        functions = self.functions if request.needs_scores else []
        if self.batch_invariant and any(isinstance(function, RewardModel | ClassifierReward) for function in functions):
            blocks = np.arange(groups * request.group_size) // _block_size(request.group_size)
            return np.flatnonzero(blocks % among.size == among.rank).tolist()
        # A batched reward function is promised all the completions of a prompt in one call.
        is_batched = any(isinstance(function, PythonReward) and function.is_batched for function in functions)
        return own_share(groups, request.group_size, among, can_split_groups=not is_batched)

    def score(self, request: EpisodeRequest, share: Share, pg: ProcessGroup) -> ScoredShare:
        """Score episodes where they ran, since their environments are there. Every rank must call it."""
        rewards = self.rewards
        if not (rewards and request.needs_scores):
            return {index: ScoredEpisode(episode.trajectory) for index, episode in share.items()}
        micro_batch = self.micro_batch
        while self.batch_invariant and _block_size(request.group_size) % micro_batch:
            micro_batch -= 1
        all_parts = rewards.of_own([episode.sample for episode in share.values()], pg, micro_batch)
        return {
            index: ScoredEpisode(episode.trajectory, parts, rewards.total(parts), rewards.is_scored(parts))
            for (index, episode), parts in zip(share.items(), all_parts, strict=True)
        }

    def probe(self, index: int, samples: Sequence[PromptCompletion], pg: ProcessGroup) -> list[float]:
        """The weighted scores that one of the rewards gives to any completions."""
        assert self.rewards
        reward = WeightedRewards(["probed"], [self.rewards.weights[index]], [self.rewards.functions[index]])
        return [reward.total(parts) for parts in reward.by_name(samples, pg, self.micro_batch)]


def _block_size(group_size: int) -> int:
    return group_size * math.ceil(BLOCK_EPISODES / group_size)


def own_share(groups: int, group_size: int, pg: ProcessGroup, can_split_groups: bool) -> list[int]:
    """The indices of the episodes that this rank runs.

    A group shares its prompt's KV cache if it is on one rank. So whole groups are dealt out, and only those that are
    too few to go round are split.
    """
    indices = np.arange(groups * group_size).reshape(groups, group_size)
    whole = groups - groups % pg.size if can_split_groups else groups
    dealt = indices[pg.rank : whole : pg.size].flatten()
    left_over = np.array_split(indices[whole:].flatten(), pg.size)[pg.rank]
    return dealt.tolist() + left_over.tolist()


def has_ended(share: Share) -> bool:
    return all(episode.ended for episode in share.values())


def join_shares(shares: Iterable[ScoredShare]) -> list[ScoredEpisode]:
    by_index = {index: episode for share in shares for index, episode in share.items()}
    return [by_index[index] for index in range(len(by_index))]


def load_invariant(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> FrozenModel:
    """Load a model that rounds alike on a worker and on a trainer, whether or not ZeRO 3 shards it there."""
    frozen = FrozenModel(spec, dtype, device)
    align_on_host(frozen.model)
    return frozen


def episode_runner(
    config: RolloutConfig,
    start: ModelSpec,
    toolbox: Toolbox,
    generator: Generator,
    load_version: Callable[[int], None] | None = None,
) -> EpisodeRunner:
    sampling = SamplingParams(config.temperature)
    max_new_tokens = config.completion_length(start.context)
    max_length = config.row_length(start.context)
    return EpisodeRunner(generator, start, toolbox, sampling, max_new_tokens, max_length, load_version)
