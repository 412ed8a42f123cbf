"""Number formatting for the terminal and the HTML report."""

import math
from collections.abc import Collection, Mapping, Sequence

from pipeline.config.gates import direction
from pipeline.store.results import Change


def format_number(value: float, digits: int = 3) -> str:
    if abs(value) >= 1e15 or not math.isfinite(value):
        return f"{value:.{digits}g}"
    if abs(value) >= 999.5 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def format_with_intervals(metrics: Mapping[str, float], digits: int = 3) -> dict[str, str]:
    """Format each metric. `NAME.low` and `NAME.high` become a confidence interval after the value of `NAME`."""
    formatted = {}
    for name, value in metrics.items():
        if name.endswith((".low", ".high")):
            continue
        formatted[name] = format_number(value, digits)
        bounds = [format_number(metrics[key]) for key in (f"{name}.low", f"{name}.high") if key in metrics]
        if bounds:
            formatted[name] += f" ({' to '.join(bounds)})"
    return formatted


def format_change(change: Change) -> str:
    interval = "" if change.low is None or change.high is None else f" ({change.low:+.3g} to {change.high:+.3g})"
    return f"{change.change:+.3g}{interval}"


def is_worth_showing(metric: str, change: Change) -> bool:
    """A change is shown if it has a confidence interval. A benchmark's never has one, and is shown anyway."""
    return change.low is not None or metric.startswith("benchmarks.")


def verdict(metric: str, change: Change) -> str:
    """`better` or `worse` if the interval excludes zero. Empty if there is no interval, or no better direction."""
    if change.low is None or change.high is None:
        return ""
    if change.low <= 0 <= change.high:
        return "no clear change"
    if not direction(metric):
        return ""
    return "better" if direction(metric) * change.change > 0 else "worse"


def format_metrics(metrics: Mapping[str, float], separator: str = "  ", outdated: Collection[str] = ()) -> str:
    texts = format_with_intervals(metrics)
    return separator.join(f"{name} {mark_outdated(text, name in outdated)}" for name, text in texts.items())


def mark_outdated(text: str, is_outdated: bool) -> str:
    return f"{text} (outdated)" if is_outdated else text


def format_count(number: float, unit: str = "", prefixes: tuple[str, ...] = ("", "K", "M", "B", "T")) -> str:
    """Abbreviate a number by powers of 1,000, as in `1.5M`."""
    digits = len(str(int(number * 1.0005)))  # The factor makes 999,900 round to 1M, and not to 1e+03K.
    power = min((digits - 1) // 3, len(prefixes) - 1)
    space = " " if unit else ""
    return f"{number / 1000**power:.3g}{space}{prefixes[power]}{unit}"


def format_first_few(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    """Join up to `limit` items, and count the rest."""
    text = separator.join(items[:limit])
    return f"{text} and {len(items) - limit} more" if len(items) > limit else text


def format_bytes(number: float) -> str:
    return format_count(number, "B", ("", "k", "M", "G", "T", "P"))


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s" if minutes else f"{rest}s"
