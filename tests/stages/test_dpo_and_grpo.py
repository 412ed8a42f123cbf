import math

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.core.distributed import ProcessGroup
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import (
    copy_of,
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

EACH = {"from": "small/sft", "steps": 3, "checkpoint_every": 1}
STAGES = {
    "dpo": EACH | {"data": "rankings.jsonl", "batch_size": 3},
    "grpo": EACH
    | {"data": "prompts.jsonl", "reward": "small/reward", "batch_size": 1, "group_size": 3, "max_new_tokens": 6},
}


@pytest.fixture(scope="module")
def alone(data, trained, tmp_path_factory):
    store = copy_of(trained, tmp_path_factory.mktemp("alone"))
    run_here(recipe_of(data, **STAGES), store)
    return store


def test_dpos_loss_is_the_papers_over_every_pair_that_is_not_tied(store, tmp_path):
    replies = ["The fox eats figs.", "Maybe.", "I don't know."]
    write_rows(tmp_path / "one.jsonl", [{"prompt": "What?", "responses": replies, "scores": [2, 1, 1]}])
    run_here(recipe_of(tmp_path, dpo=EACH | {"data": "one.jsonl", "batch_size": 1, "beta": 0.3, "lr": 2e-4}), store)

    def likelihoods(name):
        folder = snapshot(store, name).folder
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        given = len(tokenizer.apply_chat_template(turns("What?"), add_generation_prompt=True)["input_ids"])
        for reply in replies:
            ids = torch.tensor(tokenizer.apply_chat_template(turns("What?", reply))["input_ids"])
            yield -F.cross_entropy(model(ids[None]).logits[0, given - 1 : -1], ids[given:], reduction="sum").item()

    gains = torch.tensor(list(likelihoods("dpo@1"))) - torch.tensor(list(likelihoods("sft")))
    first, second, _ = history(store, "dpo")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert second["loss"] == pytest.approx(-F.logsigmoid(0.3 * (gains[0] - gains[1:])).mean().item(), abs=1e-4)
    assert second["loss"] < first["loss"] - 0.01


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_a_function_is_climbed_from_a_base_model_with_learned_positions(kind, store, tmp_path):
    stock_model(tmp_path / "base", "gpt2", stock_tokenizer(template=None))
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "the fox " * n, "wanted": "e"} for n in range(1, 5)])
    (tmp_path / "rule.py").write_text("def score(prompt, reply, wanted):\n    return 500 + 50 * reply.count(wanted)\n")
    stage = {"from": "base", "data": "prompts.jsonl", "reward": "rule.py:score", "steps": 12, "lr": 5e-3, "kl_coef": 0}
    stage |= {"max_new_tokens": 6, "batch_size": 4 if kind == "grpo" else 32, "temperature": 0.9}
    stage["evaluate"] = {"prompts": "prompts.jsonl", "max_new_tokens": 6}
    metrics = run_here(recipe_of(tmp_path, **{kind: stage}), store).stages[kind].metrics
    first, *_, last = history(store, kind)
    assert last["score"] > first["score"] + 50
    assert metrics["prompts.kl"] > 1
    assert "kl" not in first  # No reference model was loaded.
    assert first["clip_fraction" if kind == "grpo" else "ratio_gap"] == pytest.approx(0, abs=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(snapshot(store, kind).folder)
    assert tokenizer.apply_chat_template(turns("the fox"), add_generation_prompt=True, tokenize=False) == "<s>the fox"


def weights_on_this_rank(pg, recipe, store):
    from pipeline.training.zero import ZeroEngine

    held, close = [], ZeroEngine.close

    def closing(engine):
        held.append(torch.cat([each.flatten() for each in engine.unsharded().parameters()]).detach())
        close(engine)

    ZeroEngine.close = closing
    run_stages(pg, recipe, store)
    return held


@pytest.mark.slow
@pytest.mark.parametrize("zero", [3, *exhaustive(2)])
def test_two_workers_train_one_model_which_is_the_one_that_one_worker_trains(zero, data, store, alone):
    recipe = recipe_of(data, *on_deepspeed(zero), "resources.micro_batch=2", **STAGES)
    for name, ours, theirs in zip(STAGES, *on_ranks(2, weights_on_this_rank, recipe, store), strict=True):
        assert torch.equal(ours, theirs)
        moved = distance(tensors(alone, name), tensors(alone, "sft"))
        assert distance(tensors(store, name), tensors(alone, name)) < moved / 50


@pytest.mark.parametrize("name", STAGES)
def test_each_resumes_to_the_same_bits(name, data, store, alone):
    run_until_step(ProcessGroup(), recipe := recipe_of(data, **{name: STAGES[name]}), store, name, 1)
    assert run_here(recipe, store).stages[name].resumed_from == 1
    assert_same_bits(store, alone, [name])
