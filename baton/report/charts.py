"""Lays out series of points as small SVG line charts and scatter plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from baton.formatting import format_count, format_number

WIDTH, HEIGHT = 340, 190
LEFT, RIGHT, TOP, BOTTOM = 46, WIDTH - 14, 10, HEIGHT - 36
_MAX_POINTS = 300
_MAX_DOTTED_POINTS = 25

Point = tuple[float, float]


@dataclass(frozen=True)
class Trace:
    """One run's series in a chart."""

    colour: int
    points: list[Point]  # In pixels.
    joined: bool  # Whether a line connects the points.
    held_out: bool = False

    @property
    def dotted(self) -> bool:
        return not self.joined or len(self.points) <= _MAX_DOTTED_POINTS


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    traces: list[Trace]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(
    title: str,
    x_label: str,
    series: Sequence[Sequence[Point]],
    joined: bool = True,
    held_out: Sequence[Sequence[Point]] = (),
) -> Chart | None:
    """Lay out one series per run, coloured by its index, and any of `held_out`. None if no point is finite."""
    runs = len(series)
    series = [
        _downsample([point for point in points if all(map(math.isfinite, point))]) for points in (*series, *held_out)
    ]
    if not (all_points := [point for points in series for point in points]):
        return None
    xs, ys = zip(*all_points, strict=True)
    x, y = _Axis.covering(xs, LEFT, RIGHT), _Axis.covering(ys, BOTTOM, TOP)
    traces = [
        Trace(n % runs, [(x.pixel(a), y.pixel(b)) for a, b in points], joined, n >= runs)
        for n, points in enumerate(series)
        if points
    ]
    return Chart(title, x_label, traces, x.ticks(), y.ticks())


def _downsample(points: list[Point]) -> list[Point]:
    """Average consecutive points into at most `_MAX_POINTS` buckets, which bounds the page's size for long runs."""
    bucket_size = max(1, math.ceil(len(points) / _MAX_POINTS))
    buckets = (points[start : start + bucket_size] for start in range(0, len(points), bucket_size))
    return [(fmean(x for x, _ in bucket), fmean(y for _, y in bucket)) for bucket in buckets]


@dataclass(frozen=True)
class _Axis:
    """An axis that maps the values from `first * unit` to `last * unit` onto the pixels from `start` to `end`."""

    first: int
    last: int
    unit: float
    start: float
    end: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        """Return an axis that covers `values`, with a tick spacing of 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        min_unit = max(high - low, abs(high) / 50) / 5 or 1
        power = 10.0 ** math.floor(math.log10(min_unit))
        unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_unit * (1 - 1e-9))
        first = math.floor(low / unit)
        return cls(first, max(math.ceil(high / unit), first + 1), unit, start, end)

    def pixel(self, value: float) -> float:
        return round(
            self.start + (value / self.unit - self.first) / (self.last - self.first) * (self.end - self.start), 1
        )

    def ticks(self) -> list[tuple[float, str]]:
        values = (number * self.unit for number in range(self.first, self.last + 1))
        return [
            (self.pixel(value), format_count(value) if 1e4 <= value < 1e15 else format_number(value, 4))
            for value in values
        ]
