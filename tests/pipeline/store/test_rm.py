import itertools
import shutil

import pytest
from typer.testing import CliRunner

from baton.cli import app
from baton.formatting import format_bytes
from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, UsageError
from pipeline.io import paths
from pipeline.io.paths import RemotePath, sizes
from pipeline.store import Store, removal
from pipeline.store.ancestry import descends_from_published
from pipeline.store.inputs import Stored
from pipeline.store.names import ArtifactRef
from pipeline.store.runs import RunHeader, StageStatus
from pipeline.store.verify import verify_store
from pipeline.store.work import claim_lease
from pipeline.training.history import History
from stages.upgrades.faults import own_fault
from tests.pipeline.store.test_format_1_revision_3 import FIXTURE, published_stage
from tests.support.command import here, here_json
from tests.support.resuming import run_until_step
from tests.support.small import begin_job, history, recipe_of, run_here, small_recipe, snapshot
from tests.support.stock import stock_model


def listed(store):
    return [entry["artifact"] for entry in here_json("ls", store=store)]


def bytes_in(store):
    return sum(sizes(store.root).values())


def begin_run_on(store, name):
    outside = [Stored(name, snapshot(store, name)).input_ref(store)]
    return store.begin_run("other", RunHeader(recipe={}, stages=[], outside=outside))


def test_rm_shows_the_descendants_and_frees_what_it_says(store):
    before = bytes_in(store)
    [stored] = [entry["stored_size"] for entry in here_json("ls", "small/pretrain", store=store)]
    shown = here_json("rm", "small/pretrain", "--dry-run", store=store)
    assert {line.split()[0] for line in shown["dependents"]} == {"small/sft:v1", "small/reward:v1", "small/ppo:v1"}
    assert bytes_in(store) == before

    here("rm", "small/pretrain", "--yes", store=store)
    assert before - bytes_in(store) == pytest.approx(shown["size"], rel=0.01)
    assert stored == pytest.approx(shown["size"], rel=0.01)
    assert listed(store) == ["small/tokenize:v1", "small/sft:v1", "small/reward:v1", "small/ppo:v1"]
    assert not [finding for finding in verify_store(store) if finding.faults]


def test_descendants_keep_their_lineage_and_their_recipe(store):
    recipe = here("show", "small/sft", "--recipe", store=store).stdout
    here("rm", "small/pretrain", "--yes", store=store)
    parent = here_json("show", "small/sft", store=store)["inputs"]["from"]
    assert (parent["path"], parent["inputs"]["corpus"]["name"]) == (None, "small/tokenize:v1")
    assert "removed" in here("show", "small/sft", store=store).stdout
    assert here("show", "small/sft", "--recipe", store=store).stdout == recipe
    assert not descends_from_published(Stored("small/sft:v1", snapshot(store, "sft")))


def test_a_licence_is_exported_through_removed_checkpoints_and_from_a_copy(data, fresh, tmp_path):
    stock_model(tmp_path / "published")
    (tmp_path / "published/LICENSE").write_text("Terms.")
    store, copy = fresh(), fresh()
    for name, start in (("a", tmp_path / "published"), ("b", "a/sft@1"), ("c", "b/sft@1"), ("d", "c/sft")):
        sft = {"from": str(start), "data": "sft.jsonl", "steps": 1, "batch_size": 2}
        run_here(recipe_of(data, f"name={name}", sft=sft), store)
    here("rm", "c/sft", "--yes", store=store)
    here("rm", "b/sft", "--yes", store=store)
    here("copy", "d/sft", "--to", copy.root, store=store)
    assert "a/sft:v1" in listed(copy)
    here("rm", "a/sft@1", "--yes", store=store)
    for either in (store, copy):
        export = tmp_path / either.root.name
        here("export", "d/sft", export, store=either)
        assert (export / "LICENSE").read_text() == "Terms."


def test_removing_a_wrongly_trained_ancestor_does_not_hide_its_fault(tmp_path):
    old = Store(shutil.copytree(FIXTURE, tmp_path / "old") / "store")
    run_here(published_stage(old, "plain", **{"from": "published/longer-context:v1"}), old)
    here("rm", "published/longer-context:v1", "--yes", store=old)
    with pytest.raises(UsageError, match=r"descends from, wrongly: .* were ignored"):
        make_plan(published_stage(old, "adapter", **{"from": "published/plain:latest"}), old)


def test_the_next_run_trains_it_again_under_a_new_number(data, store):
    here("tag", "small/sft", "jan", store=store)
    wandb_run = store.work(snapshot(store, "sft").fingerprint).wandb_run
    wandb_run.touch()
    assert here_json("rm", "small/sft:jan", "--yes", store=store)["tags"] == ["small/sft:jan"]
    assert not wandb_run.exists()  # A branch would go on with that run, and W&B would drop every step.
    with pytest.raises(UsageError, match="small/sft:v1 has been removed"):
        here("show", "small/sft", store=store)
    stages = run_here(small_recipe(data), store).stages
    assert (stages["sft"].state, stages["sft"].artifact, stages["sft"].resumed_from) == ("done", "small/sft:v2", None)
    assert stages["ppo"].state == "cached"
    assert not store.version_index("small", "sft").all_tags()
    with pytest.raises(UsageError, match="removed already"):
        here("rm", "small/sft:v1", "--yes", store=store)


def test_the_bare_name_never_moves_to_another_version_but_latest_does(data, store):
    run_here(small_recipe(data, "stages.sft.steps=1").until("sft"), store)
    here("rm", "small/sft", "--yes", store=store)
    with pytest.raises(UsageError, match="removed already"):
        here("rm", "small/sft", "--yes", store=store)
    with pytest.raises(UsageError, match="such as small/sft:v1"):
        snapshot(store, "sft")
    assert here_json("show", "small/sft:latest", store=store)["name"] == "small/sft:v1"


def test_files_stay_until_their_last_name_goes(store):
    artifact = snapshot(store, "ppo")
    store.version_index("twin", "ppo").add(artifact)
    assert here_json("rm", "small/ppo", "--yes", store=store)["kept_for"] == ["twin/ppo:v1"]
    assert not snapshot(store, "twin/ppo").faults()
    here("rm", "twin/ppo", "--yes", store=store)
    assert not artifact.directory.exists()


def test_a_tagged_checkpoint_outlives_its_version_and_is_removed_by_its_tag(store):
    here("tag", "small/sft@4", "early", store=store)
    here("rm", "small/sft", "--yes", store=store)
    checkpoint = snapshot(store, "sft:early")
    work = store.work(checkpoint.fingerprint)
    assert work.checkpoint_steps() == [4]
    assert not [finding for finding in verify_store(store) if finding.faults]
    here("rm", "small/sft:early", "--yes", store=store)
    assert not sizes(work.files_root) | sizes(work.history_root)
    assert not store.version_index("small", "sft").all_tags()


def test_without_a_terminal_or_a_yes_nothing_goes(store, monkeypatch):
    with pytest.raises(UsageError, match="no terminal"):
        here("rm", "small/ppo", store=store, stdin="y\n")
    monkeypatch.setattr("baton.cli.remove.has_terminal", lambda: True)
    assert CliRunner().invoke(app, ["rm", "small/ppo", "--store", str(store.root)], input="n\n").exit_code == 1
    assert "small/ppo:v1" in listed(store)
    here("rm", "small/ppo", store=store, stdin="y\n")
    assert "small/ppo:v1" not in listed(store)


def test_what_a_live_run_uses_stays_and_a_stopped_one_is_named(store):
    run = begin_run_on(store, "small/sft:v1@4")
    for name in ("small/sft:v1", "small/sft:v1@4"):
        with pytest.raises(UsageError, match=f"in use by run {run.id}"):
            here("rm", name, "--yes", store=store)
    claim_lease(store.work(snapshot(store, "reward").fingerprint), run)
    with pytest.raises(UsageError, match="in use"):
        here("rm", "small/reward", "--yes", store=store)
    here("rm", "small/ppo", "--yes", store=store)
    run.write_heartbeat("stopped")
    [dependent] = here_json("rm", "small/sft:v1@4", "--yes", store=store)["dependents"]
    assert run.id in dependent


def test_the_checkpoints_that_a_stopped_stage_needs_say_so(data, fresh):
    store = fresh()
    settings = ("checkpoint_every=1", "best=loss", "lr=1", "evaluate.every=2")
    recipe = small_recipe(data, *(f"stages.pretrain.{setting}" for setting in settings))
    run_until_step(ProcessGroup(), recipe, store, "pretrain", 3)
    first, best, last = (here_json("rm", f"small/pretrain@{step}", "--dry-run", store=store) for step in (1, 2, 3))
    assert first["dependents"] == []
    assert "would lose its best step" in best["dependents"][0]
    assert "would lose the steps since" in last["dependents"][0]


def stop_sft(data, store, *overrides):
    recipe = small_recipe(data, "stages.sft.checkpoint_every=1", *overrides).until("sft")
    run_until_step(ProcessGroup(), recipe, store, "sft", 2)
    return here_json("ls", recipe.name, "--unfinished", store=store)[-1]


def test_ls_counts_unfinished_stages_and_rm_takes_them_by_the_names_that_it_shows(data, store):
    finished = listed(store)
    first = stop_sft(data, store, "stages.sft.lr=0.1")
    second = stop_sft(data, store, "stages.sft.lr=0.2")
    assert listed(store) == finished
    shown = here("ls", store=store)
    assert first["name"] in shown.stdout
    assert f"They take {format_bytes(sum(sizes(store.root / 'work').values()))} " in shown.stderr

    here("tag", f"{first['name']}@1", "early", store=store)
    assert here_json("rm", first["name"], "--yes", store=store)["kept_for"] == ["small/sft:early"]
    assert not snapshot(store, "sft:early").faults()
    assert here_json("ls", "--unfinished", store=store) == [second]
    with pytest.raises(UsageError, match=f"The unfinished work of small/sft: {second['name']}"):
        here("rm", first["name"], "--yes", store=store)
    freed = here_json("rm", second["name"], "--yes", store=store)["size"]
    assert freed == pytest.approx(second["stored_size"], rel=0.01)
    assert not snapshot(store, "sft").faults()


def test_a_model_can_start_from_an_abandoned_attempts_checkpoint(data, store, tmp_path):
    attempt = stop_sft(data, store, "stages.sft.lr=0.1")["name"]
    with pytest.raises(UsageError, match="Available steps: 1, 2"):
        here("show", attempt, store=store)
    sft = {"from": f"{attempt}@1", "data": "sft.jsonl", "steps": 1, "batch_size": 2}
    run_here(recipe_of(data, "name=later", sft=sft), store)
    here("copy", "later/sft", "--to", tmp_path / "copy", store=store)
    assert "lr: 0.1" in here("show", "later/sft", "--recipe", store=store).stdout
    [dependent] = here_json("rm", attempt, "--yes", store=store)["dependents"]
    assert dependent.startswith("later/sft:v1")


def test_a_bare_name_takes_the_only_attempt_of_a_stage_that_never_finished(data, store):
    first = stop_sft(data, store, "name=a", "stages.sft.lr=0.1")
    second = stop_sft(data, store, "name=a", "stages.sft.lr=0.2")
    with pytest.raises(UsageError, match=f"Name one: {first['name']}, {second['name']}"):
        here("rm", "a/sft", "--yes", store=store)
    here("rm", first["name"], "--yes", store=store)
    job = begin_job(small_recipe(data, "name=b", "stages.sft.lr=0.2").until("sft"), store)
    StageStatus(fingerprint=snapshot(store, "a/sft@2").fingerprint).replace(job.run.root / "stages/sft.json")
    with pytest.raises(UsageError, match="in use"):
        here("rm", "a/sft", "--yes", store=store)
    job.run.write_heartbeat("stopped")
    assert here_json("rm", "a/sft", "--yes", store=store)["shared_with"] == ["b/sft"]
    assert here_json("ls", "--unfinished", store=store) == []


def test_an_unfinished_stage_stays_while_the_run_that_resumes_it_waits_for_workers(data, store):
    attempt = stop_sft(data, store, "stages.sft.lr=0.1")["name"]
    recipe = small_recipe(data, "stages.sft.lr=0.1").until("sft")
    job = begin_job(recipe, store)
    for planned in make_plan(recipe, store).stages[:-1]:
        job.skip_stage(planned)
    with pytest.raises(UsageError, match="in use"):
        here("rm", attempt, "--yes", store=store)


def test_rm_says_so_if_an_unfinished_stage_lacks_only_its_version(store):
    shutil.rmtree(store.version_index("small", "ppo").root)  # As after a kill while it was being evaluated.
    assert "Its training had ended" in here("rm", "small/ppo", "--dry-run", store=store).stdout


def test_removing_a_checkpoint_names_the_other_recipes_that_lose_it(store):
    store.version_index("twin", "chat").add(snapshot(store, "sft"))
    assert "lose it too: twin/chat:v1." in here("rm", "small/sft@4", "--yes", store=store).stdout


def test_a_checkpoint_stays_while_a_longer_run_loads_it(data, store, monkeypatch):
    def remove_then_copy(checkpoint, *arguments, at=History.at):
        with pytest.raises(UsageError, match="in use"):
            here("rm", "small/pretrain:v1", "--yes", store=store)
        return at(checkpoint, *arguments)

    monkeypatch.setattr(History, "at", remove_then_copy)
    longer = small_recipe(data, "name=longer", "stages.pretrain.steps=7").until("pretrain")
    assert run_here(longer, store).stages["pretrain"].resumed_from == 3
    here("rm", "small/pretrain:v1", "--yes", store=store)
    assert len(history(store, "longer/pretrain")) == 7


def test_a_run_that_begins_while_the_manifests_go_gets_them_back(store, monkeypatch):
    def begin_then_remove(path):
        if path.name == "artifact.json":
            begin_run_on(store, "small/sft:v1")
        paths.remove_or_fail(path)

    monkeypatch.setattr(removal, "remove_or_fail", begin_then_remove)
    with pytest.raises(UsageError, match="in use"):
        here("rm", "small/sft", "--yes", store=store)
    assert not snapshot(store, "sft").faults() + snapshot(store, "sft@4").faults()


def test_a_tag_that_is_set_while_the_user_decides_is_not_removed_unseen(store):
    reference = ArtifactRef.of("small/sft")
    planned = removal.plan_removal(store, reference)
    here("tag", "small/sft@4", "early", store=store)
    with pytest.raises(UsageError, match="has just changed"):
        removal.carry_out(store, reference, planned, own_fault)


def test_a_kill_at_any_deletion_leaves_a_sound_store_and_the_same_command_finishes(store, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    for name in ("ppo", "reward", "pretrain", "tokenize"):  # Less to copy and verify.
        here("rm", f"small/{name}", "--yes", store=store)
    here("tag", "small/sft", "jan", store=store)
    fingerprint = snapshot(store, "sft").fingerprint
    planned = removal.plan_removal(store, ArtifactRef.of("small/sft:jan"))
    for survived in range(len(planned.slots) + len(planned.files) + 1):
        copy = Store(shutil.copytree(store.root, tmp_path / str(survived)))
        calls = itertools.count()

        def remove(path, calls=calls, survived=survived, real=paths.remove):
            if next(calls) >= survived:
                raise Killed
            real(path)

        with monkeypatch.context() as patch:
            patch.setattr(paths, "remove", remove)
            with pytest.raises(Killed):
                here("rm", "small/sft:jan", "--yes", store=copy)
        assert not [finding for finding in verify_store(copy) if finding.faults]
        here("rm", "small/sft:jan", "--yes", store=copy)
        assert not sizes(copy.work(fingerprint).files_root)
        assert copy.version_index("small", "sft").is_removed(1)


def test_a_delete_that_the_bucket_refuses_in_silence_is_an_error(trained, bucket, monkeypatch):
    here("copy", "small/pretrain@4", "--to", bucket.root, store=trained)
    assert not [finding for finding in verify_store(bucket) if finding.faults]
    with monkeypatch.context() as patch:
        patch.setattr(RemotePath, "remove", lambda path: None)
        with pytest.raises(BatonError, match="could not be deleted"):
            here("rm", "small/pretrain:step-4", "--yes", store=bucket)
    checkpoint = snapshot(bucket, "pretrain:step-4")
    here("rm", "small/pretrain:step-4", "--yes", store=bucket)
    assert not sizes(checkpoint.directory)
    assert not snapshot(bucket, "pretrain").faults()


def test_plan_says_how_much_a_run_will_store(data, trained, fresh):
    planned = here_json("plan", data / "small.yaml", store=fresh())["stages"]
    assert planned["tokenize"]["stored_bytes"] == 0
    for name in ("pretrain", "sft", "reward", "ppo"):
        files = sizes(snapshot(trained, name).files_root)
        real = sum(size for path, size in files.items() if path.endswith(".safetensors"))
        assert planned[name]["stored_bytes"] == pytest.approx(real, rel=0.1)


def test_plan_names_the_stages_whose_size_it_leaves_out(data, store):
    stages = ("stages.sft.steps=1", "stages.sample={data: prompts.jsonl}")
    assert "That leaves out sample," in here("plan", data / "small.yaml", *stages, store=store).stdout
