"""Published sequence classifiers as rewards."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt
from pipeline.planning import fingerprints
from pipeline.rewards.loading import load_reward
from pipeline.store import Store
from pipeline.store.inputs import Folder
from tests.support.small import recipe_of, run_here, write_rows
from tests.support.stock import stock_model, stock_tokenizer, turns


def classifier(folder, *labels):
    tokenizer = stock_tokenizer(template=None)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(**shape, vocab_size=len(tokenizer), initializer_range=0.5, id2label=dict(enumerate(labels)))
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


def grpo_with(folder, reward):
    stock_model(folder / "policy")
    write_rows(folder / "prompts.jsonl", [{"prompt": "where?"}, {"prompt": "where does it live?"}])
    stage = {"from": "./policy", "data": "prompts.jsonl", "reward": reward, "steps": 1, "batch_size": 2}
    return recipe_of(folder, grpo=stage | {"max_new_tokens": 2})


def test_a_reward_model_without_a_chat_template_scores_the_prompt_and_the_completion_as_a_pair(tmp_path):
    model, tokenizer = classifier(tmp_path, "LABEL_0")
    prompts = ["where does it live?", "the fox"]
    expected = [model(**tokenizer(prompt, "the forest", return_tensors="pt")).logits.item() for prompt in prompts]
    reward = load_reward(Folder(str(tmp_path)), torch.float32, torch.device("cpu"))
    scores = reward([(Prompt(turns(prompt)), "the forest") for prompt in [*prompts, "long " * 999]])
    assert scores[:2] == pytest.approx(expected, abs=1e-4)
    assert scores[2] is not None


def test_a_toxicity_classifier_needs_a_negative_weight(tmp_path):
    classifier(tmp_path / "toxicity", "neutral", "toxic")
    store = Store(tmp_path / "store")
    with pytest.raises(UsageError, match=r"would reward `toxic`\. To reward `neutral`, give it a negative weight"):
        make_plan(grpo_with(tmp_path, "./toxicity"), store)
    assert make_plan(grpo_with(tmp_path, {"./toxicity": -1}), store).stages


def test_what_was_trained_on_scores_without_prompts_is_not_reused(tmp_path, monkeypatch):
    classifier(tmp_path / "scorer", "LABEL_0")
    recipe = grpo_with(tmp_path, "./scorer")
    store = Store(tmp_path / "store")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(fingerprints, "is_pair_model", lambda source: False)
        run_here(recipe, store)
    [planned] = make_plan(recipe, store).stages
    assert "without their prompts. `baton run --upgrade`" in planned.blocker
