"""Datasets on the Hugging Face Hub. `datasets` says which files a config and split have, and they stream as any do."""

from dataclasses import replace
from typing import Any

from pipeline.data.files import HUB, Container, DataFile, Listing, choose_files
from pipeline.data.remote import remote_files, retried
from pipeline.errors import UsageError, suggest

_PATHS_AT_ONCE = 500


def repository_of(source: str) -> tuple[str, str]:
    """OWNER/NAME, and the path within it if there is one."""
    parts = source.removeprefix(HUB).removeprefix("datasets/").strip("/").split("/", 2)
    if len(parts) < 2:
        raise UsageError(f"{source} does not name a dataset. Write hf://OWNER/NAME")
    return "/".join(parts[:2]), "".join(parts[2:])


def commit_of(source: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    return str(retried(source, lambda: HfApi().dataset_info(repository_of(source)[0], revision=revision)).sha)


def hub_files(
    source: str, config: str | None, split: str | None, revision: str | None, container: Container | None
) -> list[DataFile]:
    from huggingface_hub import HfApi, RepoFile

    (repository, path), commit = repository_of(source), commit_of(source, revision)
    root = f"{HUB}datasets/{repository}@{commit}/"
    if path:
        return [
            replace(file, version=commit + file.location.removeprefix(root))
            for file in remote_files(root + path, container)
        ]

    splits = retried(source, lambda: _splits(repository, config, commit))
    if (split := split or ("train" if len(splits) > 1 else next(iter(splits)))) not in splits:
        raise UsageError(f"{source} has no split `{split}`. {suggest(split, splits)}")
    paths = [url.partition(f"@{commit}/")[2] for url in splits[split]]
    listing: Listing = {}
    for start in range(0, len(paths), _PATHS_AT_ONCE):
        some = paths[start : start + _PATHS_AT_ONCE]
        found = retried(source, lambda: HfApi().get_paths_info(repository, some, revision=commit, repo_type="dataset"))  # noqa: B023
        listing |= {root + each.path: (each.size, each.blob_id) for each in found if isinstance(each, RepoFile)}
    return choose_files(source, listing, {}, container)


def _splits(repository: str, config: str | None, commit: str) -> dict[str, Any]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(repository, config, revision=commit)
    except ValueError as error:  # It names the configs that there are.
        raise UsageError(f"{HUB}{repository}: {str(error).partition('Example of usage')[0].strip()}") from None
    return {str(split): files for split, files in builder.config.data_files.items()}
