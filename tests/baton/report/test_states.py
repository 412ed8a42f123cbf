"""The report and the terminal say what is unfinished, failed or waiting, and every curve can be read."""

import math

import pytest

from baton.report.charts import Series
from baton.report.curves import blown_up
from jobs.plan.plan import make_plan
from jobs.run.supervisor import run_plan
from pipeline.core.errors import BatonError
from pipeline.store import Store
from pipeline.store.progress import Progress
from pipeline.store.runs import RunHeader, SweepPoint
from tests.support.command import here, here_json
from tests.support.reports import assert_readable_at_every_width_in_both_themes, cells
from tests.support.small import SMALL, recipe_of, run_here, small_recipe, write_rows


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "empty")


@pytest.fixture
def report(browser, tmp_path):
    """Writes a report, and opens it."""
    page = browser.new_page()

    def open_report(store, *names):
        here("report", *names, "--samples", 0, "-o", tmp_path / "r.html", store=store)
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_report
    page.close()


def record_run(store, tag, state, losses=(), error=None, metrics=None, **header):
    """Write the records of a run of `sft` and `dpo`, which has taken a step of `sft` for each loss."""
    recipe = {"name": "mine", "stages": {"sft": {"kind": "sft"}, "dpo": {"kind": "dpo"}}}
    header = {"stages": ["sft"] if state == "succeeded" else ["sft", "dpo"]} | header
    run = store.begin_run("mine", RunHeader(recipe=recipe, tag=tag, **header))
    history = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    if state == "succeeded":
        Progress(run, "sft").report(state="done", artifact=f"mine/sft:{tag}", metrics=history[-1] | (metrics or {}))
    elif history:
        Progress(run, "sft").report(state="running", step=1, steps=200, metrics=history[0])
    if history:
        write_rows(run.metrics_log("sft"), history)
    run.write_heartbeat(state, error)
    return run


def record_sweep(store, points):
    for number, (state, losses) in enumerate(points):
        place = SweepPoint(sweep="s", by="min sft.loss", settings={"stages.sft.lr": number})
        error = "It diverged." if state == "failed" else None
        record_run(store, f"lr-{number}", state, losses, error, sweep=place)


def falling(end):
    return [end + (3.4 - end) * math.exp(-step / 30) for step in range(200)]


BLOWN_UP = [3.4, *[80.0] * 198, 87.0]


def header_of(page):
    return " ".join(page.locator("header").inner_text().split())


@pytest.mark.parametrize("state", ["running", "stopped"])
def test_an_unfinished_sweep_names_only_the_best_so_far(empty, report, state):
    record_sweep(empty, [(state, [3.4, 3.3])] + [(state, [])] * 4)
    assert "0 of 5 have finished, so there is no best yet." in header_of(report(empty))
    place = empty.latest_run().header().sweep
    for tag, end in (("good", 2.0), ("better", 1.0)):
        record_run(empty, tag, "succeeded", falling(end), sweep=place)
    page = report(empty)
    assert "2 of 7 have finished; the best so far is better" in header_of(page)
    assert ("command resumes it" in header_of(page)) == (state == "stopped")
    rows = cells(page, "ranking")[1:]
    assert rows[0][-1] == "the best so far"
    assert [row[2] for row in rows[2:]] == (["running", *["pending"] * 4] if state == "running" else [state] * 5)


def test_a_diverged_point_has_its_own_colour_and_flattens_no_other_curve(empty, report):
    healthy = [("succeeded", falling(2 + number / 5)) for number in range(6)]
    record_sweep(empty, [*healthy, ("failed", [*BLOWN_UP[:50], math.nan])])
    page = report(empty)
    look = "lines => lines.map(line => getComputedStyle(line).stroke + getComputedStyle(line).strokeDasharray)"
    every_curve = page.get_by_role("img", name="loss, of all").locator("polyline").evaluate_all(look)
    assert len(set(every_curve)) == 7
    assert page.locator("fieldset polyline").evaluate_all(look) == every_curve[::-1]
    steady = page.get_by_role("img", name="loss, without lr-6").locator("polyline").all()
    assert len(steady) == 6
    assert all(line.bounding_box()["height"] > 20 for line in steady)
    assert "lr-6: loss is first NaN or infinite at step 51." in page.locator("#curves").inner_text()
    assert "lr-6: failed in sft, after step 51 of 200" in page.locator("#unsuccessful").inner_text()
    page.get_by_label("lr-2").check()
    opacities = [line.evaluate("line => getComputedStyle(line.parentNode).opacity") for line in reversed(steady)]
    assert [number for number, opacity in enumerate(opacities) if opacity == "1"] == [2]
    assert_readable_at_every_width_in_both_themes(page, "ranking")


@pytest.mark.parametrize(
    ("better", "curves", "outliers"),
    [
        (-1, [[3, 2.5, 2], [3, 90], [3, 1e6], [3, 40, 3]], [3, 1, 2]),
        (-1, [[3, 3.01], [3, 2.99], [3, 0.1]], []),  # A winner that is far ahead is no outlier.
        (-1, [[3], [3, 2.9, 3.8, 3], []], []),  # Nor is noise, beside a run that has just begun.
        (1, [[0, 1], [0, 2], [0, -50]], [2]),
        (0, [[0, 0.1], [0, 5]], []),
        (0, [[0, 3], [0, 5], [0, 400]], [2]),
    ],
)
def test_only_curves_that_get_far_worse_than_the_rest_are_set_apart(better, curves, outliers):
    series = [Series((index,), list(enumerate(values))) for index, values in enumerate(curves)]
    assert [curve.runs[0] for curve in blown_up(series, better)] == outliers


def test_the_header_says_where_a_run_failed_stopped_or_died_and_what_to_do(empty, report):
    failed = record_run(empty, "a", "failed", BLOWN_UP, "The loss diverged. Lower `lr`.")
    page = report(empty)
    assert "failed in sft, after step 200 of 200 The loss diverged. Lower `lr`." in header_of(page)
    assert str(failed.logs) in header_of(page)
    assert "loss in training: 3.4 to 87, from step 1 to step 200" in page.locator("#summary").inner_text()
    assert cells(page, "metrics") == [["metric", "sft, failed"], ["loss", "87"]]
    record_run(empty, "b", "stopped", [3, 2], "Stopped.")
    assert "stopped in sft, after step 2 of 200 Stopped. Run it again to resume." in header_of(report(empty))
    record_run(empty, "queued", "running").notify("sft", "Waiting up to 30min for nodes.")
    assert "running before sft Waiting up to 30min for nodes." in header_of(report(empty))
    record_run(empty, "c", "running", [3, 2, 1], birth=None)
    page = report(empty)
    assert "failed in sft, after step 3 of 200 The run was killed" in header_of(page)
    assert_readable_at_every_width_in_both_themes(page, "metrics")


def test_the_unscored_share_is_shown_unless_it_is_zero(empty, report):
    record_run(empty, "a", "succeeded", [1], metrics={"prompts.unscored_share": 0.04, "unscored_share": 0})
    page = report(empty)
    assert page.locator("#summary li").all_inner_texts() == ["prompts.unscored_share: 0.04"]
    assert [row[0] for row in cells(page, "metrics")] == ["metric", "prompts.unscored_share", "loss"]


def test_every_stage_that_two_runs_began_is_compared(data, store, report):
    recipe = small_recipe(data, "stages.sft.lr=1e30")
    with pytest.raises(BatonError, match="diverged"):
        run_here(recipe, store, tag="failed")
    run_here(small_recipe(data).until("pretrain"), store, tag="short")
    page = report(store, "small/sft:v1", "small:failed", "small:short")
    assert cells(page, "settings")[1:] == [["stages.sft.lr", "0.0005", "1e+30", "not begun"]]
    assert "One curve is shared by all 3 runs." in page.locator("#curves").inner_text()


def test_a_failed_gate_shows_the_reward_models_accuracy_and_the_next_step(data, store, report):
    gated = ("evaluate={rankings: valid-rankings.jsonl}", "stages.reward.require=rankings.accuracy > 1")
    run_here(small_recipe(data, gated[0]).until("reward"), store)
    outcome = run_plan(make_plan(small_recipe(data, *gated), store), store, lambda _: None)
    assert outcome.exit_status == 3
    page = report(store)
    assert "gated after reward" in header_of(page)
    assert "loosen `require`" in header_of(page)
    assert "loosen `require`" in here("status", store=store).stdout
    reward = page.locator("#summary h3:text('reward, gated') + ul").inner_text()
    assert f"rankings.accuracy: {outcome.status.stages['reward'].metrics['rankings.accuracy']:.3g} (" in reward
    assert "accuracy in training: " in reward


def test_a_run_that_needs_rankings_is_waiting_and_keeps_its_exit_status_and_json_state(data, store, report):
    stages = {name: SMALL["stages"][name] for name in ("tokenize", "pretrain", "sft")}
    stages |= {"sample": {"data": "prompts.jsonl", "limit": 2, "max_new_tokens": 4}, "reward": {"data": "sample"}}
    recipe = recipe_of(data, **stages)
    run_here(recipe.until("sample"), store)
    assert run_plan(make_plan(recipe, store), store, lambda _: None).exit_status == 2
    page = report(store)
    assert "waiting for rankings, before reward" in header_of(page)
    assert "baton label small/sample:v1" in header_of(page)
    assert page.locator("#lineage li .state").last.inner_text() == "waiting"
    shown = here("status", store=store).stdout
    assert "small: waiting" in shown
    assert "failed" not in shown + page.locator("body").inner_text()
    status = here_json("status", store=store)
    assert (status["state"], status["waiting"]) == ("failed", True)
