"""Planning a `distill` stage: checking its teacher."""

from pipeline.config.recipe import StageSpec
from pipeline.core.errors import UsageError
from pipeline.planning.checks import CheckContext
from pipeline.planning.reference_checks import check_vocabulary
from pipeline.planning.training import RolloutKind


class DistillKind(RolloutKind):
    def check_model(self, stage: StageSpec, context: CheckContext) -> None:
        super().check_model(stage, context)
        with context.at(stage, "teacher"):
            if stage.inputs["teacher"] == stage.inputs["from"]:
                raise UsageError(
                    f"`{stage.inputs['from']}` is both the teacher and the student, so there is nothing to learn. "
                    "Name the student in `from`."
                )
            check_vocabulary(stage, "teacher", context)
