"""What users have stored must open in every later release. Never make `format-1` anew: add a store beside it."""

import shutil
from pathlib import Path

import pytest
import torch

from pipeline.config.parser import load_recipe
from pipeline.data.sequences import TokenSequence
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.store.verify import verify_store
from stages import KINDS
from tests.support.command import baton, baton_json
from tests.support.small import history, run_here, snapshot
from tests.support.stock import outputs


@pytest.fixture
def old(tmp_path):
    """Four finished stages, and PPO stopped after the first of its two steps."""
    return Store(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old") / "store")


def test_it_is_whole_and_the_commands_read_it(old, tmp_path):
    findings = list(verify_store(old))
    assert len(findings) >= 5
    assert not [finding for finding in findings if finding.faults]
    assert [stage["state"] for stage in baton_json("status", "old", store=old)["stages"].values()] == [
        *["done"] * 4,
        "stopped",
    ]
    assert "old/tokenize:v1" in baton("show", "old/reward:first", store=old).stdout
    baton("export", "old/sft:v1", tmp_path / "export", store=old)
    assert (tmp_path / "export/model.safetensors").exists()


@pytest.mark.parametrize(("name", "output"), [("pretrain", 11.1265), ("sft", 11.1275), ("reward", -973.0712)])
def test_its_models_compute_what_they_did(old, name, output):
    artifact = snapshot(old, f"old/{name}:v1")
    with torch.no_grad():
        computed = outputs(
            FrozenModel(ModelSpec(artifact.folder, artifact.manifest.product)).model,
            [TokenSequence.for_lm([40, 50, 60])],
        )
    assert float(computed.sum()) == pytest.approx(output, abs=1e-3)


def test_its_unfinished_run_resumes(old):
    stages = run_here(load_recipe(old.root.parent / "old.yaml", KINDS, []), old).stages
    assert [stage.state for stage in stages.values()] == [*["cached"] * 4, "done"]
    assert stages["ppo"].resumed_from == 1
    assert [step["step"] for step in history(old, "old/ppo")] == [1, 2]
