import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pipeline.data.shards import HELD_OUT, TRAIN, Shards, token_dtype
from pipeline.errors import Stopped
from pipeline.runner.tasks import carry_out_tasks
from pipeline.store import Store
from stages.tokenize.sharding import Sharder
from stages.tokenize.vocabulary import sample
from tests.support.small import (
    InlinePool,
    begin_job,
    checksums,
    flip_a_byte,
    run_here,
    small_recipe,
    snapshot,
    write_rows,
)


def documents(store, split):
    corpus = snapshot(store, "tokenize")
    tokenizer, dtype = AutoTokenizer.from_pretrained(corpus.folder), token_dtype(corpus.manifest.details["vocab_size"])
    ids = np.concatenate(
        [np.fromfile(corpus.path(n), dtype) for n in sorted(corpus.manifest.files) if n.endswith(split)]
    )
    ends = np.flatnonzero(ids == tokenizer.eos_token_id)
    return [tokenizer.decode(each[:-1].tolist()) for each in np.split(ids, ends + 1)[:-1]]


def tokenize(data, store, *overrides, pool=None):
    job = begin_job(small_recipe(data, *overrides).until("tokenize"), store)
    try:
        carry_out_tasks(job, job.recipe.stages["tokenize"], pool or InlinePool())
    finally:
        job.run.beat("stopped")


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
    assert Shards.of(snapshot(store, "tokenize"), TRAIN, 3).read(0, 0).tolist() == [70_000, 65_536, 7, 1]
    adopted = AutoTokenizer.from_pretrained(snapshot(store, "tokenize").folder)
    assert adopted.chat_template
    assert adopted.pad_token_id > 70_000


def test_the_tokenizer_is_trained_on_a_bounded_sample(data):
    files = small_recipe(data).stages["tokenize"].files()
    assert sum(map(len, sample(files * 3, 1000))) == 1000
