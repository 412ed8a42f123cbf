"""The index of a stage's work agrees with the runs and versions, whatever else has touched the store."""

import shutil

import pytest

from jobs.plan.plan import make_plan
from pipeline.config.parser import load_recipe
from pipeline.store import Store
from pipeline.store.migrations import index_earlier_work
from pipeline.store.names import Version
from stages import KINDS
from tests.pipeline.store.test_format_1_revision_3 import FIXTURE, stopped_stage
from tests.support.small import snapshot


@pytest.fixture
def old(tmp_path):
    return Store(shutil.copytree(FIXTURE, tmp_path / "old") / "store")


@pytest.mark.parametrize("loss", ["empty files", "index", "indexed.json"])
def test_a_stage_keeps_its_artifact_and_its_version_after_a_loss(old, loss):
    versions = old.version_index("finished", "pretrain")
    index_earlier_work(versions, old)
    shutil.rmtree(old.root / "runs")
    if loss == "index":
        shutil.rmtree(old.root / "index")
    elif loss == "indexed.json":
        (versions.entries.root / loss).write_text("{")
    else:
        for path in old.root.rglob("*"):
            if path.is_file() and not path.stat().st_size:
                path.unlink()
    recipe = load_recipe(old.root.parent / "finished.yaml", KINDS, []).until("pretrain")
    assert make_plan(recipe, old).stages[-1].action == "skip"
    assert versions.add(snapshot(old, "finished/pretrain")) == 1


def test_a_stage_resumes_if_an_earlier_release_began_it_in_an_indexed_store(old):
    old.version_index("stopped", "pretrain").entries.mark_complete_through(0)
    assert make_plan(stopped_stage(old, "pretrain"), old).stages[0].reason == "resumes from step 2"


def test_an_earlier_releases_version_is_found_after_a_copy_has_skipped_numbers(old):
    versions = old.version_index("finished", "sft")
    index_earlier_work(versions, old)
    assert versions.add(snapshot(old, "finished/dpo"), preferred=7) == 7
    artifact = snapshot(old, "finished/ppo")
    Version.of(artifact).create(versions.root / "v8.json")
    assert versions.add(artifact) == 8
