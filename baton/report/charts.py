"""Lays out series of points as small SVG line charts and scatter plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from baton.formatting import format_count, format_number

# In pixels: the chart's size, and the edges of its plot area.
WIDTH = 340
HEIGHT = 190
LEFT = 46
RIGHT = WIDTH - 14
TOP = 10
BOTTOM = HEIGHT - 36
_MAX_POINTS = 300
_MAX_DOTTED_POINTS = 25

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    runs: tuple[int, ...]  # The indices of the runs that share it.
    points: list[Point]
    held_out: bool = False

    @property
    def finite_points(self) -> list[Point]:
        return [(x, y) for x, y in self.points if math.isfinite(x) and math.isfinite(y)]


@dataclass(frozen=True)
class Trace:
    """A series, as it is drawn."""

    runs: tuple[int, ...]
    points: list[Point]  # In pixels.
    joined: bool  # Whether a line connects the points.
    held_out: bool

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


def chart(title: str, x_label: str, series: Sequence[Series], joined: bool = True) -> Chart | None:
    """Lay out the series on shared axes. None if no point is finite."""
    drawn = [(curve, _downsample(curve.finite_points)) for curve in series if curve.finite_points]
    if not drawn:
        return None
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    x_axis = _Axis.covering(xs, LEFT, RIGHT)
    y_axis = _Axis.covering(ys, BOTTOM, TOP)
    traces = [
        Trace(curve.runs, [(x_axis.pixel(x), y_axis.pixel(y)) for x, y in points], joined, curve.held_out)
        for curve, points in drawn
    ]
    return Chart(title, x_label, traces, x_axis.ticks(), y_axis.ticks())


def _downsample(points: list[Point]) -> list[Point]:
    """Keep the first and last points, and average those between in buckets, which bounds the page's size."""
    if len(points) <= _MAX_POINTS:
        return points
    first, *middle, last = points
    bucket_size = math.ceil(len(middle) / (_MAX_POINTS - 2))
    buckets = (middle[start : start + bucket_size] for start in range(0, len(middle), bucket_size))
    means = [(fmean(x for x, _ in bucket), fmean(y for _, y in bucket)) for bucket in buckets]
    return [first, *means, last]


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
        fraction = (value / self.unit - self.first) / (self.last - self.first)
        return round(self.start + fraction * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        values = (number * self.unit for number in range(self.first, self.last + 1))
        return [
            (self.pixel(value), format_count(value) if 1e4 <= value < 1e15 else format_number(value, 4))
            for value in values
        ]
