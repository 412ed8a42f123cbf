"""Environments in `plan`, `sample` and evaluations."""

import json

import pytest

from jobs.plan.plan import make_plan
from jobs.submit.portable import portable
from pipeline.config.parser import parse_recipe
from pipeline.core.errors import UsageError
from pipeline.evaluation.context import EvalModel
from pipeline.store import Store
from stages import KINDS
from tests.support.command import here, here_json
from tests.support.episodes import SHOP, call, character_ids, turn_of
from tests.support.scripted import ScriptedGenerator
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.templates import template_model

JUDGES = """
def asked(environments, **kwargs):
    return [10 * len(environment.asked) for environment in environments]
"""
# `reset` gives their prompts.
ROWS = [{"item": "fig", "answer": "7"}, {"prompt": None, "item": "nut", "answer": "8"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(template_model(tmp_path_factory.mktemp("model"), "qwen3"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP + JUDGES)
    write_rows(tmp_path / "tasks.jsonl", ROWS)
    return tmp_path


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def shopper(monkeypatch):
    """Every model asks for the item's price, and then repeats the result."""

    def generator(model, *, compiled, batch_invariant):
        assert batch_invariant
        chat = model.spec.chat

        def script(request):
            text = chat.decode(request.prompt)
            if turn_of(request):
                return character_ids(chat, text.rpartition("<tool_response>")[2].split()[0])
            return character_ids(chat, call("price", item=text.rpartition("It is a ")[2][:3]))

        return ScriptedGenerator(script, model.spec.stop_ids, burst=16)

    monkeypatch.setattr(EvalModel, "generator", generator)


def evaluated(model, folder, store, *arguments):
    environment = "--environment", f"{folder}/shop.py:Shop"
    return json.loads(here("eval", model, *environment, *arguments, "--json", store=store).stdout)


@pytest.mark.usefixtures("shopper")
def test_answers_grades_an_episodes_last_turn(model, folder, store):
    arguments = "--answers", folder / "tasks.jsonl"
    metrics = evaluated(model, folder, store, *arguments, "-o", folder / "out.jsonl")
    names = ("right", "turns", "tool_calls", "tool_errors", "environment_reward")
    assert [metrics[f"answers.{name}"] for name in names] == [0.5, 2, 1, 0, 1]
    sample = json.loads((folder / "out.jsonl").read_text().splitlines()[1])
    assert [message["content"] for message in sample["messages"]] == [" It is a nut.", "", "9", "9"]

    cut_short = evaluated(model, folder, store, *arguments, "--max-turns", 1)
    assert (cut_short["answers.wrong"], cut_short["answers.ended_by_max_turns"]) == (1, 1)
    (folder / "shop.py").write_text(SHOP.replace("9", "8"))
    assert evaluated(model, folder, store, *arguments)["answers.right"] == 1


@pytest.mark.usefixtures("shopper")
def test_a_judge_may_ask_for_the_environments(model, folder, store):
    judge = "--judge", f"{folder}/shop.py:asked"
    metrics = evaluated(model, folder, store, "--prompts", folder / "tasks.jsonl", *judge, "--reference", model)
    assert (metrics["prompts.reward"], metrics["prompts.win_rate"]) == (10, 0.5)
    assert metrics["prompts.length"] == len(call("price", item="fig")) + 3
    assert metrics["prompts.kl"] > 0


@pytest.mark.usefixtures("shopper")
def test_sample_keeps_transcripts_and_runs_again_when_the_environment_changes(model, folder, store):
    sample = {"from": model, "data": "tasks.jsonl", "replies": 2, "environment": "shop.py:Shop"}
    run_here(recipe_of(folder, sample=sample), store)
    artifact = snapshot(store, "sample")
    row = json.loads(artifact.path("samples.jsonl").read_text().splitlines()[0])
    assert (row["samples"], row["models"]) == (["7", "7"], [model, model])
    assert [(len(episode["messages"]), episode["reward"]) for episode in row["episodes"]] == [(4, 1), (4, 1)]
    assert (artifact.manifest.metrics["turns"], artifact.manifest.metrics["ended_by_answer"]) == (2, 1)

    def action(**changes):
        return make_plan(recipe_of(folder, sample=sample | changes), store).stages[0].action

    assert action() == "skip"
    assert action(max_turns=2) == "run"
    (folder / "shop.py").write_text(SHOP)
    assert action() == "run"


@pytest.mark.parametrize(
    ("old", "new", "changes", "message"),
    [
        ("self.asked = []", "row['shelf']", {}, r"(?s)Shop.reset raised KeyError: 'shelf'.*shop.py\", line 4"),
        ("get_reward", "_reward", {}, r"`Shop` has no `get_reward\(\)`"),
        ("get_reward", "_reward", {"reward": "builtin:exact", "require": "rewards.Shop > 0"}, "no `rewards.Shop`"),
        ('f" It is a {item}."', "None", {}, "returned no text, and the row .* has no `prompt`"),
        ("", "", {"max_length": 300}, "with the tools' schemas, none of the first 2 prompts"),
        ("", "", {"environment": "shop.py:Shp"}, "defines no `Shp`"),
        ("", "", {"environment": "Shop"}, "expected `file.py:name`"),
    ],
)
def test_plan_tries_the_environment(old, new, changes, message, model, folder, store):
    (folder / "shop.py").write_text(SHOP.replace(old, new))
    grpo = {"from": model, "data": "tasks.jsonl", "environment": "shop.py:Shop"} | changes
    with pytest.raises(UsageError, match=message):
        make_plan(recipe_of(folder, grpo=grpo), store)


def test_plan_takes_an_environment_that_makes_up_its_tasks_and_warns_if_a_groups_differ(model, folder, store):
    write_rows(folder / "tasks.jsonl", [{}])
    grpo = {"from": model, "environment": "shop.py:Shop", "steps": 3}
    with pytest.raises(UsageError, match="makes up its own tasks"):
        recipe_of(folder, grpo=grpo)
    (folder / "recipe.yaml").write_text(json.dumps({"stages": {"grpo": grpo | {"data": "tasks.jsonl"}}}))
    assert "different tasks" not in here("plan", folder / "recipe.yaml", store=store).output
    (folder / "shop.py").write_text("import random" + SHOP.replace("{item}.", "{random.random()}."))
    assert "different tasks" in here("plan", folder / "recipe.yaml", store=store).output


def test_data_and_overlap_read_tasks_that_have_no_prompt(model, folder, store):
    story = "A fig fell from the tree by the old wall."
    write_rows(folder / "tasks.jsonl", [{"story": story}])
    write_rows(folder / "corpus.jsonl", [{"text": story}])
    assert len(here_json("data", folder / "tasks.jsonl", "--as", "tasks", "--dump")["rows"]) == 1
    overlap = "--overlap", "--corpus", folder / "corpus.jsonl", "--max-new-tokens", 1
    assert evaluated(model, folder, store, "--prompts", folder / "tasks.jsonl", *overlap)["overlap.prompts"] == 1


@pytest.mark.usefixtures("shopper")
def test_a_submitted_recipe_runs_its_environment_from_the_store(model, folder, store):
    recipe = recipe_of(folder, sample={"from": model, "data": "tasks.jsonl", "environment": "shop.py:Shop"})
    document = portable(make_plan(recipe, store), store, print)
    (folder / "shop.py").rename(folder / "away.py")
    run_here(parse_recipe(document, KINDS), store)
    (folder / "away.py").rename(folder / "shop.py")
    assert make_plan(recipe, store).stages[0].action == "skip"


def test_an_evaluation_has_its_stages_tools_unless_it_names_its_own(model, folder):
    def evaluation(**keys):
        grpo = {"from": model, "data": "tasks.jsonl", "environment": "shop.py:Shop", "max_turns": 3}
        recipe = recipe_of(folder, grpo=grpo | {"evaluate": {"answers": "tasks.jsonl", **keys}})
        return recipe.stages["grpo"].evaluations[0]

    assert (list(evaluation().inputs), evaluation().options["max_turns"]) == (["environment"], 3)
    assert (evaluation().has_baseline_on("chat"), evaluation().has_baseline_on("base")) == (True, False)
    assert evaluation(max_turns=5).options["max_turns"] == 5
    assert (evaluation(tools=[]).inputs, "max_turns" in evaluation(tools=[]).options) == ({}, False)
