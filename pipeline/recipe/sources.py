"""The `data` and `evaluate` blocks."""

import glob
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from pipeline.data.files import DataFile, find_files
from pipeline.errors import UsageError
from pipeline.recipe.values import Count, NonNegative, Settings, base_folder


class Source(Settings):
    source: Annotated[str, Field(min_length=1)]
    """A file, folder or glob."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Baton's field, to the file's column."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: Any) -> Any:
        return {"source": raw} if isinstance(raw, str) else raw

    @field_validator("source")
    @classmethod
    def _locate(cls, source: str, info: ValidationInfo) -> str:
        if "://" in source:
            raise ValueError(f"data must be on a local or shared disk, not {source.split('://')[0]}://")
        folder, path = base_folder(info), Path(source).expanduser()
        # The recipe's own folder is never a pattern, whatever brackets its name has.
        located = folder / path if (folder / path).exists() else Path(glob.escape(str(folder))) / path
        try:
            find_files(str(located))
        except UsageError as error:
            raise ValueError(str(error)) from None
        return str(located)


Data = Annotated[
    list[Source], BeforeValidator(lambda raw: raw if isinstance(raw, list) else [raw]), Field(min_length=1)
]


def files_of(data: list[Source]) -> list[DataFile]:
    return [DataFile(path, source.columns) for source in data for path in find_files(source.source)]


class Evaluate(Settings):
    text: Data | None = None
    """Documents, for a language model's bits per byte and perplexity."""
    rankings: Data | None = None
    """Ranked responses, for a reward model's accuracy."""
    answers: Data | None = None
    """Questions with known answers, for the shares that a chat model gets right, gets wrong and declines."""
    temperature: NonNegative = 0.0
    """For `answers`. Zero takes the likeliest token."""
    max_new_tokens: Count = 256
    """For `answers`."""
