"""What became of every row."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pipeline.core.errors import UsageError

MALFORMED = "malformed"
_NAMED_ROWS = 5


class Dropped(Exception):
    """A sound row that cannot be used. The message is the reason, the same for all such rows."""


class Malformed(Exception):
    """A row that cannot be read. The message says what was found."""


class Unrecognised(Malformed):
    """A row that has none of the columns of the layout asked for."""


class Outcome(NamedTuple):
    result: Any  # A row, a Dropped or a Malformed.
    records: int  # Of the file. A sheet's group takes several, and a tree's groups share one.
    repaired: list[str]

    @property
    def kept(self) -> bool:
        return not isinstance(self.result, Dropped | Malformed)


@dataclass
class DataStats:
    records: int = 0
    kept: int = 0
    truncated: int = 0  # Of those kept.
    repaired: Counter[str] = field(default_factory=Counter)  # Of those kept.
    dropped: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few that are malformed, by file and line.

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def count(self, outcome: Outcome) -> None:
        self.records += outcome.records
        if outcome.kept:
            self.kept += 1
            self.repaired.update(set(outcome.repaired))
        elif isinstance(outcome.result, Dropped):
            self.dropped[str(outcome.result)] += 1
        else:
            self.dropped[MALFORMED] += 1
            self.bad_rows = [*self.bad_rows, str(outcome.result)][:_NAMED_ROWS]

    def drop_kept(self, reason: str, count: int = 1) -> None:
        """Rows that an earlier pass kept turn out to be of no use."""
        self.kept -= count
        self.dropped += Counter({reason: count})

    def add(self, other: "DataStats") -> None:
        self.records += other.records
        self.kept += other.kept
        self.truncated += other.truncated
        self.repaired += other.repaired
        self.dropped += other.dropped
        self.bad_rows = (self.bad_rows + other.bad_rows)[:_NAMED_ROWS]

    def check(self, max_bad_rows: float) -> None:
        if not self.kept:
            raise UsageError(f"No row is left to use: {self}")
        if self.dropped[MALFORMED] > max_bad_rows * max(self.read, self.records):
            raise UsageError(
                f"More than {max_bad_rows * 100:g}% of the rows are malformed. "
                f"Mend them, or raise `max_bad_rows` to leave them out: {self}"
            )

    def __str__(self) -> str:
        parts = [f"read {self.records:,} rows" + (f" as {self.read:,} groups" if self.read != self.records else "")]
        parts += [f"kept {self.kept:,}" + (f" ({self.truncated:,} cut short)" if self.truncated else "")]
        parts += [f"mended {count:,} ({how})" for how, count in self.repaired.most_common()]
        parts += [f"dropped {count:,} ({reason})" for reason, count in self.dropped.most_common()]
        return "\n    ".join([", ".join(parts), *self.bad_rows])

    def as_json(self) -> dict[str, Any]:
        counts = {"records": self.records, "read": self.read, "kept": self.kept, "cut": self.truncated}
        return counts | {"mended": dict(self.repaired), "dropped": dict(self.dropped), "bad_rows": self.bad_rows}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        counters = Counter(saved["mended"]), Counter(saved["dropped"])
        return cls(saved["records"], saved["kept"], saved["cut"], *counters, saved["bad_rows"])
