import pytest

from jobs.doctor.diagnosis import bandwidth_warnings
from jobs.doctor.report import Collective
from jobs.doctor.trial import trial_recipe
from pipeline.config.parser import parse_recipe
from stages import KINDS
from tests.support.command import baton_json


def h100s(gigabytes_per_second=400):
    measured = {"bytes_per_second": gigabytes_per_second * 1e9, "flops": 700e12, "can_compile": True}
    return Collective(workers=64, backend="nccl", hardware="H100", **measured)


@pytest.mark.parametrize(("gigabytes_per_second", "warned"), [(400, []), (10, ["sft"]), (0.5, ["sft", "pretrain"])])
def test_it_warns_of_the_stages_that_the_interconnect_would_limit(gigabytes_per_second, warned):
    warnings = bandwidth_warnings(h100s(gigabytes_per_second), {"tokenize": None, "sft": 4096, "pretrain": 131_072})
    assert [warning.split()[0] for warning in warnings] == warned


def test_the_trial_for_gpus_is_a_valid_recipe_with_each_of_batons_own_stages(data):
    recipe = parse_recipe(trial_recipe(h100s()), KINDS, folder=data)
    assert {stage.config.kind for stage in recipe.stages.values()} == set(KINDS) - {"trl"}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.xdist_group("ray")
def test_the_trial_passes_and_leaves_nothing_behind(fresh):
    report = baton_json("doctor", "--train", store=(store := fresh()))
    trial = report["trial"]
    assert (report["state"], trial["faults"], trial["resumed_from"] > 0) == ("succeeded", [], True)
    assert {stage["state"] for stage in trial["stages"].values()} == {"done"}
    assert min(trial["stages"]["ppo"][key] for key in ("tokens_per_second", "mfu", "peak_bytes", "estimated_bytes")) > 0
    assert report["collective"]["bytes_per_second"] > 0
    assert not list(store.root.glob("doctor-*"))
