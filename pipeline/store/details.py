"""The `details` of a manifest: how a result was made, and what resuming it needs besides its files.

The fields' names are the stored keys. Each kind of stage sets only the fields that apply to it.
"""

from operator import not_
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from pipeline.core.hardware import hardware_name, library_versions
from pipeline.core.secrets import redacted

# How many of a history's steps a checkpoint's manifest, and a running stage, keep at hand.
FIRST_STEPS = 8
LATEST_STEPS = 64


class SparseRecord(BaseModel):
    """A part of a record that is written as it was read: unset fields are left out, and unknown keys are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    @model_serializer(mode="wrap")
    def _without_unset_fields(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialise(self).items() if key in self.model_fields_set}


class StoredSetup(SparseRecord):
    """How a stage's training was laid out on its workers."""

    engine: str
    workers: int
    device: str
    zero: int
    precision: str

    # Of Baton's training loop, as in `pipeline.training.setup.Setup`.
    micro_batch: int | None = None
    max_rows: int | None = None
    sequence_parallel: int = 1
    activation_checkpointing: bool = False
    mlp_tiles: int = 1
    offload_optimizer: bool = False
    threads: int | None = None
    compile: bool = False
    sizes: list[int] = Field(default_factory=list)
    out_of_memory_at: int | None = None

    # Of a TRL trainer.
    per_device_train_batch_size: int | None = None
    gradient_accumulation_steps: int | None = None


class MemoryUse(SparseRecord):
    """Rank 0's memory: its GPU's or, on CPU, its process's."""

    peak_bytes: int | None = None
    estimated_bytes: int | None = None


class Environment(SparseRecord):
    versions: dict[str, str]  # Of Python and the main libraries.
    hardware: str

    @classmethod
    def current(cls, gpu: str | None = None) -> Self:
        """Describe this process, which runs on the named GPU or else on the CPU."""
        return cls(versions=library_versions(), hardware=hardware_name(gpu))


class StoredStats(SparseRecord):
    """The stored form of `pipeline.data.stats.DataStats`."""

    records: int = 0
    read: int = 0
    kept: int = 0
    cut: int = 0  # Truncated rows.
    mended: dict[str, int] = Field(default_factory=dict)  # Repaired rows, by repair.
    dropped: dict[str, int] = Field(default_factory=dict)  # By reason.
    bad_rows: list[str] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list, exclude_if=not_)
    revision: int | None = None  # Of the reader.

    def redacted(self) -> Self:
        """Return a copy without secrets. The stats quote errors, such as a filter's."""
        messages = self.model_dump(include={"mended", "dropped", "bad_rows", "notices"})
        return self.model_copy(update=redacted(messages))


class SourceStats(StoredStats):
    """The stats of one source of a corpus."""

    name: str
    tokens: int
    held_out_tokens: int


class Divergence(SparseRecord):
    lasting: bool  # Whether the loss was still high at the end.
    message: str


class StoredHistory(SparseRecord):
    """Where a checkpoint's history ends, and those of its JSON lines that training needs in order to go on."""

    steps: int = 0
    segment: str = "0"  # The id of the last one. See `pipeline.store.history`.
    first: list[str] = Field(default_factory=list)
    latest: list[str] = Field(default_factory=list)
    best: str | None = None


class BeforeAndAfter(SparseRecord):
    """One prompt's completions, before and after training."""

    prompt: str
    before: str
    after: str


class StageRecipe(SparseRecord):
    """What a recipe said of one stage, in the recipe's own keys. Unlike a run's record, it travels with the result."""

    block: dict[str, Any]  # The stage's, with the recipe's `resources` and `evaluate` merged in.
    judges: dict[str, dict[str, Any]] = Field(default_factory=dict)  # Those that it uses.
    test_sets: dict[str, list[Any]] = Field(default_factory=dict)  # What `decontaminate: true` meant.
    corpus: list[dict[str, Any]] = Field(default_factory=list)  # The `name` and `weight` of each of its sources.
    evaluation_inputs: dict[str, dict[str, Any]] = Field(default_factory=dict)  # An `InputRef` by role, for `best`.
    trust_remote_code: bool = False


class Vocabulary(NamedTuple):
    size: int
    eos_id: int


class Details(SparseRecord):
    """Everything in a manifest besides its origin, files and metrics."""

    settings: dict[str, Any] = Field(default_factory=dict)  # All of the stage's recipe keys, with defaults resolved.
    recipe: StageRecipe | None = None
    environment: Environment | None = None
    account: StoredStats | None = None  # The stats of the stage's data.
    fast_paths: list[str] = Field(default_factory=list)  # Those that were in use.
    fallbacks: dict[str, str] = Field(default_factory=dict, exclude_if=not_)  # Why each of the others was turned off.

    # Of a corpus.
    vocab_size: int | None = None
    eos_id: int | None = None
    sources: list[SourceStats] = Field(default_factory=list)
    weights: list[float] | None = None  # Of the sources.

    # Of a model.
    parameters: int | None = None
    setup: StoredSetup | None = None
    memory: MemoryUse | None = None
    whole_model: bool = False  # Whether it was loaded and saved by transformers' conversion, with its whole state dict.
    divergence: Divergence | None = None
    samples: list[BeforeAndAfter] = Field(default_factory=list)

    # Of a checkpoint.
    task: dict[str, Any] = Field(default_factory=dict)  # `Task.state_dict()`.
    updates: dict[str, int] = Field(default_factory=dict)  # The number of optimizer steps, by learner.
    expert_load: dict[str, list[Any]] = Field(default_factory=dict)  # `LoadBalancer.load`, by learner.
    history: StoredHistory | None = None
    loss_monitor: dict[str, Any] | None = None  # `DivergenceMonitor.state_dict()`.
    best_step: int | None = None  # The best checkpoint so far, if the stage outputs its best.
    last_good_step: int | None = None  # While the loss is diverging: the last checkpoint before it rose.

    # Of what has been removed.
    fault: str | None = None  # How an earlier release made it wrongly, which only its files could show.

    # Of rankings.
    labels: str | None = None  # What ranked the completions.

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary of a corpus. Nothing else has one."""
        assert self.vocab_size is not None
        assert self.eos_id is not None
        return Vocabulary(self.vocab_size, self.eos_id)

    def redacted(self) -> Self:
        """Return a copy without secrets."""
        details = self.model_copy()
        if self.settings:
            details.settings = redacted(self.settings)
        if self.recipe:
            details.recipe = StageRecipe(**redacted(self.recipe.model_dump()))
        if self.account:
            details.account = self.account.redacted()
        if self.sources:
            details.sources = [source.redacted() for source in self.sources]
        return details
