"""GRPO (Shao et al., 2024): PPO's clipped objective without a critic, and with the KL penalty in the loss.

An episode's advantage is its reward relative to the other episodes of the same prompt.
"""

from torch import Tensor

from pipeline.rl.advantages import GROUP_ESTIMATORS, group_advantages
from pipeline.rl.task import RLTask
from pipeline.training.context import StageContext
from pipeline.training.learner import mean_over
from pipeline.training.task import StepMetrics
from stages.grpo.config import GRPOConfig


class GRPO(RLTask):
    """Each step samples a group of episodes per prompt, scores them, and updates the policy."""

    config: GRPOConfig

    def __init__(self, context: StageContext[GRPOConfig]) -> None:
        super().__init__(context, context.config.group_size, context.config.resample_tied)

    def step(self, step: int) -> StepMetrics:
        config = self.config
        batch, sampling_metrics = self.sample(step)
        rollout = self.rollout(batch.groups)
        estimator = GROUP_ESTIMATORS[config.advantage]
        advantages = group_advantages(estimator, rollout.scores, rollout.groups, rollout.trained)
        indices = range(len(advantages))
        token_advantages = rollout.layout.per_token(advantages)
        term = self.policy_term(rollout, token_advantages, indices, config.loss, self.kl_controller.coef)
        updates = [self.policy.update(term) for _ in range(config.iterations)]
        return {
            **mean_over(updates),
            "ratio_gap": updates[0]["ratio_gap"],
            **self.end_step(step, batch.sampled, rollout, advantages),
            **sampling_metrics,
        }

    @staticmethod
    def is_clipped(below: Tensor, above: Tensor, advantages: Tensor) -> Tensor:
        """As in TRL, only the tokens whose gradient the clipping removes."""
        return (below & (advantages < 0)) | (above & (advantages > 0))
