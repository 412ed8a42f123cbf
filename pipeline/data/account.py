"""What became of every row."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UsageError

MALFORMED = "malformed"
MAX_BAD_ROWS = 0.01
_NAMED_ROWS = 5


class Dropped(Exception):
    """A sound row that cannot be used. The message is the reason, the same for all such rows."""


class Malformed(Exception):
    """A row that cannot be read. The message says what was found."""


@dataclass
class Account:
    kept: int = 0
    cut: int = 0  # Of those kept.
    dropped: Counter[str] = field(default_factory=Counter)
    bad_rows: list[str] = field(default_factory=list)  # The first few that are malformed, by file and line.

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total()

    def malformed(self, where: str, why: str) -> None:
        self.dropped[MALFORMED] += 1
        if len(self.bad_rows) < _NAMED_ROWS:
            self.bad_rows.append(f"{where}: {why}")

    def drop_kept(self, reason: str) -> None:
        """A row that an earlier pass kept turns out to be of no use."""
        self.kept -= 1
        self.dropped[reason] += 1

    def add(self, other: "Account") -> None:
        self.kept += other.kept
        self.cut += other.cut
        self.dropped += other.dropped
        self.bad_rows = (self.bad_rows + other.bad_rows)[:_NAMED_ROWS]

    def check(self, max_bad_rows: float) -> None:
        if not self.kept:
            raise UsageError(f"No row is left to use: {self}")
        if self.dropped[MALFORMED] > max_bad_rows * self.read:
            raise UsageError(
                f"More than {max_bad_rows * 100:g}% of the rows are malformed. "
                f"Mend them, or raise `max_bad_rows` to leave them out: {self}"
            )

    def __str__(self) -> str:
        parts = [f"read {self.read:,} rows", f"kept {self.kept:,}" + (f" ({self.cut:,} cut short)" if self.cut else "")]
        parts += [f"dropped {count:,} ({reason})" for reason, count in self.dropped.most_common()]
        return "\n    ".join([", ".join(parts), *self.bad_rows])

    def as_json(self) -> dict[str, Any]:
        counts = {"read": self.read, "kept": self.kept, "cut": self.cut}
        return counts | {"dropped": dict(self.dropped), "bad_rows": self.bad_rows}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Account":
        return cls(saved["kept"], saved["cut"], Counter(saved["dropped"]), saved["bad_rows"])
