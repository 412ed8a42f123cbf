"""The store on a real S3 server."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import pytest
from transformers import AutoModelForCausalLM

from jobs.plan.plan import make_plan
from jobs.submit.portable import portable
from pipeline.config.parser import parse_recipe
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import WAIT_OUT_OUTAGES, Damaged, UsageError
from pipeline.data.shard_files import TRAIN
from pipeline.data.shards import Shards
from pipeline.io import remote
from pipeline.io.cache import local_folder
from pipeline.io.paths import RemotePath, sizes
from pipeline.store import Store
from pipeline.store.runs import Run
from pipeline.store.store import check_store
from pipeline.store.verify import discard_damaged, verify_store
from stages import KINDS
from stages.pretrain.task import Pretraining
from tests.support.command import here, here_json, wait_until
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import run_here, small_recipe, snapshot
from tests.support.stock import stock_model


def cached_shards():
    return sorted(path.name for path in local_folder().rglob(f"*{TRAIN}"))


@pytest.mark.slow
def test_a_run_stops_resumes_elsewhere_and_gives_the_bits_of_a_disk_and_every_command_reads_it(
    data, trained, bucket, tmp_path, monkeypatch
):
    run_until_step(ProcessGroup(), small_recipe(data), bucket, "ppo", 3)
    monkeypatch.setenv("BATON_CACHE", str(tmp_path / "another machine"))
    status = run_here(small_recipe(data), bucket)
    assert [stage.state for stage in status.stages.values()] == ["cached"] * 4 + ["done"]
    assert_same_bits(bucket, trained)
    assert not sizes(local_folder() / "drafts")

    assert here_json("status", store=bucket)["stages"]["ppo"]["path"].startswith(f"{bucket.root}/work/")
    assert len(here_json("ls", store=bucket)) == 5
    here("export", "small/ppo", tmp_path / "model", store=bucket)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.vocab_size == 400
    ask = ("generate", "small/ppo@4", "Hello", "--seed", 1, "--max-tokens", 4)
    assert here(*ask, store=bucket).stdout == here(*ask, store=trained).stdout
    measured = here_json("eval", "small/sft", "--text", data / "valid-text.jsonl", store=bucket)
    assert measured.items() <= here_json("show", "small/sft", store=bucket)["metrics"].items()
    here("report", "-o", tmp_path / "r.html", "--samples", 0, store=bucket)
    assert "<polyline" in (tmp_path / "r.html").read_text()
    assert any("tfevents" in name for name in sizes(bucket.root / "tensorboard"))

    last = snapshot(bucket, "ppo@6")
    assert here_json("gc", "--yes", store=bucket)
    assert not sizes(last.directory)
    assert here_json("verify", store=bucket)["damaged"] == []


def test_training_goes_on_through_an_outage_and_saves_when_the_store_is_back(data, bucket, monkeypatch):
    """The outage begins in step 2. It lasts into step 5, and until more requests have failed than a command allows."""
    import s3fs

    steps, failures, step, call = [], [], Pretraining.step, s3fs.S3FileSystem._call_s3

    def slow_step(task, number):
        steps.append(number)
        time.sleep(0.3)
        return step(task, number)

    def unless_down(*arguments, **options):
        if 2 in steps and (5 not in steps or len(failures) < 50):
            failures.append(None)
            raise ConnectionRefusedError
        return call(*arguments, **options)

    run_here(small_recipe(data).until("tokenize"), bucket)
    corpus = snapshot(bucket, "tokenize")
    for name in corpus.manifest.files:  # Training would have to wait for a shard that it had not fetched yet.
        corpus.path(name)
    monkeypatch.setenv(WAIT_OUT_OUTAGES, "1")
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.02,) * 6)
    monkeypatch.setattr(remote, "_OUTAGE_RETRIES", 300)
    monkeypatch.setattr(Run, "poll_seconds", 0.1)
    monkeypatch.setattr(Pretraining, "step", slow_step)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", unless_down)
    assert run_here(small_recipe(data, "stages.pretrain.decay=0.1").until("pretrain"), bucket).state == "succeeded"
    assert (steps, len(failures) >= 50) == ([1, 2, 3, 4, 5, 6], True)
    assert not [finding for finding in verify_store(bucket) if finding.faults]


def test_a_corpus_larger_than_the_cache_is_fetched_ahead_and_dropped_behind(data, tokenized, bucket, monkeypatch):
    recipe = small_recipe(data, "stages.tokenize.shard_bytes=700").until("tokenize")
    run_here(recipe, bucket)
    shards, corpus = Shards(snapshot(bucket, "tokenize"), TRAIN, 16), snapshot(bucket, "tokenize")
    stream = shards.sampler(0)
    assert len(shards.sizes) > 32
    monkeypatch.setenv("BATON_CACHE", str(local_folder() / "new"))
    shards.prefetch(stream, 0)
    wait_until(lambda: len(cached_shards()) == 16)

    monkeypatch.setenv("BATON_CACHE_GB", str((limit := corpus.size // 3) / 1e9))
    held = corpus.path("tokenizer.json")
    for position in range(sum(shards.sizes)):
        assert len(shards.read(*stream[position])) == 17
    assert held.exists()
    assert sum(sizes(local_folder() / "files").values()) <= limit + held.stat().st_size


def test_what_another_process_holds_is_not_evicted_until_it_ends(data, bucket, monkeypatch):
    run_here(small_recipe(data).until("tokenize"), bucket)
    monkeypatch.setenv("BATON_CACHE", str(local_folder() / "new"))
    monkeypatch.setenv("BATON_CACHE_GB", "0")
    shards = Shards(corpus := snapshot(bucket, "tokenize"), TRAIN, 16)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).path('tokenizer.json'), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdin.write(pickle.dumps(corpus))
        other.stdin.flush()
        path = other.stdout.readline().strip()
        shards.read(0, 0)
        assert os.access(path, os.R_OK)
        other.kill()
    shards.read(1, 0)
    assert not os.access(path, os.R_OK)


def test_what_is_held_leaves_the_whole_limit_to_the_shards(data, bucket, monkeypatch):
    run_here(small_recipe(data).until("tokenize"), bucket)
    monkeypatch.setenv("BATON_CACHE", str(local_folder() / "new"))
    monkeypatch.setenv("BATON_CACHE_GB", "0.01")
    shards = Shards(corpus := snapshot(bucket, "tokenize"), TRAIN, 16)
    corpus.path("tokenizer.json").with_name("large").write_bytes(bytes(2 * 10**7))
    shards.read(0, 0)
    shards.read(1, 0)
    assert len(cached_shards()) == 2


def test_a_role_that_cannot_delete_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(RemotePath, "remove", lambda self: None)
    with pytest.raises(UsageError, match="cannot be deleted"):
        check_store(bucket.root)


def test_a_damaged_shard_is_never_trained_on_and_can_be_made_anew(data, bucket):
    recipe = small_recipe(data).until("pretrain")
    run_here(recipe.until("tokenize"), bucket)
    corpus = snapshot(bucket, "tokenize")
    name, file = next(each for each in corpus.manifest.files.items() if each[0].endswith(TRAIN))
    (corpus.files_root / file.prefix / name).write_bytes(bytes(file.size))
    with pytest.raises(Damaged, match="fails its checksum"):
        run_here(recipe, bucket)
    [finding] = [each for each in verify_store(bucket) if each.faults]
    discard_damaged(finding)
    assert run_here(recipe, bucket).state == "succeeded"


def test_of_two_writers_the_first_wins_and_a_repeated_write_is_no_loss(bucket):
    place = bucket.root / "slot"
    assert [place.create(content) for content in (b"one", b"two", b"one")] == [True, False, True]
    assert place.read_bytes() == b"one"


def test_a_server_that_ignores_the_condition_is_refused(bucket, monkeypatch):
    import s3fs

    write = s3fs.S3FileSystem._call_s3
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", lambda *given, IfNoneMatch=None, **more: write(*given, **more))
    with pytest.raises(UsageError, match="only if it is absent"):
        check_store(bucket.root)
    assert not sizes(bucket.root)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("memory://store", "only if it is absent"),
        ("s3://no-such-bucket/store", "no bucket"),
        ("s3://key:hunter2@bucket/store", "come from the environment"),
        ("nonesuch://store", "not a kind of address"),
    ],
)
def test_what_cannot_be_a_store_is_refused(bucket, uri, message):
    with pytest.raises(UsageError, match=message) as refusal:
        check_store(Store.at(uri).root)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_local_files_go_into_the_store_once_and_keep_their_fingerprints(data, bucket, tmp_path, monkeypatch, kind):
    store = bucket if kind == "s3" else Store(tmp_path / "store")
    stock_model(tmp_path / "model")
    (tmp_path / "chats [1].jsonl").write_bytes((data / "sft.jsonl").read_bytes())

    def recipe_on(name):
        stages = {"sft": {"from": "model", "data": name, "steps": 1}}
        return parse_recipe({"name": "a", "resources": {"engine": "torch"}, "stages": stages}, KINDS, folder=tmp_path)

    document = portable(make_plan(recipe := recipe_on("chats [1].jsonl"), store), store, print)
    assert "chats [1]" not in json.dumps(document)
    assert document["stages"]["sft"]["from"].startswith(str(store.root))
    assert run_here(parse_recipe(document, KINDS), store).state == "succeeded"
    assert make_plan(recipe, store).stages[0].action == "skip"

    before = sizes(store.root / "uploads")
    monkeypatch.delattr(RemotePath, "upload")
    assert portable(make_plan(recipe_on(str(data / "sft.jsonl")), store), store, print) == document
    assert sizes(store.root / "uploads") == before


def test_a_recipe_that_is_submitted_in_part_needs_none_of_the_clients_files(data, tmp_path):
    mine, store = shutil.copytree(data, tmp_path / "mine"), Store(tmp_path / "store")
    recipe = small_recipe(mine, "evaluate.rankings=valid-rankings.jsonl").until("tokenize")
    document = portable(make_plan(recipe, store), store, print)
    shutil.rmtree(mine)
    assert len(make_plan(parse_recipe(document, KINDS), store).stages) == 5
