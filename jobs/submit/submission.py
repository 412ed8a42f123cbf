"""Submitting a recipe as a Ray job, and resubmitting it when its cluster is lost."""

import uuid
from collections.abc import Callable
from typing import Any, Self

from pydantic import Field

from jobs.submit.client import JobClient, JobInfo, UnknownJob
from jobs.submit.encryption import create_for_job, read_in_job
from jobs.submit.following import OUTAGE_SECONDS, follow_job, retrying_outages
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.records import Record
from pipeline.store.runs import SweepPoint

_RESUBMIT_OUTAGE_SECONDS = 3600  # How long to wait for a job server, if the job can then be submitted again.


class Submission(Record):
    """What a job is to do. It goes through the store, as Ray shows a job's command to all who can list jobs."""

    recipe: dict[str, Any] | None
    until: str | None = None
    tag: str | None = None
    upgrade: bool = False
    train: bool = False  # For `doctor`.
    sweep: list[tuple[str, SweepPoint, dict[str, Any]]] = Field(default_factory=list)  # Each point's tag and recipe.

    @classmethod
    def find(cls, job: str, store: Store) -> Self:
        submission = read_in_job(cls, store.root / "submissions" / f"{job}.json")
        if not submission:
            raise UsageError(
                f"The cluster's head does not see the store that the job was submitted to, {store.root}. "
                "Use a disk that you and all nodes share, or object storage."
            )
        return submission

    def waiting_for_nodes(self) -> Self:
        """Return a copy that waits for nodes, which may still be joining a cluster that has just restarted."""
        recipe = self.recipe or {}
        resources = {"wait_for_nodes": "30min"} | recipe.get("resources", {})
        return self.model_copy(update={"recipe": recipe | {"resources": resources}})


def submit_job(submission: Submission, cluster: JobClient, store: Store, command: str = "carry-out") -> str:
    name = (submission.recipe or {}).get("name", "doctor")
    job = f"{name}-{uuid.uuid4().hex[:8]}"
    environment = create_for_job(submission, store.root / "submissions" / f"{job}.json")
    cluster.submit(job, name, [command, job], store, environment)
    return job


def submit_and_wait(
    submission: Submission,
    cluster: JobClient,
    store: Store,
    retries: int,
    log: Callable[[str], None],
    write: Callable[[str], None],
) -> JobInfo:
    """Submit and follow a job, resubmitting it if it fails. A usage error, a failed gate or a stop is not retried."""
    job = submit_job(submission, cluster, store)
    for retries_left in range(retries, -1, -1):
        log(f"Following job {job}. Ctrl-C leaves it running.")
        try:
            info = follow_job(cluster, job, write, _RESUBMIT_OUTAGE_SECONDS if retries_left else OUTAGE_SECONDS)
        except UnknownJob:
            info = JobInfo(job, None, "failed", None, None, None, "The cluster was lost, and the job with it.")
        if not retries_left or info.state != "failed" or info.exit_status == UsageError.exit_status:
            break
        retry = retries - retries_left + 1
        log(f"{info.message or 'The job failed.'} Submitting it again (retry {retry} of {retries}).")
        retrying = retrying_outages(_RESUBMIT_OUTAGE_SECONDS)
        job = retrying(submit_job, submission.waiting_for_nodes(), cluster, store)
    return info
