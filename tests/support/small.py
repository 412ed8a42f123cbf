"""A recipe that trains in a second, and running it without Ray."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from configs import demo_data
from jobs.plan.plan import make_plan
from jobs.run import worker
from jobs.run.job import start_job
from jobs.run.scheduling import run_task_stage
from pipeline.config.parser import parse_recipe
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import explain_os_errors
from pipeline.store import Store
from pipeline.store.history import history_lines
from pipeline.store.manifest import HISTORY
from pipeline.store.names import ArtifactRef
from pipeline.training.learner import LossTerm
from stages import KINDS, kind_of

TRAINING = ("pretrain", "sft", "reward", "ppo")
SHARED = Path(__file__).parents[3] / "shared"
MARKUP = '<img src="gone.png" onerror="document.title=1"></td><script>document.title=2</script> &amp; {{ 7*7 }}'

SMALL = {
    "name": "small",
    "resources": {"engine": "torch", "precision": "fp32", "device": "cpu"},
    "stages": {
        "tokenize": {"data": "corpus.jsonl", "vocab_size": 400, "shard_bytes": 5000, "held_out": 0.05},
        "pretrain": {
            "model": {"layers": 2, "width": 32, "heads": 2, "context": 64},
            "steps": 6,
            "batch_size": 5,
            "warmup_steps": 2,
            "decay": 0.4,
            "checkpoint_every": 2,
        },
        "sft": {"data": "sft.jsonl", "steps": 6, "batch_size": 5, "checkpoint_every": 2},
        "reward": {"data": "rankings.jsonl", "steps": 6, "batch_size": 3, "checkpoint_every": 2},
        "ppo": {
            "data": "prompts.jsonl",
            "steps": 6,
            "batch_size": 6,
            "max_new_tokens": 6,
            "kl_target": 0.01,
            "checkpoint_every": 2,
        },
    },
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_small_data(folder):
    for name, rows in demo_data.files():
        write_rows(folder / name, rows[: 500 if name == "corpus.jsonl" else 40])
    (folder / "small.yaml").write_text(json.dumps(SMALL))


def small_recipe(folder, *overrides):
    return parse_recipe(SMALL, KINDS, overrides, folder)


def recipe_of(folder, *overrides, **stages):
    return parse_recipe(SMALL | {"stages": stages}, KINDS, overrides, folder)


def on_deepspeed(zero, precision="fp32"):
    return "resources.engine=deepspeed", f"resources.zero={zero}", f"resources.precision={precision}"


class InlinePool:
    """Runs tasks one after another, last first, as if there were `size` CPUs."""

    def __init__(self, size=1):
        self.size = size

    def map(self, function, jobs, at_once):
        for index, job in reversed(list(enumerate(jobs))):
            yield index, function(*job)


def begin_job(recipe, store, tag=None, sweep=None, **options):
    return start_job(make_plan(recipe, store, **options), store, tag=tag, sweep=sweep)


def run_stages(pg, recipe, store, **options):
    """What a worker does, with tokenizing thrown in."""
    job = pg.broadcast(lambda: begin_job(recipe, store, **options))
    state = "failed"
    try:
        for stage in job.recipe.stages.values():
            if not kind_of(stage).on_workers:
                with explain_os_errors():
                    pg.broadcast(lambda: run_task_stage(job, stage, InlinePool()))  # noqa: B023
            else:
                worker.run_stage(job, stage, pg)
        state = "succeeded"
    finally:
        if pg.is_main:
            job.run.write_heartbeat(state)
    return pg.broadcast(job.run.status)


def run_here(recipe, store, **options):
    return run_stages(ProcessGroup(), recipe, store, **options)


def copy_of(store, folder):
    return Store(shutil.copytree(store.root, folder, dirs_exist_ok=True))


def snapshot(store, name):
    return store.open(ArtifactRef.parse(name if "/" in name else f"small/{name}"))[1]


def tensors(store, name, file="model.safetensors"):
    return load_file(snapshot(store, name).folder / file)


def history(store, name, padding=False):
    """Without the timings or, unless it is asked for, the padding, which depends on the micro-batches."""
    lines = history_lines(snapshot(store, name), pytest.fail)
    left_out = ("_per_second", "_seconds", "mfu", "gpu_bytes", *(() if padding else ["padding_share", "decode_batch"]))
    return [{k: v for k, v in json.loads(line).items() if not k.endswith(left_out)} for line in lines]


def rows_of(store, name, file):
    return list(map(json.loads, snapshot(store, name).path(file).read_text().splitlines()))


def checksums(store, name):
    return {name: file.sha256 for name, file in snapshot(store, name).manifest.files.items() if name != HISTORY}


def distance(ours, theirs):
    """The root mean square of the difference of two sets of tensors."""
    assert ours.keys() == theirs.keys()
    return float(torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).square().mean().sqrt())


def cross_entropy_of(learner, sequences):
    targets = sum(len(sequence.loss_positions) for sequence in sequences)
    return LossTerm(sequences, lambda sequence: [sequence], lambda _, batch: {"loss": learner(batch)}, targets)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
