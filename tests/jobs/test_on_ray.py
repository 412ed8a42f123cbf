"""The real command, on an embedded Ray."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest

from pipeline.store import Store
from pipeline.store.runs import HEARTBEAT_TIMEOUT_SECONDS, Heartbeat
from tests.support.command import BATON, baton, baton_json, here, here_json, start, wait_until
from tests.support.small import TRAINING, checksums, distance, tensors

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]  # One Ray at a time.

TWO_WORKERS = ("resources.engine=deepspeed", "resources.workers=2", "resources.zero=2")
ONE_WORKER = ("resources.engine=torch",)
# The command, giving a step one second to end after a signal.
IMPATIENT_BATON = "import baton.cli, jobs.run.supervisor; jobs.run.supervisor._STOP_SECONDS = 1; baton.cli.main()"


def descendants(process):
    with suppress(psutil.Error):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def alive(processes):
    def lives(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return json.loads(out), err


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def launch(pause, store):
    started = []

    def launched(*overrides, **options):
        started.append(start("run", pause.recipe, *overrides, store=store, **options))
        return started[-1]

    yield launched
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def paused_workers(pause, store):
    """Waits until the command's workers have paused, and have committed the checkpoint of this step."""

    def wait(process, workers, checkpoint):
        pids = pause.wait(workers, process)
        [run] = [run for run in store.runs() if run.header().pid == process.pid]
        wait_until(lambda: run.stage("paused").checkpoint_step == checkpoint, process)
        return list(map(psutil.Process, pids))

    return wait


@dataclass
class WatchedRun:
    status: dict
    progress: str
    store: Store
    survivors: list
    listening: set
    syscalls: str | None


@pytest.fixture(scope="module")
def five_stages(data, tmp_path_factory):
    """A whole run on two workers, with no compiler, in a folder whose modules have the names of Baton's."""
    folder = tmp_path_factory.mktemp("five-stages")
    for module in ("pipeline.py", "stages.py", "jobs.py", "configs/__init__.py", "torch.py"):
        (folder / module).parent.mkdir(exist_ok=True)
        (folder / module).write_text("raise SystemExit('the working folder is on the import path')")
    (home := folder / "home").mkdir()
    # None of what would keep Ray on loopback by other means.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_", "HF_"))}
    environment |= {"HOME": str(home), "CC": "/bin/false", "CXX": "/bin/false"}
    command = [BATON, "run", data / "small.yaml", *TWO_WORKERS, "evaluate.text=valid-text.jsonl", "--json"]
    if strace := shutil.which("strace"):
        command = [strace, "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-o", "calls", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)
    seen, listening = set(), set()

    def watched():
        seen.update(descendants(process))
        for each in alive(seen):
            with suppress(psutil.Error):
                listening.update(c.laddr.ip for c in each.net_connections() if c.status == psutil.CONN_LISTEN)
        time.sleep(2)
        return process.poll() is not None

    wait_until(watched, seconds=600)
    syscalls = (folder / "calls").read_text() if strace else None
    return WatchedRun(*finish(process), Store(folder / "baton-store"), alive(seen), listening, syscalls)


def test_all_five_stages_run_and_give_the_weights_of_one_worker(five_stages, trained):
    assert [stage["state"] for stage in five_stages.status["stages"].values()] == ["done"] * 5
    assert "text.bits_per_byte" in five_stages.status["stages"]["ppo"]["metrics"]
    assert all(line.startswith((*TRAINING, "tokenize")) for line in five_stages.progress.splitlines())
    assert checksums(five_stages.store, "tokenize") == checksums(trained, "tokenize")
    for name in TRAINING:
        assert distance(tensors(five_stages.store, name), tensors(trained, name)) < 1e-5


def test_a_run_listens_on_loopback_alone_and_leaves_no_process(five_stages):
    assert five_stages.listening
    assert all(map(is_loopback, five_stages.listening))
    assert not five_stages.survivors


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace, to see which addresses are called")
def test_a_run_calls_no_address_but_loopback(five_stages):
    called = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', five_stages.syscalls))
    assert called
    assert all(map(is_loopback, called))


def test_signals_and_kills_lose_nothing_and_leave_no_process(launch, pause, paused_workers, store):
    for number, status, resumed_from, checkpoint in [(signal.SIGINT, 130, None, 2), (signal.SIGTERM, 143, 4, 6)]:
        paused_workers(process := launch(*ONE_WORKER), 1, checkpoint)
        tree = descendants(process)
        os.killpg(process.pid, number)  # As a terminal or a scheduler does.
        wait_until(store.latest_run().stop_requested, process)
        pause.release()
        report, _ = finish(process, status)
        stage = report["stages"]["paused"]
        assert (report["state"], stage["state"], stage["resumed_from"]) == ("stopped", "stopped", resumed_from)
        assert stage["step"] == stage["checkpoint_step"] == checkpoint + 2
        wait_until(lambda: not alive(tree), seconds=20)  # noqa: B023

    paused_workers(process := launch(*ONE_WORKER), 1, 10)
    tree = descendants(process)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    wait_until(lambda: not alive(tree), seconds=20)
    assert baton_json("status", store=store)["state"] == "failed"
    assert baton_json("resume", "small", store=store)["stages"]["paused"]["resumed_from"] == 10
    pause.assert_same_as_unbroken(store, 1, ONE_WORKER)


@pytest.mark.exhaustive
def test_a_dead_worker_is_replaced_while_a_second_run_waits(launch, pause, paused_workers, store):
    first = launch(*TWO_WORKERS, "resources.max_restarts=1")
    old = paused_workers(first, 2, 2)
    old[0].kill()
    second = launch(*ONE_WORKER)
    wait_until(lambda: not alive(old), first)
    pause.release()
    paused_workers(first, 2, 4)
    wait_until(lambda: store.runs()[0].stage("paused").notices, second)
    pause.disable()

    report, progress = finish(first)
    assert progress.count("restart 1 of 1") == 1
    assert report["stages"]["paused"]["state"] == "done"
    report, progress = finish(second)
    assert f"process {first.pid}" in progress
    assert (report["stages"]["paused"]["state"], report["stages"]["paused"]["artifact"]) == (
        "cached",
        "small/paused:v1",
    )
    pause.assert_same_as_unbroken(store, 2, TWO_WORKERS)


def test_a_suspended_commands_run_is_alive_and_sigterm_ends_a_stuck_one(launch, paused_workers, store):
    process = launch(*ONE_WORKER, program=(sys.executable, "-P", "-c", IMPATIENT_BATON))
    paused_workers(process, 1, 2)
    wait_until(lambda: here_json("status", store=store)["stages"]["paused"]["phase"] == "training", process)
    process.send_signal(signal.SIGSTOP)
    Heartbeat(time=time.time() - 2 * HEARTBEAT_TIMEOUT_SECONDS).replace(store.latest_run().root / "pulse.json")
    with store.work(store.latest_run().stage("paused").fingerprint).staging() as being_written:
        status = here_json("status", store=store)
        assert (status["state"], status["stages"]["paused"]["phase"]) == ("running", "training")
        here("gc", "--yes", store=store)
        assert being_written.folder.exists()
    process.send_signal(signal.SIGCONT)

    tree = descendants(process)
    process.terminate()
    assert "Stopped without saving" in finish(process, 143)[0]["error"]
    assert not alive(tree)


@pytest.mark.exhaustive
def test_a_workers_error_reaches_the_user(data, fresh):
    done = baton("run", data / "small.yaml", "stages.pretrain.lr=1e30", store=fresh(), status=1)
    assert re.search(r"At step \d, .* is not finite", done.stderr)
    assert "restart" not in done.stderr


def test_more_workers_than_the_machine_can_have_are_refused(data, fresh):
    done = baton("run", data / "small.yaml", *TWO_WORKERS, "resources.workers=5000", store=fresh(), status=2)
    assert "5000 workers" in done.stderr
