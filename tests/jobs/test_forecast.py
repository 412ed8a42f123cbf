"""Forecasts: their pilots, and the scaling law that is fitted to those."""

from itertools import product

import numpy as np
import pytest

from jobs.experiments import forecast
from jobs.experiments.scaling_law import ScalingLaw
from jobs.experiments.sweep import Sweep
from pipeline.core.errors import UsageError
from tests.support.command import here_json
from tests.support.small import small_recipe
from tests.support.sweeping import sweep_here


class Planned(Exception):
    """Holds the sweep that would have run."""


@pytest.fixture
def pilots(data, tokenized, monkeypatch):
    """Plans a forecast of the small recipe, and returns the configs of its pilots. It trains none."""

    def stop(sweep, *_):
        raise Planned(sweep)

    def plan(*overrides, ratio=4):
        def load(more):
            return small_recipe(data, "stages.pretrain.steps=2000", *overrides, *more)

        with pytest.raises(Planned) as planned:
            forecast.forecast(load, ratio, None, tokenized, print, None)
        return [point.plan.recipe.stages["pretrain"].config for point in planned.value.args[0].points]

    monkeypatch.setattr(Sweep, "run", stop)
    return plan


def law(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def test_a_law_fitted_to_noisy_pilots_covers_a_larger_run_and_finds_the_best_size():
    pilots, rng, covered = list(product([1e7, 2e7, 4e7], [2e8, 4e8, 8e8])), np.random.default_rng(0), 0
    for _ in range(10):
        fitted = ScalingLaw.fit(*zip(*pilots, strict=True), [law(*each) * rng.normal(1, 0.002) for each in pilots])
        predicted = fitted.predict(8e7, 1.6e9)
        assert predicted.median == pytest.approx(law(8e7, 1.6e9), rel=0.03)
        assert predicted.high - predicted.low < 0.4
        covered += predicted.low < law(8e7, 1.6e9) < predicted.high
    assert covered >= 9
    truth = min(np.geomspace(1e6, 1e10, 400), key=lambda size: law(size, 1e18 / 6 / size))
    assert fitted.best_size(1e18).low < truth < fitted.best_size(1e18).high


def test_a_forecast_runs_nine_smaller_pilots_under_a_name_of_their_own(data, fresh, monkeypatch):
    monkeypatch.setattr(Sweep, "run", lambda sweep, store, *_: sweep_here(sweep, store))
    monkeypatch.setattr("stages.pretrain.pilots._MIN_STEPS", 5)
    larger = ["stages.pretrain.model.width=96", "stages.pretrain.steps=40", "stages.pretrain.checkpoint_every=null"]
    result = here_json("forecast", data / "small.yaml", *larger, "--ratio", 4, store=(store := fresh()))
    assert [len({pilot[key] for pilot in result["pilots"]}) for key in ("parameters", "tokens", "artifact")] == [
        3,
        3,
        9,
    ]
    assert result["run"]["extrapolation"] == pytest.approx(4, rel=0.3)
    assert result["run"]["low"] < result["run"]["loss"] < min(pilot["loss"] for pilot in result["pilots"])
    assert not store.version_index("small", "pretrain").numbers()


def test_a_narrow_model_gets_nine_different_pilots(pilots):
    configs = pilots("stages.pretrain.model.width=48")
    assert len({(config.model.width, config.steps) for config in configs}) == 9


@pytest.mark.parametrize(
    ("override", "message"),
    [("stages.pretrain.model.width=16", "too narrow to shrink"), ("stages.tokenize.held_out=0", "held_out` is 0")],
)
def test_a_forecast_that_could_not_be_fitted_is_refused_before_any_pilot_trains(pilots, override, message):
    with pytest.raises(UsageError, match=message):
        pilots(override)


def test_a_model_may_be_given_by_its_family_alone(pilots):
    configs = pilots("stages.pretrain.model=gpt2")
    assert [config.model.type for config in configs] == ["gpt2"] * 9


def test_the_phases_of_a_mixture_begin_after_the_same_share_of_each_pilot(pilots):
    phases = ", ".join(f"{{at: {at}, weights: {{corpus: 1}}}}" for at in (0, "50%", 1500, 1999))
    configs = pilots("stages.pretrain.model.width=96", f"stages.pretrain.mixture=[{phases}]")
    starts = {config.steps: [phase.at for phase in config.mixture] for config in configs}
    assert starts == {1000: [0, "50%", 750, 999], 500: [0, "50%", 375, 499], 250: [0, "50%", 188, 249]}
