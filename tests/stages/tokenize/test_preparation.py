"""Filters, near-duplicates, decontamination, and what is counted of them."""

import csv
import json
import random
import unicodedata
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from jobs.plan.plan import make_plan
from jobs.submit.portable import portable
from pipeline.config.parser import parse_recipe
from pipeline.core.errors import BatonError, UsageError, explain_os_errors
from pipeline.data.filters import FilterChain
from pipeline.data.rows import Document
from pipeline.data.shard_files import HELD_OUT, TRAIN
from pipeline.data.sources import files_of
from pipeline.data.stats import RowOutcome
from pipeline.io import remote
from pipeline.store import Store
from stages import KINDS
from stages.tokenize import duplicates, minhash
from stages.tokenize.ngrams import word_hashes
from stages.tokenize.tokenizer import sample_text, train_tokenizer
from tests.support import servers
from tests.support.command import here, here_json
from tests.support.corpus import documents, settings, sources, tokenize
from tests.support.small import InlinePool, checksums, small_recipe, snapshot, write_rows

PAGES = [
    {"text": "A good page.", "score": 4.5, "language": "en", "meta": {"year": 2020}},
    {"text": "En god side.", "score": 3, "language": "no", "meta": {"year": 2001}},
    {"text": "A poor page.", "score": 1, "language": "en", "meta": {"year": 2020}},
    {"text": "An unrated page.", "score": None, "language": "de", "meta": {"year": 2020}},
]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture(scope="module")
def prose():
    """Real text that comes with Python, as distinct documents of 100 words."""
    names = ("types", "specialnames", "compound", "string-methods", "formatstrings", "debugger", "execmodel")
    paragraphs = dict.fromkeys(" ".join(each.split()) for name in names for each in topics[name].split("\n\n"))
    words = [word for word in " ".join(paragraphs).split() if word.isalpha()]
    return [" ".join(words[start : start + 100]) for start in range(0, len(words) - 100, 100)]


def account(store):
    return snapshot(store, "tokenize").manifest.details.account


@pytest.mark.parametrize("container", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ("score >= 3", [0, 1]),
        ("Score == 3.0", [1]),
        ("language == no", [1]),
        ("language not in [en, 'de']", [1]),
        (["meta.year > 2010", "language != de"], [0, 2]),
        ("rules.py:short_and_english", [0, 2]),
    ],
)
def test_a_filter_keeps_the_same_documents_of_a_typed_file_and_of_a_table(
    data, store, tmp_path, container, filters, kept
):
    (tmp_path / "rules.py").write_text(
        "def short_and_english(text, language):\n return len(text) < 13 and language == 'en'"
    )
    path = write_rows(tmp_path / f"pages.{container}", PAGES)
    if container == "csv":
        with path.open("w") as file:
            csv.writer(file).writerows([PAGES[0], *(page.values() for page in PAGES)])
    filters = f"{tmp_path}/{filters}" if ".py" in filters else filters
    tokenize(data, store, settings(data=str(path), filter=filters))
    assert documents(store, TRAIN) == [PAGES[index]["text"] for index in kept]
    assert snapshot(store, "tokenize").manifest.metrics["documents"] == account(store).kept == len(kept)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("scor > 3", "needs the column `scor`.*score"),
        ("language > 3", "should be a number"),
        ("score > high", "compares with a number"),
        ("score > 1 and score < 3", "several conditions"),
        ("language != de or fr", "several conditions"),
        ("language != de, score > 3", "several conditions"),
        ("meta != 1", "needs one value"),
        ("rules.py:misnames", "needs the column `lang`"),
        ("gofer", "is not a filter"),
        ("rules.py:raises", r"ZeroDivisionError(.|\n)*line 2(.|\n)*A good page"),
        ("rules.py:wants", "needs the column `lang`"),
        ("rules.py:scores", "must return true"),
    ],
)
def test_a_plan_refuses_a_filter_that_cannot_be_applied(data, store, tmp_path, filters, message):
    rules = "def raises(text):\n return 1 / 0\ndef wants(text, lang):\n return 1\ndef scores(text):\n return 0.2"
    rules += "\ndef misnames(lang):\n return lang != 'de'"
    (tmp_path / "rules.py").write_text(rules)
    block = settings(
        data=str(write_rows(tmp_path / "pages.jsonl", PAGES)), filter=filters.replace("rules", f"{tmp_path}/rules")
    )
    with pytest.raises(UsageError, match=message):
        make_plan(small_recipe(data, block), store)


@pytest.mark.parametrize(
    ("condition", "value", "kept"),
    [("x != true", 1, False), ("x != 1", "True", False), ("x >= 0.65", float(np.float32(0.65)), True)],
)
def test_a_condition_does_not_depend_on_how_a_file_stores_the_value(condition, value, kept):
    outcome = RowOutcome(Document("A page.", {"x": value}), 1, [], ())
    assert FilterChain([condition], {})(outcome).kept == kept


def test_each_source_has_its_own_filters_and_account_and_a_function_counts_by_its_source(data, store, tmp_path):
    (rules := tmp_path / "rules.py").write_text("def keep(text):\n return 'poor' not in text")
    path = str(write_rows(tmp_path / "pages.jsonl", PAGES))
    listed = [{"source": path, "name": "rated", "filter": "score > 0"}, {"source": path, "filter": f"{rules}:keep"}]
    block = settings(data=listed, filter="language != no", deduplicate=True)
    tokenize(data, store, block)
    rated, pages = here_json("show", "small/tokenize", store=store)["sources"]
    assert (rated["name"], rated["read"], rated["kept"], pages["name"], pages["kept"]) == ("rated", 4, 2, "pages", 1)
    assert rated["dropped"] == {"no value for `score > 0`": 1, "fails `language != no`": 1}
    assert pages["dropped"] == {"fails `rules.py:keep`": 1, "fails `language != no`": 1, "an exact duplicate": 1}
    assert rated["tokens"] + pages["tokens"] == snapshot(store, "tokenize").manifest.metrics["tokens"]

    plan = make_plan(small_recipe(data, block).until("tokenize"), store)
    submitted = parse_recipe(portable(plan, store, print), KINDS)
    assert str(rules) not in json.dumps(submitted.document)
    assert make_plan(submitted, store).stages[0].action == "skip"
    assert submitted.stages["pretrain"].corpus_sources.names == ["rated", "pages"]
    rules.write_text("def keep(text):\n return True")
    assert "filter.1" in make_plan(small_recipe(data, block), store).stages[0].reason


def test_the_published_rule_sets_drop_junk_and_the_preview_shows_it(prose, tmp_path):
    good = "\n".join(" ".join(prose[0].split()[start : start + 15]) + "." for start in range(0, 90, 15))
    junk = ["buy now " * 60, "Too short.", good + "\nvar x = { a: 1 } is code.", good.replace(".", "")]
    [path] = sources(tmp_path, web=[good + "\nHome | About", *junk] * 2)
    found = {name: here_json("data", path, "--filter", name, "--sample", 5) for name in ("gopher", "c4", "fineweb")}
    assert found["gopher"]["kept"] == 3
    assert {each["read"] for each in found.values()} == {5}
    assert found["c4"]["dropped_samples"]["c4: curly_bracket"][0].endswith("is code.")
    assert found["c4"]["samples"] == [{"text": good}]
    assert found["fineweb"]["dropped"]["fineweb: line_punct_ratio"] == 2
    assert "buy now" in here("data", path, "--filter", "gopher").stdout.partition("Dropped")[2]


def near_copy(text, rng):
    words = text.split()
    for index in rng.sample(range(len(words)), 3):
        words[index] = "changed"
    header = f"Posted by user{rng.random()} on the forum.\nShare this page with your friends.\n"
    return rng.choice([header + "\n".join(words), " ".join(words).upper() + f" ({header})"])


def test_near_copies_are_removed_across_sources_on_any_number_of_tasks(data, prose, tmp_path, monkeypatch):
    rng = random.Random(0)
    banner = " ".join(prose[0].split()[:40])  # Distinct documents that share boilerplate.
    distinct = prose[1:150] + [f"{banner} {text}" for text in prose[150:]]
    copies = [near_copy(text, rng) for text in distinct]
    keys = {"deduplicate": "near", "held_out": 0.2, "shard_bytes": 20_000}
    block = settings(data=sources(tmp_path, first=[*distinct, "?!", "?"], second=[*copies, distinct[0]]), **keys)
    tokenize(data, one := Store(tmp_path / "one"), block)
    monkeypatch.setattr(duplicates, "BUCKET_BANDS", 999)
    tokenize(data, many := Store(tmp_path / "many"), block, pool=InlinePool(5))
    assert checksums(one, "tokenize") == checksums(many, "tokenize")
    kept = set(documents(one, TRAIN) + documents(one, HELD_OUT))
    assert len(set(distinct) - kept) < 0.01 * len(distinct)
    assert len(set(copies) & kept) < 0.05 * len(copies)
    assert {"?!", "?"} <= kept
    assert account(one).dropped == {"an exact duplicate": 1, "a near-duplicate": len(distinct) * 2 + 2 - len(kept)}


@pytest.mark.parametrize(
    ("deduplicate", "share", "weights"), [(True, 0.8, (1, 1)), ("near", 0.8, (1, 1)), (True, 1.2, (1, 5))]
)
def test_a_copy_goes_only_if_its_original_is_within_max_tokens(
    data, prose, store, tmp_path, deduplicate, share, weights
):
    texts = [text[:299].ljust(299, ".") for text in prose[:40] if text.isascii()]
    copies = [text.upper() if deduplicate == "near" else text for text in reversed(texts)]
    paths = sources(tmp_path, first=texts, second=copies)
    listed = [{"source": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    budget = round(share * len(texts)) * 300
    keys = {"deduplicate": deduplicate, "max_tokens": budget, "vocab_size": 263, "shard_bytes": 2000}
    tokenize(data, store, settings(data=listed, **keys))
    kept = [text.lower() for text in documents(store, TRAIN)]
    assert len(kept) == len(set(kept)) == min(budget // 300, len(texts))
    first, second = snapshot(store, "tokenize").manifest.details.sources
    if share < 1:
        assert first.kept == second.kept
    assert sum(count for reason, count in second.dropped.items() if "duplicate" in reason) <= first.kept


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named_when_the_bands_are_written():
    with pytest.raises(BatonError, match="The disk is full"), explain_os_errors():
        minhash.write_bands(Path("/dev/full"), [minhash.bands_of("A page of some words.", 0)])


def test_words_are_the_same_whatever_else_a_text_holds_and_in_scripts_without_spaces():
    text = "It's a DOG_house, 3.5 m wide"
    assert word_hashes(text).tolist() == word_hashes(text.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")).tolist()
    assert [len(word_hashes(each)) for each in ("你好世界", "हिन्दी किताबें।")] == [4, 2]


def test_documents_that_overlap_the_evaluation_data_are_dropped_by_task(data, prose, store, tmp_path):
    question = "Which gas do green plants take in from the air?"
    choices = write_rows(tmp_path / "arc.jsonl", [{"query": question, "choices": ["The other one", "CO2"], "gold": 1}])
    [text] = sources(tmp_path, valid=[prose[0]])
    thirteen, twelve = (" ".join(prose[0].split()[20 : 20 + n]) for n in (13, 12))
    clean = [f"{prose[3]} {twelve} xyzzy", f"The other one. {question[:-8]}"]
    [corpus] = sources(tmp_path, corpus=[f"Quiz! {question.upper()}", f"{prose[2]}\n{thirteen}.", *clean])
    evaluations = (f"evaluate.choices={choices}", f"stages.sft.evaluate.text={text}")
    tokenize(data, store, block := settings(data=corpus, decontaminate=True), *evaluations)
    assert documents(store, TRAIN) == clean
    assert account(store).dropped == {"overlaps `choices`": 1, "overlaps `text`": 1}
    assert make_plan(small_recipe(data, block, evaluations[0]), store).stages[0].action == "run"

    tokenize(data, store, settings(data=corpus, decontaminate=str(choices)))
    assert account(store).dropped == {"overlaps `arc`": 1}
    with pytest.raises(UsageError, match="no evaluation data"):
        small_recipe(data, block)


def test_decontamination_needs_as_long_an_overlap_without_spaces_and_reads_prompts_by_line(data, store, tmp_path):
    prompts = [
        "Which gas do green plants take in from the air?",
        "今年の春から、子どもたちは駅の近くの図書館で本を借りることができるようになりました",
    ]
    (path := tmp_path / "prompts.txt").write_text("\n".join(prompts))
    clean = ["電車に乗ることができるようになりました"]
    [corpus] = sources(tmp_path, corpus=[*(f"Quiz: {each}" for each in prompts), *clean])
    tokenize(data, store, settings(data=corpus, decontaminate=str(path)))
    assert documents(store, TRAIN) == clean


@pytest.mark.parametrize(("test_form", "corpus_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_decontamination_matches_in_any_unicode_form(data, store, tmp_path, test_form, corpus_form):
    questions = [
        "Où est passé l'élève qui a répondu à la première question?",
        "한국의 수도는 어디 이고 그 도시의 인구는 얼마나 됩니까",
    ]
    [tests] = sources(tmp_path, tests=[unicodedata.normalize(test_form, text) for text in questions])
    [corpus] = sources(tmp_path, corpus=[*(unicodedata.normalize(corpus_form, text) for text in questions), "Clean."])
    tokenize(data, store, settings(data=corpus, decontaminate=tests))
    assert documents(store, TRAIN) == ["Clean."]


def test_decontamination_uses_the_first_row_of_a_table_without_a_header(data, store, tmp_path):
    questions = [f"Which gas do {kind} plants take in from the air?" for kind in ("green", "red")]
    (tests := tmp_path / "questions.csv").write_text("\n".join(questions))
    tokenize(data, store, settings(data=sources(tmp_path, corpus=[*questions, "Clean."]), decontaminate=str(tests)))
    assert documents(store, TRAIN) == ["Clean."]


def test_a_small_source_beside_a_large_one_has_enough_held_out_for_its_own_loss(data, store, tmp_path):
    texts = {name: [f"{name} page {n}. " * 5 for n in range(count)] for name, count in (("web", 2000), ("best", 300))}
    tokenize(data, store, settings(data=sources(tmp_path, **texts), held_out=0.01, vocab_size=263, shard_bytes=10**6))
    assert snapshot(store, "tokenize").manifest.details.sources[1].held_out_tokens > 2000
    kept = Counter(documents(store, TRAIN) + documents(store, HELD_OUT))
    assert (Counter(texts["web"] + texts["best"]) - kept).total() <= 1  # The piece may begin within a document.
    assert kept.total() in (2299, 2300)


def test_the_tokenizers_sample_is_as_large_from_many_files_as_from_one(data, tmp_path):
    for number in range(900):
        (tmp_path / f"{number}.txt").write_text("word " * 20)
    files = files_of(small_recipe(data, settings(data=str(tmp_path))).stages["tokenize"].config.sources())
    assert [sum(map(len, sample_text(files, size))) for size in (10**6, 40_000)] == [90_000, 40_000]


def test_combining_marks_are_part_of_a_word(tmp_path):
    words = ["हिन्दी", "किताबें", "புத்தகங்கள்", "நூலகத்தில்"]
    train_tokenizer(iter([" ".join(words * 9)]), 400).save_pretrained(tmp_path)
    assert [len(AutoTokenizer.from_pretrained(tmp_path).encode(f" {word}")) for word in words] == [1] * 4


@pytest.mark.parametrize(("count", "whole"), [(3, False), (30, True)])
def test_something_is_held_out_of_a_few_books(data, store, tmp_path, count, whole):
    books = [f"Book {number}. " + "text " * 1000 for number in range(count)]
    tokenize(
        data, store, settings(data=sources(tmp_path, books=books), held_out=1e-6, vocab_size=263, shard_bytes=10**6)
    )
    metrics = snapshot(store, "tokenize").manifest.metrics
    assert 0.05 < metrics["held_out_tokens"] / (total := sum(map(len, books)) + count) <= 0.1
    assert (metrics["documents"], metrics["tokens"] + metrics["held_out_tokens"]) == (count, total)
    assert (documents(store, TRAIN) + documents(store, HELD_OUT) == books) == whole


def test_a_remote_parquet_file_is_downloaded_once_on_a_node(data, store, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RANGE_BYTES", 2**12)
    table = pa.table({"text": prose, "url": [text[::-1] for text in prose]})
    pq.write_table(table, tmp_path / "web.parquet", data_page_size=1000, use_dictionary=False, compression=None)
    content, sent, send = (tmp_path / "web.parquet").read_bytes(), [], servers.Web.send

    def counting(handler, status, body, *more, **options):
        sent.append(len(body) * (handler.command == "GET"))
        send(handler, status, body, *more, **options)

    monkeypatch.setattr(servers.Web, "send", counting)
    with servers.serving(servers.Web, {"web.parquet": content}) as server:
        tokenize(data, store, settings(data=f"{server.url}/web.parquet", shard_bytes=20_000), pool=InlinePool(4))
    assert documents(store, TRAIN) == prose
    assert sum(sent) < 1.01 * len(content)
