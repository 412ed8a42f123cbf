"""`reference`: the model that the KL, or DPO's log-ratio, is measured from."""

import math

import pytest

from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.store import Store
from tests.support.small import checksums, history, recipe_of, run_here, small_recipe
from tests.support.stock import stock_model, stock_tokenizer

RL = {"data": "prompts.jsonl", "reward": "small/reward", "steps": 1, "batch_size": 4, "max_new_tokens": 4}
BLOCKS = {"ppo": RL, "grpo": RL | {"group_size": 2}, "dpo": {"data": "rankings.jsonl", "steps": 1, "batch_size": 4}}


def one_stage(data, kind, name="next", **settings):
    return recipe_of(data, f"name={name}", **{kind: {"from": "small/sft"} | BLOCKS[kind] | settings})


@pytest.mark.parametrize(("kind", "lora"), [("ppo", None), ("grpo", {"rank": 2}), ("dpo", {"rank": 2})])
def test_the_first_step_is_measured_from_the_reference_and_names_it(data, store, kind, lora):
    status = run_here(one_stage(data, kind, reference="small/pretrain", lora=lora), store)
    [first] = history(store, f"next/{kind}")
    assert abs(first["margin" if kind == "dpo" else "kl"]) > 1e-3
    assert any("measured from small/pretrain:v1" in notice for notice in status.stages[kind].notices)


def test_naming_the_starting_model_changes_nothing(data, store):
    run_here(one_stage(data, "dpo", "named", reference="small/sft"), store)
    run_here(one_stage(data, "dpo", "default"), store)
    assert checksums(store, "named/dpo") == checksums(store, "default/dpo")
    assert history(store, "named/dpo")[0]["loss"] == pytest.approx(math.log(2))


def test_a_reference_may_have_another_architecture(data, store, tmp_path):
    tokenizer = stock_tokenizer()
    stock_model(tmp_path / "policy", tokenizer=tokenizer)
    stock_model(tmp_path / "other", "gpt2", tokenizer=tokenizer)
    models = {"from": str(tmp_path / "policy"), "reference": str(tmp_path / "other")}
    run_here(one_stage(data, "dpo", **models), store)
    assert abs(history(store, "next/dpo")[0]["margin"]) > 1e-3


def test_the_plan_refuses_another_vocabulary(data, trained, fresh, tmp_path):
    stock_model(tmp_path / "other")
    recipe = small_recipe(data, f"stages.ppo.reference={tmp_path / 'other'}")
    for store in (trained, fresh(), Store(tmp_path / "empty")):
        with pytest.raises(UsageError, match=r"stages.ppo.reference.*another vocabulary"):
            make_plan(recipe, store)
    make_plan(small_recipe(data, "stages.ppo.reference=pretrain"), fresh())


def test_an_evaluation_has_the_stages_reference_by_default(data):
    recipe = small_recipe(data, "stages.ppo.reference=pretrain", "stages.ppo.evaluate.prompts=prompts.jsonl")
    [evaluation] = recipe.stages["ppo"].evaluations
    assert evaluation.inputs["reference"] == "pretrain"


def test_the_plan_says_that_a_checkpoint_becomes_the_reference(data, trained):
    def said(**settings):
        warnings = make_plan(one_stage(data, "ppo", **settings), trained).warnings
        return " ".join(warning for warning in warnings if "measured from" in warning)

    warning = said(**{"from": "small/ppo@4"})
    assert all(words in warning for words in ("checkpoint small/ppo@4", "`reference`", "`branch: small/ppo@4`"))
    assert not said(**{"from": "small/ppo@4", "reference": "small/sft"})
    assert not said(**{"from": "small/sft@4"})
    assert not said()
