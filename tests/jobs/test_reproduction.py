"""`baton show --recipe` prints a recipe that gives the same files in an empty store."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from jobs.plan.plan import make_plan
from jobs.plan.published import LocalNames
from jobs.plan.reproduction import recipe_text
from jobs.submit.portable import portable
from pipeline.config.parser import load_recipe, parse_recipe
from pipeline.config.yaml_loader import parse_yaml
from pipeline.store import Store
from pipeline.store.inputs import HubModel, find_input
from pipeline.store.manifest import InputRef
from stages import KINDS
from tests.support.command import here, here_json
from tests.support.small import checksums, recipe_of, run_here, small_recipe, snapshot, write_rows

OLD_STORE = Path(__file__).parents[1] / "pipeline/store/format-1-full"
MODEL = {"layers": 1, "width": 16, "heads": 2, "context": 64}
SHORT = {"steps": 2, "batch_size": 4}
RULES = """
import baton

def brief(prompt, completion):
    return -len(completion)

class Scaled(baton.Stage):
    factor: float = 1.0
    api_key: str = ""
    word_lists: list[str] = []

    def conversations(self, row):
        return [row.messages]

    def loss(self, row, logprobs, reference):
        return -self.factor * logprobs[0].mean()
"""


def printed(store, name, **options):
    return recipe_text(name, snapshot(store, name), store, **options)


def repeat(text, folder):
    """Run a printed recipe in an empty store, as its comments say."""
    path = folder / "again.yaml"
    path.write_text(text)
    store = Store(folder / "empty")
    recipe = load_recipe(path, KINDS)
    for until, tag in re.findall(r"baton run FILE --until (\S+) --tag (\S+)", text):
        run_here(recipe.until(until), store, tag=tag)
    run_here(recipe, store)
    return store


def test_the_recipe_of_ppo_needs_no_runs_and_has_the_resolved_settings(store, tmp_path):
    shutil.rmtree(store.root / "runs")
    text = here_json("show", "small/ppo", "--recipe", store=store)["recipe"]
    sft = snapshot(store, "sft").manifest
    assert parse_yaml(text, "")["stages"]["sft"]["lr"] == sft.details.settings["lr"] > 0
    assert sft.origin.data[0].digest in text
    assert "Warning" not in text
    assert checksums(repeat(text, tmp_path), "ppo") == checksums(store, "ppo")


def test_weights_filters_and_best_are_repeated_though_the_corpus_was_cached_with_other_weights(data, tmp_path):
    rows = [{"story": f"Story {number} is about a fox. " * 4, "stars": number % 5} for number in range(80)]
    stories = write_rows(tmp_path / "stories.jsonl", rows)

    def recipe(weight):
        extra = {"source": str(stories), "columns": {"text": "story"}, "filter": "stars > 1", "weight": weight}
        pretrain = {
            "model": MODEL,
            "steps": 4,
            "batch_size": 4,
            "mixture": [{"at": 2, "weights": {"stories": 1}}],
            "best": "max text.bits_per_byte",
            "evaluate": {"every": 2},
        }
        tokenize = {"data": ["corpus.jsonl", extra], "vocab_size": 300, "decontaminate": True}
        evaluate = f"evaluate={{text: {write_rows(tmp_path / 'test.jsonl', [{'text': rows[2]['story']}])}}}"
        return recipe_of(data, evaluate, tokenize=tokenize, pretrain=pretrain)

    store = Store(tmp_path / "store")
    run_here(recipe(1).until("tokenize"), store)
    run_here(recipe(7), store)
    assert snapshot(store, "pretrain").manifest.metrics["best_step"] == 2
    text = printed(store, "small/pretrain")
    assert "Warning" not in text
    assert checksums(repeat(text, tmp_path), "pretrain") == checksums(store, "pretrain")
    phases = [{"at": 0, "weights": {"corpus": 1, "stories": 7}}, {"at": 2, "weights": {"corpus": 0, "stories": 1}}]
    assert here_json("show", "small/pretrain", store=store)["settings"]["mixture"] == phases


def test_ancestors_of_another_recipe_keep_their_seeds_and_checkpoints(store, data, tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    rewards = {"reward": 1, f"{tmp_path}/rules.py:brief": 0.5, "small/reward:v1": 2}
    sampling = {"data": "prompts.jsonl", "max_new_tokens": 4}
    stages = {
        "sft": {"from": "small/sft@4", "data": "sft.jsonl", "lora": {"rank": 2}, **SHORT},
        "sample": {"from": ["sft", "small/sft:v1"], "limit": 6, **sampling},
        "rank": {"reward": "small/reward:v1"},
        "reward": {"data": ["rank", "rankings.jsonl"], "lora": {"rank": 2}, **SHORT},
        "dpo": {"data": "rank", **SHORT},
        "own": {"kind": f"{tmp_path}/rules.py:Scaled", "from": "dpo", "data": "sft.jsonl", "factor": 2, **SHORT},
        "grpo": {"from": "own", "reference": "sft", "reward": rewards, "group_size": 2, **sampling, **SHORT},
    }
    run_here(recipe_of(data, "name=other", "seed=5", **stages), store)
    text = printed(store, "other/grpo:v1")
    assert checksums(repeat(text, tmp_path), "other/grpo") == checksums(store, "other/grpo")


def test_data_that_is_not_what_the_version_read_is_named(store, data, tmp_path):
    folder = tmp_path / "chats"
    folder.mkdir()
    for name in ("kept", "edited", "removed"):
        shutil.copy(data / "sft.jsonl", folder / f"{name}.jsonl")
    run_here(recipe_of(data, sft={"from": "small/pretrain", "data": ["sft.jsonl", str(folder)], **SHORT}), store)
    assert "Warning" not in here("show", "small/sft", "--recipe", store=store).output

    write_rows(folder / "edited.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    (folder / "removed.jsonl").rename(folder / "added.jsonl")
    shown = here("show", "small/sft", "--recipe", store=store)
    changes = re.findall(r"(\w+)\.jsonl (is new|has changed|has gone)", shown.stdout)
    assert changes == [("added", "is new"), ("edited", "has changed"), ("removed", "has gone")]
    assert "Warning" in shown.stderr
    assert str(folder) not in printed(store, "small/sft", published=True)


def test_a_checkpoint_is_repeated_on_its_whole_schedule(trained, tmp_path):
    again = repeat(printed(trained, "small/pretrain@4"), tmp_path)
    assert checksums(again, "small/pretrain@4") == checksums(trained, "small/pretrain@4")


def test_the_judge_that_picked_the_best_step_is_an_ancestor(store, data, tmp_path):
    evaluate = {"prompts": "prompts.jsonl", "judge": "small/reward", "every": 1, "limit": 4, "max_new_tokens": 4}
    sft = {"from": "small/pretrain", "data": "sft.jsonl", "best": "prompts.reward", "evaluate": evaluate, **SHORT}
    run_here(recipe_of(data, "name=picked", sft=sft), store)
    stages = parse_recipe(parse_yaml(printed(store, "picked/sft"), ""), KINDS).stages
    assert list(stages) == ["tokenize", "pretrain", "small-sft", "reward", "sft"]
    assert stages["sft"].evaluations[0].inputs == {"judge": "reward"}


def test_a_branch_is_repeated(store, data, tmp_path):
    sft = {"branch": "small/sft:v1@4", "data": "sft.jsonl", "steps": 7, "batch_size": 5, "lr": 1e-4}
    run_here(recipe_of(data, sft=sft), store)
    assert checksums(repeat(printed(store, "small/sft"), tmp_path), "sft") == checksums(store, "sft")


def test_a_trl_stage_keeps_its_global_batch(store, data, tmp_path):
    args = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run_here(
        recipe_of(data, trl={"trainer": "SFTTrainer", "from": "small/sft", "data": "sft.jsonl", "args": args}), store
    )
    text = printed(store, "small/trl")
    trl = parse_recipe(parse_yaml(text, ""), KINDS, ["resources.engine=deepspeed", "resources.workers=2"]).stages["trl"]
    assert trl.config.global_batch(trl.resources) == 4
    assert checksums(repeat(text, tmp_path), "trl") == checksums(store, "trl")


def test_continued_pretraining_is_repeated(store, data, tmp_path):
    run_here(
        recipe_of(data, "name=more", pretrain={"from": "small/pretrain:v1", "data": "corpus.jsonl", **SHORT}), store
    )
    again = repeat(printed(store, "more/pretrain"), tmp_path)
    assert checksums(again, "more/pretrain") == checksums(store, "more/pretrain")


def test_an_export_has_the_weights_and_a_recipe_without_paths_or_secrets(store, data, tmp_path):
    private = tmp_path / "private"
    private.mkdir()
    (private / "rules.py").write_text(RULES)
    write_rows(private / "sft.jsonl", [{"prompt": f"Say {number}", "completion": str(number)} for number in range(30)])
    sources = [{"source": "sft.jsonl", "weight": 3}, str(private / "sft.jsonl")]
    own = {"kind": f"{private}/rules.py:Scaled", "from": "small/pretrain", "data": sources, "api_key": "s3cr3t-k3y"}
    own["word_lists"] = [f"{private}/sft.jsonl"]
    run_here(recipe_of(data, own=own | SHORT), store)
    folder = tmp_path / "export"
    here("export", "small/own", folder, store=store)
    text = (folder / "recipe.yaml").read_text()
    assert "s3cr3t" not in text + printed(store, "small/own")
    assert str(private) not in text + (folder / "README.md").read_text()
    assert str(data) not in text
    assert "weights:\n      - 3.0\n      - 1.0" in (folder / "README.md").read_text()

    (folder / "2").mkdir()
    shutil.copy(private / "sft.jsonl", folder / "2")
    for path in (data / "sft.jsonl", data / "corpus.jsonl", private / "rules.py"):
        shutil.copy(path, folder)
    assert checksums(repeat(text, folder), "own") == checksums(store, "own")


@pytest.mark.parametrize(
    ("value", "reduced"),
    [
        ("/home/ann/web/**/*.jsonl", "./web/**/*.jsonl"),
        ("https://ann:pw@example.com/private/a.jsonl?sig=1", "./a.jsonl"),
        ("/home/ann/model", "./model"),
        ("hf://owner/name", "hf://owner/name"),
        ("/no_think", "/no_think"),
    ],
)
def test_only_locations_are_reduced(value, reduced):
    assert LocalNames().reduced(value) == reduced


def test_a_submitted_version_is_repeated_from_its_uploads(data, tmp_path):
    store = Store(tmp_path / "store")
    document = portable(make_plan(small_recipe(data).until("pretrain"), store), store, print)
    run_here(parse_recipe(document, KINDS).until("pretrain"), store)
    text = printed(store, "small/pretrain")
    assert "`baton submit`" in text
    assert checksums(repeat(text, tmp_path), "pretrain") == checksums(store, "pretrain")
    assert "source: ./corpus.jsonl" in printed(store, "small/pretrain", published=True)


def test_hub_models_and_judges_are_pinned(trained, tmp_path):
    commit = "1" * 40
    original = snapshot(trained, "ppo")
    inputs = {"from": InputRef(name="org/model", digest=commit), "reward": InputRef(name="judge:a", digest="0")}
    judge = {"url": "http://inside.example/v1", "model": "1e3"}
    record = original.manifest.details.recipe.model_copy(update={"judges": {"a": judge}})
    changes = {
        "origin": original.manifest.origin.model_copy(update={"inputs": inputs}),
        "details": original.manifest.details.model_copy(update={"recipe": record}),
    }
    changed = replace(original, manifest=original.manifest.model_copy(update=changes))
    recipe = parse_recipe(parse_yaml(recipe_text("small/ppo:v1", changed, trained), ""), KINDS)
    assert recipe.document["judges"] == {"a": judge}
    assert find_input(recipe.stages["ppo"].inputs["from"], trained, pin=True) == HubModel("org/model", commit)
    assert "inside.example" not in recipe_text("small/ppo:v1", changed, trained, published=True)


@pytest.mark.parametrize("has_runs", [True, False])
def test_an_earlier_release_gets_a_recipe_that_says_what_may_differ(tmp_path, has_runs):
    store = Store(shutil.copytree(OLD_STORE, tmp_path / "old") / "store")
    if not has_runs:
        shutil.rmtree(store.root / "runs")
    texts = {reference.stage: printed(store, str(reference)) for reference, _ in store.artifacts()}
    assert "people's rankings of full/sample:v1" in texts["judged"]
    assert "Revision 1 of `sft` made it" in texts["sft"]
    assert ("No record of its recipe" in texts["sft"]) != has_runs
    for stage, text in texts.items():
        document = parse_yaml(text, stage)
        assert list(document["stages"])[-1] == stage
        if has_runs:
            folder = str(Path(document["stages"]["tokenize"]["data"][0]["source"]).parent)
            parse_recipe(parse_yaml(text.replace(folder, str(store.root.parent)), stage), KINDS)
