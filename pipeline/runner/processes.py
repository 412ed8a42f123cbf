"""Ending all that a run started. The driver leads a session of its own, and Ray's processes are born into it."""

import os
import time
from contextlib import suppress

import psutil

_PATIENCE_SECONDS = 10


def _members(session: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and os.getsid(process.pid) == session:
                found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def end_session(session: int) -> None:
    """Kill the session's processes, but for the caller. Some may be starting others meanwhile."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (members := _members(session)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
