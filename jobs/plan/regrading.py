"""Recognising stored work whose rewards were wrong, so that no run builds on it, or retrains it, unasked.

The first revision of `builtin:number` and `builtin:math` misread answers, as did the `answers` evaluation that `best`
may go by, and `columns` did not reach the rewards. Each correction changed the fingerprints of the stages that it
touches, so such work is found under the fingerprint that the stage had before.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.reward_signature import RewardSignature
from pipeline.config.rewards import RewardsConfig
from pipeline.data.corrections import is_from_earlier_reader
from pipeline.data.layouts.fields import Fields
from pipeline.data.preferences import RANKINGS, read_sampled_prompts
from pipeline.evaluation.results import PinnedEvaluation, pin_evaluations
from pipeline.grading.grader import CHECKS
from pipeline.grading.references import BadAnswer
from pipeline.store import Store
from pipeline.store.inputs import Builtin, Input, Stored, UserFunction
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


def earlier_origin(origin: Origin, stage: StageSpec, sources: Mapping[str, Input], store: Store) -> Origin | None:
    """The origin that the stage had before its grading was corrected, if that differs and has work in the store."""
    first = {name: replace(rule, earlier_revision=1) for name, rule in sources.items() if isinstance(rule, Builtin)}
    inputs = {role: first[name].input_ref(store) for role, name in stage.inputs.items() if name in first}
    settings = {key: value for key, value in origin.settings.items() if key not in (_REWARD_COLUMNS, _BEST_GRADER)}
    if stage.best and first:
        deciding = _deciding(stage, pin_evaluations(stage, store, {**sources, **first}))
        settings["best_by"] = settings["best_by"] | {"evaluation": [pinned.identity for pinned in deciding]}
    earlier = origin.model_copy(update={"inputs": origin.inputs | inputs, "settings": settings})
    if earlier.fingerprint() == origin.fingerprint():
        return None
    work = store.work(earlier.fingerprint())
    return earlier if work.open() or work.checkpoint_steps() else None


def grading_fault(
    stored: Snapshot,
    stage: StageSpec,
    evaluations: Sequence[PinnedEvaluation],
    recipe: Recipe,
    sources: Mapping[str, Input],
    store: Store,
) -> str | None:
    """Say what was wrong with the grading of the stage's stored work."""
    origin = stored.manifest.origin
    lacking = grading_settings(stage, sources, evaluations).keys() - origin.settings.keys()
    if _REWARD_COLUMNS in lacking:
        return "its rewards did not get the columns that `columns` names"
    deciding = [pinned.identity for pinned in _deciding(stage, evaluations)]
    if _BEST_GRADER in lacking or (deciding and deciding != origin.settings["best_by"]["evaluation"]):
        return "its best step was chosen by a grader that misread some answers"
    if _lacks_answers(stored, stage, recipe):
        return "its samples were stored without the `answer` that `columns` names"
    misread = misread_by(origin, store)
    return None if misread and _ranks_alike(stored, stage, sources) else misread


def misread_by(origin: Origin, store: Store) -> str | None:
    """Name a faulty checker that had a weight in the reward. Too few rollouts are kept to tell what it got wrong."""
    digests = {checker.input_ref(store).digest for checker in _MISREAD}
    weights = {f"reward.{number}": weight for number, weight in enumerate(origin.settings.get("reward_weights", []), 1)}
    names = [ref.name for role, ref in origin.inputs.items() if ref.digest in digests and weights.get(role) != 0]
    return f"its reward `{names[0]}` misread some answers" if names else None


def _lacks_answers(samples: Snapshot, stage: StageSpec, recipe: Recipe) -> bool:
    """Whether these are samples that a rule is to rank, from before `columns` gave them their `answer`."""
    if samples.manifest.product != "samples" or not is_from_earlier_reader(samples.manifest.details["account"]):
        return False
    rankers = [other for other in recipe.stages.values() if other.inputs.get("from") == stage.name]
    rewards = [ranker.inputs[role] for ranker in rankers for role in _reward_weights(ranker)]
    has_rule = any(name.startswith(BUILTIN) or FUNCTION.fullmatch(name) for name in rewards)
    return has_rule and any(source.columns.get("answer") not in (None, "answer") for source in stage.config.sources())


def _reward_weights(stage: StageSpec) -> dict[str, float]:
    weights = stage.config.reward_weights() if isinstance(stage.config, RewardsConfig) else {}
    return {role: weight for role, weight in weights.items() if role in stage.inputs}


def _deciding(stage: StageSpec, evaluations: Sequence[PinnedEvaluation]) -> list[PinnedEvaluation]:
    return [pinned for pinned in evaluations if stage.best and stage.best.metric in pinned.evaluation.metrics]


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
        answer = Fields(item.columns).values.get("answer")
        verdicts = [CHECKS[reward.attribute](item.samples[index], answer) for index in item.distinct()]
        if len(verdicts) > 1 and None not in verdicts:
            yield [weight * bool(verdict) for verdict in verdicts]
