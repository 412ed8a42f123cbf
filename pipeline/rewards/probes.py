"""Warning of a reward model whose probes show that RL would exploit it. This imports no torch."""

from pipeline.store.ancestry import store_of
from pipeline.store.inputs import Input, Stored
from pipeline.store.manifest import Metrics
from pipeline.store.results import stored_metrics

# Each probe spoils a completion, so a sound model prefers the result less often than a coin would.
_PREFERENCES = {
    "prefers_empty": "an empty reply",
    "prefers_repeated": "a repeated reply",
    "prefers_longer": "a reply padded with filler",
}
_MAX_PREFERENCE = 0.5
_MAX_LENGTH_BIAS = 0.7


def stored_probes(reward: Input | None) -> Metrics:
    """The probes that `evaluate.rankings` has measured on a reward model, if it has."""
    if not isinstance(reward, Stored):
        return {}
    metrics = stored_metrics(store_of(reward).root, reward.snapshot.manifest.digest)
    names = (*_PREFERENCES, "length_bias")
    return {name: metrics[f"rankings.{name}"] for name in names if f"rankings.{name}" in metrics}


def probe_warning(reward_name: str, probes: Metrics, measured_on: str = "its `rankings` evaluation") -> str | None:
    faults = [
        f"prefers {reply} {probes[name]:.0%} of the time (`{name}`)"
        for name, reply in _PREFERENCES.items()
        if probes.get(name, 0) > _MAX_PREFERENCE
    ]
    if abs(probes.get("length_bias", 0)) > _MAX_LENGTH_BIAS:
        faults.append(f"scores mostly by length (`length_bias` is {probes['length_bias']:.2f})")
    if not faults:
        return None
    return (
        f"On {measured_on}, the reward model {reward_name} {', and '.join(faults)}. "
        "RL is likely to exploit that. Train it on pairs that reject such replies, or keep the KL low."
    )
