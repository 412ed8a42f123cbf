"""The fault in how earlier releases chose a default learning rate."""

from contextlib import suppress

from pipeline.core.errors import UsageError
from pipeline.store.ancestry import began_published
from pipeline.store.folders import made_by_baton
from pipeline.store.inputs import Stored
from stages.upgrades.work import StoredWork


def rate_for_new_model(work: StoredWork) -> str | None:
    """Pretraining went on gently only from a published model itself, and not from what Baton had made of one."""
    origin = work.manifest.origin
    if origin.kind != "pretrain" or "from" not in origin.inputs or "lr" in origin.settings:
        return None
    if not _had_full_rate(work) or not began_published(origin, work.store):
        return None
    return "it descends from a published model, and got the default `lr` of a new one, which is 20 times as high"


def _had_full_rate(work: StoredWork) -> bool:
    details = work.manifest.details
    lr = details.settings.get("lr")
    if lr and details.parameters:
        full_rate = 6e-3 * min(1.0, 2.6e6 / details.parameters) ** 0.3
        return lr > full_rate / 4
    start_ref = work.manifest.origin.inputs["from"]
    parent = work.store.open_input(start_ref)
    start = Stored(start_ref.name, parent) if parent else work.start
    with suppress(UsageError):  # A model must stay usable once its source is out of reach.
        return start is not None and made_by_baton(start.folder(weights=False))
    return False
