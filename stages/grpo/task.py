"""GRPO (Shao et al., 2024): PPO's clipped objective without a critic.

A completion's advantage is its reward relative to the other completions of the same prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.sequences import TokenSequence
from pipeline.evaluation.metrics import diversity
from pipeline.rl.actor import Actor
from pipeline.rl.monitors import reward_hacking_warnings
from pipeline.rl.objectives import group_advantages
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, mean_over
from pipeline.training.task import StepMetrics, Task
from pipeline.training.trl_adapter import LossOnly, TRLLoss
from stages.grpo.config import GRPOConfig

# Baton's metric names, mapped to TRL's.
_TRL_METRICS = {"entropy": "entropy", "clip_fraction": "clip_ratio/region_mean"}


@dataclass(frozen=True)
class Episode:
    """A prompt and its completion, with the completion's per-token log-probabilities and its advantage."""

    row: TokenSequence
    logprobs: np.ndarray
    reference_logprobs: np.ndarray
    advantage: float


class _Trainer(LossOnly, trl.GRPOTrainer):
    pass


class _Args(trl.GRPOConfig):
    place_model_on_device = False


class GRPO(Task):
    """Each step samples a group of completions per prompt, scores them, and updates the policy."""

    def __init__(self, context: StageContext[GRPOConfig]) -> None:
        self.config, self.seed = context.config, context.seed
        self.actor = Actor(context, padded=True)
        self.policy, self.schedule = self.actor.policy, self.actor.schedule
        self.learners, self.data_stats = [self.policy], self.actor.prompts.stats
        args = {"beta": self.config.kl_coef, "epsilon": self.config.clip, "temperature": self.config.temperature}
        # TRL requires a reward function. This one is a placeholder, because the advantages are passed in.
        self.trainer = TRLLoss(
            _Trainer, _Args, self.policy, args | {"loss_type": "dapo"}, reward_funcs=[group_advantages]
        )

    def step(self, step: int) -> StepMetrics:
        actor, group_size = self.actor, self.config.group_size
        prompts = [prompt for prompt in actor.prompts.at(step) for _ in range(group_size)]
        completions = actor.sample(prompts, (self.seed, "rollout", step))
        texts = list(map(actor.text, prompts, completions))
        rows = [
            TokenSequence.for_lm([*prompt.ids, *completion.ids], len(prompt.ids))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

        reference_logprobs = self.policy.map(partial(actor.reference.logprobs, temperature=actor.temperature), rows)
        scores = self.policy.map(
            actor.reward, [(prompt.row, text) for prompt, text in zip(prompts, texts, strict=True)]
        )
        advantages = group_advantages(np.reshape(scores, (-1, group_size))).ravel()
        logprobs = [np.array(completion.logprobs, np.float32) for completion in completions]
        episodes = list(map(Episode, rows, logprobs, reference_logprobs, advantages))

        loss, tokens = partial(self.loss, episodes[-1]), sum(map(len, logprobs))
        updates = [self.policy.update(episodes, loss, tokens) for _ in range(self.config.iterations)]
        return mean_over(updates) | {
            "score": fmean(scores),
            "kl": fmean(float((episode.logprobs - episode.reference_logprobs).sum()) for episode in episodes),
            "length": tokens / len(episodes),
            "eos_share": fmean(completion.finished for completion in completions),
            "diversity": diversity(texts),
            "episodes": len(episodes),
            "tokens": sum(len(row.ids) for row in rows),
        }

    def loss(self, filler: Episode, episodes: Sequence[Episode]) -> LossSums:
        """Sum the GRPO loss over a micro-batch. An empty one runs `filler` with zero weight, to keep ranks in sync."""
        tokens = sum(len(episode.logprobs) for episode in episodes)
        return self.trainer.sums(_to_trl_inputs(episodes or [filler]), tokens, _TRL_METRICS)

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        return reward_hacking_warnings(history)

    def finish(self) -> Summary:
        return self.actor.before_and_after()


def _to_trl_inputs(episodes: Sequence[Episode]) -> dict[str, Tensor]:
    """Build the batch that TRL's GRPO loss takes.

    TRL would left-pad the prompts, which shifts the positions of a model with learned position embeddings. Instead, all
    prompts are cut to the shortest one's length. The rest of each is put before its completion, and excluded from the
    loss by `tool_mask`, TRL's mask for tokens that the policy did not generate.
    """
    shortest = min(episode.row.loss_positions[0] for episode in episodes) + 1

    def padded(rows: Any) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    def aligned(values: Any) -> Tensor:
        gaps = (episode.row.loss_positions[0] + 1 - shortest for episode in episodes)
        return padded(np.pad(value, (gap, 0)) for value, gap in zip(values, gaps, strict=True))

    prompts = padded(episode.row.ids[:shortest] for episode in episodes)
    loss_mask = aligned(np.ones(len(episode.logprobs), np.int64) for episode in episodes)
    return {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": padded(episode.row.ids[shortest:] for episode in episodes),
        "completion_mask": padded(np.ones_like(episode.row.ids[shortest:]) for episode in episodes),
        "tool_mask": loss_mask,
        "old_per_token_logps": aligned(episode.logprobs for episode in episodes),
        "ref_per_token_logps": aligned(episode.reference_logprobs for episode in episodes),
        "advantages": torch.tensor([episode.advantage for episode in episodes], dtype=torch.float32),
        "num_items_in_batch": loss_mask.sum(),
    }
