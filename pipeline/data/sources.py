"""Resolves a recipe's data sources to files: local, remote, uploaded, or on the Hugging Face Hub.

For a Hub dataset, `datasets` is used only to list the files of a config and split. They are streamed like any others.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from pipeline.config.sources import Source
from pipeline.core.errors import UsageError
from pipeline.io.files import HUB, Container, DataFile, Listing, readable_files, remote_files
from pipeline.io.paths import AnyPath
from pipeline.io.splits import Subset
from pipeline.io.urls import is_remote
from pipeline.store.digests import pinned_revision
from pipeline.store.uploads import LISTING

_PATHS_PER_REQUEST = 500
_COMMIT = re.compile("[0-9a-f]{40}")


def list_files(source: Source) -> list[DataFile]:
    """List one source's files. A source that names a stage or an artifact has none until that input is resolved."""
    if source.stored:
        return []
    if source.source.startswith(HUB):
        files = _hub_files(source.source, _commit_of(source.source, source.revision), source.format, source.subset)
    elif is_remote(source.source) and not source.source.endswith(LISTING):
        files = remote_files(source.source, source.format, source.subset)
    else:
        files = source.local_files()
    return source.with_options(files)


def files_of(sources: Sequence[Source]) -> list[DataFile]:
    """List the files of all sources, each tagged with the index of its source."""
    return [replace(file, source=index) for index, source in enumerate(sources) for file in list_files(source)]


def pin_source(source: Source, store_root: AnyPath, refresh: bool) -> Source:
    """Check that a remote source exists, and pin a Hub dataset to the commit that this store first used."""
    if source.source.startswith(HUB):
        name = f"{HUB}{_repository_of(source.source)[0]}@{source.revision or 'main'}"
        commit = pinned_revision(store_root, name, lambda: _commit_of(source.source, source.revision), refresh)
        source = source.model_copy(update={"revision": commit})
    if is_remote(source.source):
        list_files(source)
    return source


def _repository_of(source: str) -> tuple[str, str]:
    """Split a Hub source into OWNER/NAME and the path within the repository, which may be empty."""
    parts = source.removeprefix(HUB).removeprefix("datasets/").strip("/").split("/", 2)
    if len(parts) < 2:
        raise UsageError(f"{source} does not name a dataset. Write hf://OWNER/NAME")
    return "/".join(parts[:2]), "".join(parts[2:])


def _commit_of(source: str, revision: str | None) -> str:
    if revision and _COMMIT.fullmatch(revision):
        return revision

    from huggingface_hub import HfApi

    from pipeline.io.remote import with_retries

    return str(with_retries(source, lambda: HfApi().dataset_info(_repository_of(source)[0], revision=revision)).sha)


@lru_cache(maxsize=64)  # A commit's files never change, and a sweep lists them for each of its points.
def _hub_files(source: str, commit: str, container: Container | None, subset: Subset) -> list[DataFile]:
    from huggingface_hub import HfApi, RepoFile

    from pipeline.io.remote import with_retries

    repository, path = _repository_of(source)
    root = f"{HUB}datasets/{repository}@{commit}/"
    if path:
        return [
            replace(file, version=commit + file.location.removeprefix(root))
            for file in remote_files(root + path, container, subset)
        ]

    splits = with_retries(source, lambda: _splits(repository, subset.config, commit))
    paths = [url.partition(f"@{commit}/")[2] for split in subset.choose(source, splits) for url in splits[split]]
    listing: Listing = {}
    for start in range(0, len(paths), _PATHS_PER_REQUEST):
        batch = paths[start : start + _PATHS_PER_REQUEST]
        request = partial(HfApi().get_paths_info, repository, batch, revision=commit, repo_type="dataset")
        for info in with_retries(source, request):
            if isinstance(info, RepoFile):
                listing[root + info.path] = (info.size, info.blob_id)
    return readable_files(source, listing, container)


def _splits(repository: str, config: str | None, commit: str) -> dict[str, Any]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(repository, config, revision=commit)
    except ValueError as error:  # Its message lists the available configs.
        raise UsageError(f"{HUB}{repository}: {str(error).partition('Example of usage')[0].strip()}") from None
    return {str(split): files for split, files in builder.config.data_files.items()}
