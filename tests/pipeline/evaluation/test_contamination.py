import json
import random

import pytest

from pipeline.data import shards
from pipeline.store import Store
from tests.support.command import here_json
from tests.support.small import run_here, small_recipe, write_rows

WORDS = [first + second for first in "bdfgklmnprst" for second in ("a", "en", "o", "ul")]


def nonsense(seed, words=90):
    return {"text": " ".join(random.Random(seed).choices(WORDS, k=words))}


@pytest.fixture(scope="module")
def parrot(data, tmp_path_factory):
    """A model that has learnt its few documents by heart."""
    folder = tmp_path_factory.mktemp("parrot")
    corpus = write_rows(folder / "corpus.jsonl", [nonsense(0)] * 6)
    settings = (f"stages.tokenize={{data: {corpus}, vocab_size: 330, held_out: 0}}", "stages.pretrain.steps=90")
    more = ("stages.pretrain.lr=0.02", "stages.pretrain.checkpoint_every=null", "evaluate.memorisation=true")
    status = run_here(small_recipe(data, *settings, *more).until("pretrain"), store := Store(folder / "store"))
    return store, corpus, status.stages["pretrain"].metrics


def test_a_corpus_that_was_learnt_by_heart_shows_and_other_text_does_not(parrot, tmp_path):
    store, corpus, metrics = parrot

    def rate(*more):
        return here_json("eval", "small/pretrain", "--memorisation", *more, store=store)["memorisation.rate"]

    assert rate() == metrics["memorisation.rate"] > 0.7
    assert rate("--corpus", corpus) > 0.7
    assert rate("--corpus", write_rows(tmp_path / "other.jsonl", [nonsense(1), nonsense(2)])) == 0


@pytest.mark.parametrize("as_files", [False, True])
def test_overlap_finds_what_was_copied_from_the_corpus(parrot, tmp_path, monkeypatch, as_files):
    monkeypatch.setattr(shards, "_BLOCK_TOKENS", 20)
    store, corpus, _ = parrot
    copied = json.loads(corpus.read_text().splitlines()[0])
    sets = {
        "--text": [copied],
        "--last-word": [copied, *map(nonsense, (1, 2, 3))],
        "--prompts": [{"prompt": nonsense(4, 14)["text"]}],
    }
    options = [
        each for option, rows in sets.items() for each in (option, write_rows(tmp_path / f"{option}.jsonl", rows))
    ]
    options += ["--max-tokens", 2, *["--corpus", corpus] * as_files]
    metrics = here_json("eval", "small/pretrain", "--overlap", *options, store=store)
    assert [metrics[f"overlap.{name}"] for name in ("text", "last_word", "prompts")] == [
        1,
        pytest.approx(0.25, abs=0.05),
        0,
    ]
