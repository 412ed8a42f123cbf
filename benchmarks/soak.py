"""Kill a run at random moments, and check that it ends with an uninterrupted run's weights and leaks no process.

    python benchmarks/soak.py [RECIPE [OVERRIDE...]] [--kills 20] [--seed 0]

A moment is a random point of the whole pipeline's progress, plus a random fraction of a second, so kills land inside
steps, checkpoints and commits alike. Each kills a worker, Ray's driver, the command itself, or all of them at once.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.store import Store
from pipeline.store.manifest import HISTORY
from pipeline.store.runs import RunStatus

# A shortened demo, which checkpoints so often that many kills land inside a checkpoint.
DEFAULT = [
    "demo",
    "evaluate=null",
    *(f"stages.{stage}.checkpoint_every=3" for stage in ("pretrain", "sft", "reward", "ppo")),
    *(f"stages.{stage}.epochs=null" for stage in ("sft", "reward")),
    *(f"stages.{stage}.steps={steps}" for stage, steps in {"pretrain": 60, "sft": 90, "reward": 90, "ppo": 24}.items()),
]
# What to look for in a child's command line. None means the command alone, and "" the command with all its children.
VICTIMS = {"a worker": "RayTrainWorker", "the driver": "jobs.driver", "the command": None, "everything": ""}


class Attempt:
    """One `baton run` process. Every descendant that it is seen to have is added to `seen`."""

    def __init__(self, recipe: list[str], store: Store, seen: set[psutil.Process]) -> None:
        baton = Path(sys.executable).with_name("baton")
        command = [baton, "run", *recipe, "resources.max_restarts=100", "--store", store.root, "--json"]
        self.process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.store, self.seen = store, seen

    def status(self) -> RunStatus | None:
        runs = self.store.runs()
        return runs[0].status() if runs and runs[0].header().pid == self.process.pid else None

    def progress(self) -> float:
        """The number of finished stages, plus the finished fraction of the current one."""
        stages = status.stages.values() if (status := self.status()) else ()
        return sum(1 if stage.finished else (stage.step or 0) / (stage.steps or sys.maxsize) for stage in stages)

    def descendants(self, pattern: str = "") -> list[psutil.Process]:
        found = []
        with suppress(psutil.Error):
            self.seen.update(children := self.process.children(recursive=True))
            for child in children:
                with suppress(psutil.Error):
                    found += [child] if pattern in " ".join(child.cmdline()) else []
        return found

    def kill(self, victim: str, rng: random.Random) -> bool:
        pattern = VICTIMS[victim]
        if pattern is None or pattern == "":
            targets = [self.process, *(self.descendants() if pattern == "" else ())]
        elif candidates := self.descendants(pattern):
            targets = [rng.choice(candidates)]
        else:
            return False
        self.descendants()
        for target in targets:
            with suppress(psutil.Error):
                target.kill()
        return True


def results(store: Store) -> dict[str, object]:
    """Every artifact's digest, and its metrics step by step without the timings."""
    found: dict[str, object] = {}
    for reference, artifact in store.artifacts():
        lines = artifact.path(HISTORY).read_text().splitlines() if HISTORY in artifact.manifest.files else []
        steps = [{k: v for k, v in json.loads(line).items() if not k.endswith("_per_second")} for line in lines]
        found[str(reference)] = (artifact.manifest.digest, steps)
    return found


def survivors(seen: set[psutil.Process]) -> list[psutil.Process]:
    _, alive = psutil.wait_procs(list(seen), timeout=5)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="*", default=DEFAULT)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, seen, kills = random.Random(arguments.seed), set[psutil.Process](), Counter[str]()

    with tempfile.TemporaryDirectory() as folder:
        baseline, soaked = Store(Path(folder, "unbroken")), Store(Path(folder, "soaked"))
        if Attempt(arguments.recipe, baseline, seen).process.wait():
            sys.exit("The uninterrupted run failed.")
        stages = len(baseline.latest_run().header().stages)

        attempt = Attempt(arguments.recipe, soaked, seen)
        for moment in sorted(rng.uniform(0.2, stages - 0.3) for _ in range(arguments.kills)):
            while attempt.progress() < moment and attempt.process.poll() is None:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 0.3))
            if attempt.process.poll() is not None:
                break
            at = attempt.progress()
            while not attempt.kill(victim := rng.choice(list(VICTIMS)), rng):
                pass
            kills[victim] += 1
            print(f"Killed {victim} at {at:.2f} of {stages} stages.", flush=True)
            if victim == "a worker":
                old = set(attempt.descendants("RayTrainWorker"))
                while attempt.process.poll() is None and not set(attempt.descendants("RayTrainWorker")) - old:
                    time.sleep(0.2)
            else:
                attempt.process.wait()
                attempt = Attempt(arguments.recipe, soaked, seen)
        attempt.descendants()
        status = attempt.process.wait()
        equal, alive = results(soaked) == results(baseline), survivors(seen)

    print(f"{kills.total()} kills: {dict(kills)}. Last exit status: {status}.")
    print(f"Weights and metrics equal the baseline's: {equal}. Processes left of {len(seen)} seen: {len(alive)}.")
    sys.exit(0 if status == 0 and equal and not alive and kills.total() == arguments.kills else 1)


if __name__ == "__main__":
    main()
