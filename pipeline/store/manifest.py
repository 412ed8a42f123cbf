"""What an artifact or a checkpoint holds, and what made it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from pipeline.store.records import Record, digest_of

# Token shards, a model that continues text, one that answers, or one that scores; or replies, as sampled or ranked.
Product = Literal["tokens", "base", "chat", "reward", "samples", "rankings"]
Metrics = dict[str, float]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]+$")]

HISTORY = "metrics.jsonl"
BEST_STEP = "best_step"  # In the metrics and the details of a stage that hands on its best checkpoint.


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ValueError("a file's name may not lead out of its folder")
    return name


class InputRef(Record):
    """A data file or an earlier result. The digest identifies it, and the name is for people."""

    name: str
    digest: str
    fingerprint: Hex | None = None  # Set, with `step` for a checkpoint, where it came from this store.
    step: int | None = None


class Origin(Record):
    """All that decides a stage's result."""

    kind: str
    revision: int
    seed: int
    settings: dict[str, Any]  # Without those at their default, so that adding a setting leaves old results valid.
    data: list[InputRef]
    inputs: dict[str, InputRef]

    def fingerprint(self, without: Iterable[str] = ()) -> str:
        settings = {key: value for key, value in self.settings.items() if key not in without}
        data = [file.digest for file in self.data]
        inputs = {role: ingredient.digest for role, ingredient in self.inputs.items()}
        return digest_of([self.kind, self.revision, self.seed, settings, data, inputs])[:32]


class File(Record):
    prefix: Hex
    size: int
    sha256: Hex


class Manifest(Record):
    origin: Origin
    product: Product
    prefix: Hex
    files: dict[Annotated[str, AfterValidator(_inside)], File]
    step: int | None = None
    trunk: str | None = None  # On a checkpoint that a longer run of the same stage may go on from.
    metrics: Metrics = Field(default_factory=dict)
    details: dict[str, Any] = Field(default_factory=dict)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def digest(self) -> str:
        """Identifies the content. The history is left out, as it holds timings."""
        return digest_of({name: file.sha256 for name, file in self.files.items() if name != HISTORY})


@dataclass(frozen=True)
class Summary:
    """What a stage adds to its artifact's manifest."""

    metrics: Metrics = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
