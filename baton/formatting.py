"""Number formatting for the terminal and the HTML report."""

import math
from collections.abc import Mapping

from pipeline.config.gates import direction
from pipeline.store.results import Change


def format_number(value: float, digits: int = 3) -> str:
    if abs(value) >= 1e15 or not math.isfinite(value):
        return f"{value:.{digits}g}"
    return f"{value:,.0f}" if abs(value) >= 999.5 or value == int(value) else f"{value:.{digits}g}"


def format_with_intervals(metrics: Mapping[str, float], digits: int = 3) -> dict[str, str]:
    """Format each metric. `NAME.low` and `NAME.high` become a confidence interval after the value of `NAME`."""
    formatted = {}
    for name, value in metrics.items():
        if not name.endswith((".low", ".high")):
            bounds = [format_number(metrics[key]) for key in (f"{name}.low", f"{name}.high") if key in metrics]
            formatted[name] = format_number(value, digits) + (f" ({' to '.join(bounds)})" if bounds else "")
    return formatted


def format_change(change: Change) -> str:
    interval = "" if change.low is None or change.high is None else f" ({change.low:+.3g} to {change.high:+.3g})"
    return f"{change.change:+.3g}{interval}"


def verdict(metric: str, change: Change) -> str:
    """`better` or `worse` if the whole interval says so, and otherwise that it is unclear. Empty with no interval."""
    if change.low is None or change.high is None:
        return ""
    if change.low <= 0 <= change.high:
        return "no clear change"
    return {1: "better", -1: "worse", 0: ""}[direction(metric) * (1 if change.change > 0 else -1)]


def format_metrics(metrics: Mapping[str, float], separator: str = "  ") -> str:
    return separator.join(f"{name} {text}" for name, text in format_with_intervals(metrics).items())


def format_count(number: float, unit: str = "", prefixes: tuple[str, ...] = ("", "K", "M", "B", "T")) -> str:
    """Abbreviate a number by powers of 1,000, as in `1.5M`."""
    power = min((len(str(int(number * 1.0005))) - 1) // 3, len(prefixes) - 1)
    space = " " if unit else ""
    return f"{number / 1000**power:.3g}{space}{prefixes[power]}{unit}"


def format_bytes(number: float) -> str:
    return format_count(number, "B", ("", "k", "M", "G", "T", "P"))


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
