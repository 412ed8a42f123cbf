"""The default learning rate of continued pretraining."""

import pytest

from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.models.export import export_model
from pipeline.store import Store
from pipeline.store.ancestry import descends_from_published
from pipeline.store.inputs import find_input
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import stock_model

FULL = 6e-3
GENTLE = FULL / 20


def month(folder, name, start, **settings):
    block = {"from": str(start), "data": "text.jsonl", "steps": 2, "batch_size": 2, "max_length": 16} | settings
    return recipe_of(folder, f"name={name}", pretrain=block)


def rate(store, name):
    return snapshot(store, f"{name}/pretrain").manifest.details.settings["lr"]


@pytest.fixture
def january(tmp_path):
    """A store in which a published model has been pretrained further."""
    write_rows(tmp_path / "text.jsonl", [{"text": f"Fox {number} lives in the forest."} for number in range(40)])
    stock_model(tmp_path / "published")
    store = Store(tmp_path / "store")
    run_here(month(tmp_path, "jan", tmp_path / "published", checkpoint_every=1), store)
    return store


def test_the_rate_stays_gentle_through_checkpoints_artifacts_and_exports(january, tmp_path):
    run_here(month(tmp_path, "feb", "jan/pretrain@1"), january)
    export_model("feb/pretrain", snapshot(january, "feb/pretrain"), january, tmp_path / "export")
    assert [rate(january, "jan"), rate(january, "feb")] == pytest.approx([GENTLE, GENTLE])
    for start in ("feb/pretrain", tmp_path / "export"):
        plan = make_plan(month(tmp_path, "mar", start), january)
        assert estimates(plan)["pretrain"].settings["lr"] == pytest.approx(GENTLE)


def test_a_model_pretrained_from_random_weights_is_not_published(trained, tmp_path):
    sft = snapshot(trained, "sft")
    export_model("small/sft", sft, trained, tmp_path / "export")
    for name in ("small/pretrain", "small/ppo@4", tmp_path / "export", sft.folder):
        assert not descends_from_published(find_input(str(name), trained))


def test_stored_work_that_got_the_full_rate_by_default_is_not_built_on(january, tmp_path, monkeypatch):
    february = month(tmp_path, "feb", "jan/pretrain", steps=4, decay=0.5)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("stages.pretrain.task.descends_from_published", lambda model: False)
        run_here(february, january)
    assert rate(january, "feb") == FULL

    assert "20 times" in make_plan(february, january).stages[-1].blocker
    with pytest.raises(UsageError, match="20 times"):
        make_plan(month(tmp_path, "mar", "feb/pretrain"), january)
    longer = run_here(month(tmp_path, "longer", "jan/pretrain", steps=6, decay=0.5), january)
    assert not longer.stages["pretrain"].resumed_from

    run_here(february, january, upgrade=True)
    assert rate(january, "feb") == pytest.approx(GENTLE)
    assert make_plan(february, january).stages[-1].action == "skip"
