"""What PPO and GRPO share: turning episodes into a rollout batch, the policy's update, KL control and monitoring."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pipeline.config.rollouts import RolloutConfig
from pipeline.config.schedule import Schedule
from pipeline.core.devices import to_device
from pipeline.core.rng import permutation
from pipeline.models.batch import PackedBatch
from pipeline.rewards.monitor import UnscoredMonitor
from pipeline.rl import monitors
from pipeline.rl.controllers import KLController, LengthController, RunningScale
from pipeline.rl.losses import POLICY_LOSSES, clipped_policy_loss, importance_weights, kl_penalty
from pipeline.rl.probes import probe_rewards
from pipeline.rl.rollout import Episode, Group, Rollout, RolloutPrompt, padded
from pipeline.rl.sampler import RolloutSampler
from pipeline.store.details import BeforeAndAfter, Details
from pipeline.store.manifest import Metrics, Summary
from pipeline.store.rollouts import KeptRollout
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm
from pipeline.training.task import Task

_SAMPLES_SHOWN = 4


class RLTask(Task):
    """The base of an RL algorithm. Its `step` samples episodes, estimates their advantages, and updates the policy."""

    def __init__(self, context: StageContext[RolloutConfig]) -> None:
        config = context.config
        self._config = config
        self.seed = context.seed
        self.sampler = RolloutSampler(context)
        self.policy = self.sampler.policy
        self.learners = [self.policy]
        self.data_stats = self.sampler.prompts.stats
        self.schedule = Schedule.of(config, self.sampler.prompts.steps, max_default_warmup=20)
        rewards = self.sampler.rewards
        # A single reward model's scores are standardised already. Any other reward may have any scale.
        self.reward_scale = None if rewards.reward_model else RunningScale()
        # A base model that just continues its prompt has no end-of-turn token, so it is not penalised for lacking one.
        self._can_finish = not self.sampler.start.chat.continues
        hold_length = rewards.is_learned if config.hold_length is None else config.hold_length
        self._length = LengthController() if hold_length else None
        self.kl_controller = KLController(*config.kl_control(rewards.is_learned, hold_length))
        self._unscored = UnscoredMonitor(rewards, config.batch_size)
        self._initial_completions = [] if context.checkpoint else self._example_completions()
        reference = self.sampler.reference
        self.notices = [f"The KL is measured from {reference.name}."] if reference else []
        if not context.checkpoint:
            self.notices = [*self.notices, *probe_rewards(self.sampler, context)]

    def rollout(self, groups: Sequence[Group]) -> Rollout:
        """Make the batch that the policy learns from. See `Rollout` for the shapes."""
        episodes = [episode for group in groups for episode in group]
        sequences = [episode.sequence for episode in episodes]
        group_ids = torch.tensor([index for index, group in enumerate(groups) for _ in group])
        finished = torch.tensor([episode.completion.finished or not self._can_finish for episode in episodes])
        scored = torch.tensor([episode.is_scored for episode in episodes])
        trained = scored & (finished | (self._config.unfinished != "mask"))
        scores = self._shaped_scores(episodes, group_ids, finished, trained)
        if self._config.unfinished == "last":  # Truncated completions are penalised even if no reward applies to them.
            group_has_score = torch.isin(group_ids, group_ids[finished & scored])
            trained = trained | (~finished & group_has_score)
        sampler_logprobs = padded([episode.completion.logprobs for episode in episodes])
        logprobs = sampler_logprobs
        # In fp32, decoding and the training forward pass agree to about 1e-6, so recomputing would gain nothing.
        if self._config.importance_cap and self.policy.engine.setup.precision != "fp32":
            logprobs = padded(self.sampler.policy_logprobs(sequences))
        reference_logprobs = None
        if self.sampler.reference:
            reference_logprobs = padded(self.sampler.reference_logprobs(sequences))
        return Rollout(
            episodes=episodes,
            groups=group_ids,
            trained=trained,
            scores=scores,
            mask=padded([[True] * len(episode.completion.ids) for episode in episodes]),
            sampler_logprobs=sampler_logprobs,
            logprobs=logprobs,
            reference_logprobs=reference_logprobs,
        )

    def _shaped_scores(self, episodes: Sequence[Episode], groups: Tensor, finished: Tensor, trained: Tensor) -> Tensor:
        """Reward shaping: the [B] scores with the length bonus and the penalties for truncation."""
        scores = torch.tensor([episode.score for episode in episodes])
        std = 1.0
        if self.reward_scale:
            self.reward_scale.update(scores[trained])
            std = self.reward_scale.std
        if self._length:
            lengths = torch.tensor([float(len(episode.completion.ids)) for episode in episodes])
            scores += std * self._length.bonus(lengths)
        if self._config.unfinished == "last":  # No truncated completion may outscore a finished one of its group.
            for group in groups.unique():
                in_group = groups == group
                finished_scores = scores[in_group & finished & trained]
                if len(finished_scores):
                    truncated = in_group & ~finished
                    truncated_scores = scores.where(trained, torch.inf)[truncated]  # An unscored one gets the cap.
                    scores[truncated] = truncated_scores.clamp(max=finished_scores.min())
        return scores - self._config.unfinished_penalty * std * ~finished

    def policy_term(
        self, rollout: Rollout, advantages: Tensor, indices: Sequence[int], loss: str = "dapo", kl_coef: float = 0.0
    ) -> LossTerm[int]:
        """The policy's loss on these episodes, for `Learner.update`, which calls `_policy_loss` on each micro-batch.

        `advantages` is [B, T] or [B, 1], and `kl_coef` adds a KL term. `loss` is a key of `POLICY_LOSSES`. Its default,
        DAPO's, is PPO's clipped loss as a plain mean over the tokens.
        """
        trained = [index for index in indices if rollout.trained[index]]
        lengths = rollout.mask.sum(1).float()
        weights = torch.zeros(len(rollout.episodes))
        if trained:
            weights[trained] = POLICY_LOSSES[loss].weights(lengths[trained], self.sampler.max_new_tokens)
        loss_function = partial(self._policy_loss, rollout, advantages, weights[:, None], loss, kl_coef)
        return LossTerm(indices, rollout.sequences_of, loss_function, count=max(1, int(lengths[trained].sum())))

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
        """One micro-batch's summed loss and metrics. Per-token tensors are flat: its completion tokens, end to end."""
        config = self._config

        def per_token(values: Tensor) -> Tensor:
            return to_device(rollout.flat(values, indices), batch.device)

        logprobs = self.policy(batch, config.temperature)
        old_logprobs = per_token(rollout.logprobs)
        sampler_logprobs = per_token(rollout.sampler_logprobs)
        advantages = per_token(advantages)
        weights = per_token(weights)
        lengths = to_device(rollout.mask[list(indices)].sum(1), batch.device)

        ratio = POLICY_LOSSES[loss].ratio(logprobs - old_logprobs, batch.sequence_indices, lengths)
        clip_low = config.clip
        clip_high = config.clip_high or config.clip
        losses = clipped_policy_loss(ratio, advantages, clip_low, clip_high)
        if config.importance_cap:
            losses = losses * importance_weights(old_logprobs, sampler_logprobs, config.importance_cap)
        if kl_coef and rollout.reference_logprobs is not None:
            losses = losses + kl_coef * kl_penalty(logprobs, old_logprobs, per_token(rollout.reference_logprobs))

        clipped = self.is_clipped(ratio < 1 - clip_low, ratio > 1 + clip_high, advantages)
        ratio_gap = ((logprobs.detach() - sampler_logprobs).exp() - 1).abs()
        return {
            "loss": (losses * weights).sum(),
            "clip_fraction": (clipped & (weights > 0)).sum(),
            "ratio_gap": (ratio_gap * (weights > 0)).sum(),
        }

    @staticmethod
    def is_clipped(below: Tensor, above: Tensor, advantages: Tensor) -> Tensor:
        """The tokens that count towards `clip_fraction`, given which ratios are outside the clip range."""
        return below | above

    def end_step(self, step: int, sampled: Sequence[Group], rollout: Rollout, advantages: Tensor) -> Metrics:
        """Adapt the KL coefficient, keep the episodes with their [B] advantages, and return the rollout's metrics."""
        self.rollouts = self._kept_rollouts(step, rollout.episodes, advantages.tolist())
        metrics = monitors.rollout_metrics(sampled) | {"kl_coef": self.kl_controller.coef}
        metrics |= self.sampler.rewards.unscored_shares([episode.rewards for group in sampled for episode in group])
        if self.sampler.reference:
            metrics["kl"] = float(rollout.kl.sum(1).mean())
            self.kl_controller.update(metrics["kl"])
        return metrics

    def _kept_rollouts(self, step: int, episodes: Sequence[Episode], advantages: Sequence[float]) -> list[KeptRollout]:
        """The prompts are shuffled, since they are sorted by length and the store may keep only the first few."""
        pairs = zip(episodes, advantages, strict=True)
        by_prompt = [list(group) for _, group in groupby(pairs, key=lambda pair: pair[0].prompt.ids)]
        kept = []
        for index in permutation((self.seed, "kept", step), len(by_prompt)):
            for episode, advantage in by_prompt[index]:
                prompt = episode.prompt.row.prompt[-1]["content"]
                kept.append(KeptRollout.of(step, prompt, episode.text, episode.score, episode.rewards, advantage))
        return kept

    def warnings(self, history: Sequence[Metrics]) -> dict[str, str]:
        warnings = monitors.warnings(history, self.sampler.rewards.names, self._can_finish)
        warnings |= self._unscored.warnings(history) | self._idle_key_warnings()
        batch = self.sampler.generation_batch
        if batch.has_shrunk:
            warnings["generation batch"] = f"Generation ran out of memory, and went on in batches of {batch.size}."
        return warnings

    def _idle_key_warnings(self) -> dict[str, str]:
        """Warn of each key that the recipe sets and that has no effect."""
        idle = self._config.idle_keys()
        if not self._can_finish:
            idle |= dict.fromkeys(("unfinished", "unfinished_penalty"), "a model with no chat template never finishes")
        chosen = self._config.model_dump(exclude_defaults=True)
        return {key: f"Warning: `{key}` has no effect, as {reason}." for key, reason in idle.items() if key in chosen}

    def can_resume_after(self, history: Sequence[Metrics]) -> bool:
        return self._unscored.is_healthy(history)

    def check(self, history: Sequence[Metrics], at_end: bool) -> None:
        self._unscored.check(history, at_end)

    def early_stop(self, metrics: Metrics) -> str | None:
        budget = self._config.kl_budget
        if budget and metrics.get("kl", 0) >= budget:
            return f"the KL is {metrics['kl']:.3g} nats per completion, and `kl_budget` is {budget:g}."
        return None

    def resolved_settings(self) -> dict[str, Any]:
        kl = self.kl_controller
        return super().resolved_settings() | {
            "max_new_tokens": self.sampler.max_new_tokens,
            "embedding_lr_factor": self._config.embedding_factor(self.sampler.start.parameters),
            "hold_length": self._length is not None,
            "kl_target": kl.target,
            "kl_coef": None if kl.target else kl.coef,  # An adaptive coefficient is state, not a setting.
        }

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"kl_coef": self.kl_controller.coef, "before": self._initial_completions}
        if self.reward_scale:
            state["scale"] = asdict(self.reward_scale)
        if self._length:
            state["length"] = asdict(self._length)
        if self.sampler.generation_batch.has_shrunk:
            state["generation_batch"] = self.sampler.generation_batch.size
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A branch may fix the coefficient, or adapt one that was 0 and so could never grow.
        if self._config.kl_coef is None and state.get("kl_coef"):
            self.kl_controller.coef = state["kl_coef"]
        self._initial_completions = state.get("before", [])
        if self.reward_scale:
            self.reward_scale = RunningScale(**state.get("scale", {}))
        if self._length:
            self._length = LengthController(**state.get("length", {}))
        if "generation_batch" in state:
            self.sampler.generation_batch.limit(state["generation_batch"])

    def finish(self) -> Summary:
        """Show a few prompts' completions before and after training, with the same sampling noise."""
        examples = zip(self._example_prompts(), self._initial_completions, self._example_completions(), strict=False)
        samples = [
            BeforeAndAfter(prompt=prompt.row.prompt[-1]["content"], before=before, after=after)
            for prompt, before, after in examples
        ]
        return Summary(details=Details(samples=samples))

    def _example_prompts(self) -> list[RolloutPrompt]:
        first_batch = self.sampler.prompts.load(1)
        order = permutation((self.seed, "samples"), len(first_batch))
        return [first_batch[index] for index in order[:_SAMPLES_SHOWN]]

    def _example_completions(self) -> list[str]:
        return [text for _, text in self.sampler.sample(self._example_prompts(), (self.seed, "samples"))]
