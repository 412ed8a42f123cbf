"""The report, as a real browser shows it."""

import re
import shutil
from functools import partial

import pytest

from baton.report import charts
from baton.report import samples as samples_module
from baton.report.runs import find_run
from jobs.experiments.sweep import Sweep, grid
from pipeline.core.errors import UsageError
from pipeline.store.progress import Progress
from tests.support.command import here, here_json
from tests.support.reports import assert_readable_at_every_width_in_both_themes, cells
from tests.support.small import MARKUP, SMALL, recipe_of, run_here, small_recipe, write_rows
from tests.support.sweeping import sweep_here


@pytest.fixture
def opened(browser):
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: asked.append(message.text))

    def open_page(path):
        page.goto(path.as_uri())
        assert asked == [path.as_uri()]
        return page

    yield open_page
    page.close()


def test_a_finished_run_shows_its_lineage_metrics_curves_replies_and_data(data, store, tmp_path, opened):
    status = run_here(small_recipe(data, "evaluate={text: valid-text.jsonl, rankings: valid-rankings.jsonl}"), store)
    here("report", "-o", tmp_path / "r.html", "--samples", 2, store=store)
    page = opened(tmp_path / "r.html")
    assert page.locator("#lineage strong").all_inner_texts() == [f"small/{name}:v1" for name in SMALL["stages"]]
    table = {name: rest for name, *rest in cells(page, "metrics")}
    assert table["metric"] == ["pretrain", "sft", "reward", "ppo", "measured on"]
    assert table["text.bits_per_byte"][1:3] == [f"{status.stages['sft'].metrics['text.bits_per_byte']:.3g}", ""]
    assert " to " in table["rankings.accuracy"][2]
    assert page.get_by_role("img", name="reward against KL").locator("circle").count() == 6
    assert page.get_by_role("img", name="tokens_per_second").count() == 4
    assert page.get_by_role("img", name="loss").first.locator("polyline").first.bounding_box()["width"] > 150
    assert [cells(page, "replies")[0], len(cells(page, "replies"))] == [["prompt", "pretrain", "sft", "ppo"], 3]
    assert ["sft", "sft.jsonl", "40", "40", "0", "0", "0"] in cells(page, "data")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_runs_are_compared_and_users_and_models_text_stays_text(data, store, tmp_path, opened, monkeypatch):
    shutil.copy(data / "prompts.jsonl", named := tmp_path / "<b>bold.jsonl")
    run_here(small_recipe(data, "stages.ppo.clip=0.1", f"stages.ppo.data={named}"), store)
    monkeypatch.setattr(samples_module, "_generate", lambda source, prompts: [MARKUP])
    here("report", "small/ppo:v1", "small/ppo:v2", "--prompt", MARKUP, "-o", tmp_path / "r.html", store=store)
    page = opened(tmp_path / "r.html")
    assert cells(page, "settings")[1:] == [
        ["stages.ppo.clip", "0.2", "0.1"],
        ["stages.ppo.data", str(data / "prompts.jsonl"), str(named)],
    ]
    headings = ["prompt", "pretrain", "sft", "ppo (small/ppo:v1)", "ppo (small/ppo:v2)"]
    assert cells(page, "replies") == [headings, [MARKUP] * 5]
    assert page.locator("body img, body script, body b").count() == 0
    assert page.get_by_role("img", name="score").locator("polyline").count() == 2


def test_a_tag_or_a_version_names_its_own_run_and_only_stages_that_both_ran_are_compared(data, store, tmp_path, opened):
    for tag, clip in (("gentle", 0.1), ("bold", 0.3)):
        run_here(small_recipe(data, f"stages.ppo.clip={clip}"), store, tag=tag)
    assert [find_run(store, f"small/reward:{tag}").header().tag for tag in ("gentle", "bold", "v1")] == [
        "gentle",
        "bold",
        None,
    ]
    run_here(small_recipe(data, "stages.sft.lr=0.002").until("sft"), store, tag="short")
    here("report", "small:bold", "small:short", "--samples", 0, "-o", tmp_path / "r.html", store=store)
    assert cells(opened(tmp_path / "r.html"), "settings")[1:] == [["stages.sft.lr", "0.0005", "0.002"]]
    assert here_json("diff", "small/sft:bold", "small/sft:short", store=store)["differences"] == ["lr: 0.0005 -> 0.002"]
    plan = here_json("plan", data / "small.yaml", "stages.sft.steps=7", store=store)["stages"]["sft"]
    assert (plan["settings"]["lr"], "lr: 0.002 -> 0.0005" in plan["reason"]) == (0.0005, True)


def test_the_report_opens_with_what_each_stage_changed_and_shows_rollouts_and_held_out_losses(
    store, data, tmp_path, opened
):
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "<b>Hi</b>"}])
    (tmp_path / "rules.py").write_text("def long(p, c):\n return len(c)\ndef never(p, c):\n return None")
    sft = {"from": "small/sft", "data": str(data / "sft.jsonl"), "steps": 6, "held_out": 0.3, "lr": 0.01}
    prompts = {"source": "prompts.jsonl", "weight": 2}
    grpo = {"data": prompts, "reward": ["rules.py:long", "rules.py:never", "small/reward"], "steps": 3}
    evaluate = f"evaluate={{chat: {data / 'sft.jsonl'}}}"
    run_here(
        recipe_of(tmp_path, "name=mine", evaluate, sft=sft, grpo=grpo | {"max_new_tokens": 4, "batch_size": 1}), store
    )
    here("report", "-o", tmp_path / "r.html", store=store)
    page = opened(tmp_path / "r.html")
    assert page.locator("section").first.get_attribute("id") == "summary"
    assert re.fullmatch(
        r"chat.loss: \S+ to \S+, a change of -\S+ \(-\S+ to -\S+\), better, on sft.jsonl \(\w+\)",
        page.locator("#summary li").first.inner_text(),
    )
    assert page.locator("#summary .alert", has_text="`never` gave no score").count() == 1
    assert page.get_by_role("img", name="loss").first.locator(".held-out circle").count() == 6
    assert page.get_by_role("img", name="rewards.").count() == 2
    assert {tuple(row[:2]) for row in cells(page, "rollouts")[1:]} == {(f"grpo, step {n}", "<b>Hi</b>") for n in (1, 3)}
    assert cells(page, "replies")[0] == ["prompt", "before sft", "sft", "grpo"]
    assert page.locator("body b").count() == 0
    assert_readable_at_every_width_in_both_themes(page, "metrics")


def test_a_sweeps_page_ranks_its_points_and_draws_their_curves(data, store, tmp_path, opened):
    points = grid([("sft.lr", [1e-4, 1e9, 1e-2]), ("sft.chat_template_kwargs.x", [MARKUP])])
    load = partial(small_recipe, data, "evaluate={chat: sft.jsonl, limit: 20}", "stages.sft.steps=14")
    sweep_here(Sweep.plan(lambda more: load(*more), points, "sft.chat.loss", "sft", store), store)
    here("report", "small", "--samples", 0, "-o", tmp_path / "r.html", store=store)
    page = opened(tmp_path / "r.html")
    assert [row[1:4] for row in cells(page, "ranking")[1:]] == [
        ["0.01", MARKUP, "succeeded"],
        ["0.0001", MARKUP, "succeeded"],
        ["1000000000.0", MARKUP, "failed"],
    ]
    assert "is the best by sft.chat.loss." in page.locator("header").inner_text()
    pretrain, sft = (chart.locator("g:not(.held-out)") for chart in page.get_by_role("img", name="loss").all())
    assert (pretrain.count(), sft.count()) == (1, 3)
    assert page.locator("body img, body script").count() == 0
    assert_readable_at_every_width_in_both_themes(page, "ranking")


def test_a_run_in_progress_shows_its_steps_so_far(data, fresh, tmp_path, opened, monkeypatch):
    store, report = fresh(), Progress.report

    def reporting(progress, **changes):
        report(progress, **changes)
        if (progress.stage, changes.get("step")) == ("sft", 4):
            here("report", "small", "-o", tmp_path / "r.html", store=store)

    monkeypatch.setattr(Progress, "report", reporting)
    run_here(small_recipe(data).until("reward"), store)
    page = opened(tmp_path / "r.html")
    assert page.locator("#lineage li .state").all_inner_texts() == ["cached", "done", "running", "pending"]
    assert page.get_by_role("img", name="loss").nth(1).locator("circle").count() == 4
    assert cells(page, "replies")[0] == ["prompt", "pretrain"]


def test_replies_are_kept_and_no_other_file_is_overwritten(store, tmp_path, monkeypatch):
    first = here_json("report", "-o", tmp_path / "r.html", "--samples", 1, store=store)
    monkeypatch.delattr(samples_module, "_generate")
    assert here_json("report", "-o", tmp_path / "r.html", "--samples", 1, store=store) == first
    (tmp_path / "recipe.yaml").write_text("mine")
    refused = {
        "not an HTML file": ["-o", tmp_path / "recipe.yaml"],
        "is a file": ["-o", tmp_path / "recipe.yaml/r.html"],
    }
    for message, arguments in (refused | {"tag `gone`": ["small:gone"]}).items():
        with pytest.raises(UsageError, match=message):
            here("report", *arguments, store=store)


@pytest.mark.parametrize("values", [[0], [5, 5], [-1e-9, 2e-9], [1, float("inf"), 3e300], list(range(10_000))])
def test_any_curve_stays_small_and_inside_its_frame(values):
    [trace] = (drawn := charts.chart("x", "step", [charts.Series((0,), list(enumerate(values)))])).traces
    assert 0 < len(trace.points) <= 300
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in trace.points)
    assert 2 <= len(drawn.y_ticks) <= 8
