"""What `baton plan` makes of large models and their data, with no setting but eight H100s."""

import json
import re
from pathlib import Path

import pytest

from pipeline.config.shapes import Dimensions
from pipeline.config.stage import Lora
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.models import lora
from pipeline.models.sizes import adapter_parameters
from pipeline.models.spec import ModelSpec
from tests.support.command import here_json
from tests.support.shapes import (
    LFM2_1B,
    LLAMA_1B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_30B,
    SCORER,
    Planner,
    chat,
    pair,
    prompt,
    words,
)
from tests.support.templates import TEMPLATES

GRPO = {"reward": "builtin:exact", "max_new_tokens": 8192}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.models.trainability.check_trainable", lambda _: None)  # It is slow at these widths.
    return Planner(tmp_path)


def longest_row(stage):
    return int(re.search(r" x ([\d,]+) tokens", stage["layout_reason"])[1].replace(",", ""))


def unsharded(stage):
    return stage["memory_bytes"]["1"]


def test_many_short_rows_fit_where_rows_of_the_whole_context_would_not(plan):
    stage = plan("dpo", LLAMA_70B, [pair(5)] * 5100, {"workers": 24, "offload_optimizer": False})
    assert not stage["warnings"]
    assert longest_row(stage) < 100


def test_a_long_row_counts_wherever_it_is_and_by_its_own_tokens(plan):
    digits = chat(0)
    digits["messages"][1]["content"] = "1" * 9000  # Five times as many tokens to a byte as the other rows.
    assert longest_row(plan("sft", LLAMA_8B, [chat(5)] * 5100 + [digits])) == pytest.approx(9000, rel=0.01)


def test_a_prompt_that_will_be_dropped_does_not_count(plan):
    stage = plan("grpo", LLAMA_8B, [prompt(100), prompt(25_000)], max_length=32_768, **GRPO)
    assert longest_row(stage) == pytest.approx(8292, rel=0.01)


def reasoned_chat(replies, reasoning):
    messages = []
    for _ in range(replies):
        messages.append({"role": "user", "content": words(100)})
        messages.append({"role": "assistant", "reasoning_content": words(reasoning), "content": words(100)})
    return {"messages": messages}


@pytest.mark.parametrize(
    ("model", "template", "longest", "tokens"),
    [
        (LLAMA_8B, None, 12_000, 12_000),
        (LLAMA_8B, "qwen3", 3000, 12_900),  # Each reply is computed again, without its reasoning, as history.
        (LFM2_1B, "qwen3", 3000, 21_000),  # A hybrid computes the whole history for each reply.
    ],
)
def test_a_conversation_counts_as_the_sequences_that_its_template_makes(plan, model, template, longest, tokens):
    keys = {"chat_template": str(TEMPLATES[template])} if template else {"chat_template": DEFAULT_CHAT_TEMPLATE}
    stage = plan("sft", model, [reasoned_chat(10, 1000)] * 40, batch_size=4, **keys)
    assert longest_row(stage) == pytest.approx(longest, rel=0.15)
    assert stage["tokens"] / 40 == pytest.approx(tokens, rel=0.15)


def test_the_longest_reply_counts_beside_longer_conversations(plan):
    rows = [reasoned_chat(10, 1000)] * 40 + [reasoned_chat(2, 5000)]
    stage = plan("sft", LLAMA_8B, rows, chat_template=str(TEMPLATES["qwen3"]))
    assert longest_row(stage) == pytest.approx(5400, rel=0.05)


@pytest.mark.parametrize("tokens", [100, 1500])
def test_conversations_that_are_dropped_do_not_hide_the_longest_of_the_rest(plan, tokens):
    dropped = reasoned_chat(2, 1)
    dropped["messages"][0]["content"] = words(5000)
    rows = [chat(5)] * 100 + [reasoned_chat(2, tokens)] * 100 + [dropped] * 8
    stage = plan("sft", LLAMA_8B, rows, max_length=4096, chat_template=DEFAULT_CHAT_TEMPLATE)
    assert longest_row(stage) == pytest.approx(400 + 2 * tokens, rel=0.3)


def test_what_is_cut_off_a_conversation_does_not_count(plan):
    def tokens(tail):
        rows = [reasoned_chat(2, 1)] * 500 + [reasoned_chat(2, tail)] * 5
        return plan("sft", LLAMA_8B, rows, max_length=512, chat_template=DEFAULT_CHAT_TEMPLATE)["tokens"]

    assert tokens(50_000) == pytest.approx(tokens(500), rel=0.01)


def test_a_new_hybrid_has_the_parameters_that_transformers_gives_it(tmp_path):
    (tmp_path / "text.txt").write_text("Some text.")
    stages = {"tokenize": {"data": "text.txt", "vocab_size": 65_536}, "pretrain": {"model": {"config": LFM2_1B}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"stages": stages}))
    planned = here_json("plan", tmp_path / "recipe.yaml", "--store", tmp_path / "store")
    assert planned["stages"]["pretrain"]["parameters"] == pytest.approx(1.17e9, rel=0.01)


def test_a_config_that_leaves_sizes_to_transformers_is_planned(plan):
    text = {"hidden_size": 3840, "intermediate_size": 15_360, "num_attention_heads": 16, "num_key_value_heads": 8}
    stage = plan("sft", {"model_type": "gemma3_text", "num_hidden_layers": 48} | text, [chat(5)])
    assert stage["parameters"] == pytest.approx(11.77e9, rel=0.01)  # Gemma 3 12B, without its vision tower.
    assert stage["layout_reason"]


def test_each_frozen_model_counts_at_its_own_size(plan):
    small = plan.folder(LLAMA_1B | SCORER, "small")
    large = plan.folder(LLAMA_8B | SCORER, "large")

    def memory(**keys):
        return unsharded(plan("grpo", LLAMA_1B, [prompt(5)], {"micro_batch": 1, "zero": 1}, **keys))

    alone = memory(reward="builtin:exact")
    assert memory(reward=[small, large]) - alone == pytest.approx(2 * (1.236e9 + 7.505e9), rel=0.01)
    reference = plan.folder(LLAMA_8B, "reference")
    assert memory(reward="builtin:exact", reference=reference) - alone == pytest.approx(2 * 6.794e9, rel=0.01)


def test_a_critic_has_the_size_of_the_reward_model_that_it_starts_from(plan):
    def trained(reward_model):
        return plan("ppo", LLAMA_1B, [prompt(5)], reward=plan.folder(reward_model, "reward"))["checkpoint_bytes"] / 12

    assert trained(LLAMA_8B | SCORER) == pytest.approx(1.236e9 + 7.505e9, rel=0.01)
    assert trained(LLAMA_8B | SCORER | {"vocab_size": 32_000}) == pytest.approx(2 * 1.236e9, rel=0.01)


def test_a_custom_stages_reference_is_counted(plan, tmp_path):
    def memory(name, uses_reference):
        methods = "    def conversations(self, row): ...\n    def loss(self, row, logprobs, reference): ...\n"
        code = f"import baton\nclass Own(baton.Stage):\n    uses_reference = {uses_reference}\n{methods}"
        (tmp_path / name).write_text(code)
        return unsharded(plan("own", LLAMA_1B, [chat(5)], kind=f"{tmp_path / name}:Own"))

    assert memory("with_one.py", True) - memory("without.py", False) == pytest.approx(2 * 1.236e9, rel=0.01)


@pytest.mark.parametrize("targets", [[], ["q_proj", "v_proj"], ["gate_proj", "up_proj"], ["experts"]])
def test_an_adapter_is_counted_as_peft_makes_it(plan, targets):
    config = QWEN3_30B | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    model = ModelSpec(Path(plan.folder(config)), "chat").skeleton
    settings = Lora(rank=4, targets=targets)
    lora.adapt(model, settings)
    assert adapter_parameters(Dimensions.of(config), settings) == model.num_parameters(only_trainable=True)


def test_lora_counts_the_embeddings_that_it_trains_for_a_new_template(plan):
    def checkpoint(model):
        return plan("sft", model, [chat(5)], lora={"rank": 8})["checkpoint_bytes"]

    base = plan.folder(LLAMA_8B, "base", has_template=False)
    assert checkpoint(base) - checkpoint(LLAMA_8B) == 12 * 2 * 128_256 * 4096


def test_the_numbers_of_gpus_that_it_names_are_the_least_that_fit(plan):
    def on(workers):
        return plan("dpo", LLAMA_70B, [pair(5)], {"workers": workers, "gpu": "A100 40GB"})

    [warning] = on(8)["warnings"]
    offloading, without = map(int, re.search(r"fit on (\d+) .* offloaded .* or on (\d+) without", warning).groups())
    assert on(offloading - 8)["warnings"]
    assert f"On {without} of these GPUs it would not have to offload" in on(offloading)["layout_reason"]
    assert on(without - 8)["layout"]["offload_optimizer"]
    stage = on(without)
    assert not stage["warnings"]
    assert not stage["layout"]["offload_optimizer"]


def test_a_model_that_is_larger_than_a_gpu_can_neither_sample_nor_be_evaluated(plan, tmp_path):
    [warning] = plan("grpo", LLAMA_70B, [prompt(5)], **GRPO)["warnings"]
    assert "Sampling needs the whole model, 141 GB" in warning
    assert "`generator`" in warning
    (tmp_path / "text.txt").write_text("Some text.")
    [warning] = plan("sft", LLAMA_70B, [chat(5)], evaluate={"text": str(tmp_path / "text.txt")})["warnings"]
    assert "Evaluation needs the whole model" in warning
