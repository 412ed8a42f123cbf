import gzip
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
        ("stages.tokenize.deduplicate=fuzzy", "deduplicate: expected true, false or near"),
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


def aliases(first, template, levels=9):
    """A YAML list in which each item refers nine times to the one before."""
    items = [f"&a{level + 1} " + template % ", ".join([f"*a{level}"] * 9) for level in range(levels)]
    return f"[&a0 {first}, {', '.join(items)}]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (aliases("x", "[%s]"), "over 65,536 values"),
        (aliases("{x: 1}", "{<<: [%s]}"), "over 65,536 values"),
        (aliases("x" * 2000, "[%s]", levels=3), "over 1,048,576 characters"),
        ("&a [*a]", "contains itself"),
        (f"[&a {'[' * 150}{']' * 150}, {'[' * 150}*a{']' * 150}]", "over 200 levels"),
        ("{a: " * 1000, "over 200 levels"),
    ],
    ids=["lists", "merges", "text", "cycle", "deep-alias", "deep"],
)
def test_yaml_that_expands_beyond_the_limits_is_refused_in_a_file_or_an_override(tmp_path, data, value, message):
    (path := tmp_path / "recipe.yaml").write_text(f"seed: {value}")
    with pytest.raises(UsageError, match=message):
        load_recipe(path, KINDS)
    with pytest.raises(UsageError, match=message):
        small_recipe(data, f"seed={value}")


def test_ordinary_aliases_and_merges_still_work():
    assert parse_yaml("[&a {x: 1}, *a, {<<: *a, y: 2}]", "") == [{"x": 1}, {"x": 1}, {"x": 1, "y": 2}]


def test_a_recipe_is_refused_by_its_unpacked_size(tmp_path):
    (path := tmp_path / "recipe.yaml").write_bytes(gzip.compress((b"#" * 1023 + b"\n") * 1024) * 2048)
    with pytest.raises(UsageError, match="too long for a recipe"):
        load_recipe(path, KINDS)


@pytest.mark.parametrize(
    "override",
    [
        *(f"stages.pretrain.model.{key}=1e9" for key in ("layers", "width", "heads", "kv_heads", "context")),
        "stages.pretrain.model.config={num_hidden_layers: 1000000000}",
        "stages.pretrain.model={config: {model_type: gpt2, n_embd: 1e9}}",
        "stages.tokenize.vocab_size=1B",
        *(f"stages.{stage}.batch_size=1e9" for stage in ("pretrain", "sft", "reward", "ppo")),
        *(f"stages.sft.{key}=1e10" for key in ("max_length", "epochs", "lora.rank", "resources.workers")),
        "stages.grpo={data: prompts.jsonl, batch_size: 1e9}",
        "stages.grpo={data: prompts.jsonl, group_size: 1e9}",
        "stages.grpo={data: prompts.jsonl, batch_size: 1M, group_size: 1K}",
        pytest.param(f"stages.sft.steps={10**400}", id="steps"),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(data, override):
    with pytest.raises(UsageError, match=r"at most [0-9,]+"):
        small_recipe(data, override)
