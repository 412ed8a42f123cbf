"""A fingerprinted stage, and the part of its fingerprint that says how it is graded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.recipe import StageSpec
from pipeline.config.reward_signature import RewardSignature
from pipeline.config.rewards import RewardsConfig
from pipeline.config.tools import ENVIRONMENT
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.grading.grader import CHECKS
from pipeline.io.files import DataFile
from pipeline.io.integrity import Watch
from pipeline.store.classifiers import is_pair_model
from pipeline.store.inputs import Builtin, Input, UserFunction
from pipeline.store.manifest import Origin

# Keys in an origin's settings.
BEST_BY = "best_by"
BEST_GRADER = "best_grader"
PAIR_MODEL = "pair_model"
REWARD_COLUMNS = "reward_columns"
TEST_BENCHMARKS = "test_benchmarks"

_ANSWER_COLUMNS = ("answer", "solution")


@dataclass(frozen=True)
class Fingerprinted:
    """A stage, tied to the present content of all that it reads."""

    stage: StageSpec
    origin: Origin
    sources: Mapping[str, Input]  # Its inputs, by their names in the recipe.
    files: list[DataFile]
    evaluations: list[PinnedEvaluation]
    watch: Watch
    test_sets: dict[str, list[DataFile]]
    notices: tuple[str, ...] = ()  # For the user, if it goes on with the work of an earlier revision.


def grading_settings(
    stage: StageSpec, sources: Mapping[str, Input], evaluations: Sequence[PinnedEvaluation]
) -> dict[str, object]:
    """Return what a stage's fingerprint must hold of its grading, besides its rewards themselves."""
    settings: dict[str, object] = {}
    rewards = [sources[name] for name in reward_inputs(stage)]
    columns = [_columns_read(rewards, source.columns) for source in stage.config.sources()]
    if ENVIRONMENT in stage.inputs:  # Its `reset` is given them all.
        columns = [source.columns for source in stage.config.sources()]
    if any(columns):
        settings[REWARD_COLUMNS] = columns
    if any(map(is_pair_model, rewards)):
        settings[PAIR_MODEL] = True
    if stage.best:  # An evaluation then picks the checkpoint that becomes the artifact.
        deciding = [pinned for pinned in evaluations if stage.best.metric in pinned.evaluation.metrics]
        best_by: dict[str, object] = {"every": stage.every, "evaluation": [pinned.identity for pinned in deciding]}
        for pinned in deciding:
            name = stage.best.metric.split(".")[1]
            if name in pinned.evaluation.source_names:  # The identity has the files, but not which has this name.
                best_by["source"] = pinned.evaluation.source_names.index(name)
        settings[BEST_BY] = best_by
        if any(pinned.evaluation.name == "answers" for pinned in deciding):
            settings[BEST_GRADER] = 2
        if any(is_pair_model(pinned.inputs.get("judge")) for pinned in deciding):
            settings[PAIR_MODEL] = True
    return settings


def reward_inputs(stage: StageSpec) -> list[str]:
    """Return the recipe's names for the stage's rewards."""
    if not isinstance(stage.config, RewardsConfig):
        return []
    return [stage.inputs[role] for role in stage.config.reward_weights() if role in stage.inputs]


def _columns_read(rewards: Sequence[Input], columns: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: column for name, column in columns.items() if any(_reads(reward, name) for reward in rewards)}


def _reads(reward: Input, column: str) -> bool:
    """A function that takes every column, or whose parameters are unknown, is taken to read only the answer."""
    if isinstance(reward, Builtin):
        return column == "answer" and reward.attribute in CHECKS
    if not isinstance(reward, UserFunction):
        return False
    signature = RewardSignature.read(reward)
    if not signature:
        return column in _ANSWER_COLUMNS
    named = [parameter.name for parameter in signature.parameters[len(signature.leading) :]]
    return column in named or (column in _ANSWER_COLUMNS and bool(signature.columns({column: None})))
