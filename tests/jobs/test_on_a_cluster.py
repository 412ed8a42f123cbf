"""`submit`, `jobs` and `doctor`, against two Ray nodes with an S3 server as the store."""

import json
import shutil
import time

import psutil
import pytest

from jobs.run.scheduling import run_unfinished
from pipeline.config.parser import load_recipe
from pipeline.io.paths import RemotePath
from stages import KINDS
from tests.support.cluster import Cluster
from tests.support.command import baton, baton_json, start, wait_until
from tests.support.pausing import STEPS
from tests.support.ranks import ForkedLauncher
from tests.support.servers import Web, serving
from tests.support.small import TRAINING, begin_job, checksums, distance, history, snapshot, tensors
from tests.support.troubled_reward import TroubledReward

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]  # One Ray at a time.

TWO_WORKERS = ("resources.engine=deepspeed", "resources.workers=2", "resources.zero=2")


@pytest.fixture(scope="module")
def running(s3, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cluster = Cluster(tmp_path_factory.mktemp("cluster"))
        for name, value in (s3 | cluster.environment | {"RAY_ADDRESS": cluster.url}).items():
            patch.setenv(name, value)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.lose()


def test_a_job_on_two_nodes_gives_a_local_runs_weights_with_no_file_of_the_clients(
    running, data, trained, bucket, tmp_path
):
    running.add_node()
    mine = shutil.copytree(data, tmp_path / "mine")
    (mine / "judge.py").write_text("def score(prompt, reply):\n    return 7\n")
    judged = "stages.ppo.evaluate={prompts: prompts.jsonl, judge: 'judge.py:score', limit: 2, max_new_tokens: 2}"
    client = start(
        "submit", mine / "small.yaml", *TWO_WORKERS, judged, "--wait", "--address", running.url, store=bucket
    )
    wait_until(lambda: (bucket.root / "submissions").exists(), client)
    shutil.rmtree(mine)
    out, err = client.communicate(timeout=900)
    running.remove_node()
    assert client.returncode == 0, err
    status = json.loads(out)
    assert [stage["state"] for stage in status["stages"].values()] == ["done"] * 5
    assert status["stages"]["ppo"]["path"].startswith("s3://")
    assert status["stages"]["ppo"]["metrics"]["prompts.reward"] == 7
    assert "ppo: done" in err
    assert snapshot(bucket, "tokenize").fingerprint == snapshot(trained, "tokenize").fingerprint
    assert checksums(bucket, "tokenize") == checksums(trained, "tokenize")
    for name in TRAINING:
        assert distance(tensors(bucket, name), tensors(trained, name)) < 1e-5

    assert [(job["job"], job["state"]) for job in baton_json("jobs", "list")][-1] == (status["job"], "succeeded")
    kept = b"".join(RemotePath(name).read_bytes() for name in bucket.root.sizes())
    for secret in (running.environment["RAY_AUTH_TOKEN"], "a-secret-key"):
        assert secret.encode() not in kept + err.encode()


def test_what_a_cluster_cannot_do_is_refused_before_training(running, data, bucket, tmp_path, monkeypatch):
    done = baton("submit", data / "small.yaml", "resources.device=gpu", "--retries", 2, store=bucket, status=2)
    assert "1 GPUs, and Ray has 0" in done.stderr
    assert "retry" not in done.stderr

    # A node with other software, whose S3 server is another one.
    (other := tmp_path / "torch-9.9.dist-info").mkdir()
    (other / "METADATA").write_text("Name: torch\nVersion: 9.9\n")
    with serving(Web, {}) as empty:
        running.add_node(AWS_ENDPOINT_URL=empty.url, PYTHONPATH=str(tmp_path))
        done = baton("doctor", "--address", running.url, store=bucket, status=2)
        running.remove_node()
    assert "torch is 9.9, and on the head it is 2." in done.stderr
    assert "on 127.0.0.1: the store" in done.stderr

    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    assert "needs the cluster's token" in baton("jobs", "list", status=2).stderr


def wait_for_checkpoint(store, step):
    wait_until(lambda: store.latest_run().stage("paused").checkpoint_step == step)


def assert_every_step_ran_once(store):
    assert [step["step"] for step in history(store, "paused")] == list(range(1, STEPS + 1))


def test_a_job_saves_when_it_is_stopped_and_finishes_on_the_node_that_is_left(running, pause, bucket):
    running.add_node()
    elastic = ("submit", pause.recipe, *TWO_WORKERS, "resources.workers={min: 1, max: 2}")
    job = baton(*elastic, store=bucket).stdout.strip()
    pause.wait(2)
    stopping = start("jobs", "stop", job)
    wait_until((bucket.latest_run().root / "stop").exists)
    time.sleep(2 * bucket.latest_run().poll_seconds + 1)  # For so long, rank 0 may go by its last look at that file.
    pause.release()
    assert json.loads(stopping.communicate(timeout=300)[0])["state"] == "stopped"
    stage = bucket.latest_run().status().stages["paused"]
    assert (stage.state, stage.step, stage.checkpoint_step) == ("stopped", 4, 4)

    job = baton_json(*elastic, store=bucket)["job"]
    pause.wait(2)
    wait_for_checkpoint(bucket, 6)
    running.remove_node()
    pause.disable()
    log = baton("jobs", "logs", job, "--follow").stdout
    assert "Training on 1 of the workers" in log
    assert bucket.latest_run().status().state == "succeeded", log
    assert snapshot(bucket, "paused").manifest.details.setup.workers == 1
    assert_every_step_ran_once(bucket)


@pytest.mark.exhaustive
def test_a_job_whose_whole_cluster_is_lost_finishes_on_a_new_one(running, pause, bucket):
    client = start("submit", pause.recipe, "resources.engine=torch", "--retries", 1, store=bucket)
    try:
        pause.wait(1, client)
        wait_for_checkpoint(bucket, 2)
        running.lose()
        pause.disable()
        running.start()
        out, err = client.communicate(timeout=600)
    finally:
        client.kill()
    assert client.returncode == 0, err
    assert "The cluster was lost" in err
    assert json.loads(out)["stages"]["paused"]["resumed_from"] == 2
    assert_every_step_ran_once(bucket)


@pytest.mark.exhaustive
def test_a_sweep_is_submitted_and_its_points_run_side_by_side(running, data, bucket):
    running.add_node()
    options = ("--vary", "pretrain.lr=1e-3,1e-2", "--by", "pretrain.held_out_loss", "--until", "pretrain")
    result = baton_json("sweep", data / "small.yaml", *options, "--address", running.url, store=bucket)
    running.remove_node()
    assert (result["best"], {point["state"] for point in result["points"]}) == ("pretrain.lr-0.01", {"succeeded"})


@pytest.mark.exhaustive
def test_a_rollout_worker_on_another_node_is_replaced_when_that_is_lost_and_no_bit_changes(
    running, data, trained, bucket, fresh, tmp_path
):
    troubled = TroubledReward(tmp_path, data, snapshot(trained, "sft").folder)
    troubled.arm("hang")
    running.add_node()
    client = start("submit", troubled.recipe, "--wait", store=bucket)
    wait_until(troubled.has_struck, client)
    [(lost, raylet)] = troubled.scorers().items()
    assert not any("ray::_Actor" in process.name() for process in psutil.Process(raylet).children())
    running.remove_node()
    wait_until(lambda: "died" in str(bucket.latest_run().status().stages["grpo"].notices), client)
    running.add_node()
    out, err = client.communicate(timeout=900)
    running.remove_node()

    assert client.returncode == 0, err
    assert "Replacing it while the trainers go on (restart 1 of 3)" in err
    assert "Starting new workers" not in err
    assert json.loads(out)["stages"]["grpo"]["resumed_from"] is None
    assert not psutil.pid_exists(lost)
    alone = fresh()
    recipe = load_recipe(troubled.recipe, KINDS, ["resources.rollout_workers=0"])
    run_unfinished([begin_job(recipe, alone)], ForkedLauncher())
    assert checksums(bucket, "grpo") == checksums(alone, "grpo")
    assert history(bucket, "grpo") == history(alone, "grpo")
