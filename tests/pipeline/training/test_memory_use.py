"""What training holds and sends, and what it does when memory runs out."""

import threading
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from jobs.run import stage_evaluation
from pipeline.core.errors import BatonError, Stopped
from pipeline.store.progress import Progress
from pipeline.training import checkpoints, state
from pipeline.training.optimizer import PartitionedOptimizer
from pipeline.training.zero import ZeroEngine
from stages.ppo.task import PPO
from stages.sft.task import SFT
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import (
    checksums,
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    small_recipe,
    snapshot,
    tensors,
)


def limit_sft(patch, rows, from_step=1):
    """From that step on, an SFT micro-batch with more tokens than this many of the longest row runs out of memory."""
    step, loss, current = SFT.step, SFT.loss, []

    def limited(task, sequences, batch):
        if batch.packing.tokens > rows * task.batches.longest and current[-1] >= from_step:
            run_out_of_memory()
        return loss(task, sequences, batch)

    patch.setattr(SFT, "step", lambda task, number: current.append(number) or step(task, number))
    patch.setattr(SFT, "loss", limited)


def run_out_of_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


def stop_sft_after_step_4(recipe, store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "stop_requested", lambda self: (self.stage, self.status.step) == ("sft", 4))
        with pytest.raises(Stopped):
            run_here(recipe, store)


@pytest.mark.parametrize("asked", [(), ("resources.micro_batch=4",)])
def test_out_of_memory_halves_the_micro_batch_goes_on_and_is_recorded(data, trained, fresh, monkeypatch, asked):
    limit_sft(monkeypatch, rows=1, from_step=4)
    recipe, store = small_recipe(data, *asked).until("sft"), fresh()
    stop_sft_after_step_4(recipe, store)
    monkeypatch.undo()  # The checkpoint remembers.
    status = run_here(recipe, store)
    assert any("out of memory" in notice for notice in status.stages["sft"].notices)
    setup = snapshot(store, "sft").manifest.details.setup
    assert (setup.micro_batch, setup.out_of_memory_at >= 4) == (1, True)
    assert [step["step"] for step in history(store, "sft")] == [1, 2, 3, 4, 5, 6]
    assert distance(tensors(store, "sft"), tensors(trained, "sft")) < 1e-5


def test_if_one_row_does_not_fit_it_recomputes_and_a_resume_keeps_that(data, trained, fresh, monkeypatch):
    loss = SFT.loss

    def limited(task, sequences, batch):
        if not task.learners[0].engine.model.hf_model.is_gradient_checkpointing:
            run_out_of_memory()
        return loss(task, sequences, batch)

    monkeypatch.setattr(SFT, "loss", limited)
    recipe, store = small_recipe(data).until("sft"), fresh()
    stop_sft_after_step_4(recipe, store)
    monkeypatch.undo()
    status = run_here(recipe, store)
    assert any("under ZeRO 1, activation checkpointing" in notice for notice in status.stages["sft"].notices)
    assert snapshot(store, "sft").manifest.details.setup.activation_checkpointing
    assert distance(tensors(store, "sft"), tensors(trained, "sft")) < 1e-5


def test_if_no_layout_fits_it_names_the_setting_that_it_kept(data, fresh, monkeypatch):
    limit_sft(monkeypatch, rows=0)
    with pytest.raises(BatonError, match=r"ran out of memory under ZeRO 1, and .*activation_checkpointing"):
        run_here(small_recipe(data, "resources.activation_checkpointing=false").until("sft"), fresh())


def run_counting_replicas(pg, recipe, store):
    unsharded, calls = ZeroEngine.unsharded, []
    ZeroEngine.unsharded = lambda engine: calls.append(engine) or unsharded(engine)
    run_stages(pg, recipe, store)
    return len(calls)


@pytest.mark.slow
def test_under_zero_3_a_whole_copy_is_made_only_for_an_evaluation_and_is_then_in_the_estimate(data, store):
    estimates = []
    for settings, replicas in (({"best": "held_out_loss"}, 0), ({"evaluate": {"chat": "sft.jsonl", "every": 2}}, 1)):
        sft = {"from": "small/pretrain", "data": "sft.jsonl", "steps": 2, "held_out": 0.2} | settings
        recipe = recipe_of(data, *on_deepspeed(3), sft=sft)
        assert on_ranks(2, run_counting_replicas, recipe, store) == [replicas] * 2
        details = snapshot(store, "sft").manifest.details
        estimates.append(details.memory.estimated_bytes)
    assert estimates[1] - estimates[0] == pytest.approx(4 * details.parameters, abs=1)


def bytes_sent_by(pg, owner, method, recipe, store):
    """Run the recipe, and count the bytes that this rank hands to torch.distributed within one method."""
    sent, inside, original = Counter(), set(), getattr(owner, method)

    def watched(*arguments):
        inside.add(threading.get_ident())
        try:
            return original(*arguments)
        finally:
            inside.clear()

    def counting(name, size):
        def counted(*arguments, **options):
            sent[name] += size(arguments[0]) if threading.get_ident() in inside else 0
            return real(*arguments, **options)

        real = getattr(dist, name)
        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, watched)
        sends = counting("batch_isend_irecv", lambda ops: sum(op.tensor.nbytes for op in ops if op.op is dist.isend))
        patch.setattr(dist, "batch_isend_irecv", sends)
        patch.setattr(dist, "all_reduce", counting("all_reduce", lambda tensor: 2 * tensor.nbytes))
        run_stages(pg, recipe, store)
    return sent.total()


@pytest.mark.slow
@pytest.mark.parametrize("zero", [3, *exhaustive(1)])
def test_a_checkpoint_sends_each_shard_once(data, fresh, zero):
    recipe = small_recipe(data, *on_deepspeed(zero), "stages.pretrain.steps=1").until("pretrain")
    sent = sum(
        sum(on_ranks(3, bytes_sent_by, checkpoints.Checkpointer, method, recipe, store := fresh()))
        for method in ("_stage", "_commit")
    )
    files = [file for name in ("pretrain@1", "pretrain") for file in snapshot(store, name).manifest.files.items()]
    size = sum(file.size for name, file in files if name.endswith(".safetensors"))
    assert 0.3 * size < sent <= 1.1 * size


@pytest.mark.slow
def test_under_zero_3_muon_sends_a_matrix_only_to_its_owner_and_back(data, fresh):
    recipe, store = small_recipe(data, *on_deepspeed(3), "stages.pretrain.steps=1").until("pretrain"), fresh()
    sent = sum(on_ranks(3, bytes_sent_by, PartitionedOptimizer, "_muon", recipe, store))
    size = sum(each.nbytes for name, each in tensors(store, "pretrain").items() if name.endswith("proj.weight"))
    assert sent == pytest.approx(2 * size * 2 / 3, rel=0.01)


def test_shards_that_do_not_fit_in_host_memory_are_written_at_once_and_the_files_are_the_same(data, fresh, monkeypatch):
    monkeypatch.setattr(state, "FILE_BYTES", 20_000)
    run_here(recipe := small_recipe(data).until("pretrain"), staged := fresh())
    monkeypatch.setattr(checkpoints, "_MAX_STAGED_BYTES", 50_000)
    run_here(recipe, partly := fresh())
    assert checksums(partly, "pretrain@6") == checksums(staged, "pretrain@6")


def what_ppo_holds(pg, recipe, store):
    """The fraction of each frozen model that this rank holds in PPO, and the bytes that outlive it until evaluation."""
    fractions, storages, alive = [], [], []
    finish, evaluate = PPO.finish, stage_evaluation.evaluate

    def finishing(task):
        models = [task.reference._model.model, task.rewards.functions[0]._model]
        for parameters in (list(model.parameters()) for model in models):
            held = sum(getattr(each, "ds_tensor", each).numel() for each in parameters)
            fractions.append(held / sum(getattr(each, "ds_numel", each.numel()) for each in parameters))
        for engine in (learner.engine for learner in task.learners):
            models.append(engine.model)
            held = [view for _, views in engine.optimizer.shards() for view in views.values()]
            held += [getattr(each, "ds_tensor", each) for model in models for each in model.parameters()]
            storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in held)
        return finish(task)

    def evaluating(*arguments):
        alive.append(sum(storage.nbytes() for storage in {ref() for ref in storages} - {None}))
        return evaluate(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PPO, "finish", finishing)
        patch.setattr(stage_evaluation, "evaluate", evaluating)
        run_stages(pg, recipe, store)
    return fractions, alive[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "fraction"), [(3, 0.5), *exhaustive((1, 1), (2, 1))])
def test_zero_3_shards_the_frozen_models_and_evaluation_finds_every_model_freed(data, store, zero, fraction):
    settings = (
        "resources.activation_checkpointing=true",
        "stages.ppo.steps=2",
        "stages.ppo.evaluate.text=valid-text.jsonl",
    )
    fractions, alive = on_ranks(2, what_ppo_holds, small_recipe(data, *on_deepspeed(zero), *settings), store)[0]
    assert fractions == pytest.approx([fraction] * 2, abs=0.01)
    assert alive == 0
