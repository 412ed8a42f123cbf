import os
import shutil

import pytest

from pipeline.store import manifest
from pipeline.store.gc import find_garbage, remove_garbage
from pipeline.store.runs import RunHeader
from pipeline.store.verify import verify_store
from pipeline.store.work import ARTIFACT, checkpoint_slot, claim_lease
from tests.support.command import baton, baton_json, here
from tests.support.small import flip_a_byte, run_here, small_recipe, snapshot


def work_of(store, stage):
    return store.work(snapshot(store, stage).fingerprint)


def collect(store):
    return remove_garbage(store, list(find_garbage(store)))


def test_verify_finds_a_flipped_bit_in_a_shard_a_checkpoint_or_a_manifest(store):
    assert not [finding for finding in verify_store(store) if finding.faults]
    flip_a_byte(snapshot(store, "tokenize").path("000-000000-000001.train.bin"))
    flip_a_byte(snapshot(store, "ppo@4").path("critic/optimizer/exp_avg/state.safetensors"))
    flip_a_byte(snapshot(store, "reward").location)
    damaged = {finding.name for finding in verify_store(store) if finding.faults}
    assert damaged == {"small/tokenize:v1", "small/ppo:v1@4", "small/reward:v1"}


def test_gc_keeps_artifacts_branch_points_and_the_checkpoint_before_the_decay(data, store):
    run_here(small_recipe(data, "stages.sft.from=small/pretrain@4").until("sft"), store)
    with work_of(store, "ppo").staging() as abandoned:
        (abandoned.folder / "model.safetensors").write_text("half of it")
    assert collect(store)
    assert not abandoned.folder.exists()
    assert [work_of(store, stage).checkpoint_steps() for stage in ("pretrain", "sft", "ppo")] == [[3, 4], [], []]
    assert not [finding for finding in verify_store(store) if finding.faults]
    assert {stage.state for stage in run_here(small_recipe(data), store).stages.values()} == {"cached"}
    assert not collect(store)


def test_gc_keeps_the_last_whole_checkpoint_of_an_unfinished_stage(store):
    work = work_of(store, "sft")
    flip_a_byte(snapshot(store, "sft@6").path("model.safetensors"))
    work.remove(ARTIFACT)
    collect(store)
    assert work.checkpoint_steps() == [4]


def test_gc_leaves_alone_a_stage_that_is_running_or_whose_manifest_is_damaged(store):
    running, damaged = work_of(store, "sft"), work_of(store, "ppo")
    listed = list(find_garbage(store))
    claim_lease(running, store.begin_run("other", RunHeader(recipe={}, stages=[])))
    damaged.location(ARTIFACT).write_text("{")
    remove_garbage(store, listed)
    assert [len(list(work.files_root.iterdir())) for work in (running, damaged)] == [4, 4]


def test_gc_goes_on_when_a_live_run_removes_a_folder_that_it_is_listing(store, monkeypatch):
    running, scandir = work_of(store, "sft"), os.scandir
    claim_lease(running, store.begin_run("other", RunHeader(recipe={}, stages=[])))
    pruned = snapshot(store, "sft@2").directory
    (draft := work_of(store, "ppo").root / "checkpoints" / ".abandoned.draft").touch()

    def prune_then_scan(path):
        if path == pruned:
            shutil.rmtree(pruned)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", prune_then_scan)
    collect(store)
    assert (running.checkpoint_steps(), work_of(store, "ppo").checkpoint_steps()) == ([2, 4, 6], [])
    assert not draft.exists()


@pytest.mark.parametrize("command", ["gc", "verify"])
def test_a_checkpoint_that_a_run_removes_while_it_is_checksummed_is_passed_over(store, monkeypatch, command):
    work, digest_of_file = work_of(store, "sft"), manifest.digest_of_file
    pruned = snapshot(store, "sft@6").directory
    work.remove(ARTIFACT)

    def prune_then_hash(path):
        if path.is_relative_to(pruned):
            work.remove(checkpoint_slot(6))
        return digest_of_file(path)

    monkeypatch.setattr(manifest, "digest_of_file", prune_then_hash)
    here(command, *["--yes"] if command == "gc" else [], store=store)
    assert work.checkpoint_steps()[-1] == 4


def test_gc_keeps_the_checkpoint_from_which_a_damaged_artifact_can_be_made_anew(store):
    flip_a_byte(snapshot(store, "sft").path("model.safetensors"))
    collect(store)
    assert work_of(store, "sft").checkpoint_steps() == [6]


def test_a_damaged_manifest_can_be_discarded_by_name_and_does_not_stop_the_export_of_a_later_stage(store, tmp_path):
    flip_a_byte(snapshot(store, "tokenize").location)
    baton("export", "small/ppo", tmp_path / "export", store=store)
    found = baton_json("verify", "small/tokenize", "--discard", store=store)
    assert [each["name"] for each in found["damaged"]] == ["small/tokenize:v1"]
