"""Checking, before anything trains, that the data has the columns that the reward functions need."""

from collections.abc import Iterable, Iterator, Mapping

from jobs.plan.answer_checks import check_answers
from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.reward_signature import RewardSignature
from pipeline.config.rewards import RewardsConfig
from pipeline.config.sources import Source
from pipeline.core.errors import UsageError, suggest
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Prompt
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.grading.grader import CHECKS
from pipeline.store.inputs import Builtin, Input, UserFunction
from stages.trl.config import TRLConfig


def check_reward_columns(stage: StageSpec, recipe: Recipe, outside: Mapping[str, Input]) -> list[str]:
    """Check the stage's rewards and its evaluations' judges, and return any warnings."""
    warnings = [warning for evaluation in stage.evaluations for warning in check_judge(evaluation, outside)]
    if isinstance(stage.config, RewardsConfig):
        # A rank stage's prompts are those of the stage that sampled them.
        is_rank = stage.config.product == "rankings"
        prompted = recipe.stages.get(stage.inputs["from"]) if is_rank else stage
        for role in stage.config.reward_weights():
            reward = outside.get(stage.inputs.get(role, ""))
            gets_more = isinstance(stage.config, TRLConfig) and isinstance(reward, UserFunction)  # TRL adds arguments.
            if prompted and not gets_more:
                warnings += _check_reward(reward, prompted.config.sources())
    return warnings


def check_judge(evaluation: Evaluation, outside: Mapping[str, Input]) -> list[str]:
    return _check_reward(outside.get(evaluation.inputs.get("judge", "")), evaluation.data)


def _check_reward(reward: Input | None, sources: list[Source]) -> list[str]:
    if sources and isinstance(reward, Builtin) and reward.attribute in CHECKS:
        return check_answers(reward.name, CHECKS[reward.attribute], files_of(sources), "prompts")
    if sources and isinstance(reward, UserFunction) and (signature := RewardSignature.read(reward)):
        _check_function(reward, signature, _prompts(sources))
    return []


def _prompts(sources: list[Source]) -> Iterator[Prompt]:
    return read_rows(files_of(sources), "prompts", DataStats())


def _check_function(function: UserFunction, signature: RewardSignature, rows: Iterable[Prompt]) -> None:
    for row in rows:
        for parameter in signature.missing(row.columns):
            raise UsageError(
                f"{function.name} has the parameter `{parameter}`, and the row {row.columns!r:.200} has no such "
                f"column. {suggest(parameter, map(str, row.columns))} If only some rows have it, give it a default"
            )
