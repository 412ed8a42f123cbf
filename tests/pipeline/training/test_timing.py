"""A step's split into parts, and its trace."""

import json
from dataclasses import replace
from itertools import count

import pytest

from jobs.run import worker
from pipeline.core import timing
from pipeline.core.background import BackgroundThread
from pipeline.core.devices import CPU
from pipeline.core.distributed import ProcessGroup
from pipeline.store.manifest import HISTORY
from tests.support.ranks import on_ranks
from tests.support.small import begin_job, checksums, on_deepspeed, rows_of, run_stages, small_recipe

EVERY_STAGE = {"data", "forward_backward", "optimizer", "other"}


def parts(store, name):
    return {key.removesuffix("_seconds") for key in rows_of(store, name, HISTORY)[-1] if key.endswith("_seconds")}


def test_time_counts_towards_the_innermost_part_alone(monkeypatch):
    monkeypatch.setattr(timing.time, "perf_counter", count().__next__)
    with timing.StepTimer(CPU) as timer, timing.timed("generation"), timing.timed("communication"):
        pass
    assert timer.metrics() == {"other_seconds": 2, "generation_seconds": 2, "communication_seconds": 1}


def test_work_beside_a_step_is_no_part_of_it():
    thread = BackgroundThread()
    with timing.StepTimer(CPU) as timer:
        thread.start(timing.timed("communication")(lambda: None))
        thread.wait()
    assert timer.metrics().keys() == {"other_seconds"}


def test_each_stage_logs_the_parts_that_it_has(trained):
    assert parts(trained, "pretrain") == parts(trained, "sft") == parts(trained, "reward") == EVERY_STAGE
    assert parts(trained, "ppo") == EVERY_STAGE | {"generation", "scoring"}


@pytest.mark.slow
def test_two_workers_also_log_their_communication(data, fresh):
    on_ranks(2, run_stages, small_recipe(data, *on_deepspeed(2)).until("pretrain"), store := fresh())
    assert parts(store, "pretrain") == EVERY_STAGE | {"communication"}


def test_a_profile_traces_a_few_steps_and_changes_no_weight(data, fresh, trained):
    recipe = small_recipe(data).until("pretrain")
    job = replace(begin_job(recipe, store := fresh()), profile=True)
    for stage in recipe.stages.values():
        worker.run_stage(job, stage, ProcessGroup())
    names = {event.get("name", "") for event in json.loads(job.run.trace("pretrain").read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 3", "step 4", "step 5"}
    assert {"forward_backward", "optimizer", "aten::mm"} <= names
    assert checksums(store, "pretrain") == checksums(trained, "pretrain")
