"""The weights that a result was made with: of its data sources, of its corpus's sources, and of its rewards."""

from typing import Any

from pipeline.store.manifest import Manifest


def weight_settings(manifest: Manifest) -> dict[str, Any]:
    """Return them as settings, for display. A list is in the order of the sources or the rewards."""
    fingerprinted = manifest.origin.settings
    phases = fingerprinted.get("mixture", []) if "corpus" in manifest.origin.inputs else []
    settings = {
        "weights": fingerprinted.get("weights") or manifest.details.weights,
        "mixture": [_phase(at, weights, manifest) for at, weights in phases],
        "reward_weights": fingerprinted.get("reward_weights"),
    }
    return {key: value for key, value in settings.items() if value}


def _phase(at: int | str, weights: list[float], manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.details.recipe
    if not recipe or not recipe.corpus:
        return {"at": at, "weights": weights}
    names = [source["name"] for source in recipe.corpus]
    return {"at": at, "weights": dict(zip(names, weights, strict=True))}
