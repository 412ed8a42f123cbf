"""`decontaminate: true` covers the recipe's `benchmarks`."""

import gzip

import pytest
import yaml

from jobs.plan.plan import make_plan
from jobs.plan.reproduction import recipe_text
from pipeline.core.errors import UsageError
from pipeline.store import Store
from tests.support.corpus import as_an_earlier_baton_left_it, documents
from tests.support.small import recipe_of, run_here, snapshot, write_rows

pytest.importorskip("lm_eval")

ASKED = "which of these animals lives in the marsh and eats only figs"
TAUGHT = "which of these animals plays the harp and wears only gold"
HELD_OUT = "the owl has a home in the barn beside the old valley"


@pytest.fixture
def recipe(tmp_path):
    texts = [f"Quiz: {ASKED}?", TAUGHT, HELD_OUT]
    write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    write_rows(tmp_path / "held.jsonl", [{"text": HELD_OUT}])
    splits = {"train": TAUGHT, "test": ASKED}
    files = {split: str(write_rows(tmp_path / f"{split}.jsonl", [{"q": text}])) for split, text in splits.items()}
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path)}}
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"}
    (tmp_path / "quiz.yaml").write_text(yaml.dump(task))
    tokenize = {"data": "corpus.jsonl", "vocab_size": 300, "held_out": 0, "decontaminate": True}

    def recipe_with(**evaluate):
        pretrain = {"model": {"layers": 1, "width": 32, "context": 32}, "steps": 1, "evaluate": evaluate}
        return recipe_of(tmp_path, tokenize=tokenize, pretrain=pretrain).until("tokenize")

    return recipe_with


def test_a_benchmarks_test_examples_leave_the_corpus_and_are_in_its_fingerprint(recipe, tmp_path):
    store = Store(tmp_path / "store")
    run_here(recipe(benchmarks="quiz.yaml"), store)
    corpus = snapshot(store, "tokenize")
    assert documents(store, ".train.bin") == [TAUGHT, HELD_OUT]
    assert corpus.manifest.details.account.dropped == {"overlaps `benchmarks.quiz`": 1}
    repeated = yaml.safe_load(recipe_text("small/tokenize:v1", corpus, store))
    assert repeated["evaluate"] == {"benchmarks": [str(tmp_path / "quiz.yaml")]}
    assert make_plan(recipe(benchmarks="quiz.yaml"), store).stages[0].action == "skip"
    write_rows(tmp_path / "test.jsonl", [{"q": TAUGHT}])
    assert make_plan(recipe(benchmarks="quiz.yaml"), store).stages[0].action == "run"


def test_a_benchmark_that_cannot_be_read_fails_the_stage(recipe, tmp_path):
    (tmp_path / "test.jsonl").unlink()
    with pytest.raises(UsageError, match="Cannot read the examples of `quiz`"):
        run_here(recipe(benchmarks="quiz.yaml"), Store(tmp_path / "store"))


def test_the_plan_checks_the_benchmarks_and_the_other_test_sets_of_stages_that_it_leaves_out(recipe, tmp_path):
    store = Store(tmp_path / "store")
    (tmp_path / "other.yaml").write_text((tmp_path / "quiz.yaml").read_text())
    with pytest.raises(UsageError, match="are both the task `quiz`"):
        make_plan(recipe(benchmarks=["quiz.yaml", "other.yaml"]), store)
    write_rows(tmp_path / "held.jsonl", [{"text": "Too short."}])
    assert make_plan(recipe(benchmarks="quiz.yaml", text="held.jsonl"), store).stages[0].action == "run"
    (tmp_path / "held.jsonl.gz").write_bytes(gzip.compress(HELD_OUT.encode() * 9)[:30])
    with pytest.raises(UsageError, match="corrupt or truncated"):
        make_plan(recipe(benchmarks="quiz.yaml", text="held.jsonl.gz"), store)


def test_an_earlier_releases_corpus_stops_the_run_only_if_there_are_benchmarks(recipe, tmp_path):
    store = Store(tmp_path / "store")
    without = recipe(text="held.jsonl")
    with_benchmark = recipe(text="held.jsonl", benchmarks="quiz.yaml")
    run_here(without, store)
    assert make_plan(with_benchmark, store).stages[0].blocker is None
    as_an_earlier_baton_left_it(store, "tokenize")
    assert make_plan(without, store).stages[0].action == "skip"
    assert "left the texts of the recipe's `benchmarks`" in make_plan(with_benchmark, store).stages[0].blocker
    run_here(with_benchmark, store, upgrade=True)
    assert documents(store, ".train.bin") == [TAUGHT]
    assert make_plan(with_benchmark, store).stages[0].action == "skip"
