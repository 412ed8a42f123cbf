"""A real Ray cluster on loopback, with token authentication. It is kept by a process of its own: this file, run."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


class Cluster:
    """Each node has one CPU, and a cache of its own."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{self._port}", folder
        # With this file, Ray does not ask the cloud metadata addresses where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "HOME": str(folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_health_check_period_ms": "500",  # Five checks must fail before a node counts as lost.
            "RAY_worker_niceness": "0",
        }

    def start(self):
        """With the head alone."""
        self._scratch = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        # Only the code that a job brings may be used, and Ray must not note this cluster as the machine's own.
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        with (self._folder / "keeper.log").open("a") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", __file__],
                env=inherited | self.environment | {"RAY_TMPDIR": self._scratch.name},
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        head = {"dashboard_port": self._port, "include_dashboard": True}
        self._ask(options=head | {"dashboard_agent_listen_port": 0}, environment={})

    def add_node(self, **environment):
        self._ask(options={}, environment=environment)

    def remove_node(self):
        """The last that was added, with no warning."""
        self._ask()

    def lose(self):
        """Every process at once, the jobs' too."""
        keeper = psutil.Process(self._keeper.pid)
        for process in [keeper, *keeper.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        self._keeper.communicate()
        self._scratch.cleanup()

    def _ask(self, **request):
        print(json.dumps(request), file=self._keeper.stdin, flush=True)
        assert self._keeper.stdout.readline(), (self._folder / "keeper.log").read_text()


def _keep():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster as RayCluster

    cluster, nodes, inherited = RayCluster(), [], dict(os.environ)
    for request in map(json.loads, sys.stdin):
        if request:
            os.environ.clear()
            os.environ.update(inherited | request["environment"], BATON_CACHE=tempfile.mkdtemp(dir=Path.cwd()))
            nodes.append(cluster.add_node(num_cpus=1, **request["options"]))
        else:
            cluster.remove_node(nodes.pop(), allow_graceful=False)
        print(file=answers, flush=True)


if __name__ == "__main__":
    _keep()
