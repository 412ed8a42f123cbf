"""The faults in how earlier releases scored completions.

The first grader misread some answers, in `builtin:number`, `builtin:math` and the `answers` evaluation that `best` may
go by. `columns` did not reach the rewards, and a reward model with no chat template did not get the prompt. Each
correction changed the fingerprints of the stages that it touches.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice, zip_longest

from pipeline.config.unscored import UNSCORED, unscored_fault, unscored_shares
from pipeline.data.layouts import read_rows
from pipeline.data.layouts.fields import Fields
from pipeline.data.preferences import RANKINGS, read_sampled_prompts
from pipeline.data.stats import DataStats
from pipeline.evaluation.results import pin_evaluations
from pipeline.grading.references import BadAnswer
from pipeline.planning.fingerprints import (
    BEST_BY,
    BEST_GRADER,
    PAIR_MODEL,
    REWARD_COLUMNS,
    Fingerprinted,
    grading_settings,
    reward_inputs,
)
from pipeline.rewards import builtin
from pipeline.store import Store
from pipeline.store.inputs import Builtin
from pipeline.store.manifest import HISTORY, Origin, Snapshot
from pipeline.store.names import BUILTIN, FUNCTION, JUDGE
from stages.upgrades.work import StoredStage, StoredWork

_MISREADING = [Builtin("number", revision=1), Builtin("math", revision=1)]


def origin_with_first_grader(current: Fingerprinted, store: Store) -> Origin:
    """Return the origin that the stage had before these corrections."""
    stage = current.stage
    builtins = {name: replace(rule, revision=1) for name, rule in current.sources.items() if isinstance(rule, Builtin)}
    inputs = {role: builtins[name].input_ref(store) for role, name in stage.inputs.items() if name in builtins}
    settings = dict(current.origin.settings)
    settings.pop(REWARD_COLUMNS, None)
    settings.pop(BEST_GRADER, None)
    settings.pop(PAIR_MODEL, None)
    if stage.best and builtins:
        sources = {**current.sources, **builtins}
        settings[BEST_BY] = grading_settings(stage, sources, pin_evaluations(stage, store, sources))[BEST_BY]
    return current.origin.model_copy(update={"inputs": current.origin.inputs | inputs, "settings": settings})


def too_few_scores(work: StoredWork) -> str | None:
    """An RL stage that did not measure its unscored share may have learned from hardly anything. Its rollouts tell."""
    origin = work.manifest.origin
    if origin.kind not in ("ppo", "grpo") or UNSCORED in work.manifest.metrics:
        return None
    scores = [rollout.rewards for rollout in work.kept_rollouts()]
    if not scores:
        return None
    judges = []
    for number, name in enumerate(scores[0], 1):
        reward = origin.inputs.get(f"reward.{number}") or origin.inputs["reward"]
        if reward.name.startswith(JUDGE):
            judges.append(name)
    return unscored_fault(unscored_shares(scores, judges), judges)


def misread_answers(work: StoredWork) -> str | None:
    """The first grader had a weight in the reward. RL keeps too few rollouts to tell what it got wrong."""
    origin = work.manifest.origin
    weights = {f"reward.{number}": weight for number, weight in enumerate(origin.settings.get("reward_weights", []), 1)}
    checkers = {checker.input_ref(work.store).digest: checker for checker in _MISREADING}
    for role, reward in origin.inputs.items():
        if reward.digest not in checkers or weights.get(role) == 0:
            continue
        # The parts of a sum were not stored, so only a lone reward can be graded again.
        if role == "reward" and _regrades_alike(work, checkers[reward.digest]):
            return None
        return f"its reward `{reward.name}` misread some answers"
    return None


def ignored_columns(work: StoredStage) -> str | None:
    if REWARD_COLUMNS in work.current.origin.settings and REWARD_COLUMNS not in work.manifest.origin.settings:
        return "its rewards did not get the columns that `columns` names"
    return None


def scored_without_prompts(work: StoredStage) -> str | None:
    if PAIR_MODEL in work.current.origin.settings and PAIR_MODEL not in work.manifest.origin.settings:
        return "its reward model was given the completions without their prompts"
    return None


def misgraded_best_step(work: StoredStage) -> str | None:
    stored = work.manifest.origin.settings
    if any(stored.get(key) != work.current.origin.settings.get(key) for key in (BEST_BY, BEST_GRADER)):
        return "its best step was chosen by a grader that misread some answers"
    return None


def best_step_by_shared_limit(work: StoredStage) -> str | None:
    """`limit` was spent on the first sources. Only a run that kept no metric of any source can have done that."""
    best = work.current.stage.best
    if not best or HISTORY not in work.manifest.files:
        return None
    for pinned in work.current.evaluations:
        limit = pinned.evaluation.options.get("limit")
        if not limit or not pinned.evaluation.by_source(best.metric):
            continue
        task, _, metric = best.metric.partition(".")
        steps = map(json.loads, work.snapshot.path(HISTORY).read_text().splitlines())
        first = next((step for step in steps if best.metric in step), None)
        if not first or any(fnmatchcase(name, f"{task}.*.{metric}") for name in first):
            continue
        rows = read_rows(pinned.files, pinned.evaluation.task.layout, DataStats())
        if any(islice(rows, limit, None)):
            return f"its best step was chosen on the first {limit:,} rows of `{task}`, and not on those of each source"
    return None


def samples_without_answers(work: StoredStage) -> str | None:
    """A rule is to rank these samples, which are from before `columns` gave them their `answer`."""
    if work.manifest.product != "samples" or work.first_reader_stats is None:
        return None
    stage = work.current.stage
    rankers = [other for other in work.recipe.stages.values() if other.inputs.get("from") == stage.name]
    rewards = [name for ranker in rankers for name in reward_inputs(ranker)]
    has_rule = any(name.startswith(BUILTIN) or FUNCTION.fullmatch(name) for name in rewards)
    maps_answer = any(source.columns.get("answer") not in (None, "answer") for source in stage.config.sources())
    return "its samples were stored without the `answer` that `columns` names" if has_rule and maps_answer else None


def _regrades_alike(work: StoredWork, checker: Builtin) -> bool:
    """Whether these are rankings, and the corrected checker gives every completion its stored score."""
    if RANKINGS not in work.manifest.files:
        return False
    origin = work.manifest.origin
    samples = work.store.open_input(origin.inputs["from"])
    if not samples:
        return False
    [weight] = origin.settings.get("reward_weights", [1.0])
    stored = (json.loads(row)["scores"] for row in work.snapshot.path(RANKINGS).read_bytes().splitlines())
    try:
        return all(before == after for before, after in zip_longest(stored, _scores(checker, weight, samples)))
    except BadAnswer:
        return False


def _scores(checker: Builtin, weight: float, samples: Snapshot) -> Iterator[list[float]]:
    check = getattr(builtin, checker.attribute)
    for prompt in read_sampled_prompts(samples):
        question = prompt.prompt[-1]["content"]
        answer = Fields(prompt.columns).values.get("answer")
        verdicts = [check(question, prompt.samples[index], answer) for index in prompt.distinct()]
        if len(verdicts) > 1 and None not in verdicts:
            yield [weight * bool(verdict) for verdict in verdicts]
