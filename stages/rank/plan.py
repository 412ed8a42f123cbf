"""Planning a `rank` stage, whose prompts are those of the stage that sampled them."""

from pipeline.config.recipe import StageSpec
from pipeline.planning.checks import CheckContext
from pipeline.planning.inference import InferenceKind
from pipeline.planning.reward_checks import check_rewards
from stages.rank.config import RankConfig


class RankKind(InferenceKind):
    def check(self, stage: StageSpec, context: CheckContext) -> None:
        assert isinstance(stage.config, RankConfig)
        sampling = context.recipe.stages.get(stage.inputs["from"])
        if sampling:
            check_rewards(stage, stage.config.reward_weights(), sampling, context)
