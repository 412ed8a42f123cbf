"""The recipe keys of a `rank` stage."""

from pydantic import Field

from pipeline.config.inputs import InputSpec
from pipeline.config.rewards import RewardsConfig
from pipeline.config.stage import StageConfig
from pipeline.config.values import ModelReference


class RankConfig(RewardsConfig):
    revision = 2
    product = "rankings"
    metrics = ("groups", "score", "tied_share")
    unfingerprinted = StageConfig.unfingerprinted | {"reward"}

    start: ModelReference | None = Field(None, alias="from")
    """The sample stage or artifact to rank. By default the nearest earlier one."""

    def reported(self) -> tuple[str, ...]:
        return (*self.metrics, *self.unscored_metrics())

    def needs(self) -> dict[str, InputSpec]:
        return {"from": InputSpec(self.start, ("samples",))} | super().needs()
