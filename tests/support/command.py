"""The real `baton` command."""

import json
import subprocess
import sys
import time
from pathlib import Path

from typer.testing import CliRunner

from baton.cli import app

BATON = str(Path(sys.executable).with_name("baton"))


def baton(*arguments, store=None, status=0, **options):
    command = [BATON, *map(str, arguments), *(["--store", str(store.root)] if store else [])]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def baton_json(*arguments, **options):
    return json.loads(baton(*arguments, "--json", **options).stdout)


def start(*arguments, store=None, program=(BATON,), **options):
    command = [*program, *map(str, arguments), *(["--store", str(store.root)] if store else []), "--json"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes, **options)


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def here(*arguments, store=None, stdin=None):
    """The same command in this process, which spares it seconds of imports. A refusal is raised."""
    command = [*map(str, arguments), *(["--store", str(store.root)] if store else [])]
    done = CliRunner().invoke(app, command, input=stdin, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def here_json(*arguments, **options):
    return json.loads(here(*arguments, "--json", **options).stdout)
