"""What PPO and GRPO share: turning episodes into a rollout batch, the policy's update, KL control and monitoring."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pipeline.config.rewards import RolloutConfig
from pipeline.config.schedule import Schedule
from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.models.batch import PackedBatch
from pipeline.rewards.monitor import UnscoredMonitor
from pipeline.rl import monitors
from pipeline.rl.controllers import KLController, LengthController, RunningScale
from pipeline.rl.losses import POLICY_LOSSES, clipped_policy_loss, importance_weights, kl_penalty
from pipeline.rl.rollout import Episode, Group, Rollout, RolloutPrompt, padded
from pipeline.rl.sampler import RolloutSampler
from pipeline.store.manifest import Metrics, Summary
from pipeline.store.rollouts import KeptRollout
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm
from pipeline.training.task import Task

_SAMPLES_SHOWN = 4


class RLTask(Task):
    """The base of an RL algorithm. Its `step` samples episodes, estimates their advantages, and updates the policy."""

    def __init__(self, context: StageContext[RolloutConfig]) -> None:
        self._config = config = context.config
        self.seed = context.seed
        self.actor = actor = RolloutSampler(context)
        self.policy, self.learners, self.data_stats = actor.policy, [actor.policy], actor.prompts.stats
        self.schedule = Schedule.of(config, actor.prompts.steps, max_default_warmup=20)
        # A lone reward model's scores are standardised already. Any other reward may have any scale.
        self.scale = None if actor.rewards.reward_model else RunningScale()
        # A base model that just continues its prompt has no end-of-turn token, so it cannot fail to finish.
        self._can_finish = not actor.start.chat.continues
        hold_length = actor.rewards.is_learned if config.hold_length is None else config.hold_length
        self._length = LengthController() if hold_length else None
        self.kl = KLController(*config.kl_control(actor.rewards.is_learned, hold_length))
        self._unscored = UnscoredMonitor(actor.rewards, config.batch_size)
        self._before = [] if context.checkpoint else self._showcase_completions()

    def rollout(self, groups: Sequence[Group]) -> Rollout:
        """Make the batch that the policy learns from."""
        actor, episodes = self.actor, [episode for group in groups for episode in group]
        sequences = [episode.sequence for episode in episodes]
        group_ids = torch.tensor([index for index, group in enumerate(groups) for _ in group])
        finished = torch.tensor([episode.completion.finished or not self._can_finish for episode in episodes])
        scored = torch.tensor([episode.is_scored for episode in episodes])
        trained = scored & (finished | (self._config.unfinished != "mask"))
        scores = self._shaped_scores(episodes, group_ids, finished, trained)
        if self._config.unfinished == "last":  # A truncated completion must not escape by having no answer to score.
            trained = trained | (~finished & torch.isin(group_ids, group_ids[finished & scored]))
        sampler_logprobs = padded([episode.completion.logprobs for episode in episodes])
        # In fp32 the generation engine and the training engine agree to about 1e-6, which is not worth a forward pass.
        recompute = self._config.importance_cap and self.policy.engine.setup.precision != "fp32"
        return Rollout(
            episodes=episodes,
            groups=group_ids,
            trained=trained,
            scores=scores,
            mask=padded([[True] * len(episode.completion.ids) for episode in episodes]),
            sampler_logprobs=sampler_logprobs,
            logprobs=padded(actor.policy_logprobs(sequences)) if recompute else sampler_logprobs,
            reference_logprobs=padded(actor.reference_logprobs(sequences)) if actor.reference else None,
        )

    def _shaped_scores(self, episodes: Sequence[Episode], groups: Tensor, finished: Tensor, trained: Tensor) -> Tensor:
        scores = torch.tensor([episode.score for episode in episodes])
        if self.scale:
            self.scale.update(scores[trained])
        std = self.scale.std if self.scale else 1.0
        if self._length:
            scores += std * self._length.bonus(torch.tensor([float(len(each.completion.ids)) for each in episodes]))
        if self._config.unfinished == "last":
            for group in groups.unique():
                if (contenders := (groups == group) & finished & trained).any():
                    truncated = (groups == group) & ~finished
                    scores[truncated] = scores.where(trained, torch.inf)[truncated].clamp(max=scores[contenders].min())
        return scores - self._config.unfinished_penalty * std * ~finished

    def policy_term(
        self, rollout: Rollout, advantages: Tensor, indices: Sequence[int], loss: str = "dapo", kl_coef: float = 0.0
    ) -> LossTerm[int]:
        """The policy's loss on these episodes. `advantages` is [B, T] or [B, 1], and `kl_coef` adds a KL term."""
        trained = [index for index in indices if rollout.trained[index]]
        lengths, weights = rollout.mask.sum(1).float(), torch.zeros(len(rollout.episodes))
        if trained:
            weights[trained] = POLICY_LOSSES[loss].weights(lengths[trained], self.actor.max_new_tokens)
        sums = partial(self._policy_loss, rollout, advantages, weights[:, None], loss, kl_coef)
        return LossTerm(indices, rollout.sequences_of, sums, count=max(1, int(lengths[trained].sum())))

    def _policy_loss(
        self,
        rollout: Rollout,
        advantages: Tensor,
        weights: Tensor,
        loss: str,
        kl_coef: float,
        indices: Sequence[int],
        batch: PackedBatch,
    ) -> LossSums:
        config, device = self._config, batch.device
        logprobs = self.policy(batch, config.temperature)
        old, sampler, advantages, weights = (
            to_device(rollout.flat(values, indices), device)
            for values in (rollout.logprobs, rollout.sampler_logprobs, advantages, weights)
        )
        lengths = to_device(rollout.mask[list(indices)].sum(1), device)
        ratio = POLICY_LOSSES[loss].ratio(logprobs - old, batch.sequence_indices, lengths)
        low, high = config.clip, config.clip_high or config.clip
        losses = clipped_policy_loss(ratio, advantages, low, high)
        if config.importance_cap:
            losses = losses * importance_weights(old, sampler, config.importance_cap)
        if kl_coef and rollout.reference_logprobs is not None:
            reference = to_device(rollout.flat(rollout.reference_logprobs, indices), device)
            losses = losses + kl_coef * kl_penalty(logprobs, old, reference)
        return {
            "loss": (losses * weights).sum(),
            "clip_fraction": (self.is_clipped(ratio < 1 - low, ratio > 1 + high, advantages) & (weights > 0)).sum(),
            "ratio_gap": (((logprobs.detach() - sampler).exp() - 1).abs() * (weights > 0)).sum(),
        }

    @staticmethod
    def is_clipped(below: Tensor, above: Tensor, advantages: Tensor) -> Tensor:
        """The tokens that count towards `clip_fraction`, given which ratios are outside the clip range."""
        return below | above

    def end_step(self, step: int, sampled: Sequence[Group], rollout: Rollout, advantages: Tensor) -> Metrics:
        """Adapt the KL coefficient, keep the episodes with their [B] advantages, and return the rollout's metrics."""
        pairs = zip(rollout.episodes, advantages.tolist(), strict=True)
        by_prompt = [list(group) for _, group in groupby(pairs, key=lambda pair: pair[0].prompt.ids)]
        self.rollouts = [  # Shuffled, since they are sorted by length and only the first may be kept.
            KeptRollout.of(step, each.prompt.row.prompt[-1]["content"], each.text, each.score, each.rewards, advantage)
            for index in permutation((self.seed, "kept", step), len(by_prompt))
            for each, advantage in by_prompt[index]
        ]
        metrics = monitors.rollout_metrics(sampled) | {"kl_coef": self.kl.coef}
        metrics |= self.actor.rewards.unscored_shares([episode.rewards for group in sampled for episode in group])
        if self.actor.reference:
            metrics["kl"] = float(rollout.kl.sum(1).mean())
            self.kl.update(metrics["kl"])
        return metrics

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        warnings = monitors.warnings(history, self.actor.rewards.names, self._can_finish)
        warnings |= self._unscored.warnings(history) | self._idle_key_warnings()
        if (batch := self.actor.generation_batch).has_shrunk:
            warnings["generation batch"] = f"Generation ran out of memory, and went on in batches of {batch.size}."
        return warnings

    def _idle_key_warnings(self) -> dict[str, str]:
        config, idle = self._config, self._config.idle_keys()
        if not self._can_finish:
            idle |= dict.fromkeys(("unfinished", "unfinished_penalty"), "a model with no chat template never finishes")
        chosen = config.model_dump(exclude_defaults=True)
        return {key: f"Warning: `{key}` has no effect, as {reason}." for key, reason in idle.items() if key in chosen}

    def can_resume_after(self, history: Sequence[Metrics]) -> bool:
        return self._unscored.is_healthy(history)

    def check(self, history: Sequence[Metrics], at_end: bool) -> None:
        self._unscored.check(history, at_end)

    def early_stop(self, metrics: Metrics) -> str | None:
        if (budget := self._config.kl_budget) and metrics["kl"] >= budget:
            return f"the KL is {metrics['kl']:.3g} nats per completion, and `kl_budget` is {budget:g}."
        return None

    def state_dict(self) -> dict[str, Any]:
        controllers = {name: asdict(each) for name, each in (("scale", self.scale), ("length", self._length)) if each}
        state = {"kl_coef": self.kl.coef, "before": self._before, **controllers}
        if self.actor.generation_batch.has_shrunk:
            state["generation_batch"] = self.actor.generation_batch.size
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kl.coef, self._before = state.get("kl_coef", self.kl.coef), state.get("before", [])
        self.scale = self.scale and RunningScale(**state.get("scale", {}))
        self._length = self._length and LengthController(**state["length"])
        if size := state.get("generation_batch"):
            self.actor.generation_batch.limit(size)

    def finish(self) -> Summary:
        """Show a few prompts' completions before and after training, with the same sampling noise."""
        samples = [
            {"prompt": prompt.row.prompt[-1]["content"], "before": before, "after": after}
            for prompt, before, after in zip(self._showcase(), self._before, self._showcase_completions(), strict=False)
        ]
        return Summary(details={"samples": samples})

    def _showcase(self) -> list[RolloutPrompt]:
        first = self.actor.prompts.load(1)
        return [first[index] for index in permutation((self.seed, "samples"), len(first))[:_SAMPLES_SHOWN]]

    def _showcase_completions(self) -> list[str]:
        return [text for _, text in self.actor.sample(self._showcase(), (self.seed, "samples"))]
