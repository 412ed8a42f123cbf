"""Stages that begin from somebody else's model."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.store import Store
from pipeline.store import folders as folders_module
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import SMALL, distance, on_deepspeed, recipe_of, run_here, run_stages, snapshot, tensors
from tests.support.stock import CHATML, stock_model, stock_tokenizer, turns

SFT = SMALL["stages"]["sft"] | {"steps": 3}


@pytest.fixture
def base(tmp_path):
    stock_model(tmp_path / "base", tokenizer=stock_tokenizer(template=None), tie_word_embeddings=False)
    return str(tmp_path / "base")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_base_model_gets_a_template_and_embeddings_to_match_and_resumes_exactly(lora, base, data, tmp_path):
    stages = {"sft": SFT | {"from": base, "lora": lora}, "reward": SMALL["stages"]["reward"] | {"from": base}}
    store, broken = Store(tmp_path / "one"), Store(tmp_path / "other")
    run_here(recipe := recipe_of(data, **stages), store)
    folder, known = snapshot(store, "sft").folder, AutoTokenizer.from_pretrained(base)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert known.get_vocab().items() < tokenizer.get_vocab().items()
    assert model.lm_head.out_features == model.config.vocab_size == len(tokenizer)
    assert tokenizer.apply_chat_template(turns("a", "b"), tokenize=False) == "<s><|user|>a<|end|><|assistant|>b<|end|>"
    assert (end := tokenizer.convert_tokens_to_ids("<|end|>")) in model.generation_config.eos_token_id
    assert not torch.equal(*(tensors(store, name)["lm_head.weight"][end] for name in ("sft@2", "sft")))

    run_until_step(ProcessGroup(), recipe, broken, "sft", 1)
    run_here(recipe, broken)
    assert_same_bits(broken, store, stages)


@pytest.mark.slow
def test_embeddings_grow_alike_under_zero_3(base, data, tmp_path):
    one, two = Store(tmp_path / "one"), Store(tmp_path / "two")
    run_here(recipe_of(data, sft=SFT | {"from": base}), one)
    on_ranks(2, run_stages, recipe_of(data, *on_deepspeed(3), sft=SFT | {"from": base}), two)
    assert distance(tensors(one, "sft"), tensors(two, "sft")) < 1e-5


@pytest.mark.parametrize("template", [None, CHATML])
def test_pretraining_goes_on_from_a_model_with_no_other_stage_written(template, data, tmp_path):
    tokenizer = stock_tokenizer(template)
    tokenizer.pad_token = None
    before = stock_model(tmp_path / "m", "gpt2", tokenizer).transformer.wte.weight.detach()
    pretrain = {"from": str(tmp_path / "m"), "data": "corpus.jsonl", "steps": 2, "batch_size": 2}
    status = run_here(recipe_of(data, pretrain=pretrain, sft=SFT), store := Store(tmp_path / "store"))
    assert list(status.stages) == ["pretrain-tokens", "pretrain", "sft"]
    after = tensors(store, "pretrain")["transformer.wte.weight"]
    assert 0 < (after[: len(before)] - before).abs().max() < 1e-3
    kept = AutoTokenizer.from_pretrained(snapshot(store, "sft").folder)
    assert (len(kept), kept.chat_template == CHATML) == (len(after), bool(template))


CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({mark!r}).touch()
class Config(LlamaConfig):
    model_type = "homemade"
class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_when_asked_and_is_handed_on(data, tmp_path, monkeypatch):
    stock_model(folder := tmp_path / "m")
    (folder / "own.py").write_text(CODE.format(mark=str(mark := tmp_path / "ran")))
    own = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    recipe, store = recipe_of(data, sft=SFT | {"from": str(folder)}), Store(tmp_path / "store")
    with pytest.raises(UsageError, match="trust_remote_code: true"):
        run_here(recipe, store)
    assert not mark.exists()

    monkeypatch.setenv(folders_module.TRUST_VARIABLE, "1")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    run_here(recipe, store)
    assert (
        type(AutoModelForCausalLM.from_pretrained(snapshot(store, "sft").folder, trust_remote_code=True)).__name__
        == "Model"
    )
    (folder / "own.py").write_text(CODE.format(mark=str(mark)) + "# Edited.\n")
    assert make_plan(recipe, store).stages[0].action == "run"
