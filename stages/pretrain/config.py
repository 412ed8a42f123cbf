"""The recipe keys of a `pretrain` stage."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.config.corpus import Mixture, check_phase_order
from pipeline.config.inputs import InputSpec
from pipeline.config.schedule import Schedule
from pipeline.config.shapes import Dimensions, Shape, Workload
from pipeline.config.stage import ScheduleConfig, TrainingConfig
from pipeline.config.values import (
    BatchSize,
    Count,
    Fraction,
    ModelReference,
    NonNegative,
    NonNegativeInt,
    Positive,
    or_word,
)
from pipeline.core.errors import UsageError
from pipeline.models.architecture import WIDE, Architecture
from stages.pretrain import scaling

OPTIMAL = "optimal"
# The learning rate for training from scratch would make a published model, or one made from it, forget much.
_CONTINUED_PRETRAINING_LR_FACTOR = 0.05


class PretrainConfig(ScheduleConfig, TrainingConfig):
    revision = 3
    product = "base"
    final_metrics = ("held_out_loss",)
    metrics = (*TrainingConfig.metrics, *final_metrics)
    unfingerprinted = TrainingConfig.unfingerprinted | {"corpus", "mixture"}
    lengths = ("steps", "epochs", "tokens")
    shorthands = MappingProxyType({"data": {"description": "With `from`: text, for which a tokenize stage is added."}})
    tuned_lr = 6e-3
    lr_falloff = 0.3

    corpus: ModelReference | None = None
    """The tokenize stage or artifact to train on. By default the nearest earlier one."""
    mixture: Mixture = Field([])
    """The corpus's sources' weights by name, or a list of phases with `at` and `weights`."""
    model: Architecture = Architecture()
    """The architecture of a new model. With `from`, only `context` and `rope_base` can differ from its own."""
    initialisation: Literal["baton", "transformers"] = "baton"
    """Small blocks and larger embeddings, or transformers' default, which a `config` with a `model_type` always has."""
    tokens: Annotated[Any, or_word(OPTIMAL, Count)] = None
    """How many tokens to train on, such as `10B`, or `optimal` for 20 a parameter, instead of `steps`."""
    batch_size: Annotated[Any, or_word(OPTIMAL, BatchSize)] = 32
    """The global batch size in sequences, or `optimal` for one that suits the number of tokens."""
    optimizer: Literal["adamw", "muon"] = "muon"
    """`muon` uses Muon for the hidden weight matrices and AdamW for the rest. `adamw` uses AdamW throughout."""
    muon: Literal["tuned", "plain"] = "tuned"
    """`tuned` adds momentum warmup, per-head orthogonalisation of queries and keys, and per-neuron normalisation."""
    beta2: Annotated[Fraction, Field(lt=1)] | None = None
    """Adam's beta2. By default from 0.99 for a batch of 4,096 tokens down to 0.95 for one of 20,000."""
    embedding_lr_factor: Positive = 2.0
    """The embeddings' learning rate, as a multiple of `lr`."""
    weight_decay: NonNegative = 0.2
    """Weight decay, applied to the hidden weight matrices."""
    warmup_steps: NonNegativeInt | None = None
    """Learning-rate warmup steps. By default 10 or, for a new model of width 768 or more, up to 40."""
    decay: Fraction = 0.8
    """The final fraction of the steps, over which the learning rate decays to zero."""

    @classmethod
    def expand_shorthands(cls, name: str, block: dict[str, Any]) -> dict[str, Any]:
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
            check_phase_order(self.mixture, self.steps, self.lr_schedule(self.steps).last_undecayed)
        if self.start:
            start = inputs["from"]
            if self.model.context:
                dimensions = replace(start.dimensions, context=self.model.context) if start.dimensions else None
                start = replace(start, context=self.model.context, dimensions=dimensions)
            return super().shape({"from": start})
        context = self.model.known_context
        if context:
            self.row_length(context)
        vocab_size = inputs["corpus"].vocab_size
        base_config = inputs.get("model.config", Shape()).config
        config = self.model.hf_config(vocab_size, base_config) if vocab_size else {}
        return Shape(vocab_size, context, Dimensions.of(config))

    @model_validator(mode="after")
    def _check_optimal(self) -> Self:
        if self.batch_size == OPTIMAL and self.steps:
            raise ValueError(
                "`batch_size: optimal` follows from the tokens, so give `tokens` or `epochs`, and not `steps`"
            )
        return self

    def fingerprinted_settings(self) -> dict[str, Any]:
        """A `weight_decay` that is written out overrides the rule for scale, even if it equals the default."""
        settings = super().fingerprinted_settings()
        if self.follows_rules and "weight_decay" in self.model_fields_set:
            settings["weight_decay"] = self.weight_decay
        return settings

    def _default_lr_multiplier(self, parameters: int) -> float:
        is_tuned = self.optimizer == "muon" and self.muon == "tuned" and not self.start
        return scaling.small_model_lr_factor(parameters) if is_tuned else 1.0

    @property
    def follows_rules(self) -> bool:
        return OPTIMAL in (self.tokens, self.batch_size)

    def resolved(self, dims: Dimensions, length: int, corpus_tokens: int, published: bool) -> Self:
        """Return a copy with a value for each setting that depends on the model, its sequence length or the corpus."""
        parameters = dims.parameters
        lr = self.learning_rate(parameters)
        if published and not self.lr:
            lr *= _CONTINUED_PRETRAINING_LR_FACTOR
        values: dict[str, Any] = {"lr": lr, "batch_size": self.batch_size}
        if self.tokens == OPTIMAL:
            values["tokens"] = scaling.TOKENS_PER_PARAMETER * parameters
        tokens = max(values.get("tokens") or self.tokens or (self.epochs or 1) * corpus_tokens, 1)
        if self.batch_size == OPTIMAL:  # A power of two, so that it splits evenly among workers.
            values["batch_size"] = 2 ** max(0, round(math.log2(scaling.batch_tokens(tokens) / length)))
        steps = self.steps or math.ceil(tokens / length / values["batch_size"])
        if self.follows_rules and "weight_decay" not in self.model_fields_set:
            values["weight_decay"] = scaling.weight_decay(lr, steps, tokens / parameters)
        values["warmup_steps"] = self._warmup_steps(steps, dims.width)
        values["beta2"] = scaling.beta2(values["batch_size"] * length) if self.beta2 is None else self.beta2
        return self.model_copy(update=values)

    def _warmup_steps(self, steps: int, width: int) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        warmup = scaling.warmup_steps(steps) if self.follows_rules else scaling.MIN_WARMUP_STEPS
        if not self.start and width >= WIDE:
            return max(warmup, scaling.wide_model_warmup_steps(steps))
        return warmup

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        work = super().workload(context, data_tokens)
        return replace(work, tokens=self.tokens or work.tokens, utilisation=0.4, equal_lengths=True)

    def steps_for(self, samples: int, length: int) -> int:
        """Return the number of training steps, given a corpus of `samples` sequences of `length` tokens."""
        if not samples:
            raise UsageError(f"No shard of the corpus has {length + 1} tokens. Add text, or lower `max_length`.")
        sequences = math.ceil(self.tokens / length) if self.tokens else self.rows_to_train(samples)
        return math.ceil(sequences / self.batch_size)

    def lr_schedule(self, steps: int) -> Schedule:
        """Without `schedule`, the decay may overlap the warmup, as stored pretraining runs have it."""
        warmup = scaling.MIN_WARMUP_STEPS if self.warmup_steps is None else self.warmup_steps
        if self.schedule:
            return Schedule.of(self.model_copy(update={"warmup_steps": warmup}), steps)
        return Schedule(steps, warmup, self.decay)
