"""Warnings of a run that learns nothing or hacks its reward."""

from collections.abc import Sequence
from statistics import fmean

from pipeline.config.rewards import REWARD_METRIC
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store.manifest import Metrics

_WINDOW = 3  # The mean of this many first steps is compared with the mean of as many latest steps.
# Ratios of the latest steps' mean to the first steps' mean.
_MIN_DIVERSITY_RATIO = 0.6
_MAX_LENGTH_RATIO = 1.75
_MIN_FINISHED = 0.5
# The key that sets each limit on an episode. Without tools, only the first is ever reached.
_LIMITS = {"max_new_tokens": "max_new_tokens", "max_turns": "max_turns", "context": "max_length"}
_ADVICE = "Read some completions with `baton rollouts`, and consider a lower `kl_target`, a `kl_budget` or a gate."


def warnings(history: Sequence[Metrics], rewards: WeightedRewards, can_finish: bool) -> dict[str, str]:
    """Return the warnings that the latest steps call for, keyed by kind."""
    messages = reward_hacking_warnings(history)
    if not rewards.is_learned:  # Answers that a rule checks should converge on the right one.
        messages.pop("diversity", None)
    latest = history[-_WINDOW:]
    if len(latest) < _WINDOW or "tied_groups" not in latest[0]:
        return messages
    steps = f"in steps {len(history) - _WINDOW + 1} to {len(history)}"
    if all(step["tied_groups"] == 1 and "score" in step for step in latest):
        messages["tied"] = (
            f"Warning: every group was tied {steps}, with a mean reward of {latest[-1]['score']:.3g}, so the reward "
            "teaches nothing. It may be broken, or the task too hard or too easy. See `baton rollouts`."
        )
    for name in rewards.names:
        if not any(REWARD_METRIC + name in step for step in latest):
            messages[f"reward {name}"] = f"Warning: the reward `{name}` gave no score to any completion {steps}."
    finished = fmean(step["eos_share"] for step in latest) if can_finish else 1.0
    if finished < _MIN_FINISHED:
        limit = max(_LIMITS, key=lambda ending: sum(step.get(f"ended_by_{ending}", 0) for step in latest))
        messages["unfinished"] = (
            f"Warning: only {finished:.0%} of the completions ended within `{_LIMITS[limit]}` {steps}. "
            "Unless they are meant to get shorter, raise it."
        )
    return messages


def reward_hacking_warnings(history: Sequence[Metrics]) -> dict[str, str]:
    """Return a warning, keyed by metric, for collapsed diversity or runaway length while the score has risen."""
    compared = [*history[:_WINDOW], *history[-_WINDOW:]]
    if len(history) < 2 * _WINDOW or not all("diversity" in step and "score" in step for step in compared):
        return {}
    first = _means(history[:_WINDOW])
    latest = _means(history[-_WINDOW:])
    if latest["score"] <= first["score"]:
        return {}
    symptoms = {}
    if latest["diversity"] < _MIN_DIVERSITY_RATIO * first["diversity"]:
        symptoms["diversity"] = "Diversity has collapsed"
    if latest["length"] > _MAX_LENGTH_RATIO * first["length"]:
        symptoms["length"] = "Length has run away"
    rise = f"while the score rose from {first['score']:.2f} to {latest['score']:.2f}"
    return {
        key: f"Warning: {symptom} from {first[key]:.3g} to {latest[key]:.3g} by step {len(history)}, {rise}. {_ADVICE}"
        for key, symptom in symptoms.items()
    }


def _means(steps: Sequence[Metrics]) -> Metrics:
    return {key: fmean(step[key] for step in steps) for key in ("score", "diversity", "length")}
