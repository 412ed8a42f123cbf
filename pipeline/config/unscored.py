"""The unscored share of rewards, and when it is too large to train on or to report a mean of.

A reward may give a completion no score, for one of two reasons. A function's None says that it does not apply, as to a
row of another task, and the other rewards still count. A judge or a model applies to every completion, so it is
*required*: where it gives no score it has failed, and the completion's total is unknown.
"""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from pipeline.store.manifest import Metrics

UNSCORED = "unscored_share"

# The limits, for one required reward and for the total. Rows that no function applies to bias nothing, and only waste
# their share of the work, so the second is looser.
_MAX_FAILED, _MAX_UNSCORED = 0.5, 0.8

Scores = Mapping[str, float | None]  # One completion's, by each reward's short name.


def unscored_metric(reward: str) -> str:
    return f"{UNSCORED}.{reward}"


def is_scored(scores: Scores, required: Collection[str]) -> bool:
    """Whether the weighted sum of these scores means anything."""
    missing = {name for name, score in scores.items() if score is None}
    return len(missing) < len(scores) and missing.isdisjoint(required)


def unscored_shares(completions: Sequence[Scores], required: Collection[str]) -> Metrics:
    """The share of the completions that have no total, and the share that each reward gave no score."""
    shares = {UNSCORED: fmean(not is_scored(scores, required) for scores in completions)}
    for name in completions[0]:
        shares[unscored_metric(name)] = fmean(scores[name] is None for scores in completions)
    return shares


def unscored_fault(shares: Metrics, required: Collection[str]) -> str | None:
    """Say which share is over its limit, if any is."""
    for name in required:
        share = shares.get(unscored_metric(name), 0)
        if share > _MAX_FAILED:
            return f"`{name}` gave no score to {share:.0%} of the completions"
    if shares.get(UNSCORED, 0) > _MAX_UNSCORED:
        return f"the rewards gave no score to {shares[UNSCORED]:.0%} of the completions"
    return None
