"""What an earlier Baton made from data that it misread is not reused, and the rest is."""

import unicodedata

import pytest

from jobs.plan.plan import make_plan
from pipeline.config.sources import Source
from pipeline.data.misreads import reading_fault
from pipeline.data.sources import list_files
from pipeline.store import Store
from pipeline.store.details import StoredStats
from pipeline.store.digests import pin_file
from tests.support.corpus import as_an_earlier_baton_left_it, settings, sources, tokenize
from tests.support.small import run_here, small_recipe, write_rows
from tests.support.stock import turns

CHAT = {"messages": turns("Where?", "Here.")}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = "Où est passé l'élève qui a répondu à la première question?"


def marked(**marks):
    question, wrong, *rest = turns("Where?", "There.", "No.", "Here.")
    return {"messages": [question, wrong | marks, *rest]}


@pytest.mark.parametrize(
    ("row", "for_trl", "fault"),
    [
        (marked(mask=True), False, "a reply's mask"),
        (marked(mask=1), False, "a reply's mask"),
        (marked(mask=False), False, None),
        (marked(weight=0), False, None),
        (marked(weight=0, mask=True), False, None),
        (marked(weight=0), True, "a reply's mask"),
        (CHAT | {"label": False}, False, None),
        (CHAT | {"label": False}, True, "a row's marks"),
        (CHAT | {"images": ["a.jpg"]}, False, "images"),
        (CHAT | {"images": [], "system": "Use Latin."}, False, None),
        ({"messages": [SYSTEM, *CHAT["messages"]], "system": "Be brief."}, False, None),
        ({"messages": [SYSTEM, *CHAT["messages"]], "system": "Use Latin."}, False, "`system` column"),
    ],
)
def test_only_what_the_earlier_reader_ignored_is_a_fault(tmp_path, row, for_trl, fault):
    path = write_rows(tmp_path / "rows.jsonl", [CHAT, row])
    files = [pin_file(file, tmp_path) for file in list_files(Source(source=str(path)))]
    found = reading_fault(StoredStats(), files, "chat", for_trl)
    assert (fault in found and "line 2" in found) if fault else found is None


def test_a_stage_that_trained_on_masked_replies_stops_the_run_until_it_is_upgraded(data, store, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [CHAT, marked(mask=True)])
    recipe = small_recipe(data, f"stages.sft.data={rows}", "stages.sft.steps=1").until("sft")
    run_here(recipe, store)
    assert make_plan(recipe, store).stages[-1].action == "skip"
    for stage in ("tokenize", "sft"):
        as_an_earlier_baton_left_it(store, stage)
    *earlier, sft = make_plan(recipe, store).stages
    assert [stage.action for stage in earlier] == ["skip", "skip"]
    assert "ignored a reply's mask" in sft.blocker
    assert run_here(recipe, store, upgrade=True).stages["sft"].state == "done"
    assert make_plan(recipe, store).stages[-1].action == "skip"


@pytest.fixture
def blocker(data, tmp_path):
    """Tokenizes as if by an earlier Baton, and says what then keeps the recipe from running."""

    def find(keys, then=None, **account):
        store = Store(tmp_path / "store")
        tokenize(data, store, settings(**keys))
        as_an_earlier_baton_left_it(store, "tokenize", **account)
        [stage] = make_plan(small_recipe(data, settings(**then or keys)).until("tokenize"), store).stages
        assert stage.blocker or stage.action == "skip"
        return stage.blocker

    return find


def test_a_corpus_with_a_test_split_in_it_is_not_reused_or_remade_unasked(blocker, tmp_path):
    (folder := tmp_path / "clone").mkdir()
    sources(folder, train=["A page."], test=["Another."])
    assert "test.jsonl" in blocker({"data": {"source": str(folder), "split": "all"}}, {"data": str(folder)})


@pytest.mark.parametrize(("encoding", "is_faulty"), [("windows-1257", True), ("utf-16", False)])
def test_a_corpus_in_a_guessed_encoding_is_not_reused(blocker, tmp_path, encoding, is_faulty):
    notice = f"Read a.jsonl as {encoding}. If that is wrong, set `encoding`"
    assert bool(blocker({"data": sources(tmp_path, a=["A page."])}, notices=[notice])) == is_faulty


@pytest.mark.parametrize(("test_form", "corpus_form"), [("NFD", "NFC"), ("NFC", "NFD"), ("NFC", "NFC")])
def test_a_corpus_whose_decontamination_missed_texts_is_not_reused(blocker, tmp_path, test_form, corpus_form):
    tests = sources(tmp_path, tests=[unicodedata.normalize(test_form, QUESTION)])
    corpus = sources(tmp_path, corpus=[unicodedata.normalize(corpus_form, QUESTION), "A page."])
    assert bool(blocker({"data": corpus, "decontaminate": tests})) == (test_form != corpus_form)


@pytest.mark.parametrize(("max_tokens", "is_faulty"), [(60, True), (10**4, False)])
def test_a_corpus_that_may_have_lost_copies_to_a_quota_is_not_reused(blocker, tmp_path, max_tokens, is_faulty):
    pages = [f"Page {number}." for number in range(20)]
    paths = sources(tmp_path, first=pages, second=[*pages, "Another."])
    assert bool(blocker({"data": paths, "deduplicate": True, "max_tokens": max_tokens})) == is_faulty
