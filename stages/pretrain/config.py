"""The recipe keys of a `pretrain` stage."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Dimensions, Shape, Workload
from pipeline.config.stage import TrainingConfig
from pipeline.config.values import Count, Fraction, ModelReference, NonNegative, NonNegativeInt
from pipeline.core.errors import UsageError
from pipeline.models.architecture import Architecture


class PretrainConfig(TrainingConfig):
    revision = 1
    product = "base"
    final_metrics = ("held_out_loss",)
    metrics = (*TrainingConfig.metrics, *final_metrics)
    unfingerprinted = TrainingConfig.unfingerprinted | {"corpus"}
    lengths = ("steps", "epochs", "tokens")
    shorthands = MappingProxyType({"data": {"description": "With `from`: text, for which a tokenize stage is added."}})
    tuned_lr, lr_falloff = 6e-3, 0.3

    corpus: ModelReference | None = None
    """A tokenize stage or artifact. By default the nearest earlier one."""
    model: Architecture = Architecture()
    """The shape of a new model. With `from`, that model decides."""
    tokens: Count | None = None
    """How many to train on, such as `10B`, in place of `steps`."""
    optimizer: Literal["adamw", "muon"] = "muon"
    """Muon takes the hidden matrices, and leaves the rest to AdamW."""
    weight_decay: NonNegative = 0.1
    """On the hidden matrices."""
    warmup_steps: NonNegativeInt = 20
    """A fixed number, so that a longer run begins as a shorter one did."""
    decay: Fraction = 0.4
    """The share of the steps over which the rate falls to zero."""

    @classmethod
    def spelt_out(cls, name: str, block: dict[str, Any]) -> dict[str, Any]:
        """With `from`, `data` stands for a tokenize stage that has that model's tokenizer."""
        if not (block.get("data") and block.get("from")) or "corpus" in block:
            return {name: block}
        reading = {key: block[key] for key in ("data", "max_bad_rows") if key in block}
        own = {key: value for key, value in block.items() if key not in reading} | {"corpus": f"{name}-tokens"}
        return {f"{name}-tokens": {"kind": "tokenize", "tokenizer": block["from"], **reading}, name: own}

    def needs(self) -> dict[str, InputSpec]:
        needs = {"corpus": InputSpec(self.corpus, ("tokens",), ("tokenize",))}
        if self.start:
            needs["from"] = InputSpec(self.start, ("base", "chat"))
        elif isinstance(self.model.config, str):
            needs["model.config"] = InputSpec(self.model.config, ("base", "chat", "reward"))
        return needs

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        if self.start:
            return super().shape(inputs)
        if context := self.model.known_context:
            self.row_length(context)
        vocab_size, named = inputs["corpus"].vocab_size, inputs.get("model.config", Shape()).config
        config = self.model.hf_config(vocab_size, named) if vocab_size else {}
        return Shape(vocab_size, context, Dimensions.of(config))

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        work = super().workload(context, data_tokens)
        return replace(work, tokens=self.tokens or work.tokens, utilisation=0.4)

    def steps_for(self, samples: int, length: int) -> int:
        if not samples:
            raise UsageError(f"No shard of the corpus has {length + 1} tokens. Add text, or lower `max_length`.")
        wanted = math.ceil(self.tokens / length) if self.tokens else self.rows_to_train(samples)
        return math.ceil(wanted / self.batch_size)
