"""What happens to an old store when a stage's revision rises."""

import pickle
import shutil
from pathlib import Path

import pytest

from jobs.plan.plan import make_plan
from pipeline.config.parser import load_recipe
from pipeline.config.stage import Revision
from pipeline.store import Store
from stages import KINDS
from tests.support.command import here, here_json
from tests.support.small import checksums, run_here, small_recipe, snapshot

OLD_STORE = Path(__file__).parents[1] / "pipeline/store/format-1-full"


@pytest.fixture
def raise_revision():
    """Raise a kind's revision as a release would, with these new defaults."""
    configs = []
    with pytest.MonkeyPatch.context() as patch:

        def raise_revision(kind, corrects=None, **defaults):
            configs.append(config := KINDS[kind].config)
            change = Revision({key: config.model_fields[key].default for key in defaults}, corrects)
            patch.setattr(config, "revision", config.revision + 1)
            patch.setattr(config, "revision_history", {**config.revision_history, config.revision: change})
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


@pytest.mark.parametrize(("overrides", "expected"), [((), [5e-4, 1e-3, 1e-3]), (("stages.sft.lr=3e-4",), [3e-4] * 3)])
def test_earlier_revisions_keep_their_default_learning_rate(data, overrides, expected):
    revisions = list(small_recipe(data, *overrides).stages["sft"].revisions())
    sent_to_a_worker = pickle.loads(pickle.dumps(revisions))
    assert [stage.config.learning_rate(10**6) for stage in sent_to_a_worker] == expected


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
    assert (new.origin.revision, new.details["settings"]["weight_decay"]) == (old.origin.revision + 1, 1.0)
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
