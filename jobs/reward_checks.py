"""Checking, before anything trains, that the data has the columns that the reward functions need."""

from collections.abc import Iterable, Iterator, Mapping

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.reward_signature import RewardSignature
from pipeline.config.rewards import RewardsConfig
from pipeline.config.sources import Source, normalize_column
from pipeline.core.errors import UsageError, suggest
from pipeline.data.answers import expected_number, expected_text
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Prompt
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.store.inputs import Builtin, Function, Input
from stages.trl.config import TRLConfig


def check_reward_columns(stage: StageSpec, recipe: Recipe, outside: Mapping[str, Input]) -> None:
    for names, sources in _rewards_and_their_data(stage, recipe):
        for name in names if sources else ():
            if isinstance(reward := outside.get(name), Function) and (signature := RewardSignature.read(reward)):
                _check_function(reward, signature, _prompts(sources))
            elif isinstance(reward, Builtin) and reward.attribute != "think_format":
                _check_answers(reward, _prompts(sources))


def _rewards_and_their_data(stage: StageSpec, recipe: Recipe) -> Iterator[tuple[list[str], list[Source]]]:
    if isinstance(stage.config, RewardsConfig) and not isinstance(stage.config, TRLConfig):  # TRL adds arguments.
        # A rank stage's prompts are those of the stage that sampled them.
        prompted = stage if stage.config.layout else recipe.stages.get(stage.inputs["from"])
        yield (
            [stage.inputs[role] for role in stage.config.reward_weights()],
            prompted.config.sources() if prompted else [],
        )
    for evaluation in stage.evaluations:
        if judge := evaluation.inputs.get("judge"):
            yield [judge], evaluation.data


def _prompts(sources: list[Source]) -> Iterator[Prompt]:
    return read_rows(files_of(sources), "prompts", DataStats())


def _check_function(function: Function, signature: RewardSignature, rows: Iterable[Prompt]) -> None:
    for row in rows:
        for parameter in signature.missing(row.columns):
            raise UsageError(
                f"{function.name} has the parameter `{parameter}`, and the row {row.columns!r:.200} has no such "
                f"column. {suggest(parameter, map(str, row.columns))} If only some rows have it, give it a default"
            )


def _check_answers(reward: Builtin, rows: Iterable[Prompt]) -> None:
    read = expected_number if reward.attribute == "number" else expected_text
    names, answered = set[str](), False
    for row in rows:
        columns = {normalize_column(name): value for name, value in row.columns.items()}
        try:
            answered |= read(columns.get("answer")) not in (None, "")
        except ValueError as error:
            raise UsageError(f"{reward.name} cannot check the row {row.columns!r:.200}: {error}") from None
        names |= set(map(str, row.columns))
    if not answered:
        raise UsageError(
            f"{reward.name} checks against a column called `answer`, which no row has filled in. "
            f"The columns are {', '.join(sorted(names)):.200}"
        )
