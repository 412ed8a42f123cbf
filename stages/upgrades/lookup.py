"""Choosing the work that a stage goes on with: that of the current revision, or what its recipe began earlier.

A fingerprint holds a revision, and the settings that differ from that revision's defaults. No table of those defaults
is needed, since each manifest stores the settings that were used. So for each piece of work that the recipe's own runs
and versions name, this works out the origin that the stage would have had then, and compares the fingerprints.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from pipeline.config.recipe import Recipe
from pipeline.config.values import BaseConfig
from pipeline.core.secrets import redacted
from pipeline.planning.fingerprints import TEST_BENCHMARKS, Fingerprinted
from pipeline.store import Store
from pipeline.store.index import CORRECTED
from pipeline.store.manifest import Origin, Snapshot
from pipeline.store.migrations import origin_at_revision, stored_settings, unindexed_work
from pipeline.store.work import last_lease_holder
from stages.upgrades.faults import POSSIBLE_FAULTS, Faulty, check_rankings, check_splits, stage_fault
from stages.upgrades.grading import origin_with_first_grader
from stages.upgrades.models import reuse_warnings
from stages.upgrades.work import StoredWork

Config = TypeVar("Config", bound=BaseConfig)


def choose_work(current: Fingerprinted, recipe: Recipe, store: Store, upgrade: bool) -> Fingerprinted:
    """Return the stage with the origin and the settings that it runs with. Raise Faulty if that would be wrong."""
    chosen = replace(current, origin=_faultless_origin(current, recipe, store))
    if not upgrade and not _has_begun(chosen, recipe, store):
        earlier = _earlier_work(current, recipe, store) or _corpus_without_benchmarks(current, recipe, store)
        if earlier:
            chosen = _continuing(*earlier, current, recipe, store)
        else:
            check_splits(current, recipe, store)
    artifact = store.work(chosen.origin.fingerprint()).open()
    if not artifact:
        check_rankings(current, store)
        return chosen
    return replace(chosen, notices=(*chosen.notices, *reuse_warnings(artifact)))


def _faultless_origin(current: Fingerprinted, recipe: Recipe, store: Store) -> Origin:
    """The stage's origin at the current revision. Work is immutable, so this steps past any that has a fault."""
    origin = current.origin.without_credentials()  # So rotating a token retrains nothing.
    while True:
        snapshot = store.work(origin.fingerprint()).furthest_intact()
        if not snapshot or not stage_fault(snapshot, current, recipe, store):
            return origin
        settings = origin.settings | {CORRECTED: origin.settings.get(CORRECTED, 0) + 1}
        origin = origin.model_copy(update={"settings": settings})


def _has_begun(stage: Fingerprinted, recipe: Recipe, store: Store) -> bool:
    """Whether this recipe has work under the stage's fingerprint. Another recipe's upgrade must not decide for it."""
    fingerprint = stage.origin.fingerprint()
    work = store.work(fingerprint)
    if not work.furthest_intact():
        return False
    last_run = last_lease_holder(work)  # This spares a resume the search of a store that has no index yet.
    if last_run and last_run.name == recipe.name and last_run.stage(stage.stage.name).fingerprint == fingerprint:
        return True
    return fingerprint in _recipe_fingerprints([stage.origin], recipe.name, stage.stage.name, store)


def _earlier_work(current: Fingerprinted, recipe: Recipe, store: Store) -> tuple[Origin, Snapshot] | None:
    """Find this recipe's work on the same stage under another fingerprint. The highest revision wins."""
    # Earlier releases had another grader, and fingerprinted credentials.
    forms = [current.origin, origin_with_first_grader(current, store)]
    forms += [origin.without_credentials() for origin in forms]

    def matches_at(fingerprint: str) -> list[tuple[Origin, Snapshot]]:
        snapshot = store.work(fingerprint).furthest_intact()
        if not snapshot or snapshot.manifest.origin.revision > current.origin.revision:
            return []
        origins = (_origin_then(form, snapshot, current, recipe) for form in forms)
        return [(origin, snapshot) for origin in origins if origin.fingerprint() == fingerprint]

    indexed = _recipe_fingerprints(forms, recipe.name, current.stage.name, store)
    matches = [match for fingerprint in indexed for match in matches_at(fingerprint)]
    if not matches:  # An earlier release may have begun the stage since it was indexed.
        last = store.last_begun(recipe.name, current.stage.name)
        matches = matches_at(last) if last else []
    return max(matches, key=_recency, default=None)


def _corpus_without_benchmarks(current: Fingerprinted, recipe: Recipe, store: Store) -> tuple[Origin, Snapshot] | None:
    """Find an earlier release's corpus, which ignored them. A later one lacks them only if its recipe did."""
    settings = dict(current.origin.settings)
    if not settings.pop(TEST_BENCHMARKS, None):
        return None
    origin = current.origin.model_copy(update={"settings": settings})
    earlier = _earlier_work(replace(current, origin=origin), recipe, store)
    return earlier if earlier and StoredWork(earlier[1], store, None).first_reader_stats else None


def _recency(match: tuple[Origin, Snapshot]) -> tuple[int, int, datetime]:
    origin, snapshot = match
    return origin.revision, origin.settings.get(CORRECTED, 0), snapshot.manifest.created


def _origin_then(origin: Origin, snapshot: Snapshot, current: Fingerprinted, recipe: Recipe) -> Origin:
    """Return the origin as the release that made `snapshot` would have written it."""
    stored = snapshot.manifest.origin
    settings = origin.settings
    if stored.revision != origin.revision:
        config = current.stage.config
        explicit = config.model_dump(mode="json", exclude=set(config.unfingerprinted), exclude_unset=True)
        settings = _non_default_then(settings, explicit, stored.settings, stored_settings(snapshot.manifest))
    if CORRECTED in stored.settings:
        settings = settings | {CORRECTED: stored.settings[CORRECTED]}
    origin = origin.model_copy(update={"settings": settings})
    return origin_at_revision(origin, stored.revision, recipe.seed, current.stage.weights())


def _non_default_then(
    non_default: Mapping[str, Any],
    explicit: Mapping[str, Any],
    fingerprinted: Mapping[str, Any],
    used: Mapping[str, Any],
) -> dict[str, Any]:
    """Convert the recipe's `non_default` settings to those that differ from an earlier revision's defaults.

    Only the keys that the recipe sets, `explicit`, can differ. The stored work shows the earlier defaults: they are
    the values that it `used` for the keys that it had not `fingerprinted`.
    """
    settings = dict(non_default)
    for key, value in explicit.items():
        if key not in used:  # The key is newer than the work.
            continue
        if isinstance(value, dict) and isinstance(used[key], dict):
            settings[key] = _non_default_then(settings.get(key, {}), value, fingerprinted.get(key, {}), used[key])
            was_default = not settings[key]
        else:
            settings.setdefault(key, value)
            was_default = value == used[key]
        if was_default and key not in fingerprinted:
            del settings[key]
    return settings


def _continuing(
    origin: Origin, snapshot: Snapshot, current: Fingerprinted, recipe: Recipe, store: Store
) -> Fingerprinted:
    """Return the stage as it goes on with this work: with the settings that it stored, and not today's defaults."""
    name = current.stage.name
    fault = stage_fault(snapshot, current, recipe, store)
    if fault:
        message = f"An earlier version of Baton trained {name} wrongly: {fault}. `baton run --upgrade` retrains it."
        versions = store.version_index(recipe.name, name)
        number = versions.find(snapshot)
        if number:
            message += f" To use it as it is, remove the stage, and name `{versions.reference(number)}` in its place."
        raise Faulty(message)
    if origin.revision == current.origin.revision:
        return replace(current, origin=origin)

    notices = [
        f"Reusing what revision {origin.revision} of this stage made. "
        f"`baton run --upgrade` runs it again, at revision {current.origin.revision}."
    ]
    possible_fault = POSSIBLE_FAULTS.get((origin.kind, origin.revision))
    if possible_fault:
        affected = ", ".join([name, *recipe.downstream_of(name)])
        notices.append(
            f"Warning: revision {origin.revision + 1} corrects a wrong result. {possible_fault} It affects {affected}."
        )
    config = _with_settings(current.stage.config, stored_settings(snapshot.manifest))
    return replace(current, stage=replace(current.stage, config=config), origin=origin, notices=tuple(notices))


def _with_settings(config: Config, stored: Mapping[str, Any]) -> Config:
    """Return a copy with the stored values. A null is left for today's rule to choose."""
    values = config.model_dump(mode="json")
    changes = {}
    for key, value in stored.items():
        if key not in values or value is None or value == values[key]:
            continue
        block = getattr(config, key)
        if isinstance(block, BaseConfig):
            changes[key] = _with_settings(block, value)
        elif value != redacted({key: values[key]})[key]:  # The store has only the mask of a secret.
            changes[key] = value
    return config.model_copy(update=changes)


def _recipe_fingerprints(origins: Iterable[Origin], recipe: str, stage: str, store: Store) -> set[str]:
    """Return the fingerprints of the recipe's work on the stage that may have one of these origins, at any revision."""
    versions = store.version_index(recipe, stage)
    fingerprints = set(unindexed_work(versions, store))
    for origin in {origin.fingerprint(): origin for origin in origins}.values():
        fingerprints.update(versions.entries.work_like(origin))
    return fingerprints
