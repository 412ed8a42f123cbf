"""The recipe keys of a `tokenize` stage."""

from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from pipeline.config.conditions import RULE_SETS
from pipeline.config.corpus import CorpusSource, CorpusSources, FilterBlock, default_names
from pipeline.config.inputs import InputSpec
from pipeline.config.shapes import Shape
from pipeline.config.sources import DecontaminationSource, mixture_weights
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import Count, Fraction, ModelReference, VocabSize, one_or_more
from pipeline.data.filters import FilterChain, rules_version
from pipeline.store.inputs import Input, UserFunction
from pipeline.store.names import FUNCTION

_FIELDS = ("text", "weight", "mask")

_TestSets = Annotated[list[DecontaminationSource], Field(min_length=1), one_or_more(DecontaminationSource)]


def _flag_or_near(raw: Any) -> Any:
    """Like `or_word`, but its error names the word too."""
    try:
        return raw if raw == "near" else TypeAdapter(bool).validate_python(raw)
    except ValueError:
        raise ValueError(f"expected true, false or near, and found {raw!r:.80}") from None


def _flag_or_sources(raw: Any, info: ValidationInfo) -> Any:
    """Validate against one member of the union, since pydantic would report a mistake once for each member."""
    return raw if isinstance(raw, bool) else TypeAdapter(_TestSets).validate_python(raw, context=info.context)


class TokenizeConfig(FilterBlock, DataConfig, StageConfig):
    revision = 2
    product = "tokens"
    layout = "text"
    metrics = ("documents", "tokens", "held_out_tokens", "bytes_per_token", "megabytes_per_second")
    unfingerprinted = StageConfig.unfingerprinted | {"tokenizer", "tasks", "filter", "decontaminate"}

    data: Annotated[list[CorpusSource], Field(min_length=1), one_or_more(CorpusSource)]  # type: ignore[assignment]
    """A path, folder, glob or URL; or a source block; or a list of these."""
    tokenizer: ModelReference | None = None
    """An existing tokenizer: an artifact, a folder or a Hub model. By default one is trained."""
    vocab_size: Annotated[VocabSize, Field(ge=263)] = 32768
    """The maximum vocabulary size of a trained tokenizer, including 256 byte tokens and 7 special tokens."""
    sample_bytes: Count = 200_000_000
    """How much text the tokenizer is trained on."""
    held_out: Annotated[Fraction, Field(le=0.5)] | None = None
    """The fraction of documents held out from training. By default 1%, or about 10 MB if that is less."""
    deduplicate: Annotated[bool | Literal["near"], BeforeValidator(_flag_or_near)] = False
    """Remove exact duplicates or, with `near`, near-duplicates too. The first copy of each document is kept."""
    decontaminate: Annotated[bool | list[DecontaminationSource], BeforeValidator(_flag_or_sources)] = False
    """Drop the documents that share a 13-gram of words with the recipe's evaluation data, or with these files."""
    max_tokens: Count | None = None
    """Stop reading at this many tokens, such as `10B`. The budget is split among sources by weight, or else by size."""
    shard_bytes: Count | None = None
    """How much text goes into one shard. By default 2 MB to 256 MB, depending on the size of the corpus."""
    tasks: Count | None = None
    """How many Ray tasks run at once. By default one per CPU. The output does not depend on it."""

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        unused = [key for key in ("vocab_size", "sample_bytes") if key in self.model_fields_set]
        if self.tokenizer and unused:
            raise ValueError(f"give only one of tokenizer and {unused[0]}; `{unused[0]}=null` in an override unsets it")
        return self

    @field_validator("data", mode="before", json_schema_input_type=CorpusSource | list[CorpusSource])
    @classmethod
    def _from_store(cls, raw: Any, info: ValidationInfo) -> Any:
        return raw

    @field_validator("data")
    @classmethod
    def _name_sources(cls, sources: list[CorpusSource]) -> list[CorpusSource]:
        defaults = iter(default_names([source for source in sources if not source.name]))
        names = [source.name or next(defaults) for source in sources]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise ValueError(f"two sources have the name `{repeated[0]}`")
        return [source.model_copy(update={"name": name}) for source, name in zip(sources, names, strict=True)]

    @field_validator("data")
    @classmethod
    def _check_columns(cls, sources: list[CorpusSource]) -> list[CorpusSource]:
        unused = [
            name for source in sources for name, column in source.fields.items() if column and name not in _FIELDS
        ]
        if unused:
            raise ValueError(f"a corpus has no field `{unused[0]}` to map. A filter takes a column's own name")
        return sources

    def corpus_sources(self) -> CorpusSources:
        return CorpusSources([str(source.name) for source in self.data], mixture_weights(self.data))

    def filters(self) -> list[list[str]]:
        """Each source's filters, in the order in which they are applied."""
        return [[*source.filter, *self.filter] for source in self.data]

    def filter_chains(self, inputs: Mapping[str, Input]) -> list[FilterChain]:
        """The same, ready to apply. `inputs` is keyed by the names in the recipe."""
        functions = {name: source for name, source in inputs.items() if isinstance(source, UserFunction)}
        return [FilterChain(names, functions) for names in self.filters()]

    def filter_roles(self) -> dict[str, str]:
        """The input role of each filter that is a user's function."""
        functions = dict.fromkeys(filter(FUNCTION.fullmatch, chain(*self.filters())))
        return {function: f"filter.{number}" for number, function in enumerate(functions, 1)}

    def needs(self) -> dict[str, InputSpec]:
        needs = {role: InputSpec(function, ()) for function, role in self.filter_roles().items()}
        if self.tokenizer:
            needs["tokenizer"] = InputSpec(self.tokenizer, ())
        return needs

    def fingerprinted_settings(self) -> dict[str, Any]:
        """A function counts by its role, and so by its source and not its path."""
        settings = super().fingerprinted_settings()
        roles = self.filter_roles()
        if any(self.filters()):
            settings["filter"] = [[roles.get(name, name) for name in names] for names in self.filters()]
        if set(chain(*self.filters())) & set(RULE_SETS):
            settings["datatrove_version"] = rules_version()
        return settings

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        return Shape(inputs["tokenizer"].vocab_size if self.tokenizer else self.vocab_size, tokens=self.max_tokens)
