"""One piece of work at a time, behind the training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class Background:
    """Not an executor, whose thread would keep a failed worker from exiting while it waits for a dead peer."""

    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self.wait()
        pending = self._pending = Future()

        def run() -> None:
            try:
                work()
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def check(self) -> None:
        """Raise the work's error, if it has failed by now."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self, seconds: float | None = None) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result(seconds)
