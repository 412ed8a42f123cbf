"""The entry point of the driver's process. `jobs/run/driver_process.py` starts it."""

import json
import os
import pickle
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from jobs.run.driver_process import RunRequest, kill_session
from pipeline.core.errors import BatonError, describe_error, explain_os_errors
from pipeline.core.secrets import RedactingStream, redact, remember


def _exit_with_supervisor(scratch: Path) -> None:
    """Block until standard input closes, which means that the supervisor has died, and then kill Ray and exit."""
    os.read(0, 1)
    kill_session(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout = sys.stderr = RedactingStream(sys.stderr)  # Ray prints the workers' output through these too.
    request, scratch = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_supervisor, args=(scratch,), daemon=True).start()
    outcome: list[Any] = [None, None]  # [error class name, message], or [None, result].
    try:
        # Only now, so that what importing Ray prints or raises is handled like the rest.
        from jobs.ray.driver import run_doctor, run_jobs

        with explain_os_errors():
            if isinstance(request, RunRequest):
                remember([job.recipe.document for job in request.jobs])
                run_jobs(request.jobs, request.address, scratch)
            else:
                outcome[1] = run_doctor(request, scratch)
    except BatonError as error:
        outcome = list(describe_error(error))
    except Exception as error:
        traceback.print_exc()
        summary = redact(str(error)).strip().rpartition("\n")[2]
        outcome = [BatonError.__name__, f"{type(error).__name__}: {summary:.500}"]
    print(json.dumps(outcome), file=channel, flush=True)
    # Everything is committed by now. The supervisor ends Ray faster than Ray's own shutdown would.
    threading.Event().wait()


if __name__ == "__main__":
    main()
