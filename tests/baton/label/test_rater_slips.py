"""Slips of the hand and of the network never store a ranking that the rater did not see and give."""

import json
import threading

import pytest
import uvicorn
from fastapi.testclient import TestClient

from baton.label.app import label_app
from baton.label.queue import LabelQueue
from baton.serve.server import Server
from pipeline.data.preferences import SampledPrompt
from pipeline.store.labels import Judgement, LabelStore

expect = pytest.importorskip("playwright.sync_api").expect

REPLIES = [letter + "\n" * 20 for letter in "xyz"]  # Together they are taller than the window.
ITEMS = [
    SampledPrompt([{"role": "user", "content": f"prompt {n}"}], REPLIES, ["m"] * 3, {}, finished=[True, False, True])
    for n in range(3)
]


@pytest.fixture
def labels(tmp_path):
    return LabelStore(tmp_path, "d")


@pytest.fixture
def app(labels):
    return label_app(LabelQueue(ITEMS, labels, ""), "samples", "d", None)


@pytest.fixture
def api(app):
    with TestClient(app) as client:
        yield lambda route, rater, **body: client.post(
            f"/api/{route}", json={"rater": rater, "samples": "d"} | body
        ).json()


@pytest.fixture
def page(app, browser):
    """The page at Ann's first prompt. Its clock moves only when a test moves it."""
    with Server.open("127.0.0.1", 0, None, 10_000) as listening, browser.new_context() as context:
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        thread = threading.Thread(target=server.run, args=([listening.listener],), daemon=True)
        thread.start()
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(listening.url)
        sign_in(page, "Ann")
        yield page
        server.should_exit = True
        thread.join()
    assert not errors


def sign_in(page, name, then=0):
    page.get_by_label("Your name").fill(name)
    page.keyboard.press("Enter")
    expect_prompt(page, then)


def expect_prompt(page, number):
    expect(page.locator("#prompt")).to_contain_text(f"prompt {number}", use_inner_text=True)
    expect(page.locator("#prompt")).to_be_visible()


def press(page, *keys, then=None):
    """Press keys after a second's thought, and wait for prompt `then`."""
    page.clock.run_for(1000)
    for key in keys:
        page.keyboard.press(key)
    if then is not None:
        expect_prompt(page, then)


def rank_button(page, reply, rank):
    return page.locator("#replies li").nth(reply).get_by_role("button", name=str(rank))


def shown_ranks(page):
    """The ranks on the page, in the order of the samples."""
    replies = page.locator("#replies .text").all_text_contents()
    ranks = page.locator("#replies [aria-pressed=true]").all_text_contents()
    return [int(rank) for _, rank in sorted(zip(replies, ranks, strict=True))]


def log(labels):
    return [(each.item, each.verdict) for each in labels.history()]


def lose_next_response(page):
    page.route("**/api/*", lambda route: (route.fetch(), route.abort()), times=1)


def test_enter_saves_what_is_shown_after_a_click_is_corrected_by_keyboard(page, labels):
    rank_button(page, 0, 3).click()
    press(page, "2", "3", "ArrowUp", "ArrowUp", "1")
    first = shown_ranks(page)
    press(page, "Enter", then=1)

    rank_button(page, 0, 3).focus()  # As by Tab, after which Enter does press the button.
    press(page, "Enter", "2", "3", "ArrowUp", "ArrowUp", "1")
    second = shown_ranks(page)
    press(page, "Enter", then=2)
    assert [each.ranks for each in labels.current()] == [first, second]
    assert sorted(first) == sorted(second) == [1, 2, 3]


def test_a_burst_of_presses_is_one_answer(page, labels):
    for key, strays, then in (("t", "tttt", 1), ("s", "sst", 2), ("u", "uut", 1)):
        press(page, key, then=then)
        for stray in strays:
            page.clock.run_for(300)
            page.keyboard.press(stray)
        expect(page.get_by_role("status")).to_be_empty()
    assert log(labels) == [(0, "ranked"), (1, "skipped"), (1, "undone")]


def test_a_double_click_is_one_answer_however_slow(page, labels):
    for button, then in (("#tie", 1), ("#skip", 2), ("#undo", 1)):
        page.click(button)
        expect_prompt(page, then)
        page.clock.run_for(1000)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        expect(page.get_by_role("status")).to_be_empty()
    assert log(labels) == [(0, "ranked"), (1, "skipped"), (1, "undone")]


def test_a_retry_after_a_lost_response_acts_once_and_undo_shows_the_earlier_ranks(page, labels):
    press(page, "t", then=1)
    press(page, "3", "1", "2")
    given = shown_ranks(page)
    for key, then in (("Enter", 2), ("u", 1)):
        lose_next_response(page)
        press(page, key)
        expect(page.get_by_role("alert")).to_contain_text("try again")
        press(page, key, then=then)
    assert log(labels) == [(0, "ranked"), (1, "ranked"), (1, "undone")]
    assert shown_ranks(page) == given


def test_a_slow_save_freezes_the_ranks_and_its_failure_is_in_view(page, labels):
    held = []
    page.route("**/api/judge", lambda route: held.append(route), times=1)
    press(page, "1", "2", "3")
    given = shown_ranks(page)
    press(page, "Enter", "1")
    expect(page.get_by_text("Saving…")).to_be_in_viewport()
    expect(rank_button(page, 0, 2)).to_be_disabled()
    held[0].fulfill(status=502, body="<h1>Bad Gateway</h1>")
    expect(page.get_by_role("alert")).to_contain_text("try again")
    for height in (0, 10_000):
        page.evaluate(f"scrollTo(0, {height})")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    press(page, "Enter", then=1)
    assert [each.ranks for each in labels.current()] == [given]


def test_a_new_tab_remembers_the_rater_and_cannot_rename_an_open_one(page, labels):
    press(page, "t", then=1)
    tab = page.context.new_page()
    tab.goto(page.url)
    expect_prompt(tab, 1)
    for name, rater, then in (("ann", "Ann", 1), ("other", "other", 0)):
        tab.click("#who")
        sign_in(tab, name, then)
        expect(tab.locator("#who")).to_have_text(rater)
    press(page, "t", then=2)
    assert [each.rater for each in labels.current()] == ["Ann", "Ann"]


def test_a_skip_in_an_older_tab_leaves_the_ranking_and_a_new_ranking_says_that_it_replaces_it(page, labels):
    tab = page.context.new_page()
    tab.goto(page.url)
    expect_prompt(tab, 0)
    press(tab, "1", "2", "3")
    given = shown_ranks(tab)
    press(tab, "Enter", then=1)
    press(page, "s", then=1)
    expect(page.locator("#notice")).to_contain_text("that ranking stays")
    press(tab, "1", "2", "3", "Enter", then=2)
    press(page, "t", then=2)
    expect(page.locator("#notice")).to_contain_text("replaces")
    assert [each.ranks for each in labels.current()] == [given, [1, 1, 1]]


def test_a_stored_skip_withdraws_no_ranking_unless_that_was_undone(labels, tmp_path):
    for item, verdicts in enumerate((["skipped"], ["undone", "skipped"])):
        labels.add(Judgement(item=item, rater="a", verdict="ranked", ranks=[1, 2, 3]))
        for verdict in verdicts:
            labels.add(Judgement(item=item, rater="a", verdict=verdict))
    assert [each.verdict for each in LabelStore(tmp_path, "d").current()] == ["ranked", "skipped"]


def test_the_scale_a_truncated_reply_and_missing_ranks_are_plain_on_a_phone_and_a_laptop(page, labels):
    [marked] = page.locator("#replies li", has_text="Cut off here").all()
    assert marked.locator(".text").text_content() == REPLIES[1]
    for ranked, (width, save) in enumerate(((390, page.locator("#save").click), (1366, lambda: press(page, "Enter")))):
        page.set_viewport_size({"width": width, "height": 700})
        rank_button(page, ranked, 1).click()
        expect(page.locator("#notice")).to_be_hidden()
        for height in (10_000, 0):
            page.evaluate(f"scrollTo(0, {height})")
            expect(page.get_by_text("1 is the best")).to_be_in_viewport(ratio=1)
        save()
        expect(page.get_by_text(f"Not saved: {2 - ranked} repl")).to_be_in_viewport(ratio=1)
        expect(rank_button(page, ranked + 1, 1)).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert log(labels) == []


def test_skipped_prompts_are_offered_at_the_end(page, labels):
    press(page, "s", then=1)
    press(page, "t", then=2)
    press(page, "s")
    page.get_by_role("button", name="Show skipped prompts").click()
    expect_prompt(page, 0)
    press(page, "s", then=2)
    press(page, "t")
    expect(page.get_by_text("You skipped 1.")).to_be_visible()
    page.get_by_role("button", name="Show skipped prompts").click()
    expect_prompt(page, 0)
    press(page, "t")
    expect(page.get_by_text("You have answered them all.")).to_be_visible()
    assert [each.verdict for each in labels.current()] == ["ranked"] * 3


@pytest.mark.parametrize("names", [("Ann", "ann"), ("A B", "a  b"), ("Zo\u00eb", "ZOE\u0308")])
def test_spellings_of_a_name_are_one_rater_whose_ranks_follow_the_replies_shown(api, labels, names):
    first, second = names
    replies = api("next", second)["item"]["replies"]  # Shown before the store knows the first spelling.
    api("judge", first, item=1, ranks=None)
    api("judge", second, item=0, ranks=[REPLIES.index(reply) + 1 for reply in replies])
    assert [(each.rater, each.ranks) for each in labels.current()] == [(first, []), (first, [1, 2, 3])]
    item = api("undo", first, item=0)["item"]
    assert item["ranks"] == [REPLIES.index(reply) + 1 for reply in item["replies"]]


def test_spellings_that_a_store_already_holds_stay_apart(api, labels):
    stored = [Judgement(item=0, rater=name, verdict="ranked", ranks=[1, 2, 3]) for name in ("Ann", "ann")]
    for judgement in stored:
        labels.add(judgement)
    assert [api("next", name)["rater"] for name in ("Ann", "ann", "ANN")] == ["Ann", "ann", "Ann"]
    assert labels.current() == stored
    for _ in range(2):
        api("undo", "ann", item=0)
    assert labels.current() == stored[:1]


def test_a_client_that_sends_no_optional_field_skips_to_the_end_and_undoes_its_last_answer(api):
    shown = [api("judge", "a", item=number, ranks=None)["item"] for number in range(3)]
    assert [item and item["number"] for item in shown] == [1, 2, None]
    assert [api("undo", "a")["item"]["number"] for _ in range(3)] == [2, 1, 0]
    for body in ({}, {"item": 99}):
        assert "nothing to undo" in json.dumps(api("undo", "a", **body))
