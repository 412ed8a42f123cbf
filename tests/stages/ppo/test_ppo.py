import json

import pytest
import torch
from transformers import GenerationConfig

from pipeline.config.resources import Resources
from pipeline.data.rows import with_reply
from pipeline.generation.engine import Request, generate
from pipeline.generation.sampling import SamplingParams
from pipeline.models.spec import ModelSpec
from pipeline.rewards.models import RewardModel
from pipeline.rl.kl_control import KLController
from pipeline.rl.objectives import clipped_policy_loss, clipped_value_loss, gae, token_rewards, whiten
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from stages.ppo import task
from tests.support.ranks import on_ranks
from tests.support.small import history, run_here, small_recipe, snapshot
from tests.support.stock import stock_model, stock_tokenizer

MASK = torch.tensor([[True, True, True], [True, False, False]])


def test_the_reward_is_a_penalty_on_each_token_and_the_score_on_the_last():
    rewards = token_rewards(torch.tensor([1.0, 2.0]), torch.tensor([[1.0, 2.0, 3.0], [4.0, 9.0, 9.0]]), MASK, 0.1)
    torch.testing.assert_close(rewards, torch.tensor([[-0.1, -0.2, 0.7], [1.6, 0.0, 0.0]]))


def test_gae_equals_values_worked_out_on_paper():
    rewards, values = (
        torch.tensor([[0.0, 0.0, 1.0], [2.0, 0.0, 0.0]]),
        torch.tensor([[0.5, 0.25, 0.5], [1.0, 7.0, 7.0]]),
    )
    # The first row's errors are -0.375, 0 and 0.5, and each step back discounts by a quarter.
    expected = torch.tensor([[-0.375 + 0.5 / 16, 0.125, 0.5], [1.0, 0.0, 0.0]])
    torch.testing.assert_close(gae(rewards, values, MASK, gamma=0.5, lam=0.5), expected)


def test_whitening_looks_at_real_tokens_alone():
    whitened = whiten(torch.tensor([[1.0, 1.0, 3.0], [3.0, 50.0, 50.0]]), MASK)
    torch.testing.assert_close(whitened, torch.tensor([[-1.0, -1.0, 1.0], [1.0, 0.0, 0.0]]))


def test_clipping_removes_the_gain_and_keeps_the_harm():
    loss = clipped_policy_loss(torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    assert loss.tolist() == pytest.approx([-1.2, 2.0, -0.5, 0.8])
    loss = clipped_value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert loss.tolist() == pytest.approx([0.32, 2.0])


def test_the_kl_coefficient_steers_toward_its_target_or_stays_fixed():
    for target, kl, expected in [(6, 9, 1.05), (6, 0, 0.98), (6, 600, 1.1), (None, 600, 1)]:
        controller = KLController(1.0, target)
        controller.update(kl)
        assert controller.coef == pytest.approx(expected)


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
    seen = []
    monkeypatch.setattr(
        task, "token_rewards", lambda scores, *rest: seen.append(scores) or token_rewards(scores, *rest)
    )
    first = ppo(
        data, store, "stages.ppo.unfinished_penalty=5", "stages.ppo.batch_size=64", "stages.ppo.max_new_tokens=30"
    )
    assert 0 < first["eos_share"] < 1
    assert seen[0].mean().item() == pytest.approx(first["score"] - 5 * (1 - first["eos_share"]), abs=1e-4)


def test_a_reward_model_with_the_policys_vocabulary_size_and_other_ids_is_given_text(
    data, store, tmp_path, monkeypatch
):
    tokenizer = stock_tokenizer(text=(data / "corpus.jsonl").read_text()[::-1], size=400)
    assert len(tokenizer) == snapshot(store, "tokenize").manifest.details["vocab_size"]
    stock = stock_model(tmp_path / "judge", tokenizer=tokenizer, reward=True)
    asked, call = [], RewardModel.__call__
    monkeypatch.setattr(RewardModel, "__call__", lambda self, rows: asked.extend(rows) or call(self, rows))
    first = ppo(data, store, f"stages.ppo.reward={tmp_path / 'judge'}")

    conversations = [with_reply(row.prompt, reply) for row, reply in asked]
    scores = [stock(**tokenizer.apply_chat_template(each, return_tensors="pt")).logits.item() for each in conversations]
    assert first["score"] == pytest.approx(sum(scores) / 6, abs=1e-4)
    critic = json.loads((snapshot(store, "ppo@1").folder / "critic/config.json").read_text())
    assert critic["model_type"] == "qwen3"  # The policy's trunk, as the judge's cannot read its tokens.


def decode_under_zero_3(pg, config, folder):
    context = StageContext(config, 0, {}, [], Resources(engine="deepspeed", zero=3, precision="fp32"), pg)
    model = build_learner(context, ModelSpec(folder, "chat"), 16).engine.unsharded()
    request = [Request((5, 6, 7), ("key",), SamplingParams(), 8)]
    endless = generate(model, request, [])[0].ids
    return generate(model, request, [endless[(2, 5)[pg.rank] - 1]])[0].ids


@pytest.mark.slow
def test_under_zero_3_ranks_may_finish_their_replies_at_different_steps(data, trained):
    config = small_recipe(data).stages["ppo"].config
    assert list(map(len, on_ranks(2, decode_under_zero_3, config, snapshot(trained, "sft").folder))) == [2, 5]
