"""Submitting a recipe as a Ray job, following it through outages, and resubmitting it when its cluster is lost."""

import asyncio
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import Field

from jobs.plan.plan import Plan
from jobs.submit.client import JobClient, JobInfo, UnknownJob, Unreachable
from jobs.submit.encryption import create_for_job, read_in_job
from pipeline.config.corpus import CorpusSource
from pipeline.config.sources import DecontaminationSource, EvaluationSource, Source
from pipeline.config.user_code import UserCode
from pipeline.core.errors import BatonError, StoreUnavailable, UsageError
from pipeline.data.sources import list_files
from pipeline.io.urls import is_remote
from pipeline.store import Store
from pipeline.store.code.files import PinnedFiles
from pipeline.store.folders import model_files
from pipeline.store.inputs import Folder, Input, UserFunction
from pipeline.store.names import FUNCTION
from pipeline.store.records import Record
from pipeline.store.runs import SweepPoint
from pipeline.store.uploads import LISTING, upload_data, upload_folder

T = TypeVar("T")
Say = Callable[[str], None]

# How long to tolerate an unreachable job server: with no retries left, and when the job can be resubmitted.
_OUTAGE_SECONDS, _RESUBMIT_OUTAGE_SECONDS = 60, 3600
_POLL_SECONDS = 1
# What a source is for, by the recipe key that it stands under. That decides its default split.
_SOURCE_KINDS = {"evaluate": EvaluationSource, "decontaminate": DecontaminationSource, "corpus": Source}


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
        if submission := read_in_job(cls, store.root / "submissions" / f"{job}.json"):
            return submission
        raise UsageError(
            f"The cluster's head does not see the store that the job was submitted to, {store.root}. "
            "Use a disk that you and all nodes share, or object storage."
        )

    def waiting_for_nodes(self) -> Self:
        """Return a copy that waits for nodes, which may still be joining a cluster that has just restarted."""
        recipe = self.recipe or {}
        resources = {"wait_for_nodes": "30min"} | recipe.get("resources", {})
        return self.model_copy(update={"recipe": recipe | {"resources": resources}})


def portable(plan: Plan, store: Store, log: Say, uploads: dict[Any, Any] | None = None) -> dict[str, Any]:
    """Upload the recipe's local files to the store, and return a recipe that points at them. Fingerprints are kept.

    Several recipes may share one `uploads`, which remembers what has been uploaded.
    """
    uploads = {} if uploads is None else uploads
    models = {name: _upload_input(model, store, log, uploads) for name, model in plan.outside.items()}
    for block in plan.recipe.document["stages"].values():  # The head imports those after `--until` too.
        if own := FUNCTION.fullmatch(block["kind"]):
            models[own[0]] = _upload_own_stage(own[1], own[2], store, log, uploads)

    def uploaded(block: dict[str, Any], kind: type[Source]) -> dict[str, Any]:
        """Return the keys that change when the source is uploaded. An upload holds only the files of its split."""
        source = kind.model_validate({key: value for key, value in block.items() if key in kind.model_fields})
        if is_remote(source.source) or source.source.endswith(LISTING):
            return {}
        key = (source.source, source.format, source.subset)
        if key not in uploads:
            log(f"Putting {source.source} into the store")
            files = list_files(source)
            uploads[key] = {"source": upload_data(files, store.root), "split": files[0].part, "config": None}
        return uploads[key]

    def rewritten(value: Any, kind: type[Source] = Source) -> Any:
        if isinstance(value, list):
            return [rewritten(item, kind) for item in value]
        if not isinstance(value, dict):
            return models.get(value) or value
        if isinstance(value.get("source"), str) and value.keys() <= CorpusSource.model_fields.keys():
            filters = {"filter": rewritten(value["filter"])} if "filter" in value else {}
            return value | filters | uploaded(value, kind)
        # Keys are rewritten too, since a weighted reward is named by its key.
        return {models.get(key) or key: rewritten(item, _SOURCE_KINDS.get(key, kind)) for key, item in value.items()}

    document = plan.recipe.document
    stages = {name: rewritten(block) for name, block in document["stages"].items()}  # A stage may have any name.
    return rewritten(document | {"stages": {}}) | {"stages": stages}


def _upload_input(model: Input, store: Store, log: Say, uploads: dict[Any, Any]) -> str | None:
    """Upload a local model folder or function and return its new name, or None if it is not local."""
    if isinstance(model, Folder) and not is_remote(model.name):
        return str(upload_folder(model.folder(), model_files(model.folder()), store.root))
    if isinstance(model, UserFunction):
        return f"{_upload_project(model.files, log, uploads)}:{model.attribute}"
    return None


def _upload_own_stage(file: str, name: str, store: Store, log: Say, uploads: dict[Any, Any]) -> str:
    code = UserCode.read(file, name)
    files = PinnedFiles.of(code.project, store.root)
    code.loaded.tracer.check_against(files)  # This records the files that it read as it was imported.
    return f"{_upload_project(files, log, uploads)}:{name}"


def _upload_project(files: PinnedFiles, log: Say, uploads: dict[Any, Any]) -> str:
    """Upload a Python file with the modules and files that it uses, and return its new location."""
    file = files.project.file
    if is_remote(file):
        return file
    if file not in uploads:
        paths = files.to_upload()
        root = Path(os.path.commonpath([files.project.root(files.folder), *paths]))
        others = [str(path.relative_to(root)) for path in paths if path != Path(file)]
        if others:
            log(f"Putting {file} into the store, with {', '.join(others):.500}")
        folder = upload_folder(root, paths, files.store_root, keep_modes=True)
        uploads[file] = str(folder / Path(file).relative_to(root).as_posix())
    return uploads[file]


def submit_job(submission: Submission, cluster: JobClient, store: Store, command: str = "carry-out") -> str:
    name = (submission.recipe or {}).get("name", "doctor")
    job = f"{name}-{uuid.uuid4().hex[:8]}"
    environment = create_for_job(submission, store.root / "submissions" / f"{job}.json")
    cluster.submit(job, name, [command, job], store, environment)
    return job


def follow_job(cluster: JobClient, job: str, write: Say, outage_seconds: float = _OUTAGE_SECONDS) -> JobInfo:
    """Stream the job's log to `write` until the job ends. Its state is polled, as a log stream may hang or break."""
    log = _LogFollower(cluster, job, write)
    try:
        while not (info := _retry_during_outage(lambda: cluster.job(job), outage_seconds)).finished:
            log.keep_streaming()
            time.sleep(_POLL_SECONDS)
        with suppress(BatonError):
            log.write_new(0, cluster.logs(job))
        return info
    finally:
        log.close()


def submit_and_wait(
    submission: Submission, cluster: JobClient, store: Store, retries: int, log: Say, write: Say
) -> JobInfo:
    """Submit and follow a job, resubmitting it if it fails. A usage error, a failed gate or a stop is not retried."""
    job = submit_job(submission, cluster, store)
    for retries_left in range(retries, -1, -1):
        log(f"Following job {job}. Ctrl-C leaves it running.")
        try:
            info = follow_job(cluster, job, write, _RESUBMIT_OUTAGE_SECONDS if retries_left else _OUTAGE_SECONDS)
        except UnknownJob:
            info = JobInfo(job, None, "failed", None, None, None, "The cluster was lost, and the job with it.")
        if not retries_left or info.state != "failed" or info.exit_status == 2:
            break
        retry = retries - retries_left + 1
        log(f"{info.message or 'The job failed.'} Submitting it again (retry {retry} of {retries}).")
        job = _retry_during_outage(
            lambda: submit_job(submission.waiting_for_nodes(), cluster, store), _RESUBMIT_OUTAGE_SECONDS
        )
    return info


def _retry_during_outage(request: Callable[[], T], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return request()
        except (Unreachable, StoreUnavailable):
            if time.monotonic() > deadline:
                raise
            time.sleep(2 * _POLL_SECONDS)


class _LogFollower:
    """Streams a job's log without repeats. Ray starts every stream from the top, so this counts what was written."""

    def __init__(self, cluster: JobClient, job: str, write: Say) -> None:
        self._cluster, self._job, self._write = cluster, job, write
        self._written, self._closed, self._lock = 0, False, threading.Lock()
        self._stream = threading.Thread()

    def keep_streaming(self) -> None:
        if not self._stream.is_alive():
            self._stream = threading.Thread(target=asyncio.run, args=(self._read(),), daemon=True)
            self._stream.start()

    def write_new(self, start: int, text: str) -> None:
        """Write the part of `text` that is new. `start` is its offset in the log."""
        with self._lock:
            if not self._closed and (new := text[self._written - start :]):
                self._write(new)
                self._written += len(new)

    def close(self) -> None:
        with self._lock:
            self._closed = True

    async def _read(self) -> None:
        start = 0
        with suppress(Exception):  # Both aiohttp and Ray raise here. `keep_streaming` reconnects.
            async for text in self._cluster.tail(self._job):
                self.write_new(start, text)
                start += len(text)
