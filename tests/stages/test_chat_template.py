"""A stage's `chat_template`, given as a file or as another model."""

import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

from pipeline.core.errors import UsageError
from tests.support.small import history
from tests.support.stock import BARE, CHATML, stock_model, stock_tokenizer
from tests.support.tuning import Tuning, completion_loss, load

TURN_TOKENS = ["<start_of_turn>", "<end_of_turn>"]
GEMMA = CHATML.replace("<|im_start|>", TURN_TOKENS[0]).replace("<|im_end|>", TURN_TOKENS[1])


@pytest.fixture
def tuning(tmp_path):
    tuning = Tuning(tmp_path)
    stock_model(tuning.source)
    (tmp_path / "bare.jinja").write_text(BARE)
    stock_model(tmp_path / "other", tokenizer=stock_tokenizer(BARE))
    return tuning


def model_with_other_turn_tokens(folder):
    tokenizer = stock_tokenizer(GEMMA)
    tokenizer.add_tokens(TURN_TOKENS, special_tokens=True)
    tokenizer.eos_token = "<end_of_turn>"
    stock_model(folder, tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["bare.jinja", "./other"])
def test_the_template_is_trained_on_and_exported(tuning, name):
    template = BARE.replace(": ", ":\n")  # A space would share a token with the completion's first word.
    (tuning.folder / "bare.jinja").write_text(template)
    (tuning.folder / "other/chat_template.jinja").write_text(template)
    tokenizer = AutoTokenizer.from_pretrained(tuning.export(chat_template=name))
    assert tokenizer.chat_template == template
    loss = history(tuning.store, "tuned")[0]["loss"]
    assert loss == pytest.approx(completion_loss(load(tuning.source), tokenizer), abs=1e-4)


@pytest.mark.parametrize("kind", ["reward", "dpo"])
def test_preference_stages_export_the_template(tuning, kind):
    assert AutoTokenizer.from_pretrained(tuning.export(kind, chat_template="bare.jinja")).chat_template == BARE


def test_the_sources_named_templates_are_replaced_too(tuning):
    stock_tokenizer({"default": CHATML, "tool_use": "Tools: " + CHATML}).save_pretrained(tuning.source)
    assert AutoTokenizer.from_pretrained(tuning.export(chat_template="bare.jinja")).chat_template == BARE


def test_a_file_is_fingerprinted_by_its_text(tuning):
    tuning.export(chat_template="bare.jinja")
    shutil.copy(tuning.folder / "bare.jinja", tuning.folder / "renamed.jinja")
    assert tuning.action(chat_template="renamed.jinja") == "skip"
    assert tuning.action() == "run"
    (tuning.folder / "bare.jinja").write_text("Be brief. " + BARE)
    assert tuning.action(chat_template="bare.jinja") == "run"


def test_another_model_is_fingerprinted_by_its_files(tuning):
    tuning.export(chat_template="./other")
    shutil.copytree(tuning.folder / "other", tuning.folder / "renamed")
    assert tuning.action(chat_template="./renamed") == "skip"
    assert tuning.action() == "run"
    (tuning.folder / "other/chat_template.jinja").write_text("Be brief. " + BARE)
    assert tuning.action(chat_template="./other") == "run"


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_another_models_turn_tokens_are_added_and_end_a_completion(tuning, lora):
    model_with_other_turn_tokens(tuning.folder / "other")
    export = tuning.export(chat_template="./other", lora=lora)
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert tokenizer.tokenize("".join(TURN_TOKENS)) == TURN_TOKENS
    assert load(export).get_input_embeddings().num_embeddings >= len(tokenizer)
    assert tokenizer.convert_tokens_to_ids("<end_of_turn>") in GenerationConfig.from_pretrained(export).eos_token_id


def test_dpo_refuses_turn_tokens_that_it_cannot_teach(tuning):
    model_with_other_turn_tokens(tuning.folder / "other")
    with pytest.raises(UsageError, match=r"special tokens that the model lacks.*Set it on an `sft` stage"):
        tuning.export("dpo", chat_template="./other")


def test_a_model_without_a_template_is_refused(tuning):
    (tuning.folder / "other/chat_template.jinja").unlink()
    with pytest.raises(UsageError, match=r"`chat_template` names .*other, which has no chat template"):
        tuning.export(chat_template="./other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"there is no such file: .*own\.jinja"),
        ("", r"own\.jinja is not a Jinja template"),
        ("user: assistant:", r"own\.jinja is not a Jinja template"),
        ("{% for m in messages %}\n{{ m.content }\n{% endfor %}", "a mistake in line 2: unexpected '}'"),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endfor %}", "a mistake in line 1.*'endgeneration'"),
    ],
    ids=["missing", "empty", "prose", "unclosed-expression", "unclosed-generation"],
)
def test_a_bad_file_is_refused_with_the_recipe(tuning, text, message):
    if text is not None:
        (tuning.folder / "own.jinja").write_text(text)
    with pytest.raises(UsageError, match=f"(?s)chat_template.*{message}"):
        tuning.recipe(chat_template="own.jinja")


@pytest.mark.parametrize(
    ("text", "message"),
    [("{{ raise_exception('No system prompt') }}", "No system prompt"), ("{{ messages | shout }}", "shout")],
    ids=["raises", "unknown-filter"],
)
def test_a_template_that_fails_on_the_data_says_why(tuning, text, message):
    (tuning.folder / "own.jinja").write_text(text)
    with pytest.raises(UsageError, match=message):
        tuning.export(chat_template="own.jinja")


def test_transformers_own_tags_are_accepted(tuning):
    text = "{% for m in messages %}{%- generation -%}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    (tuning.folder / "own.jinja").write_text(text)
    assert tuning.recipe(chat_template="own.jinja").stages["tuned"].config.chat_template == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_template(tuning, encoding):
    (tuning.folder / "own.jinja").write_text(CHATML, encoding, newline="\r\n")
    assert tuning.recipe(chat_template="own.jinja").stages["tuned"].config.chat_template == CHATML
