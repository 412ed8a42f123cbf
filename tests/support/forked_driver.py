"""A driver on a thread, whose workers are forked. With it, a command in the tests' process trains without Ray."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from jobs.run.scheduling import run_unfinished
from tests.support.ranks import ForkedLauncher


class ForkedDriver:
    """Has the interface of `DriverProcess`."""

    def __init__(self, future):
        self._future = future

    @classmethod
    @contextmanager
    def start(cls, request, logs):
        with ThreadPoolExecutor(1) as thread:
            yield cls(thread.submit(run_unfinished, request.jobs, ForkedLauncher()))

    def running(self, wait_seconds):
        return not wait([self._future], wait_seconds).done

    def result(self):
        return self._future.result()
