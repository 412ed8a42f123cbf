"""Finding how a stage's local data differs today from what it read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from jobs.plan.stage_recipes import Block
from pipeline.config.sources import Source
from pipeline.core.errors import BatonError
from pipeline.store import Store
from pipeline.store.digests import data_ref, pin_file
from pipeline.store.manifest import InputRef
from pipeline.store.uploads import LISTING

_MAX_NAMED = 10


def data_caveats(sources: Sequence[Block], read: Sequence[InputRef], store: Store) -> list[str]:
    """Say which files are new, changed or gone. A folder or a glob takes in whatever has been put there since."""
    names = {file.name for file in read}
    changes = [
        f"{file.name} has changed" if file.name in names else f"{file.name} is new"
        for file in _local_files(sources, store)
        if file not in read
    ]
    paths = [Path(file.name) for file in read]
    changes += [f"{path} has gone" for path in paths if path.is_absolute() and not path.exists()]
    if not changes:
        return []
    advice = f"Files that differ from what it read: {len(changes):,}. Point `data` at the files as they were."
    return [advice, *changes[:_MAX_NAMED]]


def _local_files(sources: Sequence[Block], store: Store) -> Iterator[InputRef]:
    for index, keys in enumerate(sources):
        if not Path(keys["source"]).is_absolute() or keys["source"].endswith(LISTING):
            continue
        with suppress(ValidationError, BatonError):  # A source that cannot be read stops the run that names it.
            source = Source.model_validate({key: keys[key] for key in keys.keys() & Source.model_fields.keys()})
            for file in source.with_options(source.local_files()):
                yield data_ref(pin_file(replace(file, source=index), store.root))
