"""Ray's side of the launcher."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

from jobs.ray.actors import Location, rank_order
from jobs.run.driver_process import _EMBEDDED_ENVIRONMENT, LIBRARY_ENVIRONMENT, kill_session
from tests.support.services import AT_ONCE

on_ray = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def outcomes():
    environment = os.environ | LIBRARY_ENVIRONMENT | _EMBEDDED_ENVIRONMENT | {"RAY_AUTH_TOKEN": "a-token"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-m", "tests.support.on_ray", scratch]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as process:
            try:
                return json.loads(next(line for line in process.stdout if line.startswith(b"{")))
            finally:
                kill_session(process.pid)


@pytest.mark.slow
@on_ray
def test_each_role_is_ranked_apart_and_sees_its_nodes_gpus(outcomes):
    assert outcomes["roles"] == {
        "trainers": [{"rank": rank, "size": 2, "sees": 2, "uses_its_own": True} for rank in (0, 1)],
        "generators": [{"rank": 0, "size": 1, "sees": 1, "uses_its_own": True}],
    }


@pytest.mark.slow
@on_ray
@pytest.mark.parametrize(
    ("launch", "outcome"), [("raises", ["ValueError"]), ("suspended", ["WorkerDied"]), ("too many", "timed out")]
)
def test_a_launch_that_cannot_finish_ends_and_says_why(outcomes, launch, outcome):
    assert outcomes[launch] == outcome


@pytest.mark.slow
@on_ray
def test_a_suspended_worker_does_not_outlive_its_launch(outcomes):
    assert outcomes["suspended worker ended"]


@pytest.mark.slow
@on_ray
def test_a_services_dead_or_suspended_worker_is_replaced_on_its_own_gpu_while_its_caller_goes_on(outcomes):
    service = outcomes["service"]
    assert service["met"] == list(range(AT_ONCE))
    assert service["raised"] == "division by zero"
    assert service["losses"] == ["WorkerDied", "WorkerDied"]
    assert len({worker["pid"] for worker in service["seen"]}) == 3
    assert len({worker["gpus"] for worker in service["seen"]} | {service["gpus"]}) == 2
    assert service["ended"]


@pytest.mark.slow
@on_ray
def test_no_argument_is_unpickled_while_a_services_worker_is_still_starting(outcomes):
    assert outcomes["service"]["had_started"] == [True, True, True]


def test_a_nodes_ranks_are_consecutive_and_follow_its_gpus():
    placed = [("b", "10"), ("a", "1"), ("b", "2"), ("a", "0")]
    order = rank_order([Location(node, "10.0.0.1", gpu) for node, gpu in placed])
    assert [placed[index] for index in order] == [("b", "2"), ("b", "10"), ("a", "0"), ("a", "1")]
