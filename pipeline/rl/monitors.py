"""Signs that the policy is gaming the reward model: its score rises while its replies get worse in other ways."""

from collections.abc import Sequence
from statistics import fmean

from pipeline.store.manifest import Metrics

_STEPS = 3  # The first so many are compared with the latest.
_COLLAPSED, _RUN_AWAY = 0.6, 1.75
_ADVICE = "Read some replies, and consider a lower `kl_target`, a `kl_budget` or a gate."


def reward_hacking_warnings(history: Sequence[Metrics]) -> dict[str, str]:
    if len(history) < 2 * _STEPS or "diversity" not in history[0]:
        return {}
    first, now = (
        {key: fmean(step[key] for step in steps) for key in ("score", "diversity", "length")}
        for steps in (history[:_STEPS], history[-_STEPS:])
    )
    found = {
        "diversity": "Diversity has collapsed" * (now["diversity"] < _COLLAPSED * first["diversity"]),
        "length": "Length has run away" * (now["length"] > _RUN_AWAY * first["length"]),
    }
    rise = f"while the score rose from {first['score']:.2f} to {now['score']:.2f}"
    return {
        key: f"Warning: {sign} from {first[key]:.3g} to {now[key]:.3g} by step {len(history)}, {rise}. {_ADVICE}"
        for key, sign in found.items()
        if sign and now["score"] > first["score"]
    }
