"""Rates with their confidence intervals, and measures of agreement and of variety."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from pipeline.store.manifest import Metrics

_Z = 1.959964  # For 95%.
_CALIBRATION_BINS = 10


def rate(name: str, successes: ArrayLike, trials: ArrayLike = 1) -> Metrics:
    """A share with its interval. Each entry is one independent unit.

    A unit's trials, such as a ranked group's pairs, may hang together. Then they count for only as many independent
    ones as would vary as much.
    """
    won, tried = np.broadcast_arrays(np.asarray(successes, np.float64), np.asarray(trials, np.float64))
    if not (total := float(tried.sum())):
        return {name: 0.0, f"{name}.low": 0.0, f"{name}.high": 1.0}
    share, units = float(won.sum()) / total, int(np.count_nonzero(tried))
    variance = float(np.square(won - share * tried).sum()) / total**2
    return interval(name, share, min(max(share * (1 - share) / variance, units), total) if variance else units)


def interval(name: str, share: float, count: float) -> Metrics:
    """A share of so many independent trials, with Wilson's interval as NAME.low and NAME.high."""
    centre, spread = share + _Z**2 / (2 * count), _Z * math.sqrt(share * (1 - share) / count + (_Z / count) ** 2 / 4)
    low, high = ((centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    return {name: share, f"{name}.low": min(max(low, 0.0), share), f"{name}.high": max(min(high, 1.0), share)}


def perplexity(nats: float, count: int) -> float:
    return math.exp(min(nats / max(count, 1), 700))


def ranks(values: ArrayLike) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, kinds, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[kinds]


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Pearson's, or zero where either does not vary."""
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / scale) if (scale := math.sqrt((one @ one) * (other @ other))) else 0.0


def calibration_error(margins: np.ndarray) -> float:
    """How far the confidence in a pair's order, sigmoid(|margin|), is from the share of such pairs that are right."""
    confidence, right = 1 / (1 + np.exp(-np.abs(margins))), (np.sign(margins) + 1) / 2
    bins = np.minimum((confidence - 0.5) * 2 * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(margins))


def diversity(texts: Sequence[str]) -> float:
    """The share of distinct ones among all the texts' pairs of words. A lone word counts as a pair."""
    pairs = [
        pair for words in map(str.split, texts) for pair in pairwise(words if len(words) > 1 else [*words, "", ""][:2])
    ]
    return len(set(pairs)) / max(len(pairs), 1)


def repetition(texts: Sequence[str]) -> float:
    """The share of runs of three words that have already come in the same text."""
    runs = [list(zip(words, words[1:], words[2:], strict=False)) for words in map(str.split, texts)]
    return sum(len(each) - len(set(each)) for each in runs) / max(sum(map(len, runs)), 1)
