"""fsspec file systems, with retries. Files are read by range requests, so a transient error repeats only one range."""

import asyncio
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, BinaryIO, TypeVar

import fsspec
import tenacity
from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from pipeline.core import activity
from pipeline.core.errors import WAIT_OUT_OUTAGES, BatonError, InputChanged, Outage, UsageError
from pipeline.core.secrets import redact_url
from pipeline.io.cache import cached_bytes
from pipeline.io.urls import is_web

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16)
# A run's driver and workers then go on retrying at a short interval, for an hour or more.
_OUTAGE_RETRIES = 1800
RANGE_BYTES = 2**23
_BUFFER_BYTES = 2**18
_BLOCKS_IN_MEMORY = 4
_BLOCKS_PER_FOLDER = 32
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_TRANSIENT_STATUSES = (408, 425, 429)
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "Last-Modified", "mtime")
# If a file's server gives no version, its version is this prefix and the hash of its content.
CONTENT_VERSION = "sha256:"


def _is_transport_error(error: BaseException) -> bool:
    return bool(re.search("Connect|Timeout|Payload|Disconnected|Protocol|ReadError", type(error).__name__))


def _http_status(error: BaseException | None) -> int | None:
    """Return the HTTP error status of an exception or of one of its causes, if there is one."""
    # Stop at a transport error: aiohttp chains a truncated response to a parser error whose code is 400.
    while error and not _is_transport_error(error):
        for holder in (error, getattr(error, "response", None)):
            for name in ("status", "status_code", "code"):
                status = getattr(holder, name, None)
                if isinstance(status, int) and status >= 400:
                    return status
        error = error.__cause__
    return None


def _is_transient(error: BaseException) -> bool:
    """Return whether a retry may help. fsspec wraps many errors in FileNotFoundError, so the cause is checked first."""
    if isinstance(error, BatonError) or not isinstance(error, Exception):
        return False
    status = _http_status(error)
    if status:
        return status >= 500 or status in _TRANSIENT_STATUSES
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if isinstance(cause, FileNotFoundError | PermissionError) or "Offline" in type(cause).__name__:
        return False
    return _is_transport_error(cause) or isinstance(cause, OSError | asyncio.TimeoutError)


def with_retries(url: str, attempt: Callable[[], T], verb: str = "read") -> T:
    """Call `attempt`, retrying transient errors with exponential backoff.

    Raises Outage when the retries run out, and UsageError for a permanent error.
    """
    tries = 1 + len(RETRY_DELAYS)
    if os.environ.get(WAIT_OUT_OUTAGES):
        tries += _OUTAGE_RETRIES
    delays = (*RETRY_DELAYS, RETRY_DELAYS[2])  # `wait_chain` repeats the last one.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(tries),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, delays)),
        before_sleep=lambda _: activity.tick(),  # So that the watchdog does not take the wait for a hang.
        reraise=True,
    )
    try:
        return retrying(attempt)
    except BatonError:
        raise
    except Exception as error:  # Each fsspec driver raises its own exception types.
        name = redact_url(url)
        if _is_transient(error):
            raise Outage(f"cannot {verb} {name} in {tries} tries ({_describe(error, url)})") from None
        status = _http_status(error)
        if status == 404 or (status is None and isinstance(error, FileNotFoundError)):
            raise UsageError(f"there is no such file: {name}") from None
        raise UsageError(f"cannot {verb} {name} ({_describe(error, url)})") from None


def _describe(error: Exception, url: str) -> str:
    status = _http_status(error)
    kind = f"HTTP {status}" if status else type(error.__cause__ or error).__name__
    if is_web(url):
        return kind  # The HTTP client's message would leak the URL, including any signature.
    first_line = str(error).strip().partition("\n")[0]
    return f"{kind}: {first_line}"


def file_system(url: str) -> Any:
    """Return the fsspec file system for a URL."""
    protocol = url.partition("://")[0]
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


def size_and_version(info: dict[str, Any]) -> tuple[int, str | None]:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)
    return info["size"] or 0, version


class _RemoteFile(AbstractBufferedFile):
    """fsspec's buffered file. Each range request is retried, and must come from the version that was listed."""

    def __init__(self, fs: Any, url: str, size: int, version: str | None) -> None:
        super().__init__(fs, url, size=size, cache_type="none")
        self._version = version
        self._block = lru_cache(_BLOCKS_IN_MEMORY)(self._read_block)

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:
            return b""
        parts = []
        for number in range(start // RANGE_BYTES, (end - 1) // RANGE_BYTES + 1):
            offset = number * RANGE_BYTES
            parts.append(self._block(number)[max(start - offset, 0) : end - offset])
        return b"".join(parts)

    def _read_block(self, number: int) -> bytes:
        """A large file goes through the node's cache, since every task reads it, and Parquet reads back and forth."""
        download = partial(self._download, number * RANGE_BYTES, min((number + 1) * RANGE_BYTES, self.size))
        if self.size <= RANGE_BYTES or not (self._version or self.path.startswith("hf://")):
            return download()
        key = json.dumps([self.path, self.size, self._version, RANGE_BYTES, number // _BLOCKS_PER_FOLDER])
        return cached_bytes(hashlib.sha256(key.encode()).hexdigest()[:32], str(number), download)

    def _download(self, start: int, end: int) -> bytes:
        def fetch() -> bytes:
            content = self._from_web(start, end) if is_web(self.path) else self._from_object_store(start, end)
            if len(content) != end - start:
                raise ConnectionError(f"asked for {end - start} bytes and got {len(content)}")
            return content

        return with_retries(self.path, fetch)

    def _from_web(self, start: int, end: int) -> bytes:
        headers, content = _get_range(self.fs, self.path, start, end) or ({}, b"")
        if self._version and self._version not in (headers.get("ETag"), headers.get("Last-Modified")):
            # An ETag in the response tells which version the bytes are from. Without one, ask.
            is_etag = self._version.endswith('"') and "ETag" in headers
            _check_version(self.path, self._version, headers if is_etag else self.fs.info(self.path))
        return content

    def _from_object_store(self, start: int, end: int) -> bytes:
        if not self._version:
            return self.fs.cat_file(self.path, start=start, end=end)
        # s3fs and gcsfs tie an open file's reads to the version in its `details`.
        with self.fs.open(self.path, cache_type="none") as file:
            _check_version(self.path, self._version, getattr(file, "details", None) or self.fs.info(self.path))
            file.seek(start)
            return file.read(end - start)


def _check_version(url: str, version: str, info: Mapping[str, Any]) -> None:
    if version not in (str(info.get(key)) for key in _VERSION_KEYS):
        raise InputChanged.of(redact_url(url))


def _get_range(fs: Any, url: str, start: int, end: int) -> tuple[Mapping[str, str], bytes] | None:
    """The response's headers and body, or None if the server ignores ranges. fsspec would not return the headers."""

    async def get() -> tuple[Mapping[str, str], bytes] | None:
        session = await fs.set_session()
        headers = {**fs.kwargs["headers"], "Range": f"bytes={start}-{end - 1}"}
        async with session.get(fs.encode_url(url), headers=headers) as response:
            if response.status == 416:  # The file has shrunk.
                raise InputChanged.of(redact_url(url))
            response.raise_for_status()
            return (response.headers, await response.read()) if response.status == 206 else None

    return sync(fs.loop, get)


def _serves_ranges(fs: Any, url: str, size: int) -> bool:
    if not is_web(url):
        return True
    return size > 0 and with_retries(url, lambda: _get_range(fs, url, 0, 1)) is not None


def open_remote(url: str, size: int, version: str | None) -> BinaryIO:
    """Open a remote file for seekable binary reading. Reading another version than this one raises InputChanged."""
    fs = file_system(url)
    by_content = version is not None and version.startswith(CONTENT_VERSION)
    if not by_content and _serves_ranges(fs, url, size):
        return io.BufferedReader(_RemoteFile(fs, url, size, version), _BUFFER_BYTES)
    # A retry would restart from byte 0, or only the whole content tells its version, so download it before reading.
    copy = tempfile.TemporaryFile()  # noqa: SIM115

    def download() -> None:
        copy.seek(0)
        copy.truncate()
        with fs.open(url, block_size=0) as stream:
            shutil.copyfileobj(stream, copy, 2**20)
        copy.seek(0)
        if version and by_content:
            _check_version(url, version, {"Digest": CONTENT_VERSION + hashlib.file_digest(copy, "sha256").hexdigest()})
        elif version:
            _check_version(url, version, fs.info(url))

    with_retries(url, download)
    copy.seek(0)
    return copy
