"""Fetching the examples of lm-evaluation-harness's tasks, for decontamination.

They are committed as a part, so every shard is compared with the same ones, on any node and after any restart.
"""

from collections.abc import Sequence
from pathlib import Path

from pipeline.config.evaluation import task_name
from pipeline.core.errors import UsageError
from pipeline.data.preferences import stored_jsonl, to_jsonl
from pipeline.io.files import DataFile
from pipeline.store.manifest import Manifest
from pipeline.store.work import part_slot
from pipeline.training.context import StageRun, TaskPool

_PART = "benchmarks"


def check_benchmarks(tasks: Sequence[str]) -> None:
    """Raise unless the harness has each of them. With `--until`, no evaluation may be left to check that."""
    from pipeline.evaluation.harness_tasks import task_index  # lm-evaluation-harness is an extra.

    task_index(tasks)
    by_name: dict[str, str] = {}
    for task in tasks:
        first = by_name.setdefault(task_name(task), task)
        if Path(first).resolve() != Path(task).resolve():
            raise UsageError(f"{first} and {task} are both the task `{task_name(task)}`. Rename one")


def benchmark_files(run: StageRun, pool: TaskPool) -> dict[str, list[DataFile]]:
    """Return a file of examples for each of the benchmarks that the stage is decontaminated against."""
    tasks = run.stage.test_benchmarks
    if not tasks:
        return {}
    part = run.work.intact_part(_PART)
    if not part:
        [(_, manifest)] = pool.map(_stage_examples, [(run,)], 1)
        part = run.work.commit(part_slot(_PART), manifest)
    return {f"benchmarks.{name}": [stored_jsonl(part, f"{name}.jsonl")] for name in map(task_name, tasks)}


def _stage_examples(run: StageRun) -> Manifest:
    from pipeline.evaluation.harness_tasks import graded_examples  # lm-evaluation-harness is an extra.

    with run.work.staging() as staging:
        for name, examples in graded_examples(run.stage.test_benchmarks):
            (staging.folder / f"{name}.jsonl").write_bytes(to_jsonl(examples))
        files = staging.seal()
    return Manifest(origin=run.origin, product="tokens", prefix=staging.prefix, files=files)
