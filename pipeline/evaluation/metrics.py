"""Rates with confidence intervals, and measures of correlation, calibration and diversity."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from pipeline.evaluation.comparisons import Z_95
from pipeline.store.manifest import Metrics

_CALIBRATION_BINS = 10


def rate(name: str, successes: ArrayLike, trials: ArrayLike = 1) -> Metrics:
    """Return a success rate with its 95% confidence interval. Each entry is one independent cluster of trials.

    Trials within a cluster, such as a ranked group's pairs, may be correlated. So the interval uses the effective
    sample size, p * (1 - p) / clustered variance, clamped between the number of clusters and the number of trials.
    """
    hits, sizes = np.broadcast_arrays(np.asarray(successes, np.float64), np.asarray(trials, np.float64))
    total = float(sizes.sum())
    if not total:
        return {name: 0.0, f"{name}.low": 0.0, f"{name}.high": 1.0}
    p = float(hits.sum()) / total
    clusters = int(np.count_nonzero(sizes))
    variance = float(np.square(hits - p * sizes).sum()) / total**2
    effective_size = min(max(p * (1 - p) / variance, clusters), total) if variance else clusters
    return interval(name, p, effective_size)


def interval(name: str, proportion: float, count: float) -> Metrics:
    """Return a proportion of `count` independent trials, with its Wilson interval as NAME.low and NAME.high."""
    centre = proportion + Z_95**2 / (2 * count)
    spread = Z_95 * math.sqrt(proportion * (1 - proportion) / count + (Z_95 / count) ** 2 / 4)
    denominator = 1 + Z_95**2 / count
    low = (centre - spread) / denominator
    high = (centre + spread) / denominator
    return {
        name: proportion,
        f"{name}.low": min(max(low, 0.0), proportion),
        f"{name}.high": max(min(high, 1.0), proportion),
    }


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The unbiased estimator of pass@k, from how many of a question's samples are right (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def perplexity(nats: float, count: int) -> float:
    """Compute exp(nats / count), capped to avoid overflow."""
    return math.exp(min(nats / max(count, 1), 700))


def ranks(values: ArrayLike) -> np.ndarray:
    """Rank the values from 1. Ties get the mean of their ranks."""
    _, inverse, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Pearson's correlation, or zero if either input is constant."""
    x = x - x.mean()
    y = y - y.mean()
    scale = math.sqrt((x @ x) * (y @ y))
    return float(x @ y / scale) if scale else 0.0


def calibration_error(margins: np.ndarray) -> float:
    """Expected calibration error (ECE): the gap between a pair's confidence, sigmoid(|margin|), and the accuracy."""
    confidence = 1 / (1 + np.exp(-np.abs(margins)))
    correct = (np.sign(margins) + 1) / 2
    bins = np.minimum((confidence - 0.5) * 2 * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(margins))


def diversity(texts: Sequence[str]) -> float:
    """Distinct-2: the fraction of word bigrams that are unique over all texts. A shorter text counts as one bigram."""
    bigrams: list[tuple[str, ...]] = []
    for text in texts:
        words = text.split()
        if len(words) > 1:
            bigrams.extend(pairwise(words))
        else:
            bigrams.append(tuple(words))
    return len(set(bigrams)) / max(len(bigrams), 1)


def repetition(texts: Sequence[str]) -> float:
    """The fraction of word trigrams that repeat an earlier trigram of the same text."""
    repeated = total = 0
    for text in texts:
        words = text.split()
        trigrams = list(zip(words, words[1:], words[2:], strict=False))
        repeated += len(trigrams) - len(set(trigrams))
        total += len(trigrams)
    return repeated / max(total, 1)
