import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pipeline.core.errors import Stopped
from pipeline.data.shard_files import HELD_OUT, TRAIN
from pipeline.data.shards import Shards
from pipeline.data.sources import files_of
from pipeline.store import Store
from pipeline.store.gc import find_garbage
from stages.tokenize import duplicates
from stages.tokenize.sharding import Sharder
from stages.tokenize.tokenizer import sample_text
from tests.support.corpus import documents, settings, sources, tokenize
from tests.support.small import (
    InlinePool,
    checksums,
    flip_a_byte,
    run_here,
    small_recipe,
    snapshot,
    write_rows,
)


def test_every_document_is_either_trained_on_or_held_out(data, tokenized):
    train, held_out = documents(tokenized, TRAIN), documents(tokenized, HELD_OUT)
    assert held_out
    assert not set(train) & set(held_out)
    assert sorted(train + held_out) == sorted(json.loads(line)["text"] for line in (data / "corpus.jsonl").open())


@pytest.mark.parametrize("tasks", [3, 40])
def test_the_output_does_not_depend_on_the_number_of_tasks(data, tokenized, tmp_path, tasks):
    tokenize(data, Store(tmp_path), pool=InlinePool(tasks))
    assert len(checksums(tokenized, "tokenize")) > 10
    assert checksums(Store(tmp_path), "tokenize") == checksums(tokenized, "tokenize")


def test_tokenizing_resumes_by_shard_and_remakes_a_damaged_one(data, tokenized, tmp_path, monkeypatch):
    store, write, written = Store(tmp_path), Sharder._write, []

    def counted(self, name, *arguments):
        if len(written) == 4:
            written.append("stop")
            raise Stopped
        written.append(name)
        return write(self, name, *arguments)

    monkeypatch.setattr(Sharder, "_write", counted)
    with pytest.raises(Stopped):
        tokenize(data, store)
    flip_a_byte(next(tmp_path.rglob(written[1] + TRAIN)))
    tokenize(data, store)
    assert set(written[:4]) & set(written[5:]) == {written[1]}
    assert checksums(store, "tokenize") == checksums(tokenized, "tokenize")


def test_a_document_that_spells_out_eos_stays_one_document(data, tmp_path):
    texts = [f"number {index} <|endoftext|> and <|user|> go on" for index in range(20)]
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    store = Store(tmp_path / "store")
    tokenize(data, store, f"stages.tokenize.data={corpus}", "stages.tokenize.held_out=0")
    assert documents(store, TRAIN) == texts


def test_an_id_of_70000_survives_the_shards(data, tmp_path):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_001)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(tmp_path / "words")
    corpus, store = write_rows(tmp_path / "corpus.jsonl", [{"text": "w70000 w65536 w7"}]), Store(tmp_path / "store")
    settings = {"data": str(corpus), "tokenizer": str(tmp_path / "words"), "held_out": 0}
    run_here(small_recipe(data, f"stages.tokenize={json.dumps(settings)}").until("tokenize"), store)
    assert Shards(snapshot(store, "tokenize"), TRAIN, 3).read(0, 0).tolist() == [70_000, 65_536, 7, 1]
    adopted = AutoTokenizer.from_pretrained(snapshot(store, "tokenize").folder)
    assert adopted.chat_template
    assert adopted.pad_token_id > 70_000


def test_the_tokenizer_is_trained_on_a_bounded_sample(data):
    files = files_of(small_recipe(data).stages["tokenize"].config.sources())
    assert sum(map(len, sample_text(files * 3, 1000))) == 1000


@pytest.mark.parametrize("tasks", [1, 5])
def test_exact_duplicates_are_removed_across_shards_and_sources_and_counted(data, tmp_path, monkeypatch, tasks):
    monkeypatch.setattr(duplicates, "BUCKET_DOCUMENTS", 50)
    first, second = [f"text {n % 70}" for n in range(200)], [f"text {n}" for n in range(50, 120)]
    store = Store(tmp_path / "store")
    tokenize(data, store, settings(data=sources(tmp_path, a=first, b=second), deduplicate=True), pool=InlinePool(tasks))
    assert documents(store, TRAIN) == [f"text {n}" for n in range(120)]
    stats = snapshot(store, "tokenize").manifest.details.account
    assert (stats.read, stats.kept, stats.dropped) == (270, 120, {"an exact duplicate": 150})
    assert not list(find_garbage(store))


def test_a_cap_on_tokens_stops_the_reading_and_is_shared_by_weight(data, tmp_path):
    texts = {
        name: [f"{name * 30} {n:05d}" for n in range(size)] for name, size in {"a": 5000, "b": 5000, "c": 3}.items()
    }
    weighted = [
        {"source": path, "weight": weight} for path, weight in zip(sources(tmp_path, **texts), (3, 1, 1), strict=True)
    ]
    stores = Store(tmp_path / "one"), Store(tmp_path / "many")
    for store, tasks in zip(stores, (1, 7), strict=True):
        tokenize(data, store, settings(data=weighted, max_tokens=2000, vocab_size=263), pool=InlinePool(tasks))
    manifest = snapshot(stores[0], "tokenize").manifest
    assert 1900 < manifest.metrics["tokens"] <= 2000
    assert manifest.details.account.read < 1000
    assert documents(stores[0], TRAIN) == texts["a"][:38] + texts["b"][:12] + texts["c"]
    assert checksums(stores[0], "tokenize") == checksums(stores[1], "tokenize")
