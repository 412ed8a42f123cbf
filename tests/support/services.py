"""A launch in which a service's worker is lost in several ways, for any launcher."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jobs.run.launcher import Role, Service
from pipeline.training.rollout_workers import WorkerLost

AT_ONCE = 12

_started = threading.Event()


def has_started():
    return _started.is_set()


class HasStarted:
    """It is unpickled as whether that process's server had started by then."""

    def __reduce__(self):
        return has_started, ()


class Server:
    def __init__(self):
        self.failing = threading.Event()
        self._meeting = threading.Barrier(AT_ONCE)

    def describe(self):
        return {"pid": os.getpid(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}

    def echo(self, value):
        return value

    def meet(self):
        return self._meeting.wait(60)

    def divide(self, number):
        return 1 / number

    def lose(self, how):
        if how == "raises":
            self.failing.set()
        else:
            os.kill(os.getpid(), signal.Signals[how])
        threading.Event().wait()


def serve(index, publish):
    time.sleep(0.5)  # The first call comes meanwhile.
    server = Server()
    _started.set()
    publish(server)
    server.failing.wait()
    raise ValueError("a fault")


def call_through_losses(ways, rank):
    workers = rank.services["servers"]
    handle = workers.connect(0)
    had_started = [handle.call("echo", HasStarted())]
    with ThreadPoolExecutor(AT_ONCE) as threads:
        met = sorted(threads.map(lambda _: handle.call("meet"), range(AT_ONCE)))
    try:
        raised = handle.call("divide", 0)
    except ZeroDivisionError as error:
        raised = str(error)
    seen = [handle.call("describe")]
    for how in ways:
        try:
            handle.call("lose", how)
        except WorkerLost:
            handle = workers.connect(0, lost=handle)
        had_started.append(handle.call("echo", HasStarted()))
        seen.append(handle.call("describe"))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"met": met, "raised": raised, "seen": seen, "had_started": had_started, "gpus": gpus}


def launch_with_losses(launch, placement, ways):
    """What the one caller saw, and as `losses` what the driver was told."""
    losses = []
    roles = {
        "callers": Role(placement, partial(call_through_losses, ways)),
        "servers": Service(placement.rollout, serve, lambda index, cause: losses.append(type(cause).__name__)),
    }
    return launch(roles)["callers"][0] | {"losses": losses}
