"""Uploading an export to a model repository of the Hub.

An upload is one commit, so the repository holds either the earlier model or the new one. The client's `upload_folder`
does not promise that: it splits a large folder into several commits, and deletes in the first. Its delete patterns
also match inside subfolders, where people keep other models.
"""

import re
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from pipeline.core.errors import BatonError, UsageError, one_line
from pipeline.models.export import MODEL_PRODUCTS, NAMED_TEMPLATES, export_model
from pipeline.store import Store
from pipeline.store.manifest import Snapshot

# By folder, the files of an earlier model that would be loaded with the new one, or instead of it.
_REPLACED = {
    "": (
        "*.safetensors",
        "*.safetensors.index.json",
        "pytorch_model*.bin",
        "pytorch_model.bin.index.json",
        "adapter_config.json",
    ),
    "adapter": ("adapter_model.safetensors", "adapter_config.json"),
    NAMED_TEMPLATES: ("*.jinja",),
}


def upload_model(
    name: str,
    snapshot: Snapshot,
    store: Store,
    repository: str,
    precision: str,
    public: bool,
    recipe: str | None = None,
) -> str:
    """Export to a model repository of the Hub, and return its URL."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise UsageError(f"`hf://{repository}` does not name a repository. Write hf://OWNER/NAME.")
    has_weights = snapshot.manifest.product in MODEL_PRODUCTS
    if not has_weights and snapshot.manifest.product != "tokens":
        raise UsageError(f"{name} is data, and only a model or a tokenizer is uploaded. Export it to a folder.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        export_model(name, snapshot, store, folder, precision, recipe)
        files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        hub = HfApi()
        try:
            url = hub.create_repo(repository, private=not public, exist_ok=True)
            if not public and not hub.model_info(repository).private:
                raise UsageError(f"{url} exists, and is public. To publish the model there, add `--public`.")
            earlier = hub.list_repo_files(repository) if has_weights else []
            additions = [CommitOperationAdd(file, folder / file) for file in files]
            deletions = [CommitOperationDelete(file) for file in earlier if _is_replaced(file) and file not in files]
            hub.create_commit(repository, [*additions, *deletions], commit_message=name)
        except UsageError:
            raise
        except Exception as error:  # The Hub client raises its own errors, HTTP errors and OSErrors.
            raise BatonError(
                f"Cannot upload to {repository} ({one_line(error)}). It needs a token that may write there, "
                "from `hf auth login` or HF_TOKEN."
            ) from None
    return str(url)


def _is_replaced(file: str) -> bool:
    folder, _, name = file.rpartition("/")
    return any(fnmatchcase(name, pattern) for pattern in _REPLACED.get(folder, ()))
