"""The rows that each of a fine-tuning stage's sources has, and how many of them it would train on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from pipeline.config.stage import TrainingConfig, held_out_fraction
from pipeline.data.repeats import epochs_by_source
from pipeline.planning.lengths import RowSizes


@dataclass(frozen=True)
class SourceRows:
    """One source's rows."""

    read: int
    count_kept: Callable[[], int]  # It may import torch, so it is called only if the number is needed.
    is_exact: bool
    sizes: RowSizes

    @cached_property
    def kept(self) -> int:
        return self.count_kept()


@dataclass(frozen=True)
class SourceMix:
    """A stage's data files, by the names of their sources."""

    config: TrainingConfig
    sources: Mapping[str, SourceRows]

    @property
    def is_complete(self) -> bool:
        """The rows that come from a `sample` or `rank` stage are not counted until the stage runs."""
        return len(self.sources) == len(self.config.sources())

    def trained_rows(self) -> dict[str, int]:
        trained_share = 1 - held_out_fraction(self.config)
        return {name: round(source.kept * trained_share) for name, source in self.sources.items()}

    def epochs(self) -> dict[str, float]:
        return epochs_by_source(self.config, self.trained_rows()) if self.is_complete else {}

    def describe(self) -> list[str]:
        """One line for each source."""
        epochs = self.epochs()
        lines = []
        for name, source in self.sources.items():
            about = "" if source.is_exact else "about "
            line = f"`{name}` keeps {about}{source.kept:,} of {source.read:,} rows"
            if name in epochs:
                line += f", for {round(epochs[name], 3):,g} epochs"
            lines.append(line)
        return lines
