import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_without_a_gpu_the_speed_benchmark_runs_both_sides_of_each_row_on_tiny_shapes():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.speed"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")][1:]
    assert [row[1] for row in rows] == ["`Trainer`", "`SFTTrainer`", "`RewardTrainer`", "`DPOTrainer`"]
    assert all(peer_rate and rate for _, _, peer_rate, rate, *_ in rows)
