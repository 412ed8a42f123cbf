"""What `baton plan` says of trainers and rollout workers."""

import json

import pytest

from tests.support.command import here, here_json


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "text.txt").write_text("Some text.\n")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?", "answer": "So."}\n')
    grpo = {"data": "prompts.jsonl", "reward": "builtin:exact", "max_new_tokens": 4096, "steps": 10, "batch_size": 64}
    stages = {
        "tokenize": {"data": "text.txt", "vocab_size": 128_256},
        "pretrain": {"model": {"layers": 36, "width": 4096, "heads": 32, "kv_heads": 8, "context": 8192}, "steps": 10},
        "grpo": grpo | {"from": "pretrain"},
    }
    path = tmp_path / "roles.yaml"
    path.write_text(json.dumps({"resources": {"workers": 8, "gpu": "H100"}, "stages": stages}))

    def run(*overrides, command=here_json):
        return command("plan", path, *overrides, "--store", tmp_path / "store")

    return run


def grpo(plan, *overrides):
    return plan(*overrides)["stages"]["grpo"]


def test_trainers_that_do_not_sample_need_no_replica_of_the_policy(plan):
    fixed = "resources.zero=3", "resources.micro_batch=1", "stages.grpo.batch_size=4"
    alone = grpo(plan, *fixed)
    beside = grpo(plan, *fixed, "resources.rollout_workers=2")
    assert alone["rollout_workers"] is None
    assert alone["memory_bytes"]["3"] - beside["memory_bytes"]["3"] == pytest.approx(2 * alone["parameters"], rel=0.01)
    assert 2 * alone["parameters"] < beside["rollout_workers"]["memory_bytes"] < 3 * alone["parameters"]


def test_the_roles_take_turns_without_a_lag_and_overlap_with_one(plan):
    in_turn = grpo(plan, "resources.rollout_workers=2")
    ahead = grpo(plan, "resources.rollout_workers=4", "stages.grpo.lag=2")
    assert in_turn["seconds"] == in_turn["trainer_seconds"] + in_turn["rollout_workers"]["seconds"]
    assert ahead["seconds"] == max(ahead["trainer_seconds"], ahead["rollout_workers"]["seconds"])
    assert ahead["rollout_workers"]["seconds"] == pytest.approx(in_turn["rollout_workers"]["seconds"] / 2, rel=0.2)
    assert ahead["rollout_workers"]["host_bytes"] == 3 * 2 * ahead["parameters"]


def test_plan_shows_both_roles_and_warns_of_a_policy_that_no_rollout_worker_can_hold(plan):
    text = plan("resources.rollout_workers=2", "stages.pretrain.model.layers=200", command=here).stdout
    assert "8 + 2 H100" in text
    assert "Each rollout worker needs at least" in text
    assert "It won't fit: each rollout worker" in text


def test_shorter_completions_are_suggested_only_if_the_weights_fit(plan):
    def advice(layers):
        return grpo(plan, "resources.rollout_workers=2", f"stages.pretrain.model.layers={layers}")["warnings"][-1]

    assert advice(200).endswith("or lower `max_new_tokens`.")
    assert advice(400).endswith("or a vLLM server as `generator`.")
