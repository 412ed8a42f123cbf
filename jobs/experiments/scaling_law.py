"""A scaling law with its uncertainty, fitted to a few small runs.

loss = E + A / parameters ** alpha + B / tokens ** beta, as in Hoffmann et al., 2022.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from pipeline.core.errors import UsageError

_EXPONENTS = np.arange(0.05, 1.5, 0.025)
_MIN_NOISE = 0.003  # A loss varies by about this much, relative to its size, between seeds.
_DRAWS = 4000


class Interval(NamedTuple):
    """A median, and the 95% interval around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: np.ndarray) -> Self:
        return cls(*np.quantile(draws, [0.5, 0.025, 0.975]).tolist())


@dataclass(frozen=True)
class ScalingLaw:
    """Draws from the posterior of the law's five constants, given flat priors and Gaussian noise on the pilots."""

    exponents: np.ndarray  # [draws, 2]: alpha and beta.
    coefficients: np.ndarray  # [draws, 3]: E, A and B.
    noise: np.ndarray  # [draws]

    @classmethod
    def fit(cls, parameters: Sequence[float], tokens: Sequence[float], losses: Sequence[float]) -> Self:
        """For fixed exponents the law is linear, so each pair on a grid is fitted by least squares."""
        pairs = np.array(list(product(_EXPONENTS, repeat=2)))
        observed = np.array(losses)
        terms = _terms(pairs, np.array(parameters), np.array(tokens))
        scales = np.linalg.norm(terms, axis=1)
        solvers = np.linalg.pinv(terms / scales[:, None]) / scales[:, :, None]
        fitted = (terms @ (solvers @ observed)[..., None])[..., 0]
        degrees_of_freedom = len(losses) - 3
        noise_floor = degrees_of_freedom * (_MIN_NOISE * observed.mean()) ** 2
        squared_errors = np.square(fitted - observed).sum(1) + noise_floor

        # Draw the exponents by their likelihood, then the noise, and then the coefficients given both.
        rng = np.random.default_rng(0)
        likelihoods = (squared_errors / squared_errors.min()) ** (-degrees_of_freedom / 2)
        drawn = rng.choice(len(pairs), 10 * _DRAWS, p=likelihoods / likelihoods.sum())
        sigmas = np.sqrt(squared_errors[drawn] / rng.chisquare(degrees_of_freedom, len(drawn)))
        resampled = observed + sigmas[:, None] * rng.standard_normal((len(drawn), len(losses)))
        coefficients = (solvers[drawn] @ resampled[..., None])[..., 0]
        noise = sigmas * rng.standard_normal(len(drawn))

        valid = np.flatnonzero((coefficients >= 0).all(1))[:_DRAWS]
        if not len(valid):
            raise UsageError("The pilots' losses follow no scaling law. They may be too short, or repeat their data.")
        return cls(pairs[drawn[valid]], coefficients[valid], noise[valid])

    def losses(self, parameters: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """[draws, runs]"""
        return (_terms(self.exponents, parameters, tokens) @ self.coefficients[..., None])[..., 0]

    def predict(self, parameters: float, tokens: float) -> Interval:
        """The loss of one run."""
        return Interval.of(self.losses(np.array([parameters]), np.array([tokens]))[:, 0] + self.noise)

    def best_size(self, flops: float) -> Interval:
        """The parameters that get the most from `6 * parameters * tokens` FLOPs, at 0.1 to 10,000 tokens for each."""
        sizes = np.sqrt(flops / 6 / np.geomspace(0.1, 1e4, 200))
        return Interval.of(sizes[self.losses(sizes, flops / 6 / sizes).argmin(1)])


def _terms(exponents: np.ndarray, parameters: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """[exponent pairs, runs, 3]: what E, A and B multiply."""
    by_size = parameters.astype(float) ** -exponents[:, :1]
    by_tokens = tokens.astype(float) ** -exponents[:, 1:]
    return np.stack([np.ones_like(by_size), by_size, by_tokens], -1)
