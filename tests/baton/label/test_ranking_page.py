"""People's rankings: the page in a real browser, its server, and what a reward model makes of them."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.error import HTTPError

import pytest

from baton.label.queue import LabelQueue, tally
from jobs.plan.plan import make_plan
from jobs.plan.recipes import plan_rerun
from jobs.run.job import start_job
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.preferences import SampledPrompt, read_sampled_prompts
from pipeline.store.labels import Judgement, LabelStore
from pipeline.store.verify import discard_damaged, verify_store
from tests.support.command import baton, here, here_json, start
from tests.support.resuming import run_until_step
from tests.support.small import MARKUP, SMALL, run_here, small_recipe, snapshot, write_rows


@pytest.fixture
def overrides(data, store, tmp_path):
    """For a recipe whose reward model waits for people."""
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"<img src=x> {number}"} for number in range(7)])
    sample = {"data": str(prompts), "replies": 3, "max_new_tokens": 6, "instructions": MARKUP}
    stages = {name: SMALL["stages"][name] for name in ("tokenize", "pretrain", "sft")}
    given = f"stages={json.dumps(stages | {'sample': sample, 'reward': {'data': 'sample', 'batch_size': 2}})}"
    run_here(small_recipe(data, given).until("sample"), store)
    return given


@contextmanager
def served(store, *options):
    server = start("label", "small/sample", *(options or ("--port", 0)), store=store)
    try:
        yield json.loads(server.stdout.readline())["url"]
    finally:
        server.kill()
        server.communicate()


def post(url, body, **headers):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"} | headers)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except HTTPError as error:
        return error.code


def test_rankings_made_in_a_browser_survive_a_restart_and_train_a_reward_model(
    data, store, overrides, browser, tmp_path
):
    from playwright.sync_api import expect

    assert "baton label small/sample:v1" in baton("run", data / "small.yaml", overrides, store=store, status=2).stderr
    page, best = browser.new_page(), []

    def press(*keys, then):
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator("#prompt")).to_contain_text(f"<img src=x> {then}")

    with served(store) as url:
        page.goto(url)
        page.get_by_label("Your name").fill("<b>one</b>")
        press("Enter", then=0)
        assert page.locator("#instructions").text_content() == MARKUP
        best.append(page.locator("#replies .text").nth(1).text_content())
        press("Enter", "2", "1", "2", "Enter", then=1)
        press("s", then=2)
        press("1", "2", "3", "Enter", then=3)
        press("u", then=2)
        assert page.locator("img, b").count() == 0

    best.append(page.locator("#replies .text").nth(2).text_content())
    for card, rank in zip(page.locator("#replies li").all(), "321", strict=True):
        card.get_by_role("button", name=rank).click()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    with served(store, "--port", url.rpartition(":")[2]):
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#count")).to_have_text("2 of 7 ranked.")
        first = run_here(small_recipe(data, overrides), store).stages["reward"]

        page.locator("#who").click()
        page.get_by_label("Your name").fill("two")
        press("Enter", then=0)
        press("t", then=1)
        expect(page.locator("#count")).to_contain_text("agree on 33% of 3 pairs")
    page.close()

    assert (first.state, snapshot(store, "reward").manifest.details.account.kept) == ("done", 2)
    assert "rankings.jsonl changed" in make_plan(small_recipe(data, overrides), store).stages[-1].reason
    here("export", "small/sample", tmp_path / "out", store=store)
    rows = [json.loads(line) for line in (tmp_path / "out/rankings.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["rater"] == "<b>one</b>" and row["time"]]
    assert [row["responses"][row["ranks"].index(1)][0]["content"] for row in rows] == best
    assert here_json("label", "--status", store=store)["raters"][0]["skipped"] == 1


def test_other_sites_cannot_post_and_other_addresses_need_a_key(store, overrides):
    samples = snapshot(store, "sample").manifest.digest
    answer = {"rater": "a", "item": 0, "ranks": [1, 2, 3], "samples": samples}
    with served(store) as url:
        for headers in ({"Origin": "http://example.invalid"}, {"Origin": "http://127.0.0.1:1"}, {"Host": "a.invalid"}):
            assert post(f"{url}/api/judge", answer, **headers) == 403
        assert post(f"{url}/api/judge", answer, **{"Content-Type": "text/plain"}) == 415
        for wrong in ({"ranks": [1, 2]}, {"ranks": [0, 1, 2]}, {"item": 99}, {"rater": " "}, {"rater": "a\nb"}):
            assert post(f"{url}/api/judge", answer | wrong) == 400
        assert post(f"{url}/api/judge", answer | {"samples": "others"}) == 409
    assert LabelStore(store.root, samples).current() == []
    with served(store, "--port", 0, "--api-key", "k") as url:
        assert [post(f"{url}/api/judge", answer, Authorization=f"Bearer {key}") for key in "xk"] == [401, 200]
    with pytest.raises(UsageError, match="needs an API key"):
        here("label", "--host", "0.0.0.0", store=store)


def test_raters_share_the_items_out_and_see_them_blind_in_orders_of_their_own(store):
    items = [SampledPrompt([], ["w", "x", "y", "z", "w ", ""], ["secret"] * 6, {})] * 7
    queue, seen, orders = LabelQueue(items, LabelStore(store.root, "d"), ""), {"a": [], "b": []}, set()
    for _ in range(4):
        for rater, view in {rater: queue.view(rater) for rater in seen}.items():
            assert "secret" not in json.dumps(view)
            seen[rater].append(view["item"]["number"])
            orders.add("".join(view["item"]["replies"]))
            queue.judge(rater, seen[rater][-1], ["wxyz".index(reply) + 1 for reply in view["item"]["replies"]])
    assert seen == {"a": [0, 1, 3, 5], "b": [0, 2, 4, 5]}
    assert len(orders) > 3
    assert {tuple(each.ranks) for each in LabelStore(store.root, "d").current()} == {(1, 2, 3, 4, None, None)}


def test_servers_that_share_a_store_lose_no_judgement(bucket):
    stores = [LabelStore(bucket.root, "d") for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        judged = [Judgement(item=item, rater="a", verdict="skipped") for item in range(12)]
        list(threads.map(lambda each: stores[each.item % 3].add(each), judged))
    assert sorted(each.item for each in stores[0].current()) == list(range(12))


def test_a_run_keeps_its_rankings_through_a_restart_and_a_damaged_one_is_found(data, store, overrides):
    labels, recipe = LabelStore(store.root, snapshot(store, "sample").manifest.digest), small_recipe(data, overrides)

    def fingerprint(job):
        return job.start_stage(recipe.stages["reward"]).origin.fingerprint()

    def begun():
        job = start_job(plan := make_plan(recipe, store), store)
        for planned in plan.stages[:-1]:
            job.skip_stage(planned)
        return job

    labels.add(Judgement(item=0, rater="a", verdict="ranked", ranks=[1, 2, 3]))
    first = fingerprint(job := begun())
    labels.add(Judgement(item=1, rater="a", verdict="ranked", ranks=[1, 2, 3]))
    assert fingerprint(job) == first != fingerprint(begun())

    (labels.root / "00000001.json").write_text("{")
    [damaged] = (each for each in verify_store(store) if each.faults)
    discard_damaged(damaged)
    assert [each.item for each in LabelStore(store.root, labels.root.name).current()] == [1]


def test_resume_keeps_the_rankings_that_it_began_with_and_run_says_what_it_gives_up(data, store, overrides):
    labels, recipe = LabelStore(store.root, snapshot(store, "sample").manifest.digest), small_recipe(data, overrides)
    labels.add(Judgement(item=0, rater="a", verdict="ranked", ranks=[1, 2, 3]))
    run_until_step(ProcessGroup(), recipe, store, "reward", 1)
    labels.add(Judgement(item=1, rater="a", verdict="ranked", ranks=[1, 2, 3]))
    assert plan_rerun(store.latest_run(), [], None, store).stages[-1].reason == "resumes from step 1"
    assert make_plan(recipe, store).stages[-1].notices[-1].endswith("The last run had reached step 1.")


def test_agreement_counts_pairs_of_replies():
    given = {"a": [1, 2, 3], "b": [1, 3, 2], "c": [2, 2, 1]}
    found = tally([Judgement(item=0, rater=name, verdict="ranked", ranks=ranks) for name, ranks in given.items()], 1)
    assert (found["pairs"], found["agreement"]) == (9, 3 / 9)
    assert [each["agreement"] for each in found["raters"]] == [2 / 6, 3 / 6, 1 / 6]


def test_samples_are_not_taken_for_rankings_in_their_own_order(store, overrides):
    samples = snapshot(store, "sample")
    assert len(read_sampled_prompts(samples)) == 7
    with pytest.raises(UsageError, match="No row is left"):
        here("data", samples.path("samples.jsonl"), "--as", "ranked")
