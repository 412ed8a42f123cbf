"""fsspec file systems, with retries. Files are read by range requests, so a transient error repeats only one range."""

import asyncio
import io
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

import fsspec
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from pipeline.core.errors import BatonError, Outage, UsageError
from pipeline.core.urls import is_web, redact_url

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16)
RANGE_BYTES = 2**23
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_TRANSIENT_STATUSES = (408, 425, 429)


def _is_transport_error(error: BaseException) -> bool:
    return bool(re.search("Connect|Timeout|Payload|Disconnected|Protocol|ReadError", type(error).__name__))


def _http_status(error: BaseException | None) -> int | None:
    """Return the HTTP error status of an exception or of one of its causes, if there is one."""
    # Stop at a transport error: aiohttp chains a truncated response to a parser error whose code is 400.
    while error and not _is_transport_error(error):
        for holder in (error, getattr(error, "response", None)):
            for name in ("status", "status_code", "code"):
                if isinstance(status := getattr(holder, name, None), int) and status >= 400:
                    return status
        error = error.__cause__
    return None


def _is_transient(error: Exception) -> bool:
    """Return whether a retry may help. fsspec wraps many errors in FileNotFoundError, so the cause is checked first."""
    if status := _http_status(error):
        return status >= 500 or status in _TRANSIENT_STATUSES
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if isinstance(cause, FileNotFoundError | PermissionError) or "Offline" in type(cause).__name__:
        return False
    return _is_transport_error(cause) or isinstance(cause, OSError | asyncio.TimeoutError)


def with_retries(url: str, attempt: Callable[[], T], verb: str = "read") -> T:
    """Call `attempt`, retrying transient errors with exponential backoff.

    Raises Outage when the retries run out, and UsageError for a permanent error.
    """
    waits = iter(RETRY_DELAYS)
    while True:
        try:
            return attempt()
        except BatonError:
            raise
        except Exception as error:  # Each fsspec driver raises its own exception types.
            status, transient = _http_status(error), _is_transient(error)
            if transient and (wait := next(waits, None)) is not None:
                time.sleep(wait)
                continue
            if status == 404 or (isinstance(error, FileNotFoundError) and not status and not transient):
                raise UsageError(f"there is no such file: {redact_url(url)}") from None
            # The HTTP client's message would leak the URL, including any signature.
            detail = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
            detail = detail if is_web(url) else f"{detail}: {str(error).strip().partition(chr(10))[0]}"
            tries = f" in {len(RETRY_DELAYS) + 1} tries" if transient else ""
            raise (Outage if transient else UsageError)(f"cannot {verb} {redact_url(url)}{tries} ({detail})") from None


def file_system(url: str) -> Any:
    """Return the fsspec file system for a URL."""
    protocol, _ = fsspec.core.split_protocol(url)
    try:
        if is_web(url):
            from aiohttp import ClientTimeout

            client = {"timeout": ClientTimeout(sock_connect=30, sock_read=60), "trust_env": True}
            headers = {"Accept-Encoding": "identity"}  # Otherwise sizes and ranges would refer to compressed bytes.
            return fsspec.filesystem("http", client_kwargs=client, headers=headers, encoded="%" in url)
        return fsspec.filesystem(protocol, use_listings_cache=False)
    except ImportError:
        advice = f"Baton's `{_EXTRAS[protocol]}` extra" if protocol in _EXTRAS else "its fsspec driver"
        raise UsageError(f"{protocol}:// needs {advice}. Install it") from None
    except ValueError:
        raise UsageError(f"{protocol}:// is not a kind of address that Baton reads") from None


class _RetryingFile(AbstractBufferedFile):
    """fsspec's buffered file, with each range request retried and checked for its length."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)

        def fetch() -> bytes:
            content = self.fs.cat_file(self.path, start=start, end=end)
            if len(content) != end - start:
                raise ConnectionError(f"asked for {end - start} bytes and got {len(content)}")
            return content

        return with_retries(self.path, fetch) if start < end else b""


def _supports_range_requests(fs: Any, url: str) -> bool:
    async def probe() -> bool:
        session, headers = await fs.set_session(), {**fs.kwargs["headers"], "Range": "bytes=0-0"}
        async with session.get(fs.encode_url(url), headers=headers) as response:
            response.raise_for_status()
            return response.status == 206

    return with_retries(url, lambda: sync(fs.loop, probe))


def open_remote(url: str, size: int) -> BinaryIO:
    """Open a remote file for seekable binary reading."""
    fs = file_system(url)
    if not is_web(url) or (size and _supports_range_requests(fs, url)):
        return io.BufferedReader(_RetryingFile(fs, url, size=size, cache_type="none"), RANGE_BYTES)
    # Without range requests a retry restarts from byte 0, so download the whole file before reading any of it.
    copy = tempfile.TemporaryFile()  # noqa: SIM115

    def download() -> None:
        copy.seek(0)
        copy.truncate()
        with fs.open(url, block_size=0) as stream:
            shutil.copyfileobj(stream, copy, 2**20)

    with_retries(url, download)
    copy.seek(0)
    return copy
