"""Starting and ending the driver's process, which begins in `jobs/__main__.py` and runs `jobs/ray/driver.py`.

A process of its own keeps Ray's signal handlers, its output and its changes to the import path away from the user's.
The request goes down its standard input, whose closing tells it that the supervisor has died. The outcome comes back
on its standard output, which works even when the disk is full.
"""

import json
import os
import pickle
import secrets
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from jobs.run.job import Job
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError, UsageError, restore_error
from pipeline.io.paths import AnyPath
from pipeline.store.inputs import Input

# Ray, transformers and datasets read these as they are imported, in the driver and in the workers.
LIBRARY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what keeps Ray on 127.0.0.1.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_KILL_SECONDS = 10


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `jobs.ray.driver.run_jobs`, which `jobs.__main__.main` calls in the driver's process."""

    jobs: Sequence[Job]
    address: str | None  # A Ray head's address, or None to start an embedded Ray.


@dataclass(frozen=True)
class DoctorRequest:
    marker: AnyPath  # A file that has only just been written to the store.
    stages: Sequence[StageSpec]
    external_inputs: Sequence[Input]
    address: str | None


class DriverDied(BatonError):
    """The driver exited without reporting an outcome."""


@dataclass(frozen=True)
class DriverProcess:
    """The supervisor's handle on the driver's process."""

    _process: subprocess.Popen[bytes]

    @classmethod
    @contextmanager
    def start(cls, request: RunRequest | DoctorRequest, logs: Path) -> Iterator[Self]:
        """On leaving the block, the driver and all that it started are killed."""
        if request.address and ("://" in request.address or "@" in request.address):
            raise UsageError("`--address` takes the HOST:PORT of a Ray head, or `auto`. For a URL, use `baton submit`.")
        embedded = {} if request.address else _EMBEDDED_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        # Ray puts sockets in the scratch folder, and their paths may not exceed about 100 bytes.
        temp_root = None if len(tempfile.gettempdir()) < 20 else "/tmp"
        with (
            tempfile.TemporaryDirectory(prefix="baton-", dir=temp_root, ignore_cleanup_errors=True) as scratch,
            (logs / "driver.log").open("ab") as log,
            subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "jobs"],  # jobs/__main__.py, which unpickles the request.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=logs,
                env=os.environ | LIBRARY_ENVIRONMENT | embedded,
                # Out of the terminal's process group, so that Ctrl-C leaves the workers alive to save.
                start_new_session=True,
            ) as process,
        ):
            try:
                assert process.stdin
                process.stdin.write(pickle.dumps((request, Path(scratch))))
                process.stdin.flush()
                yield cls(process)
            finally:
                kill_session(process.pid)

    def running(self, wait_seconds: float | None) -> bool:
        """Whether the driver is still running, after waiting up to `wait_seconds` for it to finish."""
        assert self._process.stdout
        return not select.select([self._process.stdout], [], [], wait_seconds)[0] and self._process.poll() is None

    def result(self) -> Any:
        """Return what the driver returned, or raise what it raised."""
        assert self._process.stdout
        line = self._process.stdout.readline() if self._process.poll() is None else b""
        if not line:
            raise DriverDied("Ray's driver died. Run the same command to resume.")
        failure, result = json.loads(line)
        if failure:
            raise restore_error(failure, result)
        return result


def kill_session(session: int) -> None:
    """Kill every process of the driver's session but the caller. It loops, as Ray may be starting more meanwhile."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        members = _session_members(session)
        if not members:
            return
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _session_members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_member = process.pid != os.getpid() and os.getsid(process.pid) == session
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members
