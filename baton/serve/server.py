"""Errors in the shape that OpenAI's clients read."""

import ipaddress
import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipeline.core.errors import UsageError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

_SHUTDOWN_SECONDS = 5
_MAX_CONNECTIONS = 1000


class APIError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="replace").decode()  # It may quote a request, which may not be valid text.
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


@dataclass(frozen=True)
class Server:
    listener: socket.socket
    key: str | None
    max_bytes: int
    public: Collection[str] = ()  # Paths that need no key.

    @classmethod
    @contextmanager
    def open(
        cls, host: str, port: int, key: str | None, max_bytes: int, public: Collection[str] = ()
    ) -> Iterator[Self]:
        """Takes the port at once, so that a clash is known before a model is loaded."""
        if not key and not _is_loopback(host):
            raise UsageError(f"Others may reach {host}, so it needs an API key. Set BATON_API_KEY, or `--api-key`.")
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UsageError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
        with listener:
            # Or else each small piece of a stream would wait for the last one's acknowledgement.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield cls(listener, key or None, max_bytes, public)

    @property
    def url(self) -> str:
        host, port = self.listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def serve(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            self.guarding(app),
            log_level="warning",
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        uvicorn.Server(config).run([self.listener])

    def guarding(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            try:
                if scope["path"] not in self.public:
                    self._admit(Headers(scope=scope))
                unread = [await self._whole_body(receive)]
            except APIError as refusal:
                return await refusal.response()(scope, receive, send)

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            return await app(scope, replay, send)

        return guarded

    def _admit(self, headers: Headers) -> None:
        if self.key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self.key.encode()):
                raise APIError(401, "The API key is wrong, or missing.", "invalid_api_key")
            return
        # A web page can make a browser call loopback, under the page's own host name too.
        for address in (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")):
            with suppress(ValueError):
                if _is_loopback(urlsplit(address).hostname):
                    continue
            raise APIError(403, "With no API key, this server answers only to this machine's own names and pages.")

    async def _whole_body(self, receive: Receive) -> Message:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self.max_bytes:
                raise APIError(413, f"The request is larger than {self.max_bytes:,} bytes.", "request_too_large")
            if not message.get("more_body"):
                return {"type": "http.request", "body": bytes(body)}
        return message
