"""What PPO and GRPO share: shaping the rewards, the policy's loss, KL control and monitoring."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.config.rollouts import RLConfig
from pipeline.core.devices import to_device
from pipeline.models.batch import PackedBatch
from pipeline.rewards.monitor import UnscoredMonitor
from pipeline.rl import monitors
from pipeline.rl.controllers import KLController, LengthController, RunningScale
from pipeline.rl.losses import POLICY_LOSSES, clipped_policy_loss, importance_weights, kl_penalty, ratio_gap
from pipeline.rl.metrics import reward_metrics
from pipeline.rl.on_policy import OnPolicyTask
from pipeline.rl.probes import probe_rewards
from pipeline.rl.rollout import Group, Rollout, ScoredEpisode, Segment, TokenLayout, select_tokens, sequences_of
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm
from pipeline.training.reference import Reference


class RLTask(OnPolicyTask):
    """The base of an RL algorithm. Its `step` samples episodes, estimates their advantages, and updates the policy."""

    config: RLConfig

    def __init__(self, context: StageContext[RLConfig], group_size: int = 1, resample_tied: bool = False) -> None:
        super().__init__(context, group_size, resample_tied)
        config = context.config
        rewards = self.scorer.rewards
        assert rewards
        self.rewards = rewards
        self.reference = Reference(context, self.start, self.policy) if config.needs_reference else None
        # A single reward model's scores are standardised already. Any other reward may have any scale.
        self.reward_scale = None if rewards.reward_model else RunningScale()
        # A base model that just continues its prompt has no end-of-turn token, so it is not penalised for lacking one.
        self._can_finish = not self.start.chat.continues
        hold_length = rewards.is_learned if config.hold_length is None else config.hold_length
        self._length_controller = LengthController() if hold_length else None
        self.kl_controller = KLController(*config.kl_control(rewards.is_learned, hold_length))
        self._unscored = UnscoredMonitor(rewards, config.batch_size)
        self.notices = [f"The KL is measured from {self.reference.name}."] if self.reference else []
        if not context.checkpoint:
            with self.source.sampling():
                self.notices = [*self.notices, *probe_rewards(self.source, rewards, context)]

    def rollout(self, groups: Sequence[Group]) -> Rollout:
        """Make the batch that the policy learns from, of the episodes that have any sampled tokens."""
        groups = [[episode for episode in group if episode.trajectory.length] for group in groups]
        episodes = [episode for group in groups for episode in group]
        group_ids = torch.tensor([index for index, group in enumerate(groups) for _ in group])
        finished = torch.tensor([not (episode.is_truncated and self._can_finish) for episode in episodes])
        scored = torch.tensor([episode.is_scored for episode in episodes])
        trained = scored & (finished | (self.config.unfinished != "mask"))
        scores = self._shaped_scores(episodes, group_ids, finished, trained)
        if self.config.unfinished == "last":  # Truncated completions are penalised even if no reward applies to them.
            group_has_score = torch.isin(group_ids, group_ids[finished & scored])
            trained = trained | (~finished & group_has_score)

        layout = TokenLayout([episode.trajectory for episode in episodes])
        logprobs = layout.sampler_logprobs
        # In fp32, Baton's decoding and the training forward pass agree to about 1e-6 on the same weights.
        # A server has its own kernels, and may have another precision.
        is_exact = self.policy.engine.setup.precision == "fp32" and not (self.config.lag or self.config.generator)
        if self.config.importance_cap and not is_exact:
            logprobs = self.logprobs(self.policy, layout)
        reference_logprobs = self.logprobs(self.reference, layout) if self.reference else None
        return Rollout(episodes, layout, group_ids, trained, scores, logprobs, reference_logprobs)

    def _shaped_scores(
        self, episodes: Sequence[ScoredEpisode], groups: Tensor, finished: Tensor, trained: Tensor
    ) -> Tensor:
        """Reward shaping: the [B] scores with the length bonus and the penalties for truncation."""
        scores = torch.tensor([float(episode.score) for episode in episodes])
        std = 1.0
        if self.reward_scale:
            self.reward_scale.update(scores[trained])
            std = self.reward_scale.std
        if self._length_controller:
            lengths = torch.tensor([float(episode.trajectory.length) for episode in episodes])
            scores += std * self._length_controller.bonus(lengths, self.config.lag)
        if self.config.unfinished == "last":  # No truncated completion may outscore a finished one of its group.
            for group in groups.unique():
                in_group = groups == group
                finished_scores = scores[in_group & finished & trained]
                if len(finished_scores):
                    truncated = in_group & ~finished
                    truncated_scores = scores.where(trained, torch.inf)[truncated]  # An unscored one gets the cap.
                    scores[truncated] = truncated_scores.clamp(max=finished_scores.min())
        return scores - self.config.unfinished_penalty * std * ~finished

    def policy_term(
        self, rollout: Rollout, advantages: Tensor, indices: Sequence[int], loss: str = "dapo", kl_coef: float = 0.0
    ) -> LossTerm[Segment]:
        """The policy's loss on these episodes, for `Learner.update`, which calls `_policy_loss` on each micro-batch.

        `advantages` is [N], and `kl_coef` adds a KL term. `loss` is a key of `POLICY_LOSSES`. Its default, DAPO's, is
        PPO's clipped loss as a plain mean over the tokens.
        """
        layout = rollout.layout
        trained = [index for index in indices if rollout.trained[index]]
        lengths = layout.lengths[trained]
        weights = torch.zeros(len(rollout.episodes))
        if trained:
            max_length = self.config.max_sampled_tokens(self.start.context)
            weights[trained] = POLICY_LOSSES[loss].weights(lengths.float(), max_length)
        segments = layout.segments(indices, POLICY_LOSSES[loss].needs_whole_episodes)
        loss_function = partial(self._policy_loss, rollout, advantages, layout.per_token(weights), loss, kl_coef)
        return LossTerm(segments, sequences_of, loss_function, count=max(1, int(lengths.sum())))

    def _policy_loss(
        self,
        rollout: Rollout,
        advantages: Tensor,
        weights: Tensor,
        loss: str,
        kl_coef: float,
        segments: Sequence[Segment],
        batch: PackedBatch,
    ) -> LossSums:
        """One micro-batch's summed loss and metrics."""
        config = self.config
        own_tokens = partial(select_tokens, segments=segments, device=batch.device)
        logprobs = self.policy(batch, config.temperature)
        old_logprobs = own_tokens(rollout.logprobs)
        sampler_logprobs = own_tokens(rollout.layout.sampler_logprobs)
        advantages = own_tokens(advantages)
        weights = own_tokens(weights)
        lengths = torch.tensor([len(segment.tokens) for segment in segments], dtype=torch.long)
        segment_indices = to_device(torch.repeat_interleave(lengths), batch.device)

        ratio = POLICY_LOSSES[loss].ratio(logprobs - old_logprobs, segment_indices, to_device(lengths, batch.device))
        clip_low = config.clip
        clip_high = config.clip_high or config.clip
        losses = clipped_policy_loss(ratio, advantages, clip_low, clip_high)
        importance = torch.ones_like(losses)
        if config.importance_cap:
            importance = importance_weights(old_logprobs, sampler_logprobs, config.importance_cap)
        losses = losses * importance
        if kl_coef and rollout.reference_logprobs is not None:
            kl = kl_penalty(logprobs, old_logprobs, own_tokens(rollout.reference_logprobs))
            losses = losses + kl_coef * (kl * importance if config.lag else kl)

        clipped = self.is_clipped(ratio < 1 - clip_low, ratio > 1 + clip_high, advantages)
        return {
            "loss": (losses * weights).sum(),
            "clip_fraction": (clipped & (weights > 0)).sum(),
            "ratio_gap": (ratio_gap(logprobs.detach(), sampler_logprobs) * (weights > 0)).sum(),
        }

    @staticmethod
    def is_clipped(below: Tensor, above: Tensor, advantages: Tensor) -> Tensor:
        """The tokens that count towards `clip_fraction`, given which ratios are outside the clip range."""
        return below | above

    def end_step(self, step: int, sampled: Sequence[Group], rollout: Rollout, advantages: Tensor) -> Metrics:
        """Adapt the KL coefficient, keep the episodes with their [B] advantages, and return the rollout's metrics."""
        self.keep_rollouts(step, rollout.episodes, advantages.tolist())
        metrics = reward_metrics(sampled) | {"kl_coef": self.kl_controller.coef}
        metrics |= self._unscored_shares(sampled)
        if self.reference:
            metrics["kl"] = self._kl_per_episode(rollout)
            self.kl_controller.update(metrics["kl"], self.config.lag)
        return metrics

    def _kl_per_episode(self, rollout: Rollout) -> float:
        """On an older policy's samples, the plain estimate would be short by the KL between the two policies."""
        kl = rollout.kl
        if self.config.lag:
            kl = kl * importance_weights(rollout.logprobs, rollout.layout.sampler_logprobs, self.config.importance_cap)
        return float(kl.sum()) / len(rollout.episodes)

    def _unscored_shares(self, groups: Sequence[Group]) -> Metrics:
        return self.rewards.unscored_shares([episode.rewards for group in groups for episode in group])

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        warnings = monitors.warnings(history, self.rewards, self._can_finish)
        return warnings | self._unscored.warnings(history) | super().warnings(history)

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if not self._can_finish:
            idle |= dict.fromkeys(("unfinished", "unfinished_penalty"), "a model with no chat template never finishes")
        return idle

    def can_resume_after(self, history: Sequence[Metrics]) -> bool:
        """A resume would not score the batches in flight again, so a reward must not have failed on them either."""
        ahead = [self._unscored_shares(batch.sampled) for batch in self.source.ready.values()]
        return self._unscored.is_healthy(history) and all(self._unscored.is_healthy([shares]) for shares in ahead)

    def check(self, history: Sequence[Metrics], at_end: bool) -> None:
        self._unscored.check(history, at_end)

    def early_stop(self, metrics: Metrics) -> str | None:
        budget = self.config.kl_budget
        if budget and metrics.get("kl", 0) >= budget:
            return f"the KL is {metrics['kl']:.3g} nats per completion, and `kl_budget` is {budget:g}."
        return None

    def resolved_settings(self) -> dict[str, Any]:
        kl = self.kl_controller
        return super().resolved_settings() | {
            "hold_length": self._length_controller is not None,
            "kl_target": kl.target,
            "kl_coef": None if kl.target else kl.coef,  # An adaptive coefficient is state, not a setting.
        }

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"kl_coef": self.kl_controller.coef}
        if self.reward_scale:
            state["scale"] = asdict(self.reward_scale)
        if self._length_controller:
            state["length"] = asdict(self._length_controller)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # A branch may fix the coefficient, or adapt one that was 0 and so could never grow.
        if self.config.kl_coef is None and state.get("kl_coef"):
            self.kl_controller.coef = state["kl_coef"]
        if self.reward_scale:
            self.reward_scale = RunningScale(**state.get("scale", {}))
        if self._length_controller:
            self._length_controller = LengthController(**state.get("length", {}))
