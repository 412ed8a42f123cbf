"""Seconds from `baton run` to its first training step, in an empty store: `python -m benchmarks.startup RECIPE`.

With `--beside`, another checkout of Baton runs in turn with this one, in the same environment.
"""

import argparse
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory


def seconds_to_first_step(recipe: Path, checkout: Path) -> float:
    entry_point = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]["baton"]
    program = f"import pkgutil; pkgutil.resolve_name({entry_point!r})()"
    with TemporaryDirectory() as store:
        command = [sys.executable, "-c", program, "run", str(recipe), "--store", store, "--until", "pretrain"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        began = time.perf_counter()
        with subprocess.Popen(command, cwd=store, env=environment, stdout=subprocess.DEVNULL) as process:
            while not any(log.stat().st_size for log in Path(store).glob("runs/*/*/stages/pretrain.jsonl")):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.05)
            return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("recipe", type=Path, help="with a short stage called pretrain")
    parser.add_argument("--beside", type=Path, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = [path.resolve() for path in (Path(__file__).parents[1], *arguments.beside)]
    rounds = [
        [seconds_to_first_step(arguments.recipe.resolve(), checkout) for checkout in checkouts]
        for _ in range(arguments.rounds)
    ]
    for checkout, seconds in zip(checkouts, zip(*rounds, strict=True), strict=True):
        print(f"{checkout}: {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")


main()
