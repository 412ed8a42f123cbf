"""Closes connections whose clients are silent or stalled, so that they cannot crowd out the others."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

REQUEST_SECONDS = 10
_MIN_BYTES_PER_SECOND = 1000


class Connection(H11Protocol):
    """An HTTP connection with a deadline for its request to arrive.

    uvicorn's only timeout runs between a response and the next byte, so it never closes a connection that has sent
    nothing, or half a request.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.time() + REQUEST_SECONDS
        self._check_deadline()
        if self.limit_concurrency and len(self.connections) >= self.limit_concurrency:
            self._evict_one()

    def data_received(self, data: bytes) -> None:
        # Each byte extends the deadline, so only an upload below the minimum rate times out.
        self._deadline = min(self._deadline + len(data) / _MIN_BYTES_PER_SECOND, self.loop.time() + REQUEST_SECONDS)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._deadline = self.loop.time() + REQUEST_SECONDS
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _awaits_request(self) -> bool:
        return not self.cycle or self.cycle.response_complete or self.cycle.more_body

    def _check_deadline(self) -> None:
        if self._awaits_request and self.loop.time() >= self._deadline:
            self.transport.close()
        else:
            self._timer = self.loop.call_later(REQUEST_SECONDS / 10, self._check_deadline)

    def _evict_one(self) -> None:
        """Make room by closing the connection that has waited longest for a request. With none, uvicorn answers 503."""
        others = (other for other in self.connections if isinstance(other, Connection) and other is not self)
        waiting = [other for other in others if other._awaits_request]
        if waiting:
            oldest = min(waiting, key=lambda other: other._deadline)
            oldest.transport.abort()
            self.connections.discard(oldest)  # asyncio reports the loss later, after it may have accepted many more.
