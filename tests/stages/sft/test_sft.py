import math

import pytest
import torch

from pipeline.core.errors import UsageError
from pipeline.data.rows import Conversation
from pipeline.data.sequences import encode_conversation
from pipeline.data.tokenizer import ChatTokenizer
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from tests.support.small import history, run_here, small_recipe, snapshot, tensors, write_rows
from tests.support.stock import BARE, outputs, stock_model, stock_tokenizer, turns


def test_where_the_pad_token_is_eos_every_real_eos_is_a_label_and_no_padding_is(tmp_path):
    tokenizer = stock_tokenizer(BARE)
    model = stock_model(tmp_path, tokenizer=tokenizer)
    conversations = [turns("hi", "the fox lives in the forest", "where?", "here"), turns("a", "b")]
    rows = [
        row
        for each in conversations
        for row in encode_conversation(ChatTokenizer(tokenizer), 128, Conversation(each))[0]
    ]
    assert sum(list(row.ids[row.loss_positions + 1]).count(tokenizer.eos_token_id) for row in rows) == 3

    alone = 0
    for row in rows:
        ids = torch.tensor(row.ids).long()
        alone += torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, row.loss_positions], ids[row.loss_positions + 1], reduction="sum"
        )
    torch.testing.assert_close(outputs(FrozenModel(ModelSpec(tmp_path, "chat")).model, rows), alone)


def sft_on(rows, data, store, tmp_path, *overrides):
    path = write_rows(tmp_path / "rows.jsonl", rows)
    run_here(small_recipe(data, f"stages.sft.data={path}", *overrides).until("sft"), store)
    return snapshot(store, "sft").manifest.details.account


def test_a_prompt_longer_than_the_context_is_dropped_and_counted(data, store, tmp_path):
    rows = [{"prompt": "zq " * 100, "completion": "Yes."}, {"prompt": "Hi", "completion": "Hello."}]
    stats = sft_on(rows, data, store, tmp_path)
    assert (stats.kept, stats.dropped) == (1, {"the prompt is longer than 63 tokens": 1})
    with pytest.raises(UsageError, match=r"No row is left.*the prompt is longer than 63 tokens"):
        sft_on(rows[:1], data, store, tmp_path)


def test_a_hundred_overlong_conversations_give_a_finite_loss_and_an_epoch_that_ends(data, store, tmp_path):
    rows = [{"prompt": "Hi", "completion": f"{index} " + "zq " * 100} for index in range(100)]
    rows += [{"prompt": "Hi", "completion": f"Hello {index}."} for index in range(10)]
    stats = sft_on(rows, data, store, tmp_path, "stages.sft.steps=null", "stages.sft.batch_size=32")
    assert (stats.kept, stats.cut) == (110, 100)
    assert [step["examples"] for step in history(store, "sft")] == [32, 32, 32, 14]
    assert all(math.isfinite(step["loss"]) for step in history(store, "sft"))


def test_weights_set_each_sources_share_of_a_batch(data, store, tmp_path):
    short = write_rows(tmp_path / "short.jsonl", [{"prompt": "a", "completion": "b"}] * 2)
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "a", "completion": "b~"}] * 50)
    weighted = f"stages.sft.data=[{{source: {short}, weight: 4}}, {long}]"
    run_here(small_recipe(data, weighted).until("sft"), store)
    assert [step["tokens"] for step in history(store, "sft")] == [4 * 6 + 7] * 6


@pytest.mark.parametrize(
    ("template", "lr", "head_lr"), [(None, 1e-4, 5e-4), (None, 1e-5, 1e-4), (None, 1e-3, 1e-3), (BARE, 1e-4, 1e-4)]
)
def test_the_lm_head_learns_faster_only_if_turn_tokens_are_added(template, lr, head_lr, data, store, tmp_path):
    before = stock_model(tmp_path / "base", tokenizer=stock_tokenizer(template), tie_word_embeddings=False).state_dict()
    settings = {"from": tmp_path / "base", "steps": 1, "warmup_steps": 0, "decay": 0, "lr": lr}
    rows = [{"prompt": "Hi", "completion": "Hello."}]
    sft_on(rows, data, store, tmp_path, *(f"stages.sft.{key}={value}" for key, value in settings.items()))
    after = tensors(store, "sft")
    # Adam's first update moves every weight that has a gradient by the learning rate.
    moved = {name: float((after[name][: len(old)] - old).abs().max()) for name, old in before.items()}
    assert [moved.pop("lm_head.weight"), moved.pop("model.embed_tokens.weight")] == pytest.approx(
        [head_lr] * 2, rel=0.02
    )
    assert max(moved.values()) == pytest.approx(lr, rel=0.02)
