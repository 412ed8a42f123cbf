"""Inject faults into runs, and check that each ends with a quiet run's weights and leaks no process.

    python benchmarks/soak.py [RECIPE [OVERRIDE...]] [--faults 100] [--seed 0]

Runs alternate between a store on disk and one on a local S3 server, until there have been enough faults. Each fault
comes at a random point of the pipeline's progress, so faults land inside steps, checkpoints and commits alike.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import boto3
import psutil

from pipeline.store import Store
from pipeline.store.manifest import HISTORY

# A shortened demo, which checkpoints so often that many faults land inside a checkpoint.
DEFAULT = [
    "demo",
    "evaluate=null",
    *(f"stages.{stage}.checkpoint_every=3" for stage in ("pretrain", "sft", "reward", "ppo")),
    *(f"stages.{stage}.epochs=null" for stage in ("sft", "reward")),
    *(f"stages.{stage}.steps={steps}" for stage, steps in {"pretrain": 60, "sft": 90, "reward": 90, "ppo": 24}.items()),
]
VICTIMS = ("a worker", "the driver", "the command", "everything")
WORKER_TITLE = "ray::_Actor"  # Ray titles an actor's process after its class.
FAULTS_PER_RUN = 50
MAX_PAUSE_SECONDS = 8
MAX_OUTAGE_SECONDS = 15


class Soak:
    """One recipe in one store, run again whenever a fault ends the command."""

    def __init__(self, recipe: list[str], store: Store, rng: random.Random) -> None:
        baton = Path(sys.executable).with_name("baton")
        self.command = [baton, "run", *recipe, "resources.max_restarts=100", "--store", str(store.root), "--json"]
        self.store = store
        self.rng = rng
        self.seen: set[psutil.Process] = set()
        self.start()

    def start(self) -> None:
        self.process = psutil.Popen(self.command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def progress(self) -> float:
        """The number of finished stages, plus the finished fraction of the current one."""
        runs = self.store.runs()
        if not runs or runs[0].header().pid != self.process.pid:
            return 0
        stages = runs[0].status().stages.values()
        return sum(1 if stage.finished else (stage.step or 0) / (stage.steps or sys.maxsize) for stage in stages)

    def descendants(self, pattern: str = "") -> list[psutil.Process]:
        """The command's descendants whose command line contains `pattern`."""
        matching = []
        with suppress(psutil.Error):
            children = self.process.children(recursive=True)
            self.seen.update(children)
            for child in children:
                with suppress(psutil.Error):
                    if pattern in " ".join(child.cmdline()):
                        matching.append(child)
        return matching

    def processes_of(self, victim: str) -> list[psutil.Process]:
        descendants = self.descendants({"a worker": WORKER_TITLE, "the driver": "-m jobs"}.get(victim, ""))
        if victim == "everything":
            return [self.process, *descendants]
        if victim == "the command":
            return [self.process]
        return self.rng.sample(descendants, min(1, len(descendants)))

    def kill(self, victim: str, targets: list[psutil.Process]) -> None:
        workers = set(self.descendants(WORKER_TITLE))
        _send(targets, signal.SIGKILL)
        if victim == "a worker":
            while self.running and not set(self.descendants(WORKER_TITLE)) - workers:
                time.sleep(0.2)
        else:
            self.process.communicate()
            self.start()

    def pause(self, targets: list[psutil.Process], max_seconds: float) -> None:
        _send(targets, signal.SIGSTOP)
        time.sleep(self.rng.uniform(1, max_seconds))
        _send(targets, signal.SIGCONT)

    def fill_disk(self, worker: psutil.Process) -> None:
        """From now on the worker's large writes fail, by a limit on file size. The run must end, and say why."""
        worker.rlimit(psutil.RLIMIT_FSIZE, (2**19, 2**19))
        report = json.loads(self.process.communicate()[0])
        if self.process.returncode:
            if "The disk is full" not in report["error"]:
                sys.exit(f"A full disk was reported as: {report['error']}")
            self.start()

    def inject(self, s3: psutil.Process | None) -> str | None:
        """Inject a random fault, and return its name, or None if its victim is not there just now."""
        kind = self.rng.choices(["kill", "pause", "full disk", "outage"], [3, 4, 1, 4 if s3 else 0])[0]
        victim = "a worker" if kind == "full disk" else self.rng.choice(VICTIMS)
        targets = self.processes_of(victim)
        if not targets:
            return None
        if kind == "kill":
            self.kill(victim, targets)
        elif kind == "pause":
            self.pause(targets, MAX_PAUSE_SECONDS)
        elif kind == "full disk":
            self.fill_disk(targets[0])
        elif s3:
            self.pause([s3], MAX_OUTAGE_SECONDS)
        return f"{kind} {victim}" if kind in ("kill", "pause") else kind

    def finish(self) -> dict[str, object]:
        """Wait for the run. Return every artifact's digest, and its metrics step by step without the timings."""
        self.descendants()
        report = json.loads(self.process.communicate()[0])
        if self.process.returncode:
            sys.exit(f"The run failed: {report['error']}")
        _, alive = psutil.wait_procs(list(self.seen), timeout=5)
        leaked = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
        if leaked:
            sys.exit(f"Processes were left running: {leaked}")
        results: dict[str, object] = {}
        for reference, artifact in self.store.artifacts():
            lines = artifact.path(HISTORY).read_text().splitlines() if HISTORY in artifact.manifest.files else []
            steps = [_without_timings(json.loads(line)) for line in lines]
            results[str(reference)] = (artifact.manifest.digest, steps)
        return results


def _without_timings(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if not name.endswith(("_per_second", "_seconds"))}


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


@contextmanager
def local_s3(cache: Path) -> Iterator[psutil.Process]:
    """Run an S3 server with a bucket called `soak`, and point this process and its children at it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    keys = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "soak")
    os.environ.update(keys, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_EC2_METADATA_DISABLED="true")
    os.environ["BATON_CACHE"] = str(cache)
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None and not server.net_connections():
            time.sleep(0.1)
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="soak")
        yield server
    finally:
        server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="*", default=DEFAULT)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    faults = Counter[str]()

    with tempfile.TemporaryDirectory() as folder, local_s3(Path(folder, "cache")) as s3:
        expected = Soak(arguments.recipe, Store(Path(folder, "quiet")), rng).finish()
        for number in count():
            left = arguments.faults - faults.total()
            if not left:
                break
            remote = number % 2 == 0
            soak = Soak(arguments.recipe, Store.at(f"{'s3://soak' if remote else folder}/{number}"), rng)
            for moment in sorted(rng.uniform(0.2, len(expected) - 0.3) for _ in range(min(left, FAULTS_PER_RUN))):
                while soak.running and soak.progress() < moment:
                    time.sleep(0.5 if remote else 0.05)
                time.sleep(rng.uniform(0, 0.3))
                fault = None
                while soak.running and not fault:
                    fault = soak.inject(s3 if remote else None)
                if not soak.running:
                    break
                faults[fault] += 1
                print(f"{faults.total()}: {fault}, after {moment:.2f} of {len(expected)} stages", flush=True)
            if soak.finish() != expected:
                sys.exit(f"The weights or the metrics in {soak.store.root} differ from the quiet run's.")
    print(f"{faults.total()} faults in {number} runs: {dict(sorted(faults.items()))}.")
    print("Every run's weights and metrics equal the quiet run's, and no process was left.")


if __name__ == "__main__":
    main()
