"""On-policy distillation (Agarwal et al., 2024): the student samples, and the teacher grades each of its tokens.

A sampled token's advantage is `log teacher - log student`. The policy gradient with that advantage is an unbiased
estimate of the gradient of KL(student || teacher) at that position, and needs only one number from the teacher.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from pipeline.models.batch import PackedBatch
from pipeline.rl.losses import distillation_loss, importance_weights, ratio_gap
from pipeline.rl.on_policy import OnPolicyTask
from pipeline.rl.rollout import Segment, TokenLayout, select_tokens, sequences_of
from pipeline.store.manifest import Metrics, Summary
from pipeline.training.context import StageContext
from pipeline.training.learner import LossSums, LossTerm
from pipeline.training.reference import Reference
from pipeline.training.task import StepMetrics
from stages.distill.config import DistillConfig


class Distill(OnPolicyTask):
    """Each step samples an episode for each prompt, and makes one update."""

    config: DistillConfig

    def __init__(self, context: StageContext[DistillConfig]) -> None:
        super().__init__(context)
        self.teacher = Reference(context, self.start, self.policy, role="teacher")
        self._initial_kl: float | None = None
        if self.config.held_out and not context.checkpoint:
            self._initial_kl = self.validate()["teacher_kl"]

    def step(self, step: int) -> StepMetrics:
        batch, sampling_metrics = self.sample(step)
        episodes = [episode for episode in chain(*batch.groups) if episode.trajectory.length]
        layout = TokenLayout([episode.trajectory for episode in episodes])
        teacher_logprobs = self.logprobs(self.teacher, layout)
        metrics = self.policy.update(self.term(layout, teacher_logprobs))

        advantages = layout.episode_means(teacher_logprobs - layout.sampler_logprobs).tolist()
        graded = [replace(episode, score=advantage) for episode, advantage in zip(episodes, advantages, strict=True)]
        self.keep_rollouts(step, graded, advantages)
        return {**metrics, **sampling_metrics}

    def term(self, layout: TokenLayout, teacher_logprobs: Tensor) -> LossTerm[Segment]:
        segments = layout.segments(range(len(layout.lengths)))
        loss = partial(self.loss, layout.sampler_logprobs, teacher_logprobs)
        return LossTerm(segments, sequences_of, loss, count=len(teacher_logprobs))

    def loss(
        self, sampler_logprobs: Tensor, teacher_logprobs: Tensor, segments: Sequence[Segment], batch: PackedBatch
    ) -> LossSums:
        """One micro-batch's summed loss and metrics."""
        logprobs = self.policy(batch, self.config.temperature)
        old_logprobs = logprobs.detach()  # A rollout has only one update.
        sampler_logprobs = select_tokens(sampler_logprobs, segments, batch.device)
        teacher_logprobs = select_tokens(teacher_logprobs, segments, batch.device)
        losses = distillation_loss(logprobs, teacher_logprobs)
        kl = old_logprobs - teacher_logprobs
        if self.config.importance_cap:
            importance = importance_weights(old_logprobs, sampler_logprobs, self.config.importance_cap)
            losses = losses * importance
            if self.config.lag:  # An older policy's samples would understate it.
                kl = kl * importance
        return {
            "loss": losses.sum(),
            "teacher_kl": kl.sum(),
            "ratio_gap": ratio_gap(old_logprobs, sampler_logprobs).sum(),
        }

    def validate(self) -> Metrics:
        """The KL on new episodes of the held-out prompts. Their noise is the same at every step."""
        return {"teacher_kl": self.policy.validate(self._held_out_terms())["teacher_kl"]}

    def _held_out_terms(self) -> Iterator[LossTerm[Segment]]:
        source = self.source
        with source.sampling():
            numbered = enumerate(source.prompts.held_out())
            batches = [source.sample(prompts, (self.seed, "held out", number)) for number, prompts in numbered]
        for trajectories in batches:
            trajectories = [trajectory for trajectory in trajectories if trajectory.length]
            if trajectories:
                layout = TokenLayout(trajectories)
                yield self.term(layout, self.logprobs(self.teacher, layout))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"initial_kl": self._initial_kl}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._initial_kl = state["initial_kl"]

    def finish(self) -> Summary:
        summary = super().finish()
        if self._initial_kl is None:
            return summary
        return replace(summary, metrics={"initial_held_out_teacher_kl": self._initial_kl})
