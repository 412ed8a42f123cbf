"""The licence files of the published model that a result descends from, which its export must carry."""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pipeline.io.urls import is_remote
from pipeline.models.card import basename

_PATTERNS = [
    f"{spelling}*"
    for name in ("license", "licence", "notice", "copying", "use_policy")
    for spelling in (name, name.upper(), name.title())
]


def copy_licences(lineage: dict[str, Any], folder: Path) -> str:
    """Copy them into the export's folder, and return the model card's section on them."""
    source = lineage
    while "from" in source.get("inputs", {}):
        source = source["inputs"]["from"]
    if "kind" in source:  # It was pretrained from random weights.
        return ""
    files = _licence_files(source["name"], source["digest"])
    for path in files:
        shutil.copyfile(path, folder / path.name)
    if files:
        where = "See " + ", ".join(f"`{path.name}`" for path in files) + "."
    else:
        where = "No licence file of that model was found, so check its terms before you publish this one."
    return f"\n## Licence\n\nThis model derives from `{basename(source['name'])}`. {where}\n"


def _licence_files(name: str, revision: str) -> list[Path]:
    if Path(name).is_absolute():
        source = Path(name)
    elif is_remote(name) or ":" in name:  # An upload, or an artifact that has been deleted.
        return []
    else:
        from huggingface_hub import snapshot_download

        try:
            source = Path(snapshot_download(name, revision=revision, allow_patterns=_PATTERNS, ignore_patterns="*/*"))
        except Exception:  # The Hub client raises its own errors, HTTP errors and OSErrors.
            return []
    files = sorted(path for path in source.glob("*") if path.is_file())
    return [path for path in files if any(fnmatchcase(path.name, pattern) for pattern in _PATTERNS)]
