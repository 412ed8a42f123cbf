"""Gates that compare a stage with another version, and with each source of its data."""

import json

import pytest

import baton
from jobs.plan.plan import make_plan
from pipeline.core.errors import GateFailed, UsageError
from tests.support.small import run_here, small_recipe, write_rows

CHAT = "evaluate={chat: sft.jsonl, limit: 20}"
WORSE = ("stages.sft.steps=1", "stages.sft.lr=1e-7")


def sft(data, version, *overrides):
    return small_recipe(data, CHAT, f"stages.sft.require=chat.loss no worse than {version}", *overrides).until("sft")


@pytest.mark.parametrize("version", ["small/sft:v1", "small/sft", "small/sft:latest"])
def test_a_model_that_is_worse_than_the_last_version_fails_every_time(data, store, version):
    for _ in range(2):
        with pytest.raises(GateFailed, match=r"small/sft:v2 is kept.*The change is \+"):
            run_here(sft(data, version, *WORSE), store)
    assert "chat.loss" not in baton.open_artifact("small/sft:v1", store=store.root).metrics


def test_a_bare_name_passes_over_a_version_that_failed_its_gate(data, store):
    for lr in ("1e-7", "1e-6"):
        with pytest.raises(GateFailed):
            run_here(sft(data, "small/sft", *WORSE, f"stages.sft.lr={lr}"), store)


def test_a_gate_measures_the_other_version_and_retrains_nothing(data, store):
    run_here(small_recipe(data, *WORSE).until("sft"), store)
    run_here(small_recipe(data, CHAT).until("sft"), store)
    recipe = sft(data, "small/sft:v2")
    assert make_plan(recipe, store).stages[-1].action == "evaluate"
    assert run_here(recipe, store).stages["sft"].artifact == "small/sft:v1"
    assert make_plan(recipe, store).stages[-1].action == "skip"
    assert run_here(sft(data, "pretrain"), store).stages["sft"].state == "cached"


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("small/sft:jan", "has no version `jan`"),
        ("small/reward", "is a reward model"),
        ("tokenize", "is a tokenized corpus"),
        ("ppo", "is not `the start`, an earlier stage"),
    ],
)
def test_the_plan_refuses_a_version_that_cannot_be_compared(data, trained, version, message):
    with pytest.raises(UsageError, match=message):
        make_plan(sft(data, version), trained)


def test_a_model_that_gains_on_one_file_and_loses_on_another_is_worse_than_the_start(data, store, tmp_path):
    new = write_rows(tmp_path / "new.jsonl", [{"text": "zq" * (20 + n)} for n in range(60)])
    old = write_rows(tmp_path / "old.jsonl", map(json.loads, (data / "valid-text.jsonl").read_text().splitlines()[:6]))
    chats = [{"prompt": "zq", "completion": "zq" * (5 + n % 10)} for n in range(64)]
    overrides = (
        f"stages.sft.data={write_rows(tmp_path / 'chats.jsonl', chats)}",
        "stages.sft.lr=0.01",
        f"evaluate.text=[{new}, {old}]",
        "stages.sft.require=text.bits_per_byte no worse than the start",
    )
    with pytest.raises(GateFailed, match=r"text\.old\.bits_per_byte is .*, on \S+old\.jsonl") as failure:
        run_here(small_recipe(data, *overrides).until("sft"), store)
    assert "new.jsonl" not in str(failure.value)
    assert store.latest_run().stage("sft").baseline["text.bits_per_byte"].high < 0
