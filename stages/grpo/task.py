"""GRPO (Shao et al., 2024): PPO's clipped objective without a critic, and with the KL penalty in the loss.

A completion's advantage is its reward relative to the other completions of the same prompt.
"""

from collections.abc import Sequence

from torch import Tensor

from pipeline.core.rng import RngKey
from pipeline.rl.advantages import GROUP_ESTIMATORS, group_advantages
from pipeline.rl.rollout import Group, RolloutPrompt, is_tied
from pipeline.rl.task import RLTask
from pipeline.training.context import StageContext
from pipeline.training.learner import mean_over
from pipeline.training.task import StepMetrics
from stages.grpo.config import GRPOConfig

_MAX_RESAMPLES = 3


class GRPO(RLTask):
    """Each step samples a group of completions per prompt, scores them, and updates the policy."""

    def __init__(self, context: StageContext[GRPOConfig]) -> None:
        super().__init__(context)
        self.config = context.config

    def step(self, step: int) -> StepMetrics:
        config = self.config
        sampled = self.groups(self.sampler.prompts.at(step), (self.seed, "rollout", step))
        rollout = self.rollout(self.resampled(sampled, step) if config.resample_tied else sampled)
        estimator = GROUP_ESTIMATORS[config.advantage]
        advantages = group_advantages(estimator, rollout.scores, rollout.groups, rollout.trained)
        indices = range(len(advantages))
        term = self.policy_term(rollout, advantages[:, None], indices, config.loss, self.kl_controller.coef)
        updates = [self.policy.update(term) for _ in range(config.iterations)]
        return {
            **mean_over(updates),
            "ratio_gap": updates[0]["ratio_gap"],
            **self.end_step(step, sampled, rollout, advantages),
        }

    def groups(self, prompts: Sequence[RolloutPrompt], key: RngKey) -> list[Group]:
        size = self.config.group_size
        episodes = self.sampler.episodes([prompt for prompt in prompts for _ in range(size)], key)
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def resampled(self, groups: list[Group], step: int) -> list[Group]:
        """DAPO's dynamic sampling: replace the tied groups, which teach nothing, with groups of further prompts."""
        size = len(groups)
        prompts = self.sampler.prompts
        for attempt in range(1, _MAX_RESAMPLES + 1):
            if any(map(is_tied, groups)):
                more = self.groups(prompts.load(step + attempt * prompts.steps), (self.seed, "resample", step, attempt))
                groups = sorted(groups + more, key=is_tied)[:size]
        return groups

    @staticmethod
    def is_clipped(below: Tensor, above: Tensor, advantages: Tensor) -> Tensor:
        """As in TRL, only the tokens whose gradient the clipping removes."""
        return (below & (advantages < 0)) | (above & (advantages > 0))
