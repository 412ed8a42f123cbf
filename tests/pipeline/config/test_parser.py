from pathlib import Path

import pytest

from pipeline.config.parser import load_recipe, parse_recipe
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError
from stages import KINDS
from tests.support.small import SHARED, small_recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.pretrain.stesp=3", r"stages.pretrain.stesp: unknown key. Did you mean `steps`"),
        ("stages.pretrain.model.layer=3", "Did you mean `layers`"),
        ("stages.sft.data={source: sft.jsonl, colums: {}}", "Did you mean `columns`"),
        ("resource.workers=2", "Did you mean `resources`"),
        ("stages.sfx={}", "Did you mean `sft`"),
        ("stages.sft.epochs=2", "only one of steps and epochs"),
        ("stages.sft.steps=true", "expected a number"),
        ("stages.sft.steps=0", "greater than 0"),
        ("stages.sft.lr=fast", "stages.sft.lr: expected a valid number"),
        ("stages.sft.checkpoint_every=soon", "such as 30s"),
        ("stages.sft.from=ppo", "does not come before"),
        ("stages.sft.max_length=65", "context is only 64"),
        ("stages.sft.require=los < 1", "Did you mean `loss`"),
        ("stages.sft.evaluate.rankings=rankings.jsonl", "does not fit"),
        ("stages.ppo.reward=sft", "needs a reward model"),
        ("stages.ppo.max_new_tokens=64", "leaves none"),
        ("stages.ppo.kl_coef=0.1", "only one of kl_target and kl_coef"),
        ("stages.pretrain.model.heads=3", "does not split"),
        ("resources.zero=0", "1, 2 or 3"),
        ("name=../outside", "cannot be a name"),
        ("steps", "not an override"),
        ("name.first=1", "Override that whole value"),
    ],
)
def test_a_mistake_is_named_with_what_to_do(data, override, message):
    with pytest.raises(UsageError, match=message):
        small_recipe(data, override)


def test_all_stages_mistakes_and_missing_files_come_in_one_error(data):
    with pytest.raises(UsageError, match=r"(?s)no-corpus.*stages.sft.epoch.*no-prompts"):
        small_recipe(
            data, "stages.tokenize.data=no-corpus/*.txt", "stages.sft.epoch=1", "stages.ppo.data=no-prompts.jsonl"
        )


def test_stages_start_from_the_nearest_earlier_sft_else_pretrain(data):
    recipe = small_recipe(
        data, "stages.again={kind: ppo, data: prompts.jsonl}", "stages.raw={kind: sft, data: sft.jsonl, from: pretrain}"
    )
    assert [stage.inputs for stage in recipe.stages.values()] == [
        {},
        {"corpus": "tokenize"},
        {"from": "pretrain"},
        {"from": "sft"},
        {"from": "sft", "reward": "reward"},
        {"from": "sft", "reward": "reward"},
        {"from": "pretrain"},
    ]


def test_a_stages_own_resources_are_laid_over_the_recipes(data):
    resources = small_recipe(data, "resources.zero=2", "stages.ppo.resources.micro_batch=4").stages["ppo"].resources
    assert (resources.zero, resources.micro_batch) == (2, 4)


def test_numbers_are_read_as_people_mean_them(data):
    assert parse_yaml("[3e-4, 010, 1_000, 1:30, 2026-01-01]", "") == [3e-4, 10, 1000, "1:30", "2026-01-01"]
    recipe = small_recipe(data, "stages.pretrain.steps=null", "stages.pretrain.tokens=1.5B")
    assert recipe.stages["pretrain"].config.tokens == 1_500_000_000


def test_a_repeated_key_is_an_error():
    with pytest.raises(UsageError, match="line 3: `lr` is given twice"):
        parse_yaml("sft:\n  lr: 1\n  lr: 2\n", "recipe.yaml")


def test_the_stored_form_of_a_recipe_means_the_same_from_any_folder(data):
    recipe = small_recipe(data, "evaluate.text=valid-*xt.jsonl", "stages.ppo.from=sft")
    assert parse_recipe(recipe.document, KINDS, folder=Path("/elsewhere")) == recipe


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared recipes")
@pytest.mark.parametrize("name", ["tiny", "reviews"])
def test_the_shared_recipes_parse(name):
    assert len(load_recipe(SHARED / "recipes" / f"{name}.yaml", KINDS).stages) == 5
