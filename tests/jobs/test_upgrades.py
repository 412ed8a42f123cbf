"""What happens to an old store when a stage's revision rises."""

import shutil
from pathlib import Path

import pytest

from jobs.plan.plan import make_plan
from pipeline.config.parser import load_recipe
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store.migrations import stored_settings
from pipeline.store.work import ARTIFACT, checkpoint_slot
from stages import KINDS
from stages.upgrades import faults
from tests.support.command import here, here_json
from tests.support.small import checksums, run_here, small_recipe, snapshot

OLD_STORE = Path(__file__).parents[1] / "pipeline/store/format-1-full"


@pytest.fixture
def raise_revision():
    """Raise a kind's revision as a release would, with these new defaults."""
    configs = []
    with pytest.MonkeyPatch.context() as patch:

        def raise_revision(kind, corrects=None, **defaults):
            config = KINDS[kind].config
            configs.append(config)
            if corrects:
                patch.setitem(faults.POSSIBLE_FAULTS, (kind, config.revision), corrects)
            patch.setattr(config, "revision", config.revision + 1)
            for key, value in defaults.items():
                patch.setattr(config.model_fields[key], "default", value)
            config.model_rebuild(force=True)

        yield raise_revision
    for config in configs:
        config.model_rebuild(force=True)


def test_a_released_store_is_all_cached_and_its_ppo_resumes_with_its_own_defaults(tmp_path, raise_revision):
    def resumed(name):
        folder = shutil.copytree(OLD_STORE, tmp_path / name)
        return run_here(load_recipe(folder / "full.yaml", KINDS), store := Store(folder / "store")).stages, store

    _, before = resumed("before")
    for kind in KINDS:
        raise_revision(
            kind, **{"ppo": {"gae_lambda": 0.5, "ppo_epochs": 1}, "sft": {"weight_decay": 1.0}}.get(kind, {})
        )
    stages, after = resumed("after")
    assert {name for name, stage in stages.items() if stage.state != "cached"} == {"ppo"}
    assert stages["ppo"].resumed_from == 1
    assert checksums(after, "full/ppo") == checksums(before, "full/ppo")
    assert all("--upgrade" in stage.notices[0] for name, stage in stages.items() if name != "own")


@pytest.fixture
def old(tmp_path):
    return Store(shutil.copytree(OLD_STORE, tmp_path / "old") / "store")


def old_plan(store, *overrides, upgrade=False):
    recipe = load_recipe(store.root.parent / "full.yaml", KINDS, overrides)
    return {planned.stage.name: planned for planned in make_plan(recipe, store, upgrade=upgrade).stages}


@pytest.mark.parametrize(("name", "lr"), [("sft", 1e-3), ("lora", 3e-3), ("dpo", 2e-4)])
def test_the_first_releases_learning_rates_are_filled_in(old, name, lr):
    assert stored_settings(snapshot(old, f"full/{name}").manifest)["lr"] == pytest.approx(lr)


def test_a_wide_model_of_an_earlier_release_keeps_its_heads_of_64(old):
    manifest = snapshot(old, "full/pretrain").manifest
    manifest.details.settings["model"] |= {"layers": 12, "width": None, "heads": None}
    assert stored_settings(manifest)["model"]["heads"] == 12


@pytest.mark.parametrize(
    ("name", "setting", "action"),
    [
        ("pretrain", "muon=plain", "skip"),
        ("pretrain", "muon=tuned", "run"),
        ("pretrain", "warmup_steps=null", "run"),
        ("pretrain", "model.tied=false", "run"),
        ("sft", "lr=1e-3", "skip"),
        ("sft", "held_out=0.2", "run"),
        ("sft", "lora={}", "run"),
        ("lora", "lora.rank=8", "run"),
        ("grpo", "kl_coef=0.04", "skip"),
        ("grpo", "kl_target=4", "run"),
        ("grpo", "unfinished=last", "run"),
    ],
)
def test_earlier_work_is_reused_only_if_it_has_every_value_that_the_recipe_sets(old, name, setting, action):
    planned = old_plan(old, f"stages.{name}.{setting}")[name]
    assert ("skip" if planned.artifact else "run") == action


def test_a_recipe_does_not_get_the_earlier_work_of_another(old):
    assert not old_plan(old, "name=other")["tokenize"].artifact


def test_dpo_trains_on_unmarked_truncations_only_if_their_version_is_pinned(old):
    assert (
        "did not mark the truncated completions in full/rank:v1" in old_plan(old, "stages.dpo.beta=0.3")["dpo"].blocker
    )
    pinned = old_plan(old, "stages.dpo.beta=0.3", "stages.dpo.data=full/rank:v1")["dpo"]
    assert (pinned.action, pinned.blocker) == ("run", None)


def test_a_stage_that_was_retrained_for_one_fault_is_checked_for_the_next(data, store, monkeypatch):
    recipe = small_recipe(data).until("sft")
    faulty = set()
    monkeypatch.setattr(faults, "FAULTS", [lambda work: "it is wrong" if work.snapshot.fingerprint in faulty else None])
    for version in (1, 2):
        faulty.add(snapshot(store, "sft").fingerprint)
        with pytest.raises(UsageError, match=f"it is wrong.*`small/sft:v{version}`"):
            run_here(recipe, store)
        assert run_here(recipe, store, upgrade=True).stages["sft"].artifact == f"small/sft:v{version + 1}"
    assert make_plan(recipe, store).stages[-1].version == "small/sft:v3"


def test_plan_and_run_say_what_is_reused_and_what_was_wrong_with_it(data, store, raise_revision):
    raise_revision("sft", corrects="The last token was not trained.")
    for command in ("plan", "run"):
        printed = here(command, data / "small.yaml", store=store).output
        assert printed.count("sft: Reusing what revision") == 1
        assert "corrects a wrong result. The last token was not trained. It affects sft, reward, ppo." in printed


def test_upgrade_makes_the_stage_anew_and_later_runs_keep_to_that(data, store, raise_revision):
    old = snapshot(store, "sft").manifest
    raise_revision("sft", weight_decay=1.0)
    planned = here_json("plan", data / "small.yaml", "--upgrade", store=store)["stages"]
    assert [stage["action"] for stage in planned.values()] == ["skip", "skip", "run", "run", "run"]
    assert "revision" in planned["sft"]["reason"]

    run_here(recipe := small_recipe(data).until("sft"), store, upgrade=True)
    new = snapshot(store, "sft").manifest
    assert (new.origin.revision, new.details.settings["weight_decay"]) == (old.origin.revision + 1, 1.0)
    assert new.digest != old.digest
    again = make_plan(recipe, store).stages[-1]
    assert (again.action, again.version, list(again.notices)) == ("skip", "small/sft:v2", [])


@pytest.mark.parametrize(("weight_decay", "action"), [(0, "skip"), (1, "run")])
def test_a_setting_that_is_written_out_is_kept_to(data, store, raise_revision, weight_decay, action):
    raise_revision("sft", weight_decay=1.0)
    assert make_plan(small_recipe(data, f"stages.sft.weight_decay={weight_decay}"), store).stages[2].action == action


def test_another_recipes_upgrade_leaves_this_one_cached(data, store, raise_revision):
    raise_revision("sft", weight_decay=1.0)
    run_here(small_recipe(data, "name=other").until("sft"), store, upgrade=True)
    assert {stage.action for stage in make_plan(small_recipe(data), store).stages} == {"skip"}


def test_an_artifact_is_found_across_several_revisions(data, store, raise_revision):
    raise_revision("sft", weight_decay=1.0)
    raise_revision("sft", weight_decay=2.0, max_grad_norm=3.0)
    assert {planned.action for planned in make_plan(small_recipe(data), store).stages} == {"skip"}


@pytest.mark.parametrize("kind", ["pretrain", "sft", "reward", "ppo"])
def test_a_checkpoint_resumes_with_the_values_that_earlier_rules_chose(data, store, raise_revision, monkeypatch, kind):
    settings = [f"stages.{kind}.{setting}" for setting in ("steps=3", "lr=null", "checkpoint_every=1")]
    recipe = small_recipe(data, *settings).until(kind)
    work = store.work(run_here(recipe, store).stages[kind].fingerprint)
    unbroken = checksums(store, kind)
    for slot in (ARTIFACT, checkpoint_slot(3), checkpoint_slot(2)):
        work.remove(slot)

    raise_revision(kind, max_grad_norm=1e-3)
    monkeypatch.setattr(KINDS[kind].config, "tuned_lr", 0.1)
    monkeypatch.setattr("pipeline.config.rollouts._KL_TARGET", 0.01)
    monkeypatch.setattr("pipeline.config.rollouts._EMBEDDING_LR_FACTOR", 2.0)
    monkeypatch.setattr("stages.reward.config._EMBEDDING_LR_FACTOR", 2.0)
    assert run_here(small_recipe(data, *settings).until(kind), store).stages[kind].resumed_from == 1
    assert checksums(store, kind) == unbroken
