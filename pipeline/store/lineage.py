"""What made a result, and how two results differ in that."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from pipeline.store.manifest import InputRef, Origin, Snapshot
from pipeline.store.results import stored_metrics
from pipeline.store.store import Store

_DETAILS = ("parameters", "account", "labels", "setup", "environment", "samples")


def lineage(name: str, snapshot: Snapshot, store: Store) -> dict[str, Any]:
    """A result's manifest as plain data, with that of each input that the store still has inside it."""
    manifest, origin = snapshot.manifest, snapshot.manifest.origin
    inputs = {}
    for role, ingredient in origin.inputs.items():
        if earlier := store.open_input(ingredient):
            inputs[role] = lineage(ingredient.name, earlier, store)
        else:
            inputs[role] = {"name": ingredient.name, "digest": ingredient.digest}
    details = manifest.details
    return {
        "name": name,
        "kind": origin.kind,
        "product": manifest.product,
        "path": str(snapshot.place),
        "size": snapshot.size,
        "fingerprint": snapshot.fingerprint,
        "digest": manifest.digest,
        "created": manifest.created.isoformat(timespec="seconds"),
        "seed": origin.seed,
        "step": manifest.step,
        "settings": details.get("settings", origin.settings),
        "data": [{"name": file.name, "digest": file.digest} for file in origin.data],
        "metrics": manifest.metrics | stored_metrics(store.root, manifest.digest),
        **{key: details[key] for key in _DETAILS if key in details},
        "inputs": inputs,
    }


def differences(old: Origin, new: Origin) -> list[str]:
    before, after = dict(leaves(_facts(old))), dict(leaves(_facts(new)))
    found = [
        f"{key}: {before.get(key, 'default')} -> {after.get(key, 'default')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    if [file.digest for file in old.data] != [file.digest for file in new.data]:
        found.append(f"data: {_data_change(old.data, new.data)}")
    for role in old.inputs | new.inputs:
        was, now = old.inputs.get(role), new.inputs.get(role)
        if not was or not now or was.digest != now.digest:
            same_name = was and now and was.name == now.name
            found.append(f"{role}: {_name(was)} " + ("has changed" if same_name else f"-> {_name(now)}"))
    return found


def _facts(origin: Origin) -> dict[str, Any]:
    return {"kind": origin.kind, "revision": origin.revision, "seed": origin.seed, **origin.settings}


def leaves(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _name(ingredient: InputRef | None) -> str:
    return ingredient.name if ingredient else "none"


def _data_change(old: list[InputRef], new: list[InputRef]) -> str:
    def only_in(files: list[InputRef], others: list[InputRef]) -> set[str]:
        digests = {file.digest for file in others}
        return {PurePosixPath(file.name).name for file in files if file.digest not in digests}

    gone, come = only_in(old, new), only_in(new, old)
    groups = {"changed": gone & come, "added": come - gone, "removed": gone - come}
    changes = [
        f"{', '.join(sorted(names)[:3])}{' and more' if len(names) > 3 else ''} {verb}"
        for verb, names in groups.items()
        if names
    ]
    return "; ".join(changes) or "the same files, in another order or number"
