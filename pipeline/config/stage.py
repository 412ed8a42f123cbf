"""The base classes of every stage's config."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from pipeline.config.branch import BRANCH
from pipeline.config.chat_template import ChatTemplateSource, is_template
from pipeline.config.corpus import CorpusSources
from pipeline.config.evaluate_block import Evaluate
from pipeline.config.inputs import InputSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Shape, Workload
from pipeline.config.sources import MAX_BAD_ROWS, Data, Layout, RowOptions, Source, data_role, with_stored
from pipeline.config.tools import ToolsConfig
from pipeline.config.user_code import UserCode
from pipeline.config.values import (
    BaseConfig,
    BatchSize,
    Context,
    Count,
    Epochs,
    Fraction,
    Interval,
    LoraRank,
    ModelReference,
    NonNegative,
    NonNegativeInt,
    Positive,
    TemplateKwargs,
    Text,
    one_or_more,
)
from pipeline.core.errors import UsageError
from pipeline.core.secrets import redacted
from pipeline.store.manifest import Product

# The model size at which the default learning rates were tuned.
_TUNED_PARAMETERS = 2.6e6
# LoRA needs a higher learning rate than full fine-tuning: lr = min(10 * lr, 3 * tuned_lr).
_LORA_LR_FACTOR = 10
_LORA_LR_LIMIT = 3


def size_scale(parameters: int, falloff: float) -> float:
    """The factor by which a default falls for a model that is larger than the one it was tuned on."""
    return min(1.0, _TUNED_PARAMETERS / parameters) ** falloff


class Lora(BaseConfig):
    rank: LoraRank = 8
    """The rank of each weight matrix's low-rank update."""
    alpha: Positive | None = None
    """The update is scaled by `alpha / rank`. Defaults to `2 * rank`."""
    targets: Annotated[list[str], one_or_more(str)] = Field([])
    """The modules to adapt, such as `[q_proj, v_proj]`. Defaults to every linear layer in the transformer blocks."""


class StageConfig(BaseConfig):
    """The base config of every stage. Users subclass it through `baton.Stage`, so its members' names are public."""

    revision: ClassVar[int]  # Raise it when the same recipe gives a different result, as when a default changes.
    product: ClassVar[Product]
    layout: ClassVar[Layout | None] = None  # The row layout that `data` is parsed into.
    metrics: ClassVar[tuple[str, ...]] = ()  # The metrics that the stage itself reports, which gates may name.
    # Maps an evaluation role, such as `judge`, to the input that it defaults to.
    placeholders: ClassVar[Mapping[str, str]] = {}
    # The keys that `expand_shorthands` expands, each with its JSON Schema.
    shorthands: ClassVar[Mapping[str, Any]] = {}
    code: ClassVar[UserCode | None] = None  # The source code of a user-defined stage.
    # Settings that are excluded from the fingerprint. Data and inputs enter it by their content digests instead.
    unfingerprinted: ClassVar[frozenset[str]] = frozenset(
        {"kind", "data", "start", "branch", "max_bad_rows", "resources", "evaluate", "require"}
        | {"checkpoint_every", "keep_checkpoints", "stop_on_divergence"}
    )

    kind: str
    """The kind of stage. Defaults to the stage's name."""
    resources: Resources = Resources()
    """Overrides the recipe's `resources`, key by key."""
    evaluate: Evaluate = Evaluate()
    """Overrides the recipe's `evaluate`, key by key."""
    require: Annotated[list[str], one_or_more(str)] = Field([])
    """Gates that the stage's metrics must pass, such as `rankings.accuracy > 0.6`."""

    def needs(self) -> dict[str, InputSpec]:
        """Return the stage's inputs, keyed by the recipe key that names them."""
        return {}

    def sources(self) -> list[Source]:
        return self.data if isinstance(self, DataConfig) else []

    def all_needs(self) -> dict[str, InputSpec]:
        """Return `needs()`, plus the data sources that are stages or artifacts."""
        stored = {data_role(index): source.stored for index, source in enumerate(self.sources()) if source.stored}
        return self.needs() | {role: InputSpec(name, ("samples", "rankings")) for role, name in stored.items()}

    @classmethod
    def expand_shorthands(cls, name: str, block: dict[str, Any]) -> dict[str, Any]:
        """Expand a recipe block's shorthands into one or more stage blocks, keyed by name."""
        return {name: block}

    def reported(self) -> tuple[str, ...]:
        """Return `metrics`, plus any metrics that the settings enable."""
        return self.metrics

    def usable_placeholders(self) -> Mapping[str, str]:
        """Return `placeholders`, less any that the settings rule out."""
        return self.placeholders

    def reports_any_metric(self) -> bool:
        """Whether the stage may report metrics besides `reported()`, whose names are not known beforehand."""
        return False

    def corpus_sources(self) -> CorpusSources | None:
        """The sources of the corpus that the stage makes, if it makes one."""
        return None

    def counts_as(self) -> str:
        """The kind by which a later stage finds this one as its default input."""
        return self.kind

    def implied_settings(self, resources: Resources) -> dict[str, Any]:
        """Return anything else that decides the result, for the fingerprint."""
        return {}

    def fingerprinted_settings(self) -> dict[str, Any]:
        """Return the fingerprinted settings: those that affect the result and differ from their defaults."""
        return self.model_dump(mode="json", exclude=set(self.unfingerprinted), exclude_defaults=True)

    def resolved_settings(self) -> dict[str, Any]:
        """Return the settings that affect the result, including those at their defaults. Secrets are masked."""
        return redacted(self.model_dump(mode="json", exclude=set(self.unfingerprinted)))

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        """Infer the shape of the stage's output. Raises UsageError if the settings are incompatible with the inputs."""
        return Shape()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a user-defined config with its source code, since another process cannot import its class."""
        return self.code.reduced(self) if self.code else super().__reduce_ex__(protocol)


class DataConfig(BaseConfig):
    """The settings of a stage that reads data files."""

    data: Data
    """A path, folder, glob or URL; or a source block; or a list of these."""
    max_bad_rows: Fraction = MAX_BAD_ROWS
    """The fraction of rows that may be unreadable before the run fails."""

    @field_validator("data", mode="before", json_schema_input_type=Data)
    @classmethod
    def _from_store(cls, raw: Any, info: ValidationInfo) -> Any:
        return with_stored(raw, info) if getattr(cls, "layout", None) == "ranked" else raw


class ChatDataConfig(DataConfig):
    """The settings of a stage whose rows are rendered with a chat template."""

    chat_template_kwargs: TemplateKwargs = Field({})
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's own take precedence."""

    @model_validator(mode="before")
    @classmethod
    def _check_tasks_are_given(cls, raw: Any) -> Any:
        if issubclass(cls, ToolsConfig) and isinstance(raw, dict) and raw.get("environment") and "data" not in raw:
            raise ValueError(
                "`data` is required. If `reset` makes up its own tasks, name a .jsonl file whose one line is `{}`, "
                "and set `steps`"
            )
        return raw

    def row_options(self) -> RowOptions:
        has_environment = isinstance(self, ToolsConfig) and bool(self.environment)
        return RowOptions(self.chat_template_kwargs, has_environment=has_environment)


class SupervisedDataConfig(ChatDataConfig):
    """The settings of a stage that learns from its data's own completions, and so can be validated on some of them."""

    held_out: Annotated[Fraction, Field(le=0.5)] | None = None
    """The fraction of the prompts to keep out of training, and to report `held_out_loss` on."""


def held_out_fraction(config: BaseConfig) -> float:
    """The fraction of a stage's prompts that it validates on. A `held_out` key of a user's own stage does not count."""
    if isinstance(config, SupervisedDataConfig) and config.held_out:
        return config.held_out
    return 0.0


class PreferenceDataConfig(SupervisedDataConfig):
    """The settings of a stage that learns from ranked completions."""

    keep_disputed_pairs: bool = False
    """Keep a pair whose own scores or margin say that it is a tie, or that `rejected` is better."""

    def row_options(self) -> RowOptions:
        return RowOptions(self.chat_template_kwargs, self.keep_disputed_pairs)


class ScheduleConfig(BaseConfig):
    """The settings of the learning-rate schedule. A stage may give them other defaults."""

    warmup_steps: NonNegativeInt | None = None
    """Learning-rate warmup steps. Defaults to 5% of the steps, up to 100, or in RL up to 20."""
    decay: Fraction = 0.9
    """The final fraction of the steps, over which the learning rate decays to zero."""
    schedule: Literal["linear", "cosine", "constant"] | None = None
    """The shape of the decay. If it is set and `decay` is not, the decay begins as soon as the warmup ends."""

    @model_validator(mode="before")
    @classmethod
    def _decay_throughout(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("schedule"):
            return {"decay": 1.0} | raw
        return raw


class TrainingConfig(StageConfig):
    """The base config of a stage that runs in the training loop."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "grad_norm", "lr", "tokens_per_second", "padding_share")
    final_metrics: ClassVar[tuple[str, ...]] = ()  # The subset of `metrics` that is reported only at the end.
    tuned_lr: ClassVar[float]
    lr_falloff: ClassVar[float]  # The default lr is tuned_lr * size_scale(parameters, lr_falloff).
    lengths: ClassVar[tuple[str, ...]] = ("steps", "epochs")  # Mutually exclusive ways to set the training length.

    start: ModelReference | None = Field(None, alias="from")
    """The model to start from: a stage, an artifact, a checkpoint, a folder or a Hub model."""
    branch: Text | None = None
    """A checkpoint to go on from with all its state, as `NAME/STAGE@STEP`. `from` takes only the weights."""
    steps: Count | None = None
    """The number of optimizer steps, or in PPO of rollouts."""
    epochs: Epochs | None = None
    """The number of epochs, as an alternative to `steps`. Defaults to 1."""
    batch_size: BatchSize = 32
    """The global batch size: rows per step, across all workers."""
    max_length: Context | None = None
    """The maximum sequence length in tokens. Defaults to the model's context length."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer. Muon updates the hidden weight matrices, and leaves the other parameters to AdamW."""
    lr: Positive | None = None
    """The peak learning rate. The default depends on the model's size."""
    weight_decay: NonNegative = 0.0
    """Weight decay, applied to the hidden weight matrices."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    best: Text | None = None
    """Output the best checkpoint by this metric, such as `rankings.accuracy`, instead of the last."""
    stop_on_divergence: bool = True
    """Fail the run if the loss blows up and stays high. If false, only warn."""
    checkpoint_every: Interval | None = None
    """The checkpoint interval, in steps or as a time. Defaults to 5min, or longer to keep the overhead within 5%."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [key for key in self.lengths if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}; `{given[-1]}=null` in an override unsets it")
        return self

    def all_needs(self) -> dict[str, InputSpec]:
        needs = super().all_needs()
        if self.branch:
            needs[BRANCH] = InputSpec(self.branch, ())
        return needs

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        context = inputs["from"].context
        if context:
            self.row_length(context)
        return inputs["from"]

    def row_length(self, context: int) -> int:
        """Return the maximum sequence length, and check that it fits the model's context."""
        if (self.max_length or 0) > context:
            raise UsageError(f"`max_length` is {self.max_length}, and the model's context is only {context}.")
        return self.max_length or context

    def learning_rate(self, parameters: int) -> float:
        """Return `lr` if it is set, or else the default for a model of this size."""
        if self.lr:
            return self.lr
        scale = size_scale(parameters, self.lr_falloff)
        if self.adapter:
            return self.tuned_lr * min(_LORA_LR_FACTOR * scale, _LORA_LR_LIMIT)
        return self.tuned_lr * scale * self._default_lr_multiplier(parameters)

    def _default_lr_multiplier(self, parameters: int) -> float:
        """How the stage's other settings change the default rate, when all weights are trained."""
        return 1.0

    @property
    def adapter(self) -> Lora | None:
        return None

    def reported(self) -> tuple[str, ...]:
        validated = ("loss", "accuracy", "margin") if held_out_fraction(self) else ()
        return (*self.metrics, *(f"held_out_{name}" for name in validated if name in self.metrics))

    def rows_to_train(self, rows: int) -> int:
        """Return the total number of rows that the stage trains on, given a dataset of `rows` rows."""
        return self.steps * self.batch_size if self.steps else math.ceil((self.epochs or 1) * rows)

    def workload(self, context: int, data_tokens: int | None) -> Workload:
        """Describe the stage's workload, for time and memory estimates."""
        length = self.max_length or context
        tokens = None
        if self.steps:
            tokens = self.steps * self.batch_size * length
        elif data_tokens:
            tokens = int((self.epochs or 1) * data_tokens)
        return Workload(tokens, length, self.batch_size, length)


class FineTuningConfig(TrainingConfig):
    """The base config of a stage that fine-tunes a language model."""

    lora: Lora | None = None
    """Train a LoRA adapter, such as `{rank: 8}`, and keep the base weights frozen."""
    chat_template: ChatTemplateSource | None = None
    """A `.jinja` file or another model, whose chat template replaces the starting model's own."""

    @property
    def adapter(self) -> Lora | None:
        return self.lora

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("base", "chat"), ("sft", "pretrain"))}

    def all_needs(self) -> dict[str, InputSpec]:
        needs = super().all_needs()
        if self.chat_template and not is_template(self.chat_template):
            needs["chat_template"] = InputSpec(self.chat_template, ())
        return needs

    def fingerprinted_settings(self) -> dict[str, Any]:
        """Another model enters the fingerprint by its content, as every input does, and not by its name."""
        settings = super().fingerprinted_settings()
        if "chat_template" in self.all_needs():
            del settings["chat_template"]
        return settings
