"""Which of a folder's files are read, and that no key of a source is ignored."""

import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict
from datasets.data_files import DataFilesDict, get_data_patterns
from pydantic import ValidationError

from pipeline.config.sources import DecontaminationSource, EvaluationSource, Source
from pipeline.core.errors import UsageError
from pipeline.data.sources import list_files
from tests.support.corpus import settings
from tests.support.reading import read
from tests.support.small import small_recipe

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/first-*}, {split: test, path: [main/second-*]}]
- {config_name: hard, data_dir: hard}
---
"""


def folder_of(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))
    return folder


def chosen(source, kind=Source, **options):
    files = list_files(kind(source=str(source), **options))
    return [json.loads(Path(file.location).read_text())["text"] for file in files]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "stats.json"],
        ["train-0.json", "train-1.json", "validation-0.json", "test-0.json"],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
        ["en/my_training2.jsonl", "en/dev.jsonl", "de/eval 1.jsonl", "de/train.jsonl"],
        ["train/a.jsonl", "train/turing test.jsonl", "test_set/a.jsonl"],
        [*(f"data/{split}-00000-of-00001.jsonl" for split in ("train", "train_gen", "test", "extra")), "notes.jsonl"],
        ["contest.jsonl", "restraint.jsonl"],
    ],
)
def test_a_folder_has_the_splits_that_datasets_finds(tmp_path, names):
    folder = folder_of(tmp_path / "test" / "clone", names)
    found = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    splits = {str(split): sorted(str(Path(path).relative_to(folder)) for path in found[split]) for split in found}
    assert chosen(folder) == chosen(folder / "*") == splits["train"]
    if len(splits) > 1:
        assert {split: chosen(folder, split=split) for split in splits} == splits
    assert chosen(folder, split="all") == sorted(names)


@pytest.mark.parametrize(
    ("names", "left_out"),
    [
        (["a.txt", "b.txt", "c.txt", "training dogs.txt", "turing test.txt"], []),
        (["train.jsonl", "more.jsonl"], []),
        (["test-0.jsonl", "test-1.jsonl"], []),
        (["data/books-00000-of-00001.jsonl", "data/wiki-00000-of-00001.jsonl"], []),
        (["chats.jsonl", "chats_test.jsonl"], ["chats_test.jsonl"]),
        (["Train.jsonl", "Test.jsonl"], ["Test.jsonl"]),
        (["TRAIN/a.jsonl", "TEST/a.jsonl"], ["TEST/a.jsonl"]),
        (["trainset.jsonl", "testset.jsonl"], ["testset.jsonl"]),
        (["a.jsonl", "b.jsonl", "c.jsonl", "train_more.jsonl", "val.jsonl"], ["val.jsonl"]),
    ],
)
def test_a_word_in_one_name_does_not_hide_the_other_files(tmp_path, names, left_out):
    rows, stats = read(folder_of(tmp_path, names), "text")
    assert len(rows) == len(names) - len(left_out)
    assert len(stats.notices) == len(left_out)
    assert all(name in stats.notices[0] for name in left_out)


def test_a_held_out_file_that_is_read_among_documents_is_named(tmp_path):
    rows, stats = read(folder_of(tmp_path, ["a.txt", "b.txt", "c.txt", "train.txt", "test.txt"]), "text")
    [notice] = stats.notices
    assert len(rows) == 5
    assert "test.txt" in notice


def test_an_evaluation_takes_the_test_split_and_decontamination_takes_all(tmp_path):
    names = ["test.jsonl", "train.jsonl", "valid.jsonl"]
    assert chosen(folder_of(tmp_path / "clone", names), EvaluationSource) == ["test.jsonl"]
    assert chosen(tmp_path / "clone", DecontaminationSource) == names
    names = ["arc.jsonl", "gsm8k_test.jsonl", "mmlu_dev.jsonl"]
    assert chosen(folder_of(tmp_path / "tasks", names), EvaluationSource) == names


def test_a_clones_card_gives_its_configs_and_splits(tmp_path):
    folder_of(tmp_path, ["main/first-0.jsonl", "main/second-0.jsonl", "hard/train.jsonl", "hard/test.jsonl"])
    (tmp_path / "README.md").write_text(CARD)
    assert chosen(tmp_path, config="main") == ["main/first-0.jsonl"]
    assert chosen(tmp_path, config="main", split="test") == ["main/second-0.jsonl"]
    assert chosen(tmp_path, config="hard") == ["hard/train.jsonl"]
    with pytest.raises(ValidationError, match="Set `config` to one of main, hard"):
        chosen(tmp_path)
    (tmp_path / "README.md").write_text(CARD.replace("main\n", "main\n  default: true\n"))
    assert chosen(tmp_path) == ["main/first-0.jsonl"]


def test_a_glob_of_a_saved_dataset_gives_one_split(tmp_path):
    splits = {name: Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for pattern in ("saved/*", "saved/**", "saved/*/*.arrow"):
        assert read(tmp_path / pattern, "text")[0] == [{"text": "train"}]
        for split in splits:
            assert read(tmp_path / pattern, "text", split=split)[0] == [{"text": split}]


def test_a_folder_in_a_bucket_has_splits_too(bucket):
    for name in ("train-0.jsonl", "test-0.jsonl"):
        (bucket.root / "clone" / name).write_bytes(json.dumps({"text": name}).encode())
    for source in (f"{bucket.root}/clone", f"{bucket.root}/clone/*.jsonl"):
        assert read(source, "text")[0] == [{"text": "train-0.jsonl"}]
        assert read(source, "text", split="test")[0] == [{"text": "test-0.jsonl"}]


@pytest.mark.parametrize(
    ("kind", "name", "keys", "complaint"),
    [
        (Source, "", {"split": "tset"}, "Did you mean `test`"),
        (Source, "", {}, "has no split `train`. Set `split`"),
        (Source, "", {"config": "main"}, "with the config `main`"),
        (Source, "test.jsonl", {"split": "test"}, "`split` belongs to"),
        (Source, "test.jsonl", {"config": "main"}, "is one file"),
        (Source, "dev.parquet", {"encoding": "cp1252"}, "`encoding` has no effect"),
        (Source, "test.jsonl", {"columns": {"prompt": "a", "question": "b"}}, "names of one field"),
        (EvaluationSource, "test.jsonl", {"weight": 2}, "`weight` has no effect"),
        (DecontaminationSource, "test.jsonl", {"columns": {"text": "a"}}, "`columns` has no effect"),
    ],
)
def test_a_key_of_a_source_that_would_be_ignored_is_refused(tmp_path, kind, name, keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        kind(source=str(folder_of(tmp_path, ["test.jsonl", "dev.parquet"]) / name), **keys)


def test_a_json_list_has_no_split(tmp_path):
    (path := tmp_path / "rows.json").write_text('[{"text": "a"}]')
    with pytest.raises(UsageError, match="has no split `train`"):
        read(path, "text", split="train")


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"data": {"source": "corpus.jsonl", "columns": {"score": "stars"}}}, "no field `score`"),
        ({"data": "corpus.jsonl", "tokenizer": "a/b", "vocab_size": None, "sample_bytes": 9}, "and sample_bytes"),
    ],
)
def test_a_key_of_a_corpus_that_would_be_ignored_is_refused(data, keys, complaint):
    with pytest.raises(UsageError, match=complaint):
        small_recipe(data, settings(**keys))
