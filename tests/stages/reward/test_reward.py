import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.data.rows import Ranking
from pipeline.data.sequences import RankedGroup, TokenSequence, encode_ranking
from pipeline.data.stats import Dropped
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from stages.reward.task import ScoreScale, ranking_loss, regression_loss, score_scale
from tests.support.small import small_recipe, snapshot
from tests.support.stock import BARE, outputs, stock_model, stock_tokenizer, turns


def preferences(*scores):
    return np.array(scores)[:, None] > np.array(scores)


def softplus(x):
    return math.log1p(math.exp(x))


def test_every_ordered_pair_enters_the_loss_groups_weigh_equally_and_ties_are_left_out():
    rewards = torch.tensor([2.0, 0.5, 1.0, 0.0, 3.0])
    sums = ranking_loss(rewards, [preferences(9, 4, 4), preferences(1, 0)])
    assert sums["loss"].item() == pytest.approx((softplus(-1.5) + softplus(-1.0)) / 2 + softplus(3.0))
    assert sums["accuracy"].item() == 1


def test_scores_are_learned_only_if_they_say_more_than_the_order_and_share_a_scale():
    def source(*scores):
        return [RankedGroup([], preferences(*scores), np.array(scores, float))] * 3

    notices = []
    assert score_scale([source(2, 4), source(4, 6)], notices.append) == pytest.approx((4, 2**0.5))
    assert score_scale([source(0, 1)], notices.append) is None
    assert not notices
    assert score_scale([source(1, 3, 5), source(20, 90)], notices.append) is None
    assert "different scales" in notices[0]


@pytest.mark.parametrize("responses", [["same", "same"], ["the fox " * 40 + "lives", "the fox " * 40 + "dies"]])
def test_responses_that_do_not_differ_within_the_limit_are_dropped(responses):
    with pytest.raises(Dropped, match="do not differ"):
        encode_ranking(ChatTokenizer(stock_tokenizer()), 48, Ranking(turns("hi"), responses, [1, 0]))


def test_a_row_has_one_score_alone_and_padded_either_way_and_it_depends_on_the_last_reply(tmp_path):
    tokenizer = stock_tokenizer(BARE)
    stock, spec = stock_model(tmp_path, tokenizer=tokenizer, reward=True), ModelSpec(tmp_path, "reward")
    conversations = [turns("hi", "hello", "where?", last) for last in ("the forest", "the fox lives in the forest too")]
    ids = [spec.chat.conversation(each) for each in conversations]
    rows = [TokenSequence.for_reward(each, tokenizer.pad_token_id) for each in ids]
    together = outputs(FrozenModel(spec).model, rows)
    assert abs(together[0] - together[1]) > 1e-3
    torch.testing.assert_close(outputs(FrozenModel(spec).model, rows[:1]), together[:1])
    for side in ("left", "right"):
        padded = tokenizer.pad({"input_ids": ids}, padding_side=side, return_tensors="pt")
        torch.testing.assert_close(stock(**padded).logits[:, 0], together)


def test_plain_transformers_in_a_new_process_gives_the_same_scores_centred_and_scaled(data, trained):
    spec = ModelSpec(snapshot(trained, "reward").folder, "reward")
    rankings = map(json.loads, (data / "rankings.jsonl").open())
    conversations = [turns(row["prompt"], response) for row in rankings for response in row["responses"]]
    ours = outputs(
        FrozenModel(spec).model,
        [TokenSequence.for_reward(spec.chat.conversation(each), None) for each in conversations],
    )
    assert (ours.mean().item(), ours.std().item()) == pytest.approx((0, 1), abs=1e-3)

    script = """if True:
        import json, sys, transformers as t
        model = t.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
        chat = t.AutoTokenizer.from_pretrained(sys.argv[1]).apply_chat_template
        logits = model(**chat(json.load(sys.stdin), padding=True, return_tensors="pt")).logits[:, 0]
        print((logits - model.config.score_offset).tolist())"""
    command = [sys.executable, "-c", script, spec.folder]
    theirs = subprocess.run(command, input=json.dumps(conversations), capture_output=True, text=True, check=True)
    assert json.loads(theirs.stdout) == pytest.approx(ours.tolist(), abs=1e-4)


def test_a_folder_with_no_reward_head_is_an_error_and_never_gets_a_random_one(data, store, tmp_path):
    with pytest.raises(UsageError, match="needs a reward model"):
        make_plan(small_recipe(data, f"stages.ppo.reward={snapshot(store, 'sft').folder}"), store)
    stock_model(tmp_path, reward=True)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v for k, v in weights.items() if k != "score.weight"}, tmp_path / "model.safetensors", {"format": "pt"}
    )
    with pytest.raises(UsageError, match="no reward head"):
        FrozenModel(ModelSpec(tmp_path, "reward"))


@pytest.mark.parametrize(("offset_weight", "expected"), [(1, 5), (0.25, 1.625), (0, 0.5)])
def test_a_groups_mean_error_counts_by_its_weight_and_a_group_without_scores_not_at_all(offset_weight, expected):
    """The errors are 2 and 4, so their variance is 1 and their mean 3."""
    groups = [RankedGroup([None] * 3, None), RankedGroup([None] * 2, None, np.array([3.0, -1.0]))]
    loss = regression_loss(torch.tensor([7.0, 8, 9, 3, 3]), groups, ScoreScale(1, 2), offset_weight)
    assert float(loss) == pytest.approx(expected)
    assert regression_loss(torch.zeros(0, requires_grad=True), [], ScoreScale(1, 2), offset_weight).requires_grad


@pytest.mark.parametrize(
    ("parameters", "factor", "multiplier"), [(10**6, 25, 0.3), (32_500_000, 2, 0.5), (10**8, 1, 1)]
)
def test_only_a_small_models_embeddings_learn_faster(data, parameters, factor, multiplier):
    config = small_recipe(data).stages["reward"].config
    plain = config.model_copy(update={"embedding_lr_factor": 1})
    assert config.embedding_factor(parameters) == pytest.approx(factor)
    assert config.learning_rate(parameters) == pytest.approx(multiplier * plain.learning_rate(parameters))
