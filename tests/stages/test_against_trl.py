from functools import partial

import pytest
import torch
from datasets import Dataset
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from pipeline.data.rows import Conversation, Ranking
from pipeline.data.sequences import encode_conversation, encode_ranking
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from stages.reward.task import ranking_loss
from tests.support.small import snapshot
from tests.support.stock import turns

PAIRS = [("Where does the fox live?", "In the forest, by the old oak.", "No."), ("Hi", "Hello.", "The owl eats figs.")]
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def loss_of(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model, batch).item()


def test_the_sft_loss_is_trls(trained, tmp_path):
    folder = snapshot(trained, "sft").folder
    rows = [{"prompt": turns(prompt), "completion": turns(prompt, reply)[1:]} for prompt, reply, _ in PAIRS]
    trainer = SFTTrainer(str(folder), SFTConfig(tmp_path, **ON_CPU), train_dataset=Dataset.from_list(rows))

    spec = ModelSpec(folder, "chat")
    ours = [encode_conversation(spec.chat, 64, Conversation(turns(prompt, reply)))[0][0] for prompt, reply, _ in PAIRS]
    loss = FrozenModel(spec).model(ours) / sum(len(row.loss_positions) for row in ours)
    assert loss.item() == pytest.approx(loss_of(trainer), abs=1e-5)


def test_the_pairwise_reward_loss_is_trls(trained, tmp_path):
    folder = snapshot(trained, "reward").folder
    rows = [{"chosen": turns(prompt, good), "rejected": turns(prompt, bad)} for prompt, good, bad in PAIRS]
    trainer = RewardTrainer(str(folder), RewardConfig(tmp_path, **ON_CPU), train_dataset=Dataset.from_list(rows))

    spec = ModelSpec(folder, "reward")
    encoded = partial(encode_ranking, spec.chat, 64)
    groups = [encoded(Ranking(turns(prompt), [good, bad], [1, 0]))[0] for prompt, good, bad in PAIRS]
    with torch.no_grad():
        rewards = FrozenModel(spec).model([row for group in groups for row in group.rows])
    loss = ranking_loss(rewards, [group.preferred for group in groups])["loss"] / len(groups)
    assert loss.item() == pytest.approx(loss_of(trainer), abs=1e-5)
