"""What a chat template reads besides the conversation: the date, and `chat_template_kwargs`."""

from datetime import date

import pytest
from transformers import AutoTokenizer

from jobs.plan.plan import make_plan
from pipeline.data.template_variables import split_defaults, with_defaults
from pipeline.generation.replies import ReplyFormat
from pipeline.models import saving
from pipeline.models.frozen import spec_for_inference
from pipeline.models.loading import load_chat
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.store.inputs import Folder
from tests.support.small import history, recipe_of, run_here, snapshot, write_rows
from tests.support.stock import CHATML, stock_model, stock_tokenizer, turns
from tests.support.templates import TEMPLATES, template_model
from tests.support.tuning import Tuning

NO_THINKING = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(("name", "day"), [("llama3_2", "01 Jan 2026"), ("gptoss", "2026-01-01")])
def test_training_and_evaluation_have_one_date_on_every_day(tmp_path, name, day):
    chat = load_chat(template_model(tmp_path, name))
    [sequence], _ = chat.with_loss_mask(turns("Hi", "Hello."))
    assert day in chat.decode(sequence.ids)
    assert day in chat.decode(chat.prompt(turns("Hi")))


def test_a_model_that_is_served_is_told_todays_date(tmp_path):
    stock_model(tmp_path, tokenizer=stock_tokenizer("{{ strftime_now('%Y-%m-%d') }} " + CHATML))
    before = date.today()
    prompt = spec_for_inference(Folder(str(tmp_path))).chat.template.prompt(turns("Hi"))
    assert before <= date.fromisoformat(prompt.split()[0]) <= date.today()


@pytest.mark.parametrize("value", [False, None, 1.5, "it's \"%} é\n\\n🦊", {"a": [1, True]}])
def test_a_saved_default_reaches_the_template_and_is_read_back(value):
    saved = with_defaults("{{ mood == expected }}", {"mood": value})
    assert stock_tokenizer(saved).apply_chat_template(turns("Hi"), tokenize=False, expected=value) == "True"
    assert split_defaults(saved) == ("{{ mood == expected }}", {"mood": value})


def test_the_variables_of_training_are_the_defaults_of_the_export_and_of_later_stages(tmp_path):
    tuning = Tuning(tmp_path)
    template_model(tuning.source, "qwen3")
    export = tuning.export(chat_template_kwargs={"enable_thinking": False, "unread": 1})

    stock = AutoTokenizer.from_pretrained(export)
    options = {"add_generation_prompt": True, "tokenize": False}
    assert stock.apply_chat_template(turns("Hi"), **options).endswith(NO_THINKING)
    assert stock.apply_chat_template(turns("Hi"), **options, enable_thinking=True).endswith("assistant\n")

    spec = ModelSpec(snapshot(tuning.store, "tuned").folder, "chat")
    assert spec.chat.template.defaults == {"enable_thinking": False}
    assert spec.chat.template.prompt(turns("Hi")).endswith(NO_THINKING)
    assert spec.chat.template.prompt(turns("Hi"), {"enable_thinking": True}).endswith("assistant\n")
    assert spec.chat.tokenizer.chat_template == TEMPLATES["qwen3"].read_text()
    assert ReplyFormat(spec).parser([], []).feed("Hello.", "stop").content == "Hello."

    (tmp_path / "later").mkdir()
    later = Tuning(tmp_path / "later")
    later_export = later.export(**{"from": str(export)})
    assert history(later.store, "tuned")[0]["loss"] == pytest.approx(history(tuning.store, "tuned")[0]["loss"])
    assert AutoTokenizer.from_pretrained(later_export).chat_template == stock.chat_template


def test_a_model_that_was_saved_without_its_variables_stays_cached_with_a_warning(tmp_path, monkeypatch):
    tuning = Tuning(tmp_path)
    template_model(tuning.source, "qwen3")
    recipe = tuning.recipe(chat_template_kwargs={"enable_thinking": False})
    monkeypatch.setattr(saving, "with_defaults", lambda templates, defaults: templates)
    run_here(recipe, tuning.store)
    [planned] = make_plan(recipe, tuning.store).stages
    assert planned.action == "skip"
    assert "did not save `enable_thinking`" in planned.notices[0]


def test_a_trl_stage_trains_with_the_fixed_date_and_the_models_defaults_and_saves_them(tmp_path):
    check = "{% if strftime_now('%F') != '2026-01-01' or mood != 'calm' %}{{ raise_exception('Wrong') }}{% endif %}"
    template = with_defaults(check + CHATML, {"mood": "calm"})
    stock_model(tmp_path / "source", tokenizer=stock_tokenizer(template))
    write_rows(tmp_path / "rows.jsonl", [{"messages": turns("where?", "in the forest")}] * 2)
    stage = {
        "trainer": "SFTTrainer",
        "from": "./source",
        "data": "rows.jsonl",
        "batch_size": 2,
        "args": {"max_steps": 1},
    }
    store = Store(tmp_path / "store")
    run_here(recipe_of(tmp_path, trl=stage), store)
    assert snapshot(store, "trl").path("chat_template.jinja").read_text() == template
