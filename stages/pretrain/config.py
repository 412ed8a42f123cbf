"""The recipe keys of a `pretrain` stage."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from pydantic import Field

from pipeline.config.corpus import Mixture, first_steps
from pipeline.config.inputs import InputSpec
from pipeline.config.schedule import Schedule
from pipeline.config.shapes import Dimensions, Shape, Workload
from pipeline.config.stage import ScheduleConfig, TrainingConfig
from pipeline.config.values import Count, Fraction, ModelReference, NonNegative, NonNegativeInt
from pipeline.core.errors import UsageError
from pipeline.models.architecture import Architecture


class PretrainConfig(ScheduleConfig, TrainingConfig):
    revision = 1
    product = "base"
    final_metrics = ("held_out_loss",)
    metrics = (*TrainingConfig.metrics, *final_metrics)
    unfingerprinted = TrainingConfig.unfingerprinted | {"corpus", "mixture"}
    lengths = ("steps", "epochs", "tokens")
    shorthands = MappingProxyType({"data": {"description": "With `from`: text, for which a tokenize stage is added."}})
    tuned_lr, lr_falloff = 6e-3, 0.3

    corpus: ModelReference | None = None
    """The tokenize stage or artifact to train on. By default the nearest earlier one."""
    mixture: Mixture = Field([])
    """The corpus's sources' weights by name, or a list of phases with `at` and `weights`."""
    model: Architecture = Architecture()
    """The architecture of a new model. With `from`, that model's architecture is used."""
    tokens: Count | None = None
    """How many tokens to train on, such as `10B`, instead of `steps`."""
    optimizer: Literal["adamw", "muon"] = "muon"
    """`muon` uses Muon for the hidden weight matrices and AdamW for the rest. `adamw` uses AdamW throughout."""
    weight_decay: NonNegative = 0.1
    """Weight decay, applied to the hidden weight matrices."""
    warmup_steps: NonNegativeInt = 20
    """Learning-rate warmup steps. The count is fixed, so that a longer run starts exactly as a shorter one does."""
    decay: Fraction = 0.4
    """The final fraction of the steps, over which the learning rate decays to zero."""

    @classmethod
    def spelt_out(cls, name: str, block: dict[str, Any]) -> dict[str, Any]:
        """Expand `data` with `from` into an extra tokenize stage that uses the starting model's tokenizer."""
        if not (block.get("data") and block.get("from")) or "corpus" in block:
            return {name: block}
        data_keys = {key: block[key] for key in ("data", "max_bad_rows") if key in block}
        pretrain = {key: value for key, value in block.items() if key not in data_keys} | {"corpus": f"{name}-tokens"}
        return {f"{name}-tokens": {"kind": "tokenize", "tokenizer": block["from"], **data_keys}, name: pretrain}

    def needs(self) -> dict[str, InputSpec]:
        needs = {"corpus": InputSpec(self.corpus, ("tokens",), ("tokenize",))}
        if self.start:
            needs["from"] = InputSpec(self.start, ("base", "chat"))
        elif isinstance(self.model.config, str):
            needs["model.config"] = InputSpec(self.model.config, ("base", "chat", "reward"))
        return needs

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        if self.steps:
            first_steps(
                [(each.at, []) for each in self.mixture], self.steps, self.lr_schedule(self.steps).last_undecayed
            )
        if self.start:
            return super().shape(inputs)
        if context := self.model.known_context:
            self.row_length(context)
        vocab_size, base_config = inputs["corpus"].vocab_size, inputs.get("model.config", Shape()).config
        config = self.model.hf_config(vocab_size, base_config) if vocab_size else {}
        return Shape(vocab_size, context, Dimensions.of(config))

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        work = super().workload(context, data_tokens)
        return replace(work, tokens=self.tokens or work.tokens, utilisation=0.4)

    def steps_for(self, samples: int, length: int) -> int:
        """Return the number of training steps, given a corpus of `samples` sequences of `length` tokens."""
        if not samples:
            raise UsageError(f"No shard of the corpus has {length + 1} tokens. Add text, or lower `max_length`.")
        sequences = math.ceil(self.tokens / length) if self.tokens else self.rows_to_train(samples)
        return math.ceil(sequences / self.batch_size)

    def lr_schedule(self, steps: int) -> Schedule:
        """Without `schedule`, the decay may overlap the warmup, as stored pretraining runs have it."""
        return Schedule.of(self, steps) if self.schedule else Schedule(steps, self.warmup_steps, self.decay)
