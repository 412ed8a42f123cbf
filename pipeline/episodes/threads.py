"""Running users' code off the generating thread: plain functions on an episode's thread, async ones on a loop.

The threads are daemons. An executor's would keep the process from exiting while a tool hangs.
"""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from pipeline.store.code.tracing import abandon_calls


class EventLoop:
    """An event loop on its own thread. All of a stage's async code shares one, as a client may be bound to it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()

    def submit(self, awaitable: Awaitable[Any], future: Future[Any]) -> Future[None]:
        """Have `future` get the result or the exception. Cancelling what this returns cancels the work."""

        async def settle() -> None:
            try:
                future.set_result(await awaitable)
            except BaseException as error:  # A SystemExit would stop the loop.
                future.set_exception(error)

        with self._starting:
            self._loop = self._loop or self._start()
        return asyncio.run_coroutine_threadsafe(settle(), self._loop)

    def run(self, awaitable: Awaitable[Any]) -> Any:
        future: Future[Any] = Future()
        self.submit(awaitable, future)
        return future.result()

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def run() -> None:
            loop.run_forever()
            loop.close()

        threading.Thread(target=run, daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        return loop


class EpisodeThread:
    """Runs one episode's calls, all on one thread, since an object such as a SQLite connection is bound to its own."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._awaiting: Future[None] | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return future

    def close(self) -> None:
        """Cancel an async call that is in progress. A plain one cannot be stopped, and is left to run."""
        self._calls.put(None)
        abandon_calls(self._thread)
        if self._awaiting:
            self._awaiting.cancel()

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                result = function()
            except BaseException as error:
                future.set_exception(error)
                continue
            if inspect.isawaitable(result):
                self._awaiting = self._loop.submit(result, future)
            else:
                future.set_result(result)
