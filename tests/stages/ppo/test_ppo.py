import json

import pytest
from transformers import GenerationConfig

from pipeline.config.resources import Resources
from pipeline.core.errors import UsageError
from pipeline.data.rows import with_reply
from pipeline.generation.generator import Request
from pipeline.generation.local import local_generator
from pipeline.generation.sampling import SamplingParams
from pipeline.models.spec import ModelSpec
from pipeline.rewards.models import RewardModel
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from pipeline.training.setup import DataProfile
from stages.ppo import task
from tests.support.ranks import on_ranks
from tests.support.small import distance, history, run_here, small_recipe, snapshot, tensors
from tests.support.spying import record_argument
from tests.support.stock import stock_model, stock_tokenizer


def ppo(data, store, *overrides):
    run_here(small_recipe(data, "stages.ppo.steps=1", *overrides), store)
    return history(store, "ppo")[0]


def test_before_the_first_update_the_ratio_is_one_and_the_kl_zero_whatever_the_generation_config(data, store, tmp_path):
    stock_model(tmp_path / "policy", "gpt2")  # Whose dropout is on by default.
    GenerationConfig(do_sample=True, top_k=2, temperature=3.0).save_pretrained(tmp_path / "policy")
    overrides = (f"stages.ppo.from={tmp_path / 'policy'}", "stages.ppo.temperature=0.6")
    exact = ppo(data, store, *overrides)
    assert exact["ratio_gap"] < 1e-4
    assert abs(exact["kl"]) < 1e-4
    assert exact["entropy"] > 1  # Two tokens could not have so much.
    assert 0 <= ppo(data, store, *overrides, "resources.precision=bf16", "stages.ppo.clip=0.3")["ratio_gap"] < 0.2


def test_replies_that_never_end_are_penalised_and_their_share_is_logged(data, store, monkeypatch):
    seen = record_argument(monkeypatch, task, "token_rewards", 0)
    first = ppo(
        data,
        store,
        "stages.ppo.unfinished=penalty",
        "stages.ppo.unfinished_penalty=5",
        "stages.ppo.batch_size=64",
        "stages.ppo.max_new_tokens=30",
    )
    assert 0 < first["eos_share"] < 1
    assert seen[0].mean().item() == pytest.approx(first["score"] - 5 * (1 - first["eos_share"]), abs=1e-4)


def test_a_reward_model_with_the_policys_vocabulary_size_and_other_ids_is_given_text(
    data, store, tmp_path, monkeypatch
):
    tokenizer = stock_tokenizer(text=(data / "corpus.jsonl").read_text()[::-1], size=400)
    assert len(tokenizer) == snapshot(store, "tokenize").manifest.details.vocab_size
    stock = stock_model(tmp_path / "judge", tokenizer=tokenizer, reward=True)
    asked, call = [], RewardModel.__call__
    monkeypatch.setattr(RewardModel, "__call__", lambda self, rows: asked.extend(rows) or call(self, rows))
    first = ppo(data, store, f"stages.ppo.reward={tmp_path / 'judge'}")

    conversations = [with_reply(row.prompt, reply) for row, reply in asked[-6:]]  # After the probes.
    scores = [stock(**tokenizer.apply_chat_template(each, return_tensors="pt")).logits.item() for each in conversations]
    assert first["score"] == pytest.approx(sum(scores) / 6, abs=1e-4)
    critic = json.loads((snapshot(store, "ppo@1").folder / "critic/config.json").read_text())
    assert critic["model_type"] == "qwen3"  # The policy's trunk, as the judge's cannot read its tokens.


def test_during_the_critics_warmup_the_policy_stays_as_it_was(data, store):
    run_here(small_recipe(data, "stages.ppo.critic_warmup=2"), store)
    critic = "critic/model.safetensors"
    assert distance(tensors(store, "ppo@2"), tensors(store, "sft")) == 0
    assert distance(tensors(store, "ppo@2", critic), tensors(store, "reward")) > 0
    assert distance(tensors(store, "ppo@4"), tensors(store, "sft")) > 0
    with pytest.raises(UsageError, match="leaves none of the 6 steps"):
        run_here(small_recipe(data, "stages.ppo.critic_warmup=6"), store)


def decode_under_zero_3(pg, config, folder):
    context = StageContext(config, 0, {}, [], Resources(engine="deepspeed", zero=3, precision="fp32"), pg)
    model = build_learner(context, ModelSpec(folder, "chat"), DataProfile(16, 16, 1)).engine.unsharded()
    request = [Request((5, 6, 7), ("key",), SamplingParams(), 8)]
    endless = local_generator(model, []).generate(request)[0].ids
    return local_generator(model, [endless[(2, 5)[pg.rank] - 1]]).generate(request)[0].ids


@pytest.mark.slow
def test_under_zero_3_ranks_may_finish_their_replies_at_different_steps(data, trained):
    config = small_recipe(data).stages["ppo"].config
    assert list(map(len, on_ranks(2, decode_under_zero_3, config, snapshot(trained, "sft").folder))) == [2, 5]
