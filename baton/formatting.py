"""How numbers are written, in the terminal and in the report."""

import math
from collections.abc import Mapping


def figure(value: float, digits: int = 3) -> str:
    if abs(value) >= 1e15 or not math.isfinite(value):
        return f"{value:.{digits}g}"
    return f"{value:,.0f}" if abs(value) >= 999.5 or value == int(value) else f"{value:.{digits}g}"


def with_intervals(metrics: Mapping[str, float], digits: int = 3) -> dict[str, str]:
    """Each figure written out, and a rate's bounds beside it."""
    written = {}
    for name, value in metrics.items():
        if not name.endswith((".low", ".high")):
            bounds = [figure(metrics[key]) for key in (f"{name}.low", f"{name}.high") if key in metrics]
            written[name] = figure(value, digits) + (f" ({' to '.join(bounds)})" if bounds else "")
    return written


def figures(metrics: Mapping[str, float], separator: str = "  ") -> str:
    return separator.join(f"{name} {text}" for name, text in with_intervals(metrics).items())


def count(number: float, unit: str = "", steps: tuple[str, ...] = ("", "K", "M", "B", "T")) -> str:
    power = min((len(str(int(number * 1.0005))) - 1) // 3, len(steps) - 1)
    return f"{number / 1000**power:.3g}{unit and ' '}{steps[power]}{unit}"


def size(number: float) -> str:
    return count(number, "B", ("", "k", "M", "G", "T", "P"))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h {minutes % 60:02d}m"
        if minutes >= 60
        else f"{minutes}m {rest:02d}s"
        if minutes
        else f"{rest}s"
    )
