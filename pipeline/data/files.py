"""Finding the files that a recipe names, and telling what each is."""

import glob
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import UsageError

CONTAINERS = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2"}


@dataclass(frozen=True)
class DataFile:
    path: Path
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.path.suffix.lower())

    @property
    def container(self) -> str | None:
        return CONTAINERS.get((self.path.with_suffix("") if self.compression else self.path).suffix.lower())

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def find_files(source: str) -> list[Path]:
    """The data files in a path, folder or glob, in an order that is the same everywhere."""
    path = Path(source)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(source, recursive=True)))  # noqa: PTH207
    if not matches:
        raise UsageError(f"there is no such file: {source}")
    found: list[Path] = []
    for match in matches:
        if match.is_dir():
            inside = (each for each in sorted(match.rglob("*")) if each.is_file() and DataFile(each).container)
            found += (each for each in inside if not any(part[0] == "." for part in each.relative_to(match).parts))
        elif DataFile(match).container:
            found.append(match)
    if not found:
        raise UsageError(f"{source} has no file that Baton can read: names must end in {', '.join(CONTAINERS)}")
    return list(dict.fromkeys(found))
