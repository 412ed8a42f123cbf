"""Trying a stage's tools and environment on a row, before anything trains. No tool is called."""

import sys
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import closing, redirect_stdout
from itertools import islice
from typing import TypeVar

from pipeline.config.evaluation import Evaluation
from pipeline.config.recipe import StageSpec
from pipeline.config.rewards import RewardsConfig
from pipeline.config.sources import Layout, RowOptions, Source
from pipeline.config.stage import ChatDataConfig
from pipeline.config.tools import ENVIRONMENT, ENVIRONMENT_REWARD, ToolsConfig
from pipeline.core.errors import UsageError
from pipeline.data.layouts import read_rows
from pipeline.data.rows import Prompt, Question
from pipeline.data.sources import files_of
from pipeline.data.stats import DataStats
from pipeline.episodes.session import Session, Waiting
from pipeline.episodes.toolbox import Toolbox
from pipeline.planning.checks import CheckContext
from pipeline.planning.data_checks import check_encodable
from pipeline.store.inputs import Input

T = TypeVar("T")

_ROWS = 20


def check_stage_tools(stage: StageSpec, context: CheckContext) -> None:
    config = stage.config
    if not isinstance(config, ToolsConfig) or not config.has_tools or stage.name in context.failed:
        return
    assert isinstance(config, ChatDataConfig)
    with context.at(stage, ENVIRONMENT if config.environment else "tools"):
        inputs = {role: context.ready[name] for role, name in config.tool_inputs().items()}
        rows = _first_rows(config.sources(), "prompts", config.row_options())
        tried = inputs, config.sources()
        toolbox, is_random = context.checks.once(_try_toolbox, config, inputs, rows, depends_on=tried)
        if is_random:
            context.warnings.append(
                f"`{toolbox.environment_name}.reset` gave two different texts for one row. So the episodes of a row, "
                f"which GRPO and `rank` compare, get different tasks, and `{stage.name}` cannot be repeated exactly. "
                "To avoid that, give each row a `seed` column, and draw from `random.Random(seed)`."
            )
        if config.environment and not toolbox.has_reward and isinstance(config, RewardsConfig):
            _check_reward_is_unused(stage, config)
        check_encodable(stage, context, [toolbox.with_tools(row) for row in rows])


def check_evaluation_tools(evaluation: Evaluation, sources: Mapping[str, Input]) -> None:
    """`sources` is keyed by the names in `evaluation.inputs`."""
    if evaluation.tool_inputs:
        inputs = {role: sources[name] for role, name in evaluation.tool_inputs.items()}
        rows = _first_rows(evaluation.data, evaluation.task.layout, evaluation.row_options())
        _try_toolbox(evaluation.tool_limits, inputs, rows)


def _check_reward_is_unused(stage: StageSpec, config: RewardsConfig) -> None:
    """Raise if the stage counts on a `get_reward()` that its environment lacks."""
    name = config.reward_names()[-1]
    if not config.reward_weights():
        raise UsageError(f"`{name}` has no `get_reward()`. Add that, or set `reward`")
    metrics = [gate.metric for gate in stage.gates]
    if stage.best:
        metrics.append(stage.best.metric)
    needing = [metric for metric in metrics if metric.endswith((f".{name}", f".{ENVIRONMENT_REWARD}"))]
    if needing:
        raise UsageError(f"`{name}` has no `get_reward()`, so there will be no `{needing[0]}`")


def _first_rows(sources: list[Source], layout: Layout, options: RowOptions) -> list[Prompt | Question]:
    return list(islice(read_rows(files_of(sources), layout, DataStats(), options), _ROWS))


def _try_toolbox(
    config: ToolsConfig, inputs: Mapping[str, Input], rows: Sequence[Prompt | Question]
) -> tuple[Toolbox, bool]:
    """Load the code, and play the first row twice. Also returns whether `reset` gave it two different texts."""
    with redirect_stdout(sys.stderr):
        toolbox = Toolbox.load(config, inputs)
        openings = {_answer_at_once(toolbox, row) for row in [*rows[:1], *rows[:1]]}
    return toolbox, len(openings) > 1


def _answer_at_once(toolbox: Toolbox, row: Prompt | Question) -> str:
    """Play an episode without a call, and return the text from `reset`."""
    with closing(Session(toolbox, row)) as session:
        opening = _wait_for(session.reset())
        _wait_for(session.reward())
    return opening


def _wait_for(waiting: Waiting[T]) -> T:
    while True:
        try:
            futures.wait([next(waiting).future])
        except StopIteration as end:
            return end.value
