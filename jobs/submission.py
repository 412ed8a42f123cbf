"""Submitting a recipe as a Ray job, following it through outages, and resubmitting it when its cluster is lost."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from jobs.client import JobClient, JobInfo, UnknownJob, Unreachable
from jobs.plan import Plan
from pipeline.config.sources import Source
from pipeline.core.errors import BatonError, StoreUnavailable, UsageError
from pipeline.core.urls import is_remote
from pipeline.data.sources import list_files
from pipeline.store import Store
from pipeline.store.folders import model_files
from pipeline.store.inputs import Folder, Function, Input
from pipeline.store.names import FUNCTION
from pipeline.store.records import Record
from pipeline.store.uploads import LISTING, upload_data, upload_folder

T = TypeVar("T")
Say = Callable[[str], None]

# How long the job server may be away: where nothing could be done about it, and where the job can start again.
_OUTAGE_SECONDS, _RETURN_SECONDS = 60, 3600
_POLL_SECONDS = 1


class Submission(Record):
    """What a job is to do. It goes through the store, as Ray shows a job's command to all who can list jobs."""

    recipe: dict[str, Any] | None
    until: str | None = None
    tag: str | None = None

    @classmethod
    def find(cls, job: str, store: Store) -> Self:
        if submission := cls.read(store.root / "submissions" / f"{job}.json"):
            return submission
        raise UsageError(
            f"The cluster's head does not see the store that the job was submitted to, {store.root}. "
            "Use a disk that you and all nodes share, or object storage."
        )

    def file(self, store: Store) -> str:
        """Under a new job id, which is returned."""
        job = f"{(self.recipe or {}).get('name', 'doctor')}-{uuid.uuid4().hex[:8]}"
        self.create(store.root / "submissions" / f"{job}.json")
        return job

    def waiting_for_nodes(self) -> Self:
        """For a cluster that has just come back, whose nodes may still be joining."""
        recipe = self.recipe or {}
        resources = {"wait_for_nodes": "30min"} | recipe.get("resources", {})
        return self.model_copy(update={"recipe": recipe | {"resources": resources}})


def portable(plan: Plan, store: Store, say: Callable[[str], None]) -> dict[str, Any]:
    """The recipe, with its local files put into the store. Fingerprints stay the same."""
    # The head reads the user's own kinds of stage even where they come after `--until`.
    kinds = (FUNCTION.fullmatch(block["kind"]) for block in plan.recipe.document["stages"].values())
    outside = {own[0]: Function(own[1], own[2]) for own in kinds if own} | plan.outside
    models, sources = {name: _uploaded(each, store) for name, each in outside.items()}, dict[str, str]()

    def uploaded(block: dict[str, Any]) -> str:
        source = Source.model_validate(block)
        if is_remote(source.source) or source.source.endswith(LISTING):
            return source.source
        if (key := f"{source.source} {source.format}") not in sources:
            say(f"Putting {source.source} into the store")
            sources[key] = upload_data(list_files(source), store.root)
        return sources[key]

    def rewritten(value: Any) -> Any:
        if isinstance(value, dict):
            if "source" in value and value.keys() <= Source.model_fields.keys() and isinstance(value["source"], str):
                return value | {"source": uploaded(value)}
            return {models.get(key) or key: rewritten(each) for key, each in value.items()}  # A reward is a key.
        if isinstance(value, list):
            return list(map(rewritten, value))
        return models.get(value) or value

    return rewritten(plan.recipe.document)


def _uploaded(model: Input, store: Store) -> str | None:
    if isinstance(model, Folder) and not is_remote(model.name):
        return str(upload_folder(model_files(model.folder()), store.root))
    if isinstance(model, Function) and not is_remote(model.file):
        return f"{upload_folder([path := Path(model.file)], store.root) / path.name}:{model.attribute}"
    return None


def submit_job(submission: Submission, cluster: JobClient, store: Store, command: str = "carry-out") -> str:
    job = submission.file(store)
    cluster.submit(job, job.rpartition("-")[0], [command, job], store)
    return job


def follow_job(cluster: JobClient, job: str, write: Say, patience: float = _OUTAGE_SECONDS) -> JobInfo:
    """Passes on the job's log. Only the server's word on its state ends this, as a stream may hang or break."""
    log = _Log(cluster, job, write)
    try:
        while not (info := _despite_outage(lambda: cluster.job(job), patience)).over:
            log.keep_streaming()
            time.sleep(_POLL_SECONDS)
        with suppress(BatonError):
            log.take(0, cluster.logs(job))
        return info
    finally:
        log.close()


def submit_and_wait(
    submission: Submission, cluster: JobClient, store: Store, retries: int, say: Say, write: Say
) -> JobInfo:
    """A failure is tried again, unless it was a refusal, a gate or a stop, which would only come again."""
    job = submit_job(submission, cluster, store)
    for left in range(retries, -1, -1):
        say(f"Following job {job}. Ctrl-C leaves it running.")
        try:
            info = follow_job(cluster, job, write, _RETURN_SECONDS if left else _OUTAGE_SECONDS)
        except UnknownJob:
            info = JobInfo(job, None, "failed", None, None, None, "The cluster was lost, and the job with it.")
        if not left or info.state != "failed" or info.exit_status == 2:
            break
        say(f"{info.message or 'The job failed.'} Submitting it again (retry {retries - left + 1} of {retries}).")
        job = _despite_outage(lambda: submit_job(submission.waiting_for_nodes(), cluster, store), _RETURN_SECONDS)
    return info


def _despite_outage(ask: Callable[[], T], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return ask()
        except (Unreachable, StoreUnavailable):
            if time.monotonic() > deadline:
                raise
            time.sleep(2 * _POLL_SECONDS)


class _Log:
    """Every stream starts from the top, so this remembers how much has been written."""

    def __init__(self, cluster: JobClient, job: str, write: Say) -> None:
        self._cluster, self._job, self._write = cluster, job, write
        self._written, self._closed, self._turn = 0, False, threading.Lock()
        self._stream = threading.Thread()

    def keep_streaming(self) -> None:
        if not self._stream.is_alive():
            self._stream = threading.Thread(target=asyncio.run, args=(self._read(),), daemon=True)
            self._stream.start()

    def take(self, start: int, text: str) -> None:
        with self._turn:
            if not self._closed and (new := text[self._written - start :]):
                self._write(new)
                self._written += len(new)

    def close(self) -> None:
        with self._turn:
            self._closed = True

    async def _read(self) -> None:
        start = 0
        with suppress(Exception):  # aiohttp's errors, and Ray's.
            async for text in self._cluster.tail(self._job):
                self.take(start, text)
                start += len(text)
