"""Series of points, laid out for a small SVG chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from baton.formatting import count, figure

WIDTH, HEIGHT = 340, 190
LEFT, RIGHT, TOP, BOTTOM = 46, WIDTH - 14, 10, HEIGHT - 36
_MOST_POINTS = 300
_FEW_POINTS = 25

Point = tuple[float, float]


@dataclass(frozen=True)
class Trace:
    colour: int
    points: list[Point]  # In pixels.
    joined: bool

    @property
    def dotted(self) -> bool:
        return not self.joined or len(self.points) <= _FEW_POINTS


@dataclass(frozen=True)
class Chart:
    title: str
    across: str
    traces: list[Trace]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, across: str, series: Sequence[Sequence[Point]], joined: bool = True) -> Chart | None:
    """One series for each run, which gives it its colour. None where there is nothing to draw."""
    series = [_thinned([point for point in each if all(map(math.isfinite, point))]) for each in series]
    if not (everything := [point for each in series for point in each]):
        return None
    xs, ys = zip(*everything, strict=True)
    x, y = _Axis.around(xs, LEFT, RIGHT), _Axis.around(ys, BOTTOM, TOP)
    traces = [Trace(n, [(x.pixel(a), y.pixel(b)) for a, b in each], joined) for n, each in enumerate(series) if each]
    return Chart(title, across, traces, x.ticks(), y.ticks())


def _thinned(points: list[Point]) -> list[Point]:
    """The means of neighbours, so that a long run makes no larger a page than a short one."""
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


@dataclass(frozen=True)
class _Axis:
    """From `first` to `last` times a round `unit`."""

    first: int
    last: int
    unit: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        low, high = min(values), max(values)
        wanted = max(high - low, abs(high) / 50) / 5 or 1
        power = 10.0 ** math.floor(math.log10(wanted))
        unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= wanted * (1 - 1e-9))
        first = math.floor(low / unit)
        return cls(first, max(math.ceil(high / unit), first + 1), unit, start, end)

    def pixel(self, value: float) -> float:
        return round(
            self.start + (value / self.unit - self.first) / (self.last - self.first) * (self.end - self.start), 1
        )

    def ticks(self) -> list[tuple[float, str]]:
        values = (number * self.unit for number in range(self.first, self.last + 1))
        return [(self.pixel(value), count(value) if 1e4 <= value < 1e15 else figure(value, 4)) for value in values]
