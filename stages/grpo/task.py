"""GRPO (Shao et al., 2024): PPO's objective with no critic. A reply is judged against others to the same prompt."""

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
from pipeline.training.learner import LossSums
from pipeline.training.task import Task
from pipeline.training.trl_adapter import LossOnly, TRLLoss
from stages.grpo.config import GRPOConfig

_LOGGED = {"entropy": "entropy", "clip_fraction": "clip_ratio/region_mean"}


@dataclass(frozen=True)
class Episode:
    row: TokenSequence
    logprobs: np.ndarray
    reference_logprobs: np.ndarray
    advantage: float


class _Trainer(LossOnly, trl.GRPOTrainer):
    pass


class _Args(trl.GRPOConfig):
    place_model_on_device = False


class GRPO(Task):
    def __init__(self, context: StageContext[GRPOConfig]) -> None:
        self.config, self.seed = context.config, context.seed
        self.actor = Actor(context, padded=True)
        self.policy, self.schedule = self.actor.policy, self.actor.schedule
        self.learners, self.data_stats = [self.policy], self.actor.prompts.stats
        args = {"beta": self.config.kl_coef, "epsilon": self.config.clip, "temperature": self.config.temperature}
        # The trainer insists on a reward function, though it is given the advantages.
        self.trainer = TRLLoss(
            _Trainer, _Args, self.policy, args | {"loss_type": "dapo"}, reward_funcs=[group_advantages]
        )

    def step(self, step: int) -> Metrics:
        actor, size = self.actor, self.config.group_size
        prompts = [prompt for prompt in actor.prompts.at(step) for _ in range(size)]
        completions = actor.sample(prompts, (self.seed, "rollout", step))
        texts = list(map(actor.text, completions))
        rows = [TokenSequence.for_lm([*a.ids, *b.ids], len(a.ids)) for a, b in zip(prompts, completions, strict=True)]

        references = self.policy.map(partial(actor.reference.logprobs, temperature=actor.temperature), rows)
        scores = self.policy.map(actor.reward, [(each.row, text) for each, text in zip(prompts, texts, strict=True)])
        advantages = group_advantages(np.reshape(scores, (-1, size))).ravel()
        logprobs = [np.array(completion.logprobs, np.float32) for completion in completions]
        episodes = list(map(Episode, rows, logprobs, references, advantages))

        loss, tokens = partial(self.loss, episodes[-1]), sum(map(len, logprobs))
        updates = [self.policy.update(episodes, loss, tokens) for _ in range(self.config.iterations)]
        return {key: fmean(update[key] for update in updates) for key in updates[0]} | {
            "score": fmean(scores),
            "kl": fmean(float((each.logprobs - each.reference_logprobs).sum()) for each in episodes),
            "length": tokens / len(episodes),
            "eos_share": fmean(completion.finished for completion in completions),
            "diversity": diversity(texts),
            "episodes": len(episodes),
            "tokens": sum(len(row.ids) for row in rows),
        }

    def loss(self, filler: Episode, episodes: Sequence[Episode]) -> LossSums:
        tokens = sum(len(each.logprobs) for each in episodes)
        return self.trainer.sums(_as_inputs(episodes or [filler]), tokens, _LOGGED)

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        return reward_hacking_warnings(history)

    def finish(self) -> Summary:
        return self.actor.before_and_after()


def _as_inputs(episodes: Sequence[Episode]) -> dict[str, Tensor]:
    """TRL would pad prompts on the left, which shifts a model with learned positions. So all are cut at the shortest,
    and the rest of each goes before its reply, under the mask that TRL has for what the policy did not write."""
    shortest = min(each.row.loss_positions[0] for each in episodes) + 1

    def padded(rows: Any) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    def on_replies(values: Any) -> Tensor:
        gaps = (each.row.loss_positions[0] + 1 - shortest for each in episodes)
        return padded(np.pad(each, (gap, 0)) for each, gap in zip(values, gaps, strict=True))

    prompts = padded(each.row.ids[:shortest] for each in episodes)
    written = on_replies(np.ones(len(each.logprobs), np.int64) for each in episodes)
    return {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": padded(each.row.ids[shortest:] for each in episodes),
        "completion_mask": padded(np.ones_like(each.row.ids[shortest:]) for each in episodes),
        "tool_mask": written,
        "old_per_token_logps": on_replies(each.logprobs for each in episodes),
        "ref_per_token_logps": on_replies(each.reference_logprobs for each in episodes),
        "advantages": torch.tensor([each.advantage for each in episodes], dtype=torch.float32),
        "num_items_in_batch": written.sum(),
    }
