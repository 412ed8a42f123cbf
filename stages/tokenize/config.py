"""The recipe keys of a `tokenize` stage."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import Count, Fraction, ModelReference, VocabSize


class TokenizeConfig(DataConfig, StageConfig):
    revision = 1
    product = "tokens"
    layout = "text"
    metrics = ("documents", "tokens", "held_out_tokens", "bytes_per_token", "megabytes_per_second")
    unfingerprinted = StageConfig.unfingerprinted | {"tokenizer", "tasks"}

    tokenizer: ModelReference | None = None
    """An existing tokenizer: an artifact, a folder or a Hub model. By default one is trained."""
    vocab_size: Annotated[VocabSize, Field(ge=263)] = 32768
    """The maximum vocabulary size of a trained tokenizer, including 256 byte tokens and 7 special tokens."""
    sample_bytes: Count = 200_000_000
    """How much text the tokenizer is trained on."""
    held_out: Annotated[Fraction, Field(le=0.5)] | None = None
    """The fraction of documents held out from training. By default 1%, or about 10 MB if that is less."""
    deduplicate: bool = False
    """Remove exact duplicates, keeping the first copy of each document."""
    max_tokens: Count | None = None
    """Stop reading at this many tokens, such as `10B`. The budget is split among sources by weight, or else by size."""
    shard_bytes: Count | None = None
    """How much text goes into one shard. By default 2 MB to 256 MB, depending on the size of the corpus."""
    tasks: Count | None = None
    """How many Ray tasks run at once. By default one per CPU. The output does not depend on it."""

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if self.tokenizer and "vocab_size" in self.model_fields_set:
            raise ValueError("give only one of tokenizer and vocab_size; `vocab_size=null` in an override unsets it")
        return self

    def needs(self) -> dict[str, InputSpec]:
        return {"tokenizer": InputSpec(self.tokenizer, ())} if self.tokenizer else {}

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        return Shape(inputs["tokenizer"].vocab_size if self.tokenizer else self.vocab_size, tokens=self.max_tokens)
