"""Forecasting a recipe's pretraining: run small pilots of it, and extrapolate by the scaling law that fits them."""

from collections.abc import Callable
from dataclasses import dataclass

from jobs.experiments.leaderboard import Leaderboard
from jobs.experiments.scaling_law import ScalingLaw
from jobs.experiments.sweep import Sweep, Watcher
from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.config.recipe import Recipe, StageSpec
from pipeline.core.errors import UsageError
from pipeline.store import Store
from stages import kind_of

_MIN_PILOTS = 7


@dataclass(frozen=True)
class Pilot:
    """A finished pilot, with its held-out loss."""

    artifact: str | None
    parameters: int
    tokens: int
    loss: float


@dataclass(frozen=True)
class Prediction:
    """The held-out loss that is expected of a run, with its 95% interval."""

    parameters: int
    tokens: int
    flops: float
    loss: float
    low: float
    high: float
    extrapolation: float  # Its compute, as a multiple of the largest pilot's.


@dataclass(frozen=True)
class BestForBudget(Prediction):
    """The compute-optimal run, with the 95% interval of its size."""

    parameters_low: int
    parameters_high: int


@dataclass(frozen=True)
class Forecast:
    pilots: list[Pilot]
    run: Prediction
    best_for_budget: BestForBudget
    warnings: list[str]


def forecast(
    load: Callable[[list[str]], Recipe],
    ratio: float,
    budget: float | None,
    store: Store,
    watch: Watcher,
    address: str | None,
) -> Forecast:
    """Run pilots, of which the largest has about 1 / `ratio` of the real run's compute, and forecast that run."""
    recipe = load([])
    stage = _stage_with_pilots(recipe)
    estimate = estimates(make_plan(recipe.until(stage.name), store))[stage.name]
    points = [
        {f"stages.{stage.name}.{key}": value for key, value in settings.items()}
        for settings in kind_of(stage).pilots(stage, recipe, estimate, ratio)
    ]
    # The pilots have a name of their own, so that they are not among the recipe's versions.
    overrides = [
        f"name={recipe.name[:90]}-pilots",
        f"stages.{stage.name}.require=null",
        f"stages.{stage.name}.best=null",
    ]
    sweep = Sweep.plan(lambda more: load(overrides + more), points, f"{stage.name}.held_out_loss", stage.name, store)
    pilots = _finished_pilots(sweep.run(store, watch, address), stage.name, store)

    law = ScalingLaw.fit(
        [pilot.parameters for pilot in pilots], [pilot.tokens for pilot in pilots], [pilot.loss for pilot in pilots]
    )
    pilot_flops = max(6 * pilot.parameters * pilot.tokens for pilot in pilots)
    assert estimate.parameters
    assert estimate.tokens
    flops = 6 * estimate.parameters * estimate.tokens
    loss = law.predict(estimate.parameters, estimate.tokens)
    run = Prediction(estimate.parameters, estimate.tokens, flops, loss.median, loss.low, loss.high, flops / pilot_flops)
    return Forecast(pilots, run, _best_for_budget(law, budget or flops, pilot_flops), estimate.warnings)


def _stage_with_pilots(recipe: Recipe) -> StageSpec:
    for stage in recipe.stages.values():
        if kind_of(stage).has_pilots(stage):
            return stage
    raise UsageError(
        "A forecast needs a `pretrain` stage whose model is given by its sizes, and not by `from` or `config`."
    )


def _finished_pilots(leaderboard: Leaderboard, stage: str, store: Store) -> list[Pilot]:
    pilots = []
    for point in filter(leaderboard.counts, leaderboard.points):
        status = point.status.stages[stage]
        artifact = store.work(status.fingerprint or "").open()
        assert artifact
        parameters = artifact.manifest.details.parameters
        assert parameters
        tokens = round((status.step or 0) * status.metrics["tokens"])
        pilots.append(Pilot(status.artifact, parameters, tokens, status.metrics["held_out_loss"]))
    if len(pilots) < _MIN_PILOTS:
        errors = [point.status.error for point in leaderboard.points if point.status.error]
        reason = errors[0] if errors else "The corpus may be too small to hold text out."
        raise UsageError(f"Only {len(pilots)} pilots gave a held-out loss, and a fit needs {_MIN_PILOTS}. {reason}")
    return sorted(pilots, key=lambda pilot: (pilot.parameters, pilot.tokens))


def _best_for_budget(law: ScalingLaw, flops: float, pilot_flops: float) -> BestForBudget:
    size = law.best_size(flops)
    tokens = flops / 6 / size.median
    loss = law.predict(size.median, tokens)
    return BestForBudget(
        parameters=round(size.median),
        tokens=round(tokens),
        flops=flops,
        loss=loss.median,
        low=loss.low,
        high=loss.high,
        extrapolation=flops / pilot_flops,
        parameters_low=round(size.low),
        parameters_high=round(size.high),
    )
