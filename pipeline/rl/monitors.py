"""Signs of reward hacking: the score rises while the completions get worse in other ways."""

from collections.abc import Sequence
from statistics import fmean

from pipeline.store.manifest import Metrics

_WINDOW = 3  # The mean of this many first steps is compared with the mean of as many latest steps.
_MIN_DIVERSITY_RATIO, _MAX_LENGTH_RATIO = 0.6, 1.75  # Latest over first.
_ADVICE = "Read some completions, and consider a lower `kl_target`, a `kl_budget` or a gate."


def reward_hacking_warnings(history: Sequence[Metrics]) -> dict[str, str]:
    """Return a warning, keyed by metric, for collapsed diversity or runaway length while the score has risen."""
    if len(history) < 2 * _WINDOW or "diversity" not in history[0]:
        return {}
    first, latest = (
        {key: fmean(step[key] for step in steps) for key in ("score", "diversity", "length")}
        for steps in (history[:_WINDOW], history[-_WINDOW:])
    )
    signs = {
        "diversity": "Diversity has collapsed"
        if latest["diversity"] < _MIN_DIVERSITY_RATIO * first["diversity"]
        else None,
        "length": "Length has run away" if latest["length"] > _MAX_LENGTH_RATIO * first["length"] else None,
    }
    rise = f"while the score rose from {first['score']:.2f} to {latest['score']:.2f}"
    return {
        key: f"Warning: {sign} from {first[key]:.3g} to {latest[key]:.3g} by step {len(history)}, {rise}. {_ADVICE}"
        for key, sign in signs.items()
        if sign and latest["score"] > first["score"]
    }
