"""The HTTP server behind `baton serve` and `baton label`: its socket, authentication, size limits and API errors."""

import ipaddress
import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.serve.connections import Connection
from pipeline.core.errors import UsageError

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

_SHUTDOWN_SECONDS = 5
_MAX_CONNECTIONS = 1000
_UNREAD_RESPONSE_SECONDS = 60
# The larger bodies of all requests in progress share a budget. Small ones are exempt, so they are always served.
SMALL_BODY_BYTES = 2**14
_BODY_BUDGET_BYTES = 2**25


class APIError(Exception):
    """An HTTP error in OpenAI's format."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="replace").decode()  # It may quote invalid Unicode from a request.
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": message, "type": error_type, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def _is_loopback_url(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


@dataclass(frozen=True)
class Server:
    """A listening socket, and the access checks that apply to any app served on it."""

    listener: socket.socket
    key: str | None
    max_bytes: int
    public: Collection[str] = ()  # Paths that need no key.
    _large_bodies: dict[Receive, int] = field(default_factory=dict, init=False)  # Bytes held, by request in progress.

    @classmethod
    @contextmanager
    def open(
        cls, host: str, port: int, key: str | None, max_bytes: int, public: Collection[str] = ()
    ) -> Iterator[Self]:
        """Bind the port straight away, so that a port conflict is reported before a model is loaded."""
        if not key and not _is_loopback(host):
            raise UsageError(f"{host} is not loopback, so it needs an API key. Set BATON_API_KEY, or pass `--api-key`.")
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
        with listener:
            # Otherwise Nagle's algorithm delays each streamed chunk until the one before it is acknowledged.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading.
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_RESPONSE_SECONDS)
            yield cls(listener, key or None, max_bytes, public)

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def serve(self, app: ASGIApp) -> None:
        uvicorn.Server(self.config(app)).run([self.listener])

    def config(self, app: ASGIApp) -> uvicorn.Config:
        return uvicorn.Config(
            self.with_guards(app),
            http=Connection,
            log_level="warning",
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )

    def with_guards(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app` in middleware that checks the API key, or else the origin, and limits the bodies' sizes."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            try:
                await self._check_and_run(app, scope, receive, send)
            finally:
                self._large_bodies.pop(receive, None)

        return guarded

    async def _check_and_run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in self.public:
                self._authorise(Headers(scope=scope))
            unread = [await self._read_body(receive)]
        except APIError as error:
            return await error.response()(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await app(scope, replay, send)

    def _authorise(self, headers: Headers) -> None:
        if self.key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(token.encode("latin-1"), self.key.encode()):
                raise APIError(401, "The API key is wrong, or missing.", "invalid_api_key")
            return
        # Any web page can make a browser call loopback: cross-origin, or under its own host name by DNS rebinding.
        host = headers.get("host", "localhost")
        origin = headers.get("origin", "//localhost")
        if not (_is_loopback_url(f"//{host}") and _is_loopback_url(origin)):
            raise APIError(403, "Without an API key, this server accepts only a loopback Host and Origin.")

    async def _read_body(self, receive: Receive) -> Message:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self.max_bytes:
                raise APIError(413, f"The request is larger than {self.max_bytes:,} bytes.", "request_too_large")
            if len(body) > SMALL_BODY_BYTES:
                self._large_bodies[receive] = len(body)
                if sum(self._large_bodies.values()) > max(_BODY_BUDGET_BYTES, 4 * self.max_bytes):
                    raise APIError(429, "Too many large requests at once. Try again shortly.", "rate_limit_exceeded")
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message
