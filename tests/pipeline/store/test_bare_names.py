"""What NAME/STAGE means without a version."""

import shutil

import pytest

import baton
from jobs.plan.plan import make_plan
from jobs.run.job import start_job
from pipeline.core.errors import GateFailed, UsageError
from pipeline.store.names import ArtifactRef
from pipeline.store.runs import RunHeader, SweepPoint
from tests.support.command import here, here_json
from tests.support.small import flip_a_byte, recipe_of, run_here, small_recipe, snapshot

POINT = SweepPoint(sweep="a-sweep", by="min sft.loss", settings={})
SHORT, SHORTER = "stages.sft.steps=2", "stages.sft.steps=1"


def meaning(store, name="small/sft"):
    return baton.open_artifact(name, store=str(store.root)).name


def run_sft(data, store, *overrides, **options):
    run_here(small_recipe(data, *overrides).until("sft"), store, **options)


def test_a_bare_name_returns_to_the_cached_version_after_an_experiment(data, store, tmp_path):
    run_sft(data, store, SHORT)
    assert meaning(store) == "small/sft:v2"
    assert meaning(store, "small/ppo") == "small/ppo:v1"

    here("run", data / "small.yaml", store=store)
    assert meaning(store) == "small/sft:v1"
    assert meaning(store, "small/sft:latest") == "small/sft:v2"
    assert here_json("show", "small/sft", store=store)["name"] == "small/sft:v1"
    assert here_json("diff", "small/sft", "small/sft:latest", store=store)["differences"] == ["steps: 6 -> 2"]
    assert here_json("export", "small/sft", tmp_path / "export", store=store)["artifact"] == "small/sft:v1"
    assert [entry["current"] for entry in here_json("ls", "small/sft", store=store)] == [True, False]
    assert "small/sft:v1 *" in here("ls", store=store).stdout

    other = recipe_of(data, "name=other", sft={"from": "small/sft", "data": "sft.jsonl"})
    assert make_plan(other, store).external_inputs["small/sft"].name == "small/sft:v1"
    assert make_plan(small_recipe(data, SHORTER), store).stages[2].reason == "differs from v1 in steps: 6 -> 1"


def test_label_opens_the_samples_that_the_recipe_last_used(data, store):
    for limit in (3, 2, 3):
        sample = {"from": "small/sft", "data": "prompts.jsonl", "limit": limit, "replies": 2, "max_new_tokens": 2}
        run_here(recipe_of(data, "name=mine", sample=sample), store)
    for name in (["mine/sample"], ["mine"], []):
        assert here_json("label", *name, "--status", store=store)["items"] == 3


def test_a_sweep_moves_neither_the_bare_name_nor_its_checkpoints(data, store):
    run_sft(data, store, SHORT, tag="short", sweep=POINT)
    assert meaning(store) == "small/sft:v1"
    assert meaning(store, "small/sft:short") == "small/sft:v2"
    assert snapshot(store, "sft@2").fingerprint == snapshot(store, "sft:v1").fingerprint


def test_a_stage_that_only_sweeps_have_made_needs_a_version_unless_it_has_just_one(data, store):
    run_sft(data, store, "name=swept", sweep=POINT)
    run_sft(data, store, "name=swept", SHORT, sweep=POINT)
    assert meaning(store, "swept/pretrain") == "swept/pretrain:v1"
    with pytest.raises(UsageError, match="Only sweeps have made swept/sft, in 2 versions"):
        meaning(store, "swept/sft")
    here("run", data / "small.yaml", "name=swept", "--until", "sft", store=store)
    assert meaning(store, "swept/sft") == "swept/sft:v1"


def test_a_stage_moves_the_bare_name_when_it_has_an_artifact_even_if_a_gate_then_fails(data, store):
    plan = make_plan(small_recipe(data, SHORT), store)
    job = start_job(plan, store)
    for planned in plan.stages[:2]:
        job.skip_stage(planned)
    job.start_stage(plan.recipe.stages["sft"]).progress.close()
    job.run.write_heartbeat("failed")
    assert meaning(store) == "small/sft:v1"
    with pytest.raises(GateFailed):
        run_sft(data, store, SHORT, "stages.sft.require=loss < 0")
    assert meaning(store) == "small/sft:v2"


def test_without_its_record_the_bare_name_follows_the_records_of_the_runs(data, store):
    run_sft(data, store, SHORT)
    run_sft(data, store)
    run_sft(data, store, SHORTER, sweep=POINT)
    record = store.version_index("small", "sft").current_path
    flip_a_byte(record)
    assert meaning(store) == "small/sft:v1"
    assert [each["name"] for each in here_json("verify", "--discard", store=store)["damaged"]] == ["small/sft/current"]
    assert not record.exists()
    assert meaning(store) == "small/sft:v1"

    for run in list(store.plain_runs()):
        shutil.rmtree(run.root)
    assert meaning(store) == "small/sft:v2"


def test_a_sweep_does_not_move_a_bare_name_that_an_earlier_release_left(data, store):
    store.version_index("small", "sft").current_path.unlink()
    run_sft(data, store, SHORT, sweep=POINT)
    shutil.rmtree(store.root / "runs")
    assert meaning(store) == "small/sft:v1"


def test_the_requests_for_a_name_do_not_grow_with_the_runs_and_tags(trained, bucket, monkeypatch):
    import s3fs

    index, requests, call = bucket.version_index("small", "sft"), [], s3fs.S3FileSystem._call_s3
    for stage in ("sft", "ppo"):
        artifact = snapshot(trained, stage)
        artifact.manifest.create(bucket.work(artifact.fingerprint).location("artifact"))
        index.add(artifact)
    index.make_current(1)

    def counted(*arguments, **options):
        requests.append(None)
        return call(*arguments, **options)

    def requests_to_open():
        requests.clear()
        assert bucket.open(ArtifactRef("small", "sft"))[0].label == "v1"
        assert bucket.open(ArtifactRef("small", "sft", "latest"))[0].label == "v2"
        return len(requests)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    before = requests_to_open()
    for number in range(3):
        bucket.begin_run("small", RunHeader(recipe={}, stages=["sft"], sweep=POINT))
        index.tag(f"point-{number}", 2)
    assert requests_to_open() == before > 0
