"""The recipe keys of an `sft` stage."""

from types import MappingProxyType

from pipeline.config.stage import (
    PROMPTS_CORRECTED,
    FineTuningConfig,
    Revision,
    ScheduleConfig,
    SupervisedDataConfig,
)
from pipeline.config.values import Positive

_CORRECTED = f"Reasoning was thrown away, and replies marked as bad or as context were trained on. {PROMPTS_CORRECTED}"
_MAX_EMBEDDING_LR_FACTOR = 10.0


class SFTConfig(SupervisedDataConfig, ScheduleConfig, FineTuningConfig):
    revision = 3
    revision_history = MappingProxyType(
        {2: Revision(corrects=_CORRECTED), 3: Revision({"embedding_lr_factor": 1.0}, previous_lr_rule=(1e-3, 0.65))}
    )
    product = "chat"
    layout = "chat"
    metrics = (*FineTuningConfig.metrics, "examples_per_second")
    tuned_lr, lr_falloff = 5e-4, 0.5

    embedding_lr_factor: Positive | None = None
    """The embeddings' and LM head's learning rate, as a multiple of `lr`. By default 1, unless tokens are added."""

    def embedding_factor(self, parameters: int, new_tokens: bool) -> float:
        """At a large model's rate, a short run would not learn new turn tokens, and so not learn to stop."""
        faster = min(max(self.tuned_lr / self.learning_rate(parameters), 1.0), _MAX_EMBEDDING_LR_FACTOR)
        return self.embedding_lr_factor or (faster if new_tokens and not self.adapter else 1.0)
