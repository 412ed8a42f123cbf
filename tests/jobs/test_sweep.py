"""Sweeps, and the scaling law that a forecast fits to one."""

from itertools import product

import numpy as np
import pytest

import baton
from jobs import forecast
from jobs.placement import Node, groups_that_fit
from jobs.sweep import Sweep, grid, parse_axis
from pipeline.config.resources import Resources
from pipeline.core.errors import UsageError
from tests.support.command import baton_json, here_json, start, wait_until
from tests.support.small import distance, run_here, small_recipe, tensors
from tests.support.sweeping import sweep_here

EVALUATE = "evaluate={chat: sft.jsonl, limit: 20}"


def planned(data, store, *axes, by="sft.chat.loss"):
    return Sweep.plan(
        lambda more: small_recipe(data, EVALUATE, *more), grid(list(map(parse_axis, axes))), by, "sft", store
    )


def test_axes_make_a_grid_of_typed_settings_and_distinct_tags(data, trained):
    points = planned(
        data, trained, "sft.lr=1e-4,0.5", "stages.sft.lora=null,{rank: 2, alpha: 4},{rank: 2, alpha: 8}"
    ).points
    assert points[0].settings == {"stages.sft.lr": 1e-4, "stages.sft.lora": None}
    assert points[4].settings == {"stages.sft.lr": 0.5, "stages.sft.lora": {"rank": 2, "alpha": 4}}
    assert points[0].tag == "sft.lr-0.0001_sft.lora-null"
    assert len({point.tag for point in points}) == 6
    assert [
        planned(data, trained, "seed=1", by=by).by for by in ("sft.tokens_per_second", "pretrain.held_out_loss")
    ] == [
        "max sft.tokens_per_second",
        "min pretrain.held_out_loss",
    ]


@pytest.mark.parametrize(
    ("axes", "by", "message"),
    [
        (["sft.lr"], "sft.loss", "should be KEY=A,B"),
        (["sft.lrr=1,2"], "sft.loss", "Did you mean `lr`"),
        (["sft.lr=1,-2"], "sft.loss", "greater than 0"),
        (["sft.lr=1", "stages.sft.lr=2"], "sft.loss", "each key once"),
        (["sft.lr=1"], "sft.chat.los", "Did you mean `sft.chat.loss`"),
        (["sft.lr=1"], "ppo.score", "reports `ppo.score`"),
        (["sft.lr=1"], "sft.grad_norm", "Write `min sft.grad_norm`"),
        (
            [f"{key}={','.join(map(str, range(1, 30)))}" for key in ("seed", "sft.steps")],
            "sft.loss",
            "up to 256 points",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(data, trained, axes, by, message):
    with pytest.raises(UsageError, match=message):
        planned(data, trained, *axes, by=by)


def test_the_ranking_says_whether_the_best_is_clearly_so(data, store):
    ranking = sweep_here(planned(data, store, "sft.lr=1e-4,1e-2"), store)
    assert (ranking.best.tag, ranking.rivals) == ("sft.lr-0.01", [])
    assert 0 < ranking.points[1].behind.low < ranking.points[1].behind.high
    assert (
        "is within noise of sft.max_length-"
        in sweep_here(planned(data, store, "sft.max_length=60,64"), store).conclusion()
    )
    assert "has no interval" in sweep_here(planned(data, store, "sft.lr=1e-4,1e-2", by="sft.loss"), store).conclusion()


def test_losses_on_different_tokens_are_not_taken_for_a_ranking(data, store):
    assert "says little" in sweep_here(planned(data, store, "tokenize.vocab_size=300,400"), store).conclusion()


def test_points_run_side_by_side_where_there_is_room():
    gpus, cpus = [Node(64, 8)], [Node(8, 0)]
    fit = [groups_that_fit([Resources(workers=workers, engine="deepspeed")], gpus) for workers in (None, 2, 9)]
    assert fit == [1, 4, 1]
    assert [groups_that_fit([Resources(workers=2, cpus_per_worker=each)], cpus) for each in (None, 1)] == [1, 4]


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("cpus", ["null", pytest.param("1", marks=pytest.mark.exhaustive)])
def test_a_sweep_survives_a_kill_and_a_failing_point_and_gives_the_weights_of_plain_runs(data, fresh, cpus):
    command = ["sweep", data / "small.yaml", EVALUATE, f"resources.cpus_per_worker={cpus}", "--until", "sft"]
    command += ["stages.sft.steps=30", "--vary", "stages.sft.lr=1e-3,1e9,1e-2", "--by", "sft.chat.loss"]
    process = start(*command, store=(store := fresh()))
    try:
        wait_until(lambda: any(run.stage("sft").checkpoint_step for run in store.runs()), process)
    finally:
        process.kill()
        process.communicate()

    result = baton_json(*command, store=store)
    assert [(point["tag"], point["state"]) for point in result["points"]] == [
        ("sft.lr-0.01", "succeeded"),
        ("sft.lr-0.001", "succeeded"),
        ("sft.lr-1000000000.0", "failed"),
    ]
    assert "diverged" in result["points"][2]["error"]
    assert (result["best"], result["points"][0]["settings"]) == ("sft.lr-0.01", {"stages.sft.lr": 0.01})
    assert store.version_index("small", "pretrain").numbers() == [1]
    run_here(small_recipe(data, "stages.sft.steps=30", "stages.sft.lr=0.01").until("sft"), alone := fresh())
    assert distance(tensors(store, "sft:sft.lr-0.01"), tensors(alone, "sft")) < 1e-5
    options = {"overrides": [EVALUATE, "stages.sft.steps=30"], "store": store.root, "until": "sft"}
    again = baton.sweep(data / "small.yaml", {"sft.lr": np.array([1e-3, 1e-2])}, "sft.chat.loss", **options)
    assert again["points"] == result["points"][:2]


def law(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def test_a_law_fitted_to_noisy_pilots_covers_a_larger_run_and_finds_the_best_size():
    pilots, rng, covered = list(product([1e7, 2e7, 4e7], [2e8, 4e8, 8e8])), np.random.default_rng(0), 0
    for _ in range(10):
        fitted = forecast.ScalingLaw.fit(
            *zip(*pilots, strict=True), [law(*each) * rng.normal(1, 0.002) for each in pilots]
        )
        predicted = fitted.predict(8e7, 1.6e9)
        assert predicted["loss"] == pytest.approx(law(8e7, 1.6e9), rel=0.03)
        assert predicted["high"] - predicted["low"] < 0.4
        covered += predicted["low"] < law(8e7, 1.6e9) < predicted["high"]
    assert covered >= 9
    truth = min(np.geomspace(1e6, 1e10, 400), key=lambda size: law(size, 1e18 / 6 / size))
    assert fitted.best_size(1e18)["parameters_low"] < truth < fitted.best_size(1e18)["parameters_high"]


def test_a_forecast_runs_nine_smaller_pilots_under_a_name_of_their_own(data, fresh, monkeypatch):
    monkeypatch.setattr(Sweep, "run", lambda sweep, store, *_: sweep_here(sweep, store))
    monkeypatch.setattr(forecast, "_MIN_STEPS", 5)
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
