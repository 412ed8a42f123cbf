"""The base classes of every stage's config."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pipeline.config.evaluation import Evaluate
from pipeline.config.inputs import InputSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Shape, Workload
from pipeline.config.sources import MAX_BAD_ROWS, Data, Layout, Source, data_role, with_stored
from pipeline.config.user_code import UserCode
from pipeline.config.values import (
    BaseConfig,
    Count,
    Fraction,
    Interval,
    ModelReference,
    NonNegative,
    Positive,
    Text,
    one_or_more,
)
from pipeline.core.errors import UsageError
from pipeline.store.manifest import Product

# The size of model at which the default learning rates were tuned.
_TUNED_PARAMETERS = 2.6e6
# An adapter wants a higher rate than whole weights do: so many times theirs, up to so many times the tuned one.
_LORA_LR_FACTOR, _LORA_LR_LIMIT = 10, 3


class Lora(BaseConfig):
    rank: Count = 8
    """Of each matrix's update."""
    alpha: Positive | None = None
    """The update is scaled by `alpha` over `rank`. By default twice the rank."""
    targets: Annotated[list[str], one_or_more(str)] = Field([])
    """The layers to adapt, such as `[q_proj, v_proj]`. By default every linear one in the blocks."""


class StageConfig(BaseConfig):
    """Users subclass this through `baton.Stage`, so the names of its attributes and methods are public."""

    revision: ClassVar[int]  # Raise it when the same settings come to mean another result, as when a default changes.
    product: ClassVar[Product]
    layout: ClassVar[Layout | None] = None  # What `data` is read as.
    metrics: ClassVar[tuple[str, ...]] = ()  # What the stage itself reports, for gates to name.
    stand_ins: ClassVar[Mapping[str, str]] = {}  # Which inputs are the `judge` and so on, if `evaluate` names none.
    shorthands: ClassVar[Mapping[str, Any]] = {}  # The keys that `spelt_out` takes away, each with its schema.
    code: ClassVar[UserCode | None] = None  # Of a kind that the user wrote.
    # Left out of the settings' part of the fingerprint. Data and inputs enter it by content.
    unfingerprinted: ClassVar[frozenset[str]] = frozenset(
        {"kind", "data", "start", "max_bad_rows", "resources", "evaluate", "require"}
        | {"checkpoint_every", "keep_checkpoints"}
    )

    kind: str
    """By default the stage's name."""
    resources: Resources = Resources()
    """Laid over the recipe's."""
    evaluate: Evaluate = Evaluate()
    """Laid over the recipe's."""
    require: Annotated[list[str], one_or_more(str)] = Field([])
    """Gates, such as `rankings.accuracy > 0.6`."""

    def needs(self) -> dict[str, InputSpec]:
        """The stage's inputs, by the recipe key that names them."""
        return {}

    def sources(self) -> list[Source]:
        return self.data if isinstance(self, DataConfig) else []

    def all_needs(self) -> dict[str, InputSpec]:
        """With those of its sources of data that are in the store."""
        stored = {data_role(index): source.stored for index, source in enumerate(self.sources()) if source.stored}
        return self.needs() | {role: InputSpec(name, ("samples", "rankings")) for role, name in stored.items()}

    @classmethod
    def spelt_out(cls, name: str, block: dict[str, Any]) -> dict[str, Any]:
        """The stages that a block of the recipe stands for, by name."""
        return {name: block}

    def reported(self) -> tuple[str, ...]:
        """`metrics`, with those that its settings add."""
        return self.metrics

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result, where they differ from the defaults."""
        return self.model_dump(mode="json", exclude=set(self.unfingerprinted), exclude_defaults=True)

    def in_full(self) -> dict[str, Any]:
        """The same, defaults included."""
        return self.model_dump(mode="json", exclude=set(self.unfingerprinted))

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        """What the stage will make. Raises UsageError if the settings do not suit the inputs."""
        return Shape()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Another process cannot import a user's class, so its source goes along."""
        return self.code.reduced(self) if self.code else super().__reduce_ex__(protocol)


class DataConfig(BaseConfig):
    data: Data
    """A path, folder, glob or URL; or a source block; or a list of these."""
    max_bad_rows: Fraction = MAX_BAD_ROWS
    """The share of rows that may be unreadable before the run is refused."""

    @field_validator("data", mode="before", json_schema_input_type=Data)
    @classmethod
    def _from_store(cls, raw: Any, info: ValidationInfo) -> Any:
        return with_stored(raw, info) if getattr(cls, "layout", None) == "ranked" else raw


class TrainingConfig(StageConfig):
    """A stage that runs in the training loop."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "grad_norm", "lr", "tokens_per_second")
    final_metrics: ClassVar[tuple[str, ...]] = ()  # Those of them that come only at the end.
    tuned_lr: ClassVar[float]
    lr_falloff: ClassVar[float]  # The default rate falls with this power of the model's size.
    lengths: ClassVar[tuple[str, ...]] = ("steps", "epochs")

    start: ModelReference | None = Field(None, alias="from")
    """The model to start from: a stage, an artifact, a checkpoint, a folder or a Hub model."""
    steps: Count | None = None
    """Optimizer steps, or in PPO rollouts."""
    epochs: Positive | None = None
    """Passes over the data, in place of `steps`. The default is one."""
    batch_size: Count = 32
    """Rows in one step, over all workers."""
    max_length: Count | None = None
    """Tokens in a row. By default the model's context."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon takes the hidden matrices, and leaves the rest to AdamW."""
    lr: Positive | None = None
    """The peak learning rate. By default it follows the model's size."""
    weight_decay: NonNegative = 0.0
    """On the hidden matrices."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    best: Text | None = None
    """Hand on the checkpoint that is best by this metric, such as `rankings.accuracy`, and not the last."""
    checkpoint_every: Interval | None = None
    """Steps or a time. By default five minutes, or longer where that would cost over 5% of the time."""
    keep_checkpoints: Count = 3
    """How many of the latest are kept."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if len(given := [key for key in self.lengths if getattr(self, key) is not None]) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}; `{given[-1]}=null` in an override unsets it")
        return self

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        if context := inputs["from"].context:
            self.row_length(context)
        return inputs["from"]

    def row_length(self, context: int) -> int:
        if (self.max_length or 0) > context:
            raise UsageError(f"`max_length` is {self.max_length}, and the model's context is only {context}.")
        return self.max_length or context

    def learning_rate(self, parameters: int) -> float:
        share = min(1.0, _TUNED_PARAMETERS / parameters) ** self.lr_falloff
        return self.lr or self.tuned_lr * (min(_LORA_LR_FACTOR * share, _LORA_LR_LIMIT) if self.adapter else share)

    @property
    def adapter(self) -> Lora | None:
        return None

    def rows_to_train(self, rows: int) -> int:
        """How many rows the whole stage takes from data that has so many."""
        return self.steps * self.batch_size if self.steps else math.ceil((self.epochs or 1) * rows)

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        length = self.max_length or context
        tokens = (
            self.steps * self.batch_size * length if self.steps else data_tokens and (self.epochs or 1) * data_tokens
        )
        return Workload(int(tokens) if tokens else None, length, self.batch_size, length)


class FineTuningConfig(TrainingConfig):
    """One that goes on from a language model."""

    lora: Lora | None = None
    """Train an adapter, such as `{rank: 8}`, and leave the weights frozen."""

    @property
    def adapter(self) -> Lora | None:
        return self.lora

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("base", "chat"), ("sft", "pretrain"))}
