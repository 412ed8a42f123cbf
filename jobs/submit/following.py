"""Following a submitted job and its log, through outages of the job server."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from jobs.submit.client import JobClient, JobInfo, Unreachable
from pipeline.core.errors import BatonError, StoreUnavailable

OUTAGE_SECONDS = 60
_POLL_SECONDS = 1


def retrying_outages(seconds: float) -> Retrying:
    """Return a function that calls its argument, again and again for up to `seconds` while a server is away."""
    return Retrying(
        retry=retry_if_exception_type((Unreachable, StoreUnavailable)),
        stop=stop_after_delay(seconds),
        wait=wait_fixed(2 * _POLL_SECONDS),
        reraise=True,
    )


def follow_job(
    cluster: JobClient, job: str, write: Callable[[str], None], outage_seconds: float = OUTAGE_SECONDS
) -> JobInfo:
    """Stream the job's log to `write` until the job ends. Its state is polled, as a log stream may hang or break."""
    log = _LogFollower(cluster, job, write)
    retrying = retrying_outages(outage_seconds)
    try:
        info = retrying(cluster.job, job)
        while not info.finished:
            log.keep_streaming()
            time.sleep(_POLL_SECONDS)
            info = retrying(cluster.job, job)
        with suppress(BatonError):
            log.write_new(0, cluster.logs(job))
        return info
    finally:
        log.close()


class _LogFollower:
    """Streams a job's log without repeats. Ray starts every stream from the top, so this counts what was written."""

    def __init__(self, cluster: JobClient, job: str, write: Callable[[str], None]) -> None:
        self._cluster = cluster
        self._job = job
        self._write = write
        self._written = 0
        self._closed = False
        self._lock = threading.Lock()
        self._stream = threading.Thread()

    def keep_streaming(self) -> None:
        if not self._stream.is_alive():
            self._stream = threading.Thread(target=asyncio.run, args=(self._read(),), daemon=True)
            self._stream.start()

    def write_new(self, start: int, text: str) -> None:
        """Write the part of `text` that is new. `start` is its offset in the log."""
        with self._lock:
            new = text[self._written - start :]
            if new and not self._closed:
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
