"""Ray's job server, with its errors explained."""

import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from pipeline.core.errors import BatonError, GateFailed, UsageError
from pipeline.store import Store

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
SAVING_SECONDS = 900

_PACKAGES = ("baton", "configs", "jobs", "pipeline", "stages")


class Unreachable(BatonError):
    """The job server does not answer."""


class UnknownJob(UsageError):
    """It was never submitted, or the head has been replaced since."""


@dataclass(frozen=True)
class JobInfo:
    job: str
    name: str | None
    state: str  # `pending`, or a run's.
    exit_status: int | None
    started: float | None
    store: str | None
    message: str | None

    @property
    def over(self) -> bool:
        return self.state not in ("pending", "running")


class JobClient:
    def __init__(self, address: str | None) -> None:
        # Ray would let these overrule even an address that is given.
        preset = [os.environ.pop(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")]
        address = address or next((each for each in preset if each.startswith("http")), DEFAULT_ADDRESS)
        self.address = address.rstrip("/") if "://" in address else f"http://{address}"
        if not re.fullmatch(r"https?://[^@\s]+", self.address):
            raise UsageError(f"`--address` takes the URL of a Ray dashboard, such as {DEFAULT_ADDRESS}.")

    def check(self) -> None:
        with self._asking() as client:
            client.check_access()

    def submit(self, job: str, name: str, arguments: Sequence[str], store: Store) -> None:
        """Nothing of this machine's environment goes with it."""
        # Where the head has this very environment, as on a shared disk, it need not be on the path.
        own = shlex.quote(sys.executable) if sys.prefix != sys.base_prefix else "python"
        command = shlex.join(["-P", "-m", "baton", *arguments, "--store", str(store.root)])
        with self._asking() as client:
            client.submit_job(
                submission_id=job,
                entrypoint=f'exec "$(command -v {own} || echo python)" {command}',
                metadata={"baton": name, "store": str(store.root)},
                runtime_env={
                    "py_modules": [_folder_of(package) for package in _PACKAGES],
                    "excludes": ["__pycache__"],
                    "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS)},  # By default 3.
                },
            )

    def jobs(self) -> list[JobInfo]:
        """Baton's, oldest first."""
        with self._asking() as client:
            ours = [_described(each) for each in client.list_jobs() if "baton" in (each.metadata or {})]
        return sorted(ours, key=lambda each: each.started or 0)

    def job(self, job: str) -> JobInfo:
        with self._asking(job) as client:
            return _described(client.get_job_info(job))

    def logs(self, job: str) -> str:
        with self._asking(job) as client:
            return client.get_job_logs(job)

    def tail(self, job: str) -> AsyncIterator[str]:
        return self._client.tail_job_logs(job)

    def stop(self, job: str) -> None:
        with self._asking(job) as client:
            client.stop_job(job)

    @cached_property
    def _client(self) -> Any:
        from jobs.ray_internals import JobServerClient

        logging.disable(logging.INFO)
        return JobServerClient(self.address)

    @contextmanager
    def _asking(self, job: str | None = None) -> Iterator[Any]:
        from ray.exceptions import AuthenticationError

        if job is not None and not re.fullmatch(r"\w[\w.-]*", job):
            raise UsageError(f"`{job}` is no job id. `baton jobs list` shows them.")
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


def _described(details: Any) -> JobInfo:
    state, status, metadata = details.status.value.lower(), details.driver_exit_code, details.metadata or {}
    return JobInfo(
        job=details.submission_id,
        name=metadata.get("baton"),
        state="gated" if status == GateFailed.exit_status else state,
        exit_status=143 if state == "stopped" else status,
        started=details.start_time and details.start_time / 1000,
        store=metadata.get("store"),
        message=details.message if state == "failed" and status is None else None,
    )
