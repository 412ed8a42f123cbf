"""Warnings of an online trainer that learns nothing, from the metrics that TRL logs."""

from collections.abc import Sequence
from statistics import fmean

from pipeline.store.manifest import Metrics

_WINDOW = 3
_TIED, _TRUNCATED = "frac_reward_zero_std", "completions/clipped_ratio"
_MAX_TRUNCATED = 0.5


def warnings(history: Sequence[Metrics], is_last_step: bool) -> dict[str, str]:
    """Return the warnings that the latest rollouts call for, keyed by kind. Not every step samples a rollout."""
    latest = [step for step in history if _TIED in step][-_WINDOW:]
    if not latest or (len(latest) < _WINDOW and not is_last_step):
        return {}
    found = {}
    steps = f"in steps {latest[0]['step']:.0f} to {latest[-1]['step']:.0f}"
    if all(step[_TIED] == 1 for step in latest):
        found["tied"] = (
            f"Warning: every group was tied {steps}, so the reward teaches nothing. It may be broken, or the task "
            "too hard or too easy. `args.log_completions: true` prints the completions to the run's log."
        )
    truncated = fmean(step.get(_TRUNCATED, 0) for step in latest)
    if truncated > _MAX_TRUNCATED:
        found["truncated"] = (
            f"Warning: {truncated:.0%} of the completions were cut off {steps}. "
            "Unless they are meant to get shorter, raise `args.max_completion_length`."
        )
    return found
