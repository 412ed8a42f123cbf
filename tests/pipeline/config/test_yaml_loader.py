from typing import Any

import pytest

from jobs.experiments.sweep import Sweep, grid, parse_axis
from pipeline.config.values import BaseConfig, TemplateKwargs
from pipeline.config.yaml_loader import dump_yaml, parse_yaml
from pipeline.core.errors import UsageError
from tests.support.small import small_recipe


class Block(BaseConfig):
    flag: bool = True
    flag_or_words: bool | list[str] = True
    language: str = "en"
    languages: tuple[str, ...] = ()
    kwargs: TemplateKwargs | None = None
    anything: Any = None


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("{flag: no, flag_or_words: Yes}", {"flag": False, "flag_or_words": True}),
        ("{language: no, languages: [no, NO]}", {"language": "no", "languages": ["no", "NO"]}),
        ("kwargs: {thinks: off, saves: 'no', no: !!str no}", {"kwargs": {"thinks": False, "saves": "no", "no": "no"}}),
        ("anything: [{deep: on}]", {"anything": [{"deep": True}]}),
    ],
)
def test_yes_and_no_are_booleans_only_where_a_flag_may_stand(text, settings):
    parsed = parse_yaml(text, "")
    for value in (parsed, parse_yaml(dump_yaml(parsed), "")):
        assert Block.model_validate(value).model_dump(mode="json", exclude_unset=True) == settings


def test_no_means_false_in_a_recipe_and_never_names_a_wandb_project(data):
    keys = ("chat_template_kwargs.enable_thinking", "stages.tokenize.decontaminate", "stages.sft.stop_on_divergence")
    with_words = small_recipe(data, *(f"{key}=no" for key in keys))
    assert with_words == small_recipe(data, *(f"{key}=false" for key in keys))
    with pytest.raises(UsageError, match="wandb: expected a valid string"):
        small_recipe(data, "logging.wandb=no")


def test_yes_and_no_are_flags_in_a_sweep_too(data, trained):
    key = "chat_template_kwargs.enable_thinking"
    settings = grid([parse_axis(f"{key}=yes,no")])
    on, off = Sweep.plan(lambda more: small_recipe(data, *more), settings, "sft.loss", "sft", trained).points
    assert (on.settings, off.settings) == ({key: True}, {key: False})
    assert off.plan.recipe.stages["sft"].config.chat_template_kwargs == {"enable_thinking": False}


def test_an_emoji_survives_being_escaped_as_json():
    assert parse_yaml(dump_yaml({"text": "🙂"}), "") == {"text": "🙂"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2", "line 5: `y` is given twice"),
        ("a: &a {x: 1}\nb:\n  <<: *a\n  <<: *a", "line 4: `<<` is given twice"),
        ("a: &a 1\nb: &a 2", "line 2: `&a` is given twice"),
        ("a:\n\tb: 1", "line 2: .* not tabs"),
        ("a: !!bool maybe", "is not YAML"),
    ],
)
def test_a_mistake_is_explained(text, message):
    with pytest.raises(UsageError, match=message):
        parse_yaml(text, "recipe.yaml")
