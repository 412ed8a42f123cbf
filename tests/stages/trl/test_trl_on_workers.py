"""TRL's trainers on two workers, under accelerate and DeepSpeed."""

import json
import os
import runpy
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers.utils import get_json_schema

from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, TURN_TOKENS
from tests.support.command import here_json, start, wait_until
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import (
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    snapshot,
    tensors,
    write_rows,
)
from tests.support.stock import stock_model, stock_tokenizer, turns
from tests.support.templates import TOOL_TURNS

pytestmark = pytest.mark.slow

RULES = '''
import os
import time

def long(completions, trainer_state, **_):
    while trainer_state.global_step == 3 and "HOLD" in os.environ:
        time.sleep(0.05)
    return [len(str(completion)) for completion in completions]

def tide(port: str) -> str:
    """Time of high water.

    Args:
        port: Its name.
    """
    return "14:05"

def told(prompt, completion):
    return len(completion)
'''
SAMPLING = {"num_generations": 2, "max_completion_length": 6}


@pytest.fixture
def stages(data, tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    votes = [{"prompt": turns(f"Is it {n}?"), "completion": turns("", "Yes.")[1:], "label": n < 9} for n in range(16)]
    prompts = {"source": str(data / "prompts.jsonl"), "columns": {"prompt": "prompt"}}

    def stage(trainer, data, steps, args, **keys):
        args = {"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": 1e-3} | args
        return {"kind": "trl", "trainer": trainer, "from": "small/sft", "data": data, "args": args} | keys

    # Those with no reward function to pause in train for long enough to be killed.
    return {
        "rloo": stage("RLOOTrainer", prompts, 5, SAMPLING, reward="rules.py:long"),
        "grpo": stage("GRPOTrainer", prompts, 5, SAMPLING, reward="rules.py:long", tools="rules.py:tide"),
        "kto": stage("KTOTrainer", str(write_rows(tmp_path / "votes.jsonl", votes)), 40, {}),
        "distil": stage("DistillationTrainer", prompts, 40, {"max_completion_length": 6}, teacher="small/ppo"),
    }


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("name", ["rloo", *exhaustive("grpo", "kto", "distil")])
def test_a_trainer_is_killed_resumes_hands_its_model_on_and_is_then_cached(
    name, stages, data, store, tmp_path, forked_driver
):
    later = {"kind": "sft", "from": name, "data": str(data / "sft.jsonl"), "steps": 1}
    later["resources"] = {"engine": "torch", "workers": 1}
    recipe = {"resources": {"workers": 2}, "stages": {name: stages[name] | {"checkpoint_every": 2}, "later": later}}
    (path := tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    process = start("run", path, store=store, env=os.environ | {"HOLD": "1"})  # A file would be in the fingerprint.
    try:
        wait_until(lambda: any(run.stage(name).checkpoint_step for run in store.runs("mine")), process)
    finally:
        process.kill()
        process.communicate()

    done = here_json("run", path, store=store)["stages"]
    assert 2 <= done[name]["resumed_from"] < done[name]["step"]
    assert [step["step"] for step in history(store, f"mine/{name}")] == list(range(1, done[name]["step"] + 1))
    assert any(
        "zero_pp_rank_1" in file
        for file in snapshot(store, f"mine/{name}@{(done[name]['step'] - 1) // 2 * 2}").manifest.files
    )
    assert done["later"]["state"] == "done"
    assert {stage["state"] for stage in here_json("run", path, store=store)["stages"].values()} == {"cached"}


def weights_on_this_rank(pg, recipe, store):
    from stages.trl.callback import StoreCallback

    held = []
    StoreCallback.on_train_end = lambda *_, model, **__: held.extend(each.detach() for each in model.parameters())
    run_stages(pg, recipe, store)
    return torch.cat([each.flatten() for each in held])


PLAIN_SCRIPT = """
import json, sys
from datasets import Dataset
from trl import KTOConfig, KTOTrainer
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model, data, args, output = sys.argv[1:]
config = KTOConfig(output, seed=0, use_cpu=True, bf16=False, gradient_checkpointing=False, **json.loads(args))
trainer = KTOTrainer(model, args=config, train_dataset=Dataset.from_list(list(map(json.loads, open(data)))))
trainer.train()
trainer.save_model()
"""


@pytest.mark.exhaustive
def test_two_workers_end_with_the_weights_of_plain_accelerate_launch(stages, store, tmp_path):
    stages["kto"]["args"]["max_steps"] = 6
    recipe = recipe_of(tmp_path, *on_deepspeed(2), "resources.workers=2", kto=stages["kto"])
    assert torch.equal(*on_ranks(2, weights_on_this_rank, recipe, store))

    (script := tmp_path / "plain.py").write_text(PLAIN_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(listener.getsockname()[1])]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2", *address]
    launch += ["--use_deepspeed", "--zero_stage", "2", "--gradient_clipping", "1", script]
    launch += [snapshot(store, "sft").folder, stages["kto"]["data"], json.dumps(stages["kto"]["args"])]
    subprocess.run([*launch, tmp_path / "out"], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    theirs = load_file(tmp_path / "out/model.safetensors")
    del theirs["lm_head.weight"]  # DeepSpeed saves the tied embeddings twice.
    moved = distance(tensors(store, "kto"), tensors(store, "sft"))
    assert distance(tensors(store, "kto"), theirs) < moved / 1000


@pytest.mark.parametrize(
    ("zero", "precision", "keys"),
    [(2, "bf16", {}), *exhaustive((3, "fp32", {}), (3, "fp32", {"lora": {"rank": 2}}), (1, "fp32", {}))],
)
def test_resources_change_only_the_rounding(zero, precision, keys, data, store):
    stage = {"kind": "trl", "trainer": "DPOTrainer", "from": "small/sft", "data": "rankings.jsonl", "batch_size": 4}
    stage |= {"args": {"max_steps": 3, "learning_rate": 1e-3}, "evaluate": {"chat": "sft.jsonl", "limit": 4}} | keys
    run_here(recipe_of(data, "name=alone", dpo=stage), store)
    alone, work = tensors(store, "alone/dpo"), store.work(snapshot(store, "alone/dpo").fingerprint)
    for slot in work.slots():
        work.remove(slot)
    on_ranks(2, run_stages, recipe_of(data, *on_deepspeed(zero, precision), dpo=stage), store)
    assert any((each != each.bfloat16()).any() for each in tensors(store, "dpo").values())
    tolerance = 1.5 if keys else 0.5 if precision == "bf16" else 0.01  # Under ZeRO 3, LoRA's random factor differs.
    assert distance(tensors(store, "dpo"), alone) < tolerance * distance(alone, tensors(store, "sft"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "zero"), [("rloo", 3), ("kto", 2)])
def test_a_reward_model_under_zero_3_and_precomputed_reference_log_probabilities(name, zero, stages, store, tmp_path):
    stages["rloo"]["reward"], stages["kto"]["args"]["precompute_ref_log_probs"] = "small/reward", True
    stages[name]["args"]["max_steps"] = 2
    recipe = recipe_of(tmp_path, *on_deepspeed(zero), "resources.workers=2", **{name: stages[name]})
    on_ranks(2, run_stages, recipe, store)
    assert distance(tensors(store, name), tensors(store, "sft")) > 0


def test_grpo_calls_a_tool_under_batons_own_chat_template(stages, store, tmp_path):
    (tokenizer := stock_tokenizer(DEFAULT_CHAT_TEMPLATE)).add_tokens(TURN_TOKENS, special_tokens=True)
    stock_model(tmp_path / "base", tokenizer=tokenizer, max_position_embeddings=512, initializer_range=0.02)
    tools = [get_json_schema(runpy.run_path(tmp_path / "rules.py")["tide"])]
    write_rows(tmp_path / "calls.jsonl", [{"messages": TOOL_TURNS, "tools": tools}] * 4)
    sft = {"from": "base", "data": "calls.jsonl", "steps": 120, "batch_size": 1, "lr": 0.01}
    grpo = stages["grpo"] | {"from": "sft", "data": "ask.jsonl", "reward": "rules.py:told"}
    write_rows(tmp_path / "ask.jsonl", [{"prompt": TOOL_TURNS[:1]}] * 2)
    grpo["args"] |= {"max_steps": 1, "max_completion_length": 128, "temperature": 0.1}
    metrics = run_here(recipe_of(tmp_path, sft=sft, grpo=grpo), store).stages["grpo"].metrics
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (1, 0)
    assert metrics["reward"] == len("Just after two.")
