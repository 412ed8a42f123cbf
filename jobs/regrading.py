"""Recognising stored work whose rewards were wrong, so that no run builds on it, or retrains it, unasked.

The first revision of `builtin:number` and `builtin:math` misread answers, as did the `answers` evaluation that `best`
may go by, and `columns` did not reach the rewards. Each correction changed the fingerprints of the stages that it
touches, so such work is found under the fingerprint that the stage had before.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product, zip_longest

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.reward_signature import RewardSignature
from pipeline.config.rewards import RewardsConfig
from pipeline.data.layouts.fields import Fields
from pipeline.data.preferences import RANKINGS, SAMPLES, SampledPrompt, read_sampled_prompts
from pipeline.data.stats import Malformed
from pipeline.evaluation.results import PinnedEvaluation, pin_evaluations
from pipeline.grading.grader import CHECKS
from pipeline.grading.references import BadAnswer
from pipeline.store import Store
from pipeline.store.inputs import Builtin, Function, Input, Stored
from pipeline.store.manifest import Origin, Snapshot
from pipeline.store.names import BUILTIN, FUNCTION

_MISREAD = [Builtin("number", earlier_revision=1), Builtin("math", earlier_revision=1)]
_REWARD_COLUMNS, _BEST_GRADER = "reward_columns", "best_grader"
_ANSWER_COLUMNS = ("answer", "solution")


def grading_settings(
    stage: StageSpec, sources: Mapping[str, Input], evaluations: Sequence[PinnedEvaluation]
) -> dict[str, object]:
    """What a stage's fingerprint must hold of its grading, besides its rewards themselves."""
    rewards = [sources[stage.inputs[role]] for role in _reward_weights(stage)]
    columns = [
        {name: column for name, column in source.columns.items() if any(_reads(reward, name) for reward in rewards)}
        for source in stage.config.sources()
    ]
    settings: dict[str, object] = {_REWARD_COLUMNS: columns} if any(columns) else {}
    if any(pinned.evaluation.name == "answers" for pinned in _deciding(stage, evaluations)):
        settings[_BEST_GRADER] = 2
    return settings


def before_corrections(origin: Origin, stage: StageSpec, sources: Mapping[str, Input], store: Store) -> Origin:
    """The origin that the stage had before its grading was corrected."""
    earlier = {
        name: replace(source, earlier_revision=1) for name, source in sources.items() if isinstance(source, Builtin)
    }
    inputs = {role: earlier[name].input_ref(store) for role, name in stage.inputs.items() if name in earlier}
    settings = {key: value for key, value in origin.settings.items() if key not in (_REWARD_COLUMNS, _BEST_GRADER)}
    if stage.best and earlier:
        deciding = _deciding(stage, pin_evaluations(stage, store, {**sources, **earlier}))
        settings["best_by"] = settings["best_by"] | {"evaluation": [pinned.identity for pinned in deciding]}
    return origin.model_copy(update={"inputs": origin.inputs | inputs, "settings": settings})


def grading_fault(
    origin: Origin, stored: Snapshot, stage: StageSpec, sources: Mapping[str, Input], store: Store
) -> str | None:
    """Say what is wrong with work that was stored before the corrections. `origin` is the stage's corrected one."""
    if _REWARD_COLUMNS in origin.settings:
        return "its rewards did not get the columns that `columns` names"
    if _BEST_GRADER in origin.settings or origin.settings.get("best_by") != stored.manifest.origin.settings.get(
        "best_by"
    ):
        return "its best step was chosen by a grader that misread some answers"
    if stored.manifest.product == "rankings" and _ranks_alike(stored, stage, sources):
        return None
    return misread_by(stored.manifest.origin, store)


def misread_by(origin: Origin, store: Store) -> str | None:
    """Name a faulty checker that had a weight in the reward. Too few rollouts are kept to tell what it got wrong."""
    digests = {checker.input_ref(store).digest for checker in _MISREAD}
    weights = {f"reward.{number}": weight for number, weight in enumerate(origin.settings.get("reward_weights", []), 1)}
    names = [ref.name for role, ref in origin.inputs.items() if ref.digest in digests and weights.get(role) != 0]
    return f"its reward `{names[0]}` misread some answers" if names else None


def lost_answers(samples: Snapshot, stage: StageSpec, recipe: Recipe) -> str | None:
    """Say so if a rule is to rank these samples, and they were stored without the `answer` that `columns` names."""
    paths = [source.columns.get("answer") for source in stage.config.sources()]
    if not any(paths) or SAMPLES not in samples.manifest.files:
        return None
    rankers = [other for other in recipe.stages.values() if other.inputs.get("from") == stage.name]
    rewards = [ranker.inputs[role] for ranker in rankers for role in _reward_weights(ranker)]
    if not any(name.startswith(BUILTIN) or FUNCTION.fullmatch(name) for name in rewards):
        return None
    for item, path in product(read_sampled_prompts(samples), filter(None, paths)):
        with suppress(Malformed):  # The row is from another source.
            if Fields(item.columns).at_path(path) != _answer_of(item):
                return "its samples were stored without the `answer` that `columns` names"
    return None


def _reward_weights(stage: StageSpec) -> dict[str, float]:
    weights = stage.config.reward_weights() if isinstance(stage.config, RewardsConfig) else {}
    return {role: weight for role, weight in weights.items() if role in stage.inputs}


def _deciding(stage: StageSpec, evaluations: Sequence[PinnedEvaluation]) -> list[PinnedEvaluation]:
    return [pinned for pinned in evaluations if stage.best and stage.best.metric in pinned.evaluation.metrics]


def _reads(reward: Input, column: str) -> bool:
    """A function that takes every column, or whose parameters are unknown, is taken to read only the answer."""
    if isinstance(reward, Builtin):
        return column == "answer" and reward.attribute in CHECKS
    if not isinstance(reward, Function):
        return False
    signature = RewardSignature.read(reward)
    if not signature:
        return column in _ANSWER_COLUMNS
    named = [parameter.name for parameter in signature.parameters[len(signature.leading) :]]
    return column in named or (column in _ANSWER_COLUMNS and bool(signature.columns({column: None})))


def _ranks_alike(rankings: Snapshot, stage: StageSpec, sources: Mapping[str, Input]) -> bool:
    """Whether the corrected checker gives every completion its stored score. A sum's parts were not stored."""
    reward, samples = sources.get(stage.inputs.get("reward", "")), sources[stage.inputs["from"]]
    if not (isinstance(reward, Builtin) and isinstance(samples, Stored) and RANKINGS in rankings.manifest.files):
        return False
    stored = (json.loads(row)["scores"] for row in rankings.path(RANKINGS).read_bytes().splitlines())
    regraded = _scores(reward, _reward_weights(stage)["reward"], samples.snapshot)
    try:
        return all(before == after for before, after in zip_longest(stored, regraded))
    except BadAnswer:
        return False


def _scores(reward: Builtin, weight: float, samples: Snapshot) -> Iterator[list[float]]:
    for item in read_sampled_prompts(samples):
        verdicts = [CHECKS[reward.attribute](item.samples[index], _answer_of(item)) for index in item.distinct()]
        if len(verdicts) > 1 and None not in verdicts:
            yield [weight * bool(verdict) for verdict in verdicts]


def _answer_of(item: SampledPrompt) -> object:
    return Fields(item.columns).values.get("answer")
