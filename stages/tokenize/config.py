"""The recipe keys of a `tokenize` stage."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import Count, Fraction, ModelReference


class TokenizeConfig(DataConfig, StageConfig):
    revision = 1
    product = "tokens"
    layout = "text"
    metrics = ("documents", "tokens", "held_out_tokens", "bytes_per_token", "megabytes_per_second")
    unfingerprinted = StageConfig.unfingerprinted | {"tokenizer", "tasks"}

    tokenizer: ModelReference | None = None
    """An existing tokenizer: an artifact, a folder or a Hub model. By default one is trained."""
    vocab_size: Annotated[Count, Field(ge=263)] = 32768
    """The most tokens that a trained tokenizer may have, counting 256 bytes and 7 special ones."""
    sample_bytes: Count = 200_000_000
    """How much text it is trained on."""
    held_out: Annotated[Fraction, Field(le=0.5)] | None = None
    """The share of documents kept from training. By default 1%, or about 10 MB if that is less."""
    deduplicate: bool = False
    """Keep only the first of documents that are exactly alike."""
    max_tokens: Count | None = None
    """Stop reading at so many tokens, such as `10B`. Sources share them by weight, or else by size."""
    shard_bytes: Count | None = None
    """How much text makes one shard. By default from 2 MB to 256 MB, by the size of the corpus."""
    tasks: Count | None = None
    """How many Ray tasks run at once. By default one for each CPU. The output does not depend on it."""

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if self.tokenizer and "vocab_size" in self.model_fields_set:
            raise ValueError("give only one of tokenizer and vocab_size; `vocab_size=null` in an override unsets it")
        return self

    def needs(self) -> dict[str, InputSpec]:
        return {"tokenizer": InputSpec(self.tokenizer, ())} if self.tokenizer else {}

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        return Shape(inputs["tokenizer"].vocab_size if self.tokenizer else self.vocab_size, tokens=self.max_tokens)
