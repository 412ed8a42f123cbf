"""The recipe keys of a `distill` stage."""

from dataclasses import replace
from types import MappingProxyType

from pipeline.config.inputs import InputSpec
from pipeline.config.rollouts import RolloutConfig
from pipeline.config.shapes import Workload
from pipeline.config.stage import SupervisedDataConfig
from pipeline.config.values import BatchSize, ModelReference


class DistillConfig(RolloutConfig, SupervisedDataConfig):
    revision = 1
    metrics = (*RolloutConfig.metrics, "teacher_kl")
    unfingerprinted = RolloutConfig.unfingerprinted | {"teacher"}
    placeholders = MappingProxyType({"reference": "teacher"})
    tuned_lr = 5e-4
    lr_falloff = 0.5

    teacher: ModelReference
    """The model whose next-token probabilities are learned. It must have the vocabulary of `from`."""
    batch_size: BatchSize = 64
    """Episodes per rollout, across all workers."""

    def needs(self) -> dict[str, InputSpec]:
        return super().needs() | {"teacher": InputSpec(self.teacher, ("base", "chat"))}

    def reported(self) -> tuple[str, ...]:
        validated = ("held_out_teacher_kl", "initial_held_out_teacher_kl") if self.held_out else ()
        return (*super().reported(), *validated)

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        """The student samples and trains on each episode, and the teacher reads it. Prompts are half of the tokens."""
        return replace(
            super().workload(context, 2 * data_tokens if data_tokens else None),
            passes=5,
            reference_role="teacher",
            sampled=self.batch_size,
        )
