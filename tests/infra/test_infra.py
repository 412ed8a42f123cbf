"""What can be checked of the files in infra/ without Kubernetes, Docker, Slurm or a cloud."""

import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import botocore.session
import kubernetes_validate
import pytest
import yaml
from botocore.validate import validate_parameters

from jobs.plan.recipes import BUILT_IN
from tests.support.command import wait_until

INFRA = Path(__file__).parents[2] / "infra"
SCRIPTS = ["slurm.sbatch", "install.sh", "install-rdma.sh", "../.ci/run", "../.ci/wheel"]


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_kuberays_pods_pass_the_kubernetes_schema_and_tokens_are_on(name):
    spec = yaml.safe_load((INFRA / f"kuberay/{name}.yaml").read_text())["spec"]
    cluster = spec.get("rayClusterSpec", spec)
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert name == "raycluster" or (spec["backoffLimit"] and shlex.split(spec["entrypoint"])[2] in BUILT_IN)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
    pod["spec"]["containers"][0]["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pod, "1.34", strict=True)


def test_the_launchers_file_passes_rays_schema_and_ec2s():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((INFRA / "ray-cluster.yaml").read_text()))
    validate_config(config)
    assert config["auth_mode"] == "token"
    launch = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    nodes = {name: node["node_config"] for name, node in config["available_node_types"].items()}
    for node in nodes.values():
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, launch)
        assert "ubuntu-24.04" in node["ImageId"]
    assert [card["NetworkCardIndex"] for card in nodes["gpu"]["NetworkInterfaces"]] == list(range(32))


@pytest.mark.parametrize(
    ("linter", "files"),
    [("shellcheck", SCRIPTS), ("hadolint", ["Dockerfile"])],
)
def test_the_linters_find_nothing(linter, files):
    if not shutil.which(linter):
        pytest.skip(f"{linter} is not installed")
    done = subprocess.run([linter, *files], cwd=INFRA, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_the_slurm_script_lets_the_run_save_and_requeues_unless_it_was_cancelled(tmp_path, number, requeued):
    """Slurm, Ray and Baton are stand-ins that note how they were called."""
    bodies = {
        "scontrol": '[ "$1" != show ] || printf "a\\nb\\n"',
        "srun": "",
        "python": "",
        "baton": "trap 'sleep 0.2; echo saved >> calls; exit 143' TERM; sleep 0.5; touch begun; sleep 60 & wait",
    }
    for name, body in bodies.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b"}
    command = ["bash", INFRA / "slurm.sbatch", "my recipe.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as job:
        try:
            wait_until((tmp_path / "begun").exists, job)
            job.send_signal(number)
            assert job.wait(30) == 143
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert "baton run my recipe.yaml --address a:20007" in calls
    assert sum("ray start" in call for call in calls) == 2
    assert calls[calls.index("saved") + 1 :] == ["scontrol requeue 7"] * requeued
