"""Data stats: how many rows were read, kept, truncated, repaired and dropped, and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pipeline.core.errors import UsageError
from pipeline.store.details import StoredStats

MALFORMED = "malformed"
_MAX_REPORTED_ROWS = 5
# It is stored with each result, and rises when the same files start to give other rows. The first was not stored.
_READER_REVISION = 2
# What to do about rows that parse but that the model cannot take, by words in the reason.
_REMEDIES = {
    "chat template": "Give the stage a `chat_template` that renders them, or start from a model that has one. ",
    "prompt is longer than": "Raise `max_length`, or start from a model with a longer context. ",
    "do not differ within": "Raise `max_length`, so that it reaches where the responses differ. ",
}


class Dropped(Exception):
    """A well-formed row that cannot be used. The message is the reason, by which such rows are counted."""


class Excluded(Dropped):
    """A row that the data itself rules out, as by a mark. Like a filtered row, it is no sign of a mistake."""


class Malformed(Exception):
    """A row that cannot be read. The message says what was found."""


class Unrecognised(Malformed):
    """A row that has none of the columns of the requested layout."""


class RowOutcome(NamedTuple):
    """The result of parsing one row."""

    result: Any  # A row, a Dropped or a Malformed.
    records: int  # How many file records it used. A sheet's group spans several, and a tree's groups share one.
    repaired: list[str]  # A description of each repair.
    notices: tuple[str, ...] = ()  # About the file as a whole, such as that others beside it were skipped.

    @property
    def kept(self) -> bool:
        return not isinstance(self.result, Dropped | Malformed)


@dataclass
class DataStats:
    """Running counts of what happened to the rows. `truncated` and `repaired` count only rows that were kept."""

    records: int = 0
    kept: int = 0
    truncated: int = 0
    repaired: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few malformed rows, with file and line.
    notices: list[str] = field(default_factory=list)  # The first few.

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def count(self, outcome: RowOutcome) -> None:
        self.records += outcome.records
        if outcome.notices:
            self.notices = [*self.notices, *outcome.notices][:_MAX_REPORTED_ROWS]
        if outcome.kept:
            self.kept += 1
            self.repaired.update(set(outcome.repaired))
        elif isinstance(outcome.result, Dropped):
            self.dropped[str(outcome.result)] += 1
        else:
            self.dropped[MALFORMED] += 1
            self.bad_rows = [*self.bad_rows, str(outcome.result)][:_MAX_REPORTED_ROWS]

    def drop_kept(self, reason: str, count: int = 1) -> None:
        """Recount rows as dropped, when they parsed but a later step cannot use them."""
        self.kept -= count
        self.dropped += Counter({reason: count})

    def add(self, other: "DataStats") -> None:
        self.records += other.records
        self.kept += other.kept
        self.truncated += other.truncated
        self.repaired += other.repaired
        self.dropped += other.dropped
        self.bad_rows = (self.bad_rows + other.bad_rows)[:_MAX_REPORTED_ROWS]
        self.notices = list(dict.fromkeys(self.notices + other.notices))[:_MAX_REPORTED_ROWS]

    def check(self, max_bad_rows: float) -> None:
        """Raise if no row was kept, or if the fraction of malformed rows exceeds `max_bad_rows`."""
        if not self.kept:
            raise UsageError(f"No row is left to use: {self}\n{self._remedies()}".rstrip())
        if self.dropped[MALFORMED] > max_bad_rows * max(self.read, self.records):
            raise UsageError(
                f"More than {max_bad_rows * 100:g}% of the rows are malformed. "
                f"Fix them, or raise `max_bad_rows` to skip them: {self}"
            )

    def check_most_are_kept(self, max_bad_rows: float, reasons: Iterable[str] | None = None) -> None:
        """Raise if most rows are dropped for these reasons: by default, for those that depend on the model."""
        if reasons is None:
            reasons = [reason for reason in self.dropped if any(words in reason for words in _REMEDIES)]
        lost = sum(self.dropped[reason] for reason in reasons)
        if lost > max(0.5, max_bad_rows) * (self.kept + lost):
            remedies = self._remedies() or "Correct the rows. "
            raise UsageError(
                f"Most rows would be dropped: {self}\n    {remedies}To train on only the others, set `max_bad_rows: 1`."
            )

    def _remedies(self) -> str:
        return "".join(remedy for words, remedy in _REMEDIES.items() if any(words in reason for reason in self.dropped))

    def __str__(self) -> str:
        read = f"read {self.records:,} rows"
        if self.read != self.records:
            read += f" as {self.read:,} groups"
        kept = f"kept {self.kept:,}"
        if self.truncated:
            kept += f" ({self.truncated:,} truncated)"
        parts = [read, kept]
        parts += [f"repaired {count:,} ({how})" for how, count in self.repaired.most_common()]
        parts += [f"dropped {count:,} ({reason})" for reason, count in self.dropped.most_common()]
        return "\n    ".join([", ".join(parts), *self.bad_rows, *self.notices])

    def stored(self) -> StoredStats:
        return StoredStats(
            records=self.records,
            read=self.read,
            kept=self.kept,
            cut=self.truncated,
            mended=dict(self.repaired),
            dropped=dict(self.dropped),
            bad_rows=self.bad_rows,
            notices=self.notices,
            revision=_READER_REVISION,
        )

    @classmethod
    def from_stored(cls, stored: StoredStats) -> Self:
        return cls(
            records=stored.records,
            kept=stored.kept,
            truncated=stored.cut,
            repaired=Counter(stored.mended),
            dropped=Counter(stored.dropped),
            bad_rows=list(stored.bad_rows),
            notices=list(stored.notices),
        )
