"""What a stage's estimate is made from, and what it holds. No model is loaded for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from pipeline.config.shapes import Shape
from pipeline.data.shard_files import tokens_by_source
from pipeline.io.files import DataFile
from pipeline.planning.lengths import BYTES_PER_TOKEN
from pipeline.planning.source_mix import SourceMix
from pipeline.store.ancestry import descends_from_published
from pipeline.store.inputs import Input, Stored
from pipeline.training.workloads import model_shape

_COMPRESSION_RATIO = 2.5
_PLAIN_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".arrow")


@dataclass(frozen=True)
class RolloutEstimate:
    """The cost of a stage's rollout workers. Sizes are those of one."""

    workers: int
    memory_bytes: int  # The least. The KV cache takes more if memory is free.
    host_bytes: int  # Beside a GPU's.
    decode_batch: int  # Of completions of full length.
    seconds: float | None  # Of sampling and scoring, without the tools' time.


@dataclass(frozen=True)
class Estimate:
    """One stage's estimated cost. A field that cannot be estimated is None."""

    tokens: int | None = None
    parameters: int | None = None
    flops: float | None = None
    seconds: float | None = None
    hardware: str | None = None
    workers: int | None = None
    zero: int | None = None
    layout: dict[str, int | bool] | None = None  # The fields of the `TrainingLayout` that a new run would choose.
    layout_reason: str | None = None  # That layout in words, and why it is chosen.
    memory_bytes: dict[int, int] | None = None  # A worker's expected peak with that layout, by ZeRO stage.
    checkpoint_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    tokens_per_reduction: int | None = None  # On one worker, between two reductions of the gradients.
    epochs: dict[str, float] | None = None  # How many times each source is read.
    rows: dict[str, int] | None = None  # In fine-tuning: how many of each source's rows are trained on.
    sources: list[str] = field(default_factory=list)  # Both of those in words, with the rows that are dropped.
    settings: dict[str, float] | None = None  # The values of those that may follow from the model's size.
    stored_bytes: int | None = None  # What this run adds to the store: the artifact, and the checkpoints that stay.
    rollout_workers: RolloutEstimate | None = None
    trainer_seconds: float | None = None  # With rollout workers: the trainers' part of `seconds`, which may overlap.


@dataclass(frozen=True)
class Output:
    """What is known of an external input or a stage's artifact, which may not exist yet."""

    shape: Shape = field(default_factory=Shape)
    tokenizer: Input | None = None  # An existing input that has its tokenizer.
    source_tokens: Sequence[float] = ()  # Of a corpus: each source's tokens.
    is_published: bool = False  # Of a model: whether it is a published one, or descends from one.

    @classmethod
    def of(cls, source: Input) -> Self:
        if isinstance(source, Stored) and source.product() == "tokens":
            manifest = source.snapshot.manifest
            shape = Shape(manifest.details.vocabulary.size, tokens=int(manifest.metrics["tokens"]))
            return cls(shape, source, tokens_by_source(source.snapshot))
        shape = model_shape(source)
        return cls(shape, source, is_published=bool(shape.config) and descends_from_published(source))


@dataclass(frozen=True)
class EstimateContext:
    """What is known of one stage before the run."""

    inputs: Mapping[str, Output]  # By role.
    files: list[DataFile]
    shape: Shape  # As the config infers it from the inputs.
    artifact: Stored | None  # If the stage is cached.
    source_mix: SourceMix | None = None  # If its checks have read its rows.

    @property
    def tokenizer(self) -> Input | None:
        """An existing input that has the stage's tokenizer."""
        parent = self.inputs.get("from") or self.inputs.get("corpus") or Output()
        return self.artifact or parent.tokenizer

    @property
    def data_tokens(self) -> int | None:
        """The tokens in the stage's files or, if it has none, in its corpus."""
        return tokens_in(self.files) or self.inputs.get("corpus", Output()).shape.tokens


def tokens_in(files: Sequence[DataFile]) -> int | None:
    """Estimate the number of tokens from the files' sizes."""
    text_bytes = 0.0
    for file in files:
        is_plain = file.name.lower().endswith(_PLAIN_SUFFIXES)
        text_bytes += file.size if is_plain else file.size * _COMPRESSION_RATIO
    return int(text_bytes / BYTES_PER_TOKEN) or None
