"""A client for the Ray Jobs API, which turns Ray's errors into messages for the user."""

import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any

from pipeline.core.errors import BatonError, GateFailed, UsageError
from pipeline.store import Store
from pipeline.store.code.project import BATON_PACKAGES

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
STOP_GRACE_SECONDS = 900  # How long a stopped job has to save a checkpoint before Ray kills it.


class Unreachable(BatonError):
    """The job server does not answer."""


class UnknownJob(UsageError):
    """The job was never submitted, or the head node has been replaced since."""


@dataclass(frozen=True)
class JobInfo:
    """A submitted job's state, as the job server reports it."""

    job: str
    name: str | None
    state: str  # `pending`, or one of a run's states.
    exit_status: int | None
    started: float | None
    store: str | None
    message: str | None

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running")


class JobClient:
    """Submits, lists, follows and stops Baton's jobs on one Ray job server."""

    def __init__(self, address: str | None) -> None:
        # Ray would let these variables override even an explicit address.
        from_environment = [os.environ.pop(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")]
        address = address or next((url for url in from_environment if url.startswith("http")), DEFAULT_ADDRESS)
        self.address = address.rstrip("/") if "://" in address else f"http://{address}"
        if not re.fullmatch(r"https?://[^@\s]+", self.address):
            raise UsageError(f"`--address` takes the URL of a Ray dashboard, such as {DEFAULT_ADDRESS}.")

    def check(self) -> None:
        with self._request() as client:
            client.check_access()

    def submit(
        self,
        job: str,
        name: str,
        arguments: Sequence[str],
        store: Store,
        environment: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        """Submit `baton ARGUMENTS` as a job. Baton's code is uploaded, and none of this machine's environment."""
        # If the head has this same virtual environment, as on a shared disk, use it even if it is not on the PATH.
        python = shlex.quote(sys.executable) if sys.prefix != sys.base_prefix else "python"
        command = shlex.join(["-P", "-m", "baton", *arguments, "--store", str(store.root)])
        with self._request() as client:
            client.submit_job(
                submission_id=job,
                entrypoint=f'exec "$(command -v {python} || echo python)" {command}',
                metadata={"baton": name, "store": str(store.root)},
                runtime_env={
                    "py_modules": [_folder_of(package) for package in BATON_PACKAGES],
                    "excludes": ["__pycache__"],
                    # By default Ray waits 3 seconds.
                    "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_SECONDS), **environment},
                },
            )

    def jobs(self) -> list[JobInfo]:
        """List Baton's jobs, oldest first."""
        with self._request() as client:
            infos = [_job_info(job) for job in client.list_jobs() if "baton" in (job.metadata or {})]
        return sorted(infos, key=lambda info: info.started or 0)

    def job(self, job: str) -> JobInfo:
        with self._request(job) as client:
            return _job_info(client.get_job_info(job))

    def logs(self, job: str) -> str:
        with self._request(job) as client:
            return client.get_job_logs(job)

    def tail(self, job: str) -> AsyncIterator[str]:
        return self._client.tail_job_logs(job)

    def stop(self, job: str) -> None:
        with self._request(job) as client:
            client.stop_job(job)

    @cached_property
    def _client(self) -> Any:
        from jobs.ray.internals import JobServerClient

        logging.disable(logging.INFO)
        return JobServerClient(self.address)

    @contextmanager
    def _request(self, job: str | None = None) -> Iterator[Any]:
        from ray.exceptions import AuthenticationError

        if job is not None and not re.fullmatch(r"\w[\w.-]*", job):
            raise UsageError(f"`{job}` is not a job id. `baton jobs list` shows them.")
        try:
            yield self._client
        except AuthenticationError:
            raise UsageError(
                f"{self.address} needs the cluster's token. Put it in ~/.ray/auth_token, or name its file in "
                "RAY_AUTH_TOKEN_PATH. For a cluster that has none, set RAY_AUTH_MODE=disabled."
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            if job and "status code 404" in str(error):
                raise UnknownJob(f"{self.address} has no job `{job}`. `baton jobs list` shows them.") from None
            reason = f": {error!s:.300}" if isinstance(error, RuntimeError) else ""
            raise Unreachable(f"No Ray job server answers at {self.address}{reason}") from None


def _folder_of(package: str) -> str:
    spec = find_spec(package)
    assert spec
    assert spec.submodule_search_locations
    return spec.submodule_search_locations[0]


def _job_info(details: Any) -> JobInfo:
    state = details.status.value.lower()
    status = details.driver_exit_code
    metadata = details.metadata or {}
    return JobInfo(
        job=details.submission_id,
        name=metadata.get("baton"),
        state="gated" if status == GateFailed.exit_status else state,
        exit_status=143 if state == "stopped" else status,
        started=details.start_time and details.start_time / 1000,
        store=metadata.get("store"),
        message=details.message if state == "failed" and status is None else None,
    )
