"""The recipe keys of a `sample` stage."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.stage import DataConfig, StageConfig
from pipeline.config.values import Count, ModelReference, Positive, one_or_more
from pipeline.core.limits import RESPONSES

Models = Annotated[list[ModelReference], one_or_more(str)]


class SampleConfig(DataConfig, StageConfig):
    revision = 1
    product = "samples"
    layout = "prompts"
    metrics = ("prompts", "replies", "distinct_share", "eos_share")
    unfingerprinted = StageConfig.unfingerprinted | {"instructions"}

    start: Models = Field([], alias="from")
    """The model that replies, or a list of them, which take turns. By default the nearest earlier one."""
    replies: Annotated[Count, Field(ge=2, le=RESPONSES)] = 4
    """To each prompt, from all the models together."""
    limit: Count | None = None
    """Take only so many prompts."""
    max_new_tokens: Count = 256
    """The longest reply."""
    temperature: Positive = 1.0
    """Of the sampling."""
    instructions: str = "Rank the replies from best to worst."
    """What raters are told. Changing it samples nothing anew."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.start) > self.replies:
            raise ValueError(f"{len(self.start)} models need at least as many `replies`")
        if any(each.weight for each in self.data):
            raise ValueError("it takes its prompts in order, so their sources have no `weight`")
        return self

    def needs(self) -> dict[str, InputSpec]:
        names = enumerate(self.start or [None], 1)
        return {f"from.{number}" if number > 1 else "from": InputSpec(name, ("chat", "base")) for number, name in names}
