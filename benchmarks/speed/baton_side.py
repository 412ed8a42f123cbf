"""Baton's side: the first steps of a long run with the default settings, as one worker takes them."""

import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, redirect_stdout
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.speed.workloads import DEVICE, ON_GPU, STEPS, Workload
from jobs.plan.plan import make_plan
from jobs.run.job import start_job
from jobs.run.scheduling import run_task_stage
from jobs.run.worker import set_determinism
from pipeline.config.parser import parse_recipe
from pipeline.core import fallbacks
from pipeline.core.distributed import ProcessGroup
from pipeline.core.timing import StepTimer
from pipeline.store import Store
from pipeline.training.task import Task
from pipeline.training.throughput import gpu_metrics
from stages import KINDS, kind_of

_RUN_STEPS = 10_000  # Long enough to be compiled.
_KERNELS_SHOWN = 12


class _OneProcess:
    size = 1

    def map(self, function: Any, jobs: Any, at_once: int | None) -> Iterator[tuple[int, Any]]:
        return enumerate(function(*job) for job in jobs)


def measure(workload: Workload, folder: Path, overrides: list[str]) -> dict[str, Any]:
    """Take a few steps, which compiles what they need. Then time them again, and profile one."""
    pg = _process_group()
    with fallbacks.reported_to(print):
        task = _task(workload, folder, overrides, pg)
        with closing(task.learners[0].engine):
            began = time.perf_counter()
            _steps(task, range(1, STEPS + 2))
            _steps(task, [1])  # It reads the next batch ahead, as every step of a run does.
            warmed_up = time.perf_counter()
            steps = _steps(task, range(2, STEPS + 2))
            seconds = time.perf_counter() - warmed_up
            with torch.profiler.profile() as profile:
                _steps(task, [STEPS + 1])
        rate = sum(step["tokens"] for step in steps) / seconds
        means = {
            key: sum(step[key] for step in steps) / STEPS for key in steps[0] if key.endswith(("_share", "_seconds"))
        }
        return {
            "tokens_per_second": rate,
            "step_seconds": seconds / STEPS,
            "warmup_seconds": warmed_up - began,
            "setup": task.learners[0].engine.setup.model_dump(exclude_none=True),
            "kernels": _busiest_kernels(profile),
            **means,
            **gpu_metrics(pg, task.flops_per_token * rate),
            "fast_paths": fallbacks.in_use(),
            "fallbacks": fallbacks.faults(),
        }


def _process_group() -> ProcessGroup:
    if not dist.is_initialized():
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    return ProcessGroup(device=torch.device("cuda", 0) if ON_GPU else DEVICE)


def _task(workload: Workload, folder: Path, overrides: list[str], pg: ProcessGroup) -> Task:
    data = f"{workload.kind}.jsonl"
    block = {"steps": _RUN_STEPS, "batch_size": workload.batch_size}
    if workload.kind == "pretrain":
        stages = {"tokenize": {"data": data, "tokenizer": "./model"}, "pretrain": block | {"model": workload.model}}
    else:
        stages = {workload.kind: block | {"from": "./model", "data": data}}
    recipe = parse_recipe({"name": "bench", "resources": {"workers": 1}, "stages": stages}, KINDS, overrides, folder)
    store = Store(Path(mkdtemp(dir=folder)))
    job = start_job(make_plan(recipe, store), store)
    if "tokenize" in stages:
        run_task_stage(job, recipe.stages["tokenize"], _OneProcess())
    stage_run = job.start_stage(recipe.stages[workload.kind])
    set_determinism(stage_run.stage.resources.deterministic)
    with closing(stage_run.progress), redirect_stdout(io.StringIO()):  # DeepSpeed reports its memory there.
        return kind_of(stage_run.stage).load_task()(stage_run.context(pg))


def _steps(task: Task, steps: Iterable[int]) -> list[dict[str, float]]:
    history = []
    for step in steps:
        task.learners[0].lr = task.learners[0].peak_lr * task.schedule.at(step)
        with StepTimer(DEVICE) as timer:
            metrics = {key: float(value) for key, value in task.step(step).items()}
        task.learners[0].check_finite()
        history.append(metrics | timer.metrics())
    return history


def _busiest_kernels(profile: torch.profiler.profile) -> list[tuple[str, int, float]]:
    """The name, launches and milliseconds of all the kernels together, and of the busiest. On a CPU, of operators."""
    kernels = []
    for event in profile.key_averages():
        if event.device_type.name == DEVICE.type.upper() and not event.is_user_annotation:
            microseconds = event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            kernels.append((event.key, event.count, microseconds / 1000))
    kernels.sort(key=lambda kernel: -kernel[2])
    total = ("all", sum(count for _, count, _ in kernels), sum(milliseconds for _, _, milliseconds in kernels))
    return [total, *kernels[:_KERNELS_SHOWN]]
