from itertools import count

import pytest
from transformers import AutoModelForCausalLM

from jobs.run.launcher import WorkerDied
from pipeline.core.distributed import ProcessGroup
from pipeline.store.work import StagingDir
from pipeline.training import state
from pipeline.training.checkpoint_store import CheckpointTimer
from pipeline.training.throughput import Throughput
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import (
    TRAINING,
    checksums,
    distance,
    flip_a_byte,
    history,
    on_deepspeed,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    tensors,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("zero", "precision"),
    [(3, "bf16"), *exhaustive((1, "fp32"), (1, "bf16"), (2, "fp32"), (2, "bf16"), (3, "fp32"))],
)
def test_a_kill_inside_each_stage_changes_no_bit(data, fresh, zero, precision):
    recipe, unbroken, store = (
        small_recipe(data, *on_deepspeed(zero, precision), "resources.micro_batch=2"),
        fresh(),
        fresh(),
    )
    on_ranks(2, run_stages, recipe, unbroken)
    for earlier, stage in zip((None, *TRAINING), TRAINING, strict=False):
        with pytest.raises((WorkerDied, RuntimeError)):  # The other rank may be first, with a broken connection.
            on_ranks(2, run_until_step, recipe, store, stage, 5, True)
        assert store.latest_run().stage(stage).checkpoint_step == 4
        assert not earlier or store.latest_run().stage(earlier).resumed_from == 4
    assert on_ranks(2, run_stages, recipe, store)[0].stages["ppo"].resumed_from == 4
    assert_same_bits(store, unbroken)


def test_ppo_stopped_at_step_3_of_6_ends_with_the_same_policy_critic_coefficient_and_metrics(data, trained, fresh):
    store = fresh()
    run_until_step(ProcessGroup(), small_recipe(data), store, "ppo", 3)
    assert run_here(small_recipe(data), store).stages["ppo"].resumed_from == 3
    assert_same_bits(store, trained)
    assert len({step["kl_coef"] for step in history(store, "ppo")}) == 6
    assert "critic/optimizer/exp_avg/state.safetensors" in checksums(store, "ppo@6")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["ppo", *exhaustive("pretrain")])
def test_a_resume_on_2_then_1_then_3_workers_keeps_the_optimizer_and_the_batches(data, trained, store, stage):
    def recipe(zero, micro_batch):
        overrides = (*on_deepspeed(zero), f"resources.micro_batch={micro_batch}")
        return small_recipe(data, *overrides).until(stage)

    work = store.work(snapshot(store, stage).fingerprint)
    for slot in work.slots():
        work.remove(slot)
    on_ranks(2, run_until_step, recipe(2, 8), store, stage, 2)
    on_ranks(1, run_until_step, recipe(3, 2), store, stage, 4)
    assert on_ranks(3, run_stages, recipe(1, 1), store)[0].stages[stage].resumed_from == 4
    for ours, theirs in zip(history(store, stage), history(trained, stage), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    for file in (name for name in checksums(trained, f"{stage}@6") if name.endswith(".safetensors")):
        assert distance(tensors(store, f"{stage}@6", file), tensors(trained, f"{stage}@6", file)) < 1e-5


def test_a_kill_between_writing_the_policy_and_the_critic_leaves_the_last_whole_checkpoint(
    data, trained, fresh, monkeypatch
):
    store, write, critics = fresh(), state.write, count()

    def dying(path, weights):
        if path.parent.name == "critic" and next(critics) == 1:
            raise KeyboardInterrupt
        return write(path, weights)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(state, "write", dying)
        patch.setattr(StagingDir, "discard", lambda self: None)  # A kill leaves no time to tidy up.
        run_here(small_recipe(data), store)
    assert run_here(small_recipe(data), store).stages["ppo"].resumed_from == 2
    assert_same_bits(store, trained)


@pytest.mark.parametrize("part", ["manifest", "weights", "optimizer"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(data, trained, fresh, part):
    store, recipe = fresh(), small_recipe(data).until("sft")
    run_until_step(ProcessGroup(), recipe, store, "sft", 4)
    last = snapshot(store, "sft@4")
    files = {"weights": last.path("model.safetensors"), "optimizer": last.path("optimizer/exp_avg/state.safetensors")}
    flip_a_byte(damaged := files.get(part, last.location))
    status = run_here(recipe, store).stages["sft"]
    assert status.resumed_from == 2
    assert "step 4 is damaged" in status.notices[0]
    assert str(damaged) in status.notices[0]
    assert_same_bits(store, trained, ["sft"])


def test_raising_the_steps_goes_on_from_before_the_decay_to_the_bits_of_a_longer_run(data, store, fresh):
    longer, unbroken = small_recipe(data, "stages.pretrain.steps=14").until("pretrain"), fresh()
    assert run_here(longer, store).stages["pretrain"].resumed_from == 3
    run_here(longer, unbroken)
    assert_same_bits(store, unbroken, ["pretrain"])
    assert store.work(snapshot(store, "pretrain").fingerprint).checkpoint_steps() == [8, 10, 12, 14]
    for other in ("stages.pretrain.steps=4", "stages.pretrain.lr=0.001"):
        assert run_here(small_recipe(data, other).until("pretrain"), store).stages["pretrain"].resumed_from is None


def test_a_stage_can_branch_from_a_checkpoint(data, store):
    run_here(small_recipe(data, "stages.sft.from=small/pretrain@4", "stages.sft.lr=1e-12").until("sft"), store)
    assert snapshot(store, "sft").manifest.origin.inputs["from"].step == 4
    assert (
        distance(tensors(store, "sft"), tensors(store, "pretrain@4"))
        < 1e-9
        < distance(tensors(store, "sft"), tensors(store, "pretrain"))
    )


def test_a_branch_under_the_same_name_resumes_and_its_start_is_not_pruned(data, fresh):
    store, trunk = fresh(), small_recipe(data, "stages.pretrain.keep_checkpoints=1").until("pretrain")
    branch = small_recipe(data, "stages.pretrain.from=small/pretrain@2", "stages.pretrain.model=null").until("pretrain")
    run_until_step(ProcessGroup(), trunk, store, "pretrain", 2)
    run_until_step(ProcessGroup(), branch, store, "pretrain", 4)
    assert run_here(branch, store).stages["pretrain"].resumed_from == 4
    run_here(trunk, store)
    assert run_here(branch, store).stages["pretrain"].state == "cached"


def test_a_resume_repeats_what_auto_chose(data, fresh):
    store = fresh()
    chosen = small_recipe(data, "resources.precision=bf16", "resources.micro_batch=2").until("pretrain")
    run_until_step(ProcessGroup(), chosen, store, "pretrain", 2)
    run_here(small_recipe(data, "resources.precision=auto").until("pretrain"), store)
    setup = snapshot(store, "pretrain").manifest.details.setup
    assert (setup.precision, setup.micro_batch) == ("bf16", 2)


def run_with_small_files(pg, recipe, store, step=None):
    state.FILE_BYTES = 20_000
    return run_until_step(pg, recipe, store, "pretrain", step) if step else run_stages(pg, recipe, store)


@pytest.mark.slow
def test_a_large_model_is_written_as_several_files_that_transformers_loads(data, trained, fresh):
    store, recipe = fresh(), small_recipe(data, *on_deepspeed(3)).until("pretrain")
    on_ranks(3, run_with_small_files, recipe, store, 2)
    on_ranks(2, run_with_small_files, recipe, store)
    folder = snapshot(store, "pretrain").folder
    assert len(list(folder.glob("model-*.safetensors"))) > 3
    loaded = {name: p.detach() for name, p in AutoModelForCausalLM.from_pretrained(folder).named_parameters()}
    assert distance(loaded, tensors(trained, "pretrain")) < 1e-5


def test_checkpoints_come_every_five_minutes_unless_that_costs_over_a_twentieth():
    now = [0.0]
    cadence = CheckpointTimer(None, lambda: now[0])
    for cost, wait in [(1, 300), (60, 1200)]:
        cadence.saved(cost)
        now[0] += wait - 1
        assert not cadence.due(1)
        now[0] += 1
        assert cadence.due(1)


def test_rates_count_from_the_third_step():
    now = [0.0]
    rates = Throughput(lambda: now[0])
    for now[0] in (50, 60, 61, 62):
        last = rates.update({"tokens": 100})
    assert last == {"tokens_per_second": 100}
