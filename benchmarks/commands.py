"""Running Baton's command, and watching its memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

BATON = (sys.executable, "-m", "baton")
GPT2 = "openai-community/gpt2"
SMALL = {"layers": 4, "width": 192, "heads": 3, "context": 128}
LARGE = {"layers": 8, "width": 512, "heads": 8, "context": 512}
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # It gets one GPU, if there is any.
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
}


def run(command: Sequence[Any], watch_memory: bool = False, **environment: str) -> tuple[str, dict[str, float]]:
    """Run a command, and return its output and its cost. `host_bytes` is the peak total PSS of its process tree."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        peak = 0
        largest = 0
        process = psutil.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=os.environ | _ENVIRONMENT | environment
        )
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                usages = [member.memory_full_info() for member in tree]
                peak = max(peak, sum(usage.pss for usage in usages))
                largest = max(largest, *(usage.rss for usage in usages))
            time.sleep(0.02)
        status = process.wait()
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if status:
            raise subprocess.SubprocessError(f"{command[:4]} failed:\n{errors.read()[-3000:]}")
        return output.read(), {"wall_seconds": seconds, "host_bytes": peak, "largest_process_bytes": largest}


def baton_json(*arguments: Any) -> dict[str, Any]:
    """Run one of Baton's commands, and return what it prints with `--json`."""
    return json.loads(run([*BATON, *arguments, "--json"])[0])


def baton(recipe: dict[str, Any], store: Path, watch_memory: bool = False) -> dict[str, Any]:
    """Run a recipe, and return each stage's status merged with its metrics and the command's cost."""
    store.mkdir(parents=True, exist_ok=True)
    path = store / "recipe.yaml"
    path.write_text(json.dumps({"name": "bench", **recipe}))
    output, cost = run([*BATON, "run", path, "--store", store, "--json"], watch_memory)
    return {name: stage | stage["metrics"] | cost for name, stage in json.loads(output)["stages"].items()}
