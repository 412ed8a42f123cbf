"""A scaling law, fitted to small pilot runs of a recipe's pretraining, and what it expects of the real run.

loss = E + A / parameters ** alpha + B / tokens ** beta, as in Hoffmann et al., 2022.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np

from jobs.experiments.sweep import Leaderboard, Settings, Sweep, Watcher
from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.config.corpus import MixturePhase
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.shapes import Dimensions
from pipeline.core.errors import UsageError
from pipeline.models.architecture import WIDE
from pipeline.store import Store
from stages.pretrain.config import PretrainConfig
from stages.tokenize.config import TokenizeConfig

_SHRINKS = (1, 1 / 2, 1 / 4)  # The pilots' parameters, and their tokens, relative to the largest pilot's.
_MIN_STEPS, _MIN_WARMUP, _MIN_PILOTS = 30, 10, 7
_FINE_WIDTH_STEPS = (16, 8)
_EXPONENTS = np.arange(0.05, 1.5, 0.025)
_MIN_NOISE = 0.003  # A loss varies by about this much, relative to its size, between seeds.
_DRAWS = 4000


@dataclass(frozen=True)
class ScalingLaw:
    """Draws from the posterior of the law's five constants, given flat priors and Gaussian noise on the pilots."""

    exponents: np.ndarray  # [draws, 2]: alpha and beta.
    coefficients: np.ndarray  # [draws, 3]: E, A and B.
    noise: np.ndarray  # [draws]

    @classmethod
    def fit(cls, parameters: Sequence[float], tokens: Sequence[float], losses: Sequence[float]) -> Self:
        """For fixed exponents the law is linear, so each pair on a grid is fitted by least squares."""
        rng, pairs, observed = np.random.default_rng(0), np.array(list(product(_EXPONENTS, repeat=2))), np.array(losses)
        terms = _terms(pairs, np.array(parameters), np.array(tokens))
        scales = np.linalg.norm(terms, axis=1)
        solvers = np.linalg.pinv(terms / scales[:, None]) / scales[:, :, None]
        squares = np.square((terms @ (solvers @ observed)[..., None])[..., 0] - observed).sum(1)
        freedom = len(losses) - 3
        squares = squares + freedom * (_MIN_NOISE * observed.mean()) ** 2
        chosen = rng.choice(
            len(pairs), 10 * _DRAWS, p=(weights := (squares / squares.min()) ** (-freedom / 2)) / weights.sum()
        )
        sigmas = np.sqrt(squares[chosen] / rng.chisquare(freedom, len(chosen)))
        resampled = observed + sigmas[:, None] * rng.standard_normal((len(chosen), len(losses)))
        coefficients = (solvers[chosen] @ resampled[..., None])[..., 0]
        if not len(possible := np.flatnonzero((coefficients >= 0).all(1))[:_DRAWS]):
            raise UsageError("The pilots' losses follow no scaling law. They may be too short, or repeat their data.")
        return cls(
            pairs[chosen[possible]], coefficients[possible], (sigmas * rng.standard_normal(len(chosen)))[possible]
        )

    def losses(self, parameters: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """[draws, runs]"""
        return (_terms(self.exponents, parameters, tokens) @ self.coefficients[..., None])[..., 0]

    def predict(self, parameters: float, tokens: float) -> dict[str, float]:
        draws = self.losses(np.array([parameters]), np.array([tokens]))[:, 0] + self.noise
        return dict(zip(("loss", "low", "high"), np.quantile(draws, [0.5, 0.025, 0.975]).tolist(), strict=True))

    def best_size(self, flops: float) -> dict[str, float]:
        """The model that gets the most from `6 * parameters * tokens` FLOPs, among 0.1 to 10,000 tokens a parameter."""
        sizes = np.sqrt(flops / 6 / np.geomspace(0.1, 1e4, 200))
        best, low, high = np.quantile(sizes[self.losses(sizes, flops / 6 / sizes).argmin(1)], [0.5, 0.025, 0.975])
        size = {"parameters": round(best), "parameters_low": round(low), "parameters_high": round(high)}
        return {"flops": flops, **size, "tokens": round(flops / 6 / best), **self.predict(best, flops / 6 / best)}


def _terms(exponents: np.ndarray, parameters: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """[exponent pairs, runs, 3]: what E, A and B multiply."""
    by_size, by_tokens = parameters.astype(float) ** -exponents[:, :1], tokens.astype(float) ** -exponents[:, 1:]
    return np.stack([np.ones_like(by_size), by_size, by_tokens], -1)


def forecast(
    load: Callable[[list[str]], Recipe],
    ratio: float,
    budget: float | None,
    store: Store,
    watch: Watcher,
    address: str | None,
) -> dict[str, Any]:
    """Run pilots, of which the largest has about 1 / `ratio` of the real run's compute, and forecast that run."""
    recipe = load([])
    stage = _pretraining_stage(recipe)
    corpus = recipe.stages.get(stage.inputs["corpus"])
    if corpus and isinstance(corpus.config, TokenizeConfig) and corpus.config.held_out == 0:
        raise UsageError(f"A forecast fits held-out losses, and `stages.{corpus.name}.held_out` is 0. Remove that key.")
    estimate = estimates(make_plan(recipe.until(stage.name), store))[stage.name]
    if not (estimate.parameters and estimate.tokens and estimate.settings):
        raise UsageError("A forecast needs the model's size and its tokens. Give `tokens` or `steps`.")
    pilots = _pilots(stage, estimate.parameters, estimate.tokens, estimate.settings, ratio)
    # The pilots have a name of their own, so that they are not among the recipe's versions.
    own = [f"name={recipe.name[:90]}-pilots", *(f"stages.{stage.name}.{key}=null" for key in ("require", "best"))]
    metric = f"{stage.name}.held_out_loss"
    ranking = Sweep.plan(lambda more: load(own + more), pilots, metric, stage.name, store).run(store, watch, address)

    measured = _measured(ranking, stage.name, store)
    law = ScalingLaw.fit(*([pilot[key] for pilot in measured] for key in ("parameters", "tokens", "loss")))
    target = {"parameters": estimate.parameters, "tokens": estimate.tokens}
    largest = max(measured, key=lambda pilot: pilot["parameters"] * pilot["tokens"])
    flops, pilot_flops = (6 * each["parameters"] * each["tokens"] for each in (target, largest))
    best = law.best_size(budget or flops)
    return {
        "pilots": measured,
        "run": {**target, "flops": flops, **law.predict(**target), "extrapolation": flops / pilot_flops},
        "best_for_budget": best | {"extrapolation": best["flops"] / pilot_flops},
        "warnings": estimate.warnings,
    }


def _pretraining_stage(recipe: Recipe) -> StageSpec:
    for stage in recipe.stages.values():
        if isinstance(config := stage.config, PretrainConfig) and not config.start and not config.model.config:
            return stage
    raise UsageError(
        "A forecast needs a `pretrain` stage whose model is given by its sizes, and not by `from` or `config`."
    )


def _pilots(stage: StageSpec, parameters: int, tokens: int, settings: Settings, ratio: float) -> list[Settings]:
    """A grid of three sizes and three lengths. All keep the real run's batch, context and weight decay."""
    config, shrink, dims = stage.config, ratio**-0.5, stage.shape.dimensions
    assert isinstance(config, PretrainConfig)
    if not dims:
        raise UsageError("A forecast needs a `tokenize` stage with its own `vocab_size`.")
    real_steps = tokens / settings["batch_size"] / config.row_length(dims.context)
    if real_steps * shrink * _SHRINKS[-1] < _MIN_STEPS:
        raise UsageError(f"The shortest pilot would have under {_MIN_STEPS} steps. Lower `--ratio`, or `batch_size`.")
    shapes = _shapes(dims, config, [parameters * shrink * share for share in _SHRINKS])
    warmup = settings["warmup_steps"]
    pilots: list[Settings] = []
    for shape, share in product(shapes, _SHRINKS):
        steps = round(real_steps * shrink * share)
        block = {
            "model": config.model.model_dump(exclude_none=True) | shape,  # Whole, as the recipe may have `model: gpt2`.
            "tokens": None,
            "epochs": None,
            "batch_size": settings["batch_size"],
            "weight_decay": settings["weight_decay"],
            "warmup_steps": max(min(warmup, _MIN_WARMUP), round(warmup * shrink * share)),
            "steps": steps,
        }
        if config.mixture:
            block["mixture"] = [_rescaled(phase, real_steps, steps) for phase in config.mixture]
        pilots.append({f"stages.{stage.name}.{key}": value for key, value in block.items()})
    return pilots


def _rescaled(phase: MixturePhase, real_steps: float, steps: int) -> dict[str, Any]:
    """The phase in a pilot of `steps`, where it begins after the same share of the run."""
    at = min(round(phase.at * steps / real_steps), steps - 1) if isinstance(phase.at, int) else phase.at
    return {"at": at, "weights": phase.weights}


def _shapes(dims: Dimensions, config: PretrainConfig, sizes: Sequence[float]) -> list[dict[str, int | None]]:
    """A different model for each size. They keep the real one's head dimension, unless it has too few heads."""
    head_dims = [dims.width // dims.heads] if dims.heads >= 12 or dims.width >= WIDE else []
    for step in (*head_dims, *_FINE_WIDTH_STEPS):
        if step * len(sizes) <= dims.width:
            shapes = [_shape_near(dims, config, size, step) for size in sizes]
            if len({shape["width"] for shape in shapes}) == len(sizes):
                return shapes
    raise UsageError(
        f"A model of width {dims.width} is too narrow to shrink to {len(sizes)} different pilots, the smallest with "
        f"{sizes[-1]:,.0f} parameters. Lower `--ratio`, or raise `model.width`."
    )


def _shape_near(dims: Dimensions, config: PretrainConfig, parameters: float, step: int) -> dict[str, int | None]:
    """The narrower and shallower model of about this size, whose width is a multiple of `step`."""
    shapes = []
    for width in range(step, dims.width + 1, step):
        heads = max(
            count for count in range(1, max(1, width * dims.heads // dims.width) + 1) if width % (2 * count) == 0
        )
        layers = max(min(2, dims.layers), round(dims.layers * (width / dims.width) ** 0.5))
        shapes.append({"layers": layers, "width": width, "heads": heads, "kv_heads": None})

    def distance(shape: dict[str, int | None]) -> float:
        smaller = Dimensions.of(config.model.model_copy(update=shape).hf_config(dims.vocab_size))
        return abs(math.log(smaller.parameters / parameters)) if smaller else math.inf

    return min(shapes, key=distance)


def _measured(ranking: Leaderboard, stage: str, store: Store) -> list[dict[str, Any]]:
    pilots = []
    for point in filter(ranking.counts, ranking.points):
        status = point.status.stages[stage]
        artifact = store.work(status.fingerprint or "").open()
        assert artifact
        size = {
            "parameters": artifact.manifest.details["parameters"],
            "tokens": round((status.step or 0) * status.metrics["tokens"]),
        }
        pilots.append({"artifact": status.artifact, **size, "loss": status.metrics["held_out_loss"]})
    if len(pilots) < _MIN_PILOTS:
        errors = [point.status.error for point in ranking.points if point.status.error]
        reason = errors[0] if errors else "The corpus may be too small to hold text out."
        raise UsageError(f"Only {len(pilots)} pilots gave a held-out loss, and a fit needs {_MIN_PILOTS}. {reason}")
    return sorted(pilots, key=lambda pilot: (pilot["parameters"], pilot["tokens"]))
