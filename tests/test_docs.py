"""The manual says what the product does."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
import yaml
from jupyter_client import KernelManager
from safetensors.torch import load_file
from typer.main import get_command

from baton.cli import app
from jobs.plan.recipes import BUILT_IN
from tests.support.command import here, here_json, wait_until
from tests.support.small import SMALL, recipe_of, run_here, small_recipe, tensors, write_rows
from tests.support.stock import turns

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These need Ray, a server, a cluster or the Hub. Their own tests run them, and here only their options are checked.
SLOW = re.compile(
    r"baton (run|sweep|forecast|submit|doctor|jobs|serve|plan rounds|rollouts (arithmetic|agent)|label \S+$)"
    r"|openai-community|HuggingFaceTB"
)


def blocks(language):
    found = (re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES)
    return [text for each in found for kind, text in each if kind == language]


COMMANDS = [
    shlex.split(line.partition(" > ")[0], comments=True)
    for block in blocks("")
    for line in block.splitlines()
    if line.startswith("baton ") and "└" not in block
]


@pytest.fixture(scope="module")
def schema():
    jsonschema.Draft202012Validator.check_schema(found := json.loads(here("schema").stdout))
    return found


def test_the_quick_commands_and_the_python_example_run(data, store, tmp_path, monkeypatch):
    folder = shutil.copytree(data, tmp_path / "mine")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BATON_STORE", str(store.root))
    (folder / "recipe.yaml").write_text(json.dumps(SMALL | {"name": "mine"}))
    (folder / "ratings.csv").write_text("prompt,response,score\nWhere?,Here.,2\nWhere?,No.,1\n")
    (folder / "rules.py").write_text("def polite(prompt, reply):\n    return 'please' in reply\n")
    shutil.copy("valid-text.jsonl", "valid.jsonl")
    shutil.copy("prompts.jsonl", "valid-prompts.jsonl")
    sample = {"data": "prompts.jsonl", "max_new_tokens": 4}
    run_here(recipe_of(folder, "name=mine", **SMALL["stages"], sample=sample), store)

    quick = [command for command in COMMANDS if not SLOW.search(" ".join(command))]
    assert len(quick) > 10
    for command in quick:
        shutil.rmtree("model", ignore_errors=True)
        here(*(word.replace("@200", "@6") for word in command[1:]), stdin="Hello\n")
    example = {}
    for marker in ("load_recipe", "baton.evaluate"):
        exec(next(text for text in blocks("python") if marker in text), example)
    assert example["metrics"] == here_json("eval", "mine/sft", "--text", "valid.jsonl", "--limit", 20)
    assert len(example["replies"]) == 2
    assert example["history"].loc[6, "loss"] == example["artifact"].metrics["loss"]
    assert example["artifact"].name == "mine/sft:v1"
    assert example["artifact"].metrics["loss"] == here_json("status")["stages"]["sft"]["metrics"]["loss"]


def test_every_command_shown_has_those_options_and_every_commands_help_has_an_example():
    top = get_command(app).commands
    commands = top | {f"jobs {name}": each for name, each in top.pop("jobs").commands.items()}
    for _, *words in COMMANDS:
        command = commands.get(" ".join(words[:2])) or commands[words[0]]
        assert {word for word in words if word.startswith("--")} <= {
            name for each in command.params for name in each.opts
        }
    assert [
        name
        for name, each in commands.items()
        if not each.hidden and name != "jobs" and f"Example: baton {name}" not in each.help
    ] == []


def test_the_recipe_reference_has_the_schemas_keys_and_defaults_and_no_others(schema):
    section = (ROOT / "docs/reference.md").read_text().partition("\n## Recipes\n")[2]
    manual = re.findall(r"^\| `(\w+)` \| `?(.*?)`? \| ", section, re.MULTILINE)
    written = {(key, json.dumps(yaml.safe_load(default))) for key, default in manual}
    defaults = [
        (key, each.get("default"))
        for block in (schema, *schema["$defs"].values())
        for key, each in block["properties"].items()
    ]
    known = {(key, json.dumps(None if isinstance(value, dict | list) else value)) for key, value in defaults}
    assert written == known - {("min", "1"), ("max", "null")}


def test_the_schema_takes_every_recipe_shown_and_refuses_mistakes(schema):
    shown = [each for each in map(yaml.safe_load, blocks("yaml")) if "stages" in each and "best" not in str(each)]
    validator = jsonschema.Draft202012Validator(schema)
    for recipe in (*shown, *(yaml.safe_load(path.read_text()) for path in BUILT_IN.values())):
        validator.validate(recipe)
    validator.validate({"stages": {"a": {"kind": "sft", "data": "b", "lr": "3e-4", "steps": "1K", "epochs": None}}})
    wrong = [
        {"sft": {"data": "a", "stesp": 1}},
        {"a": {"kind": "dpo", "data": "a", "clip": 1}},
        {"sfx": {}},
        {"sft": {}},
    ]
    assert not any(validator.is_valid({"stages": stages}) for stages in wrong)


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_page_that_the_source_names_exists():
    folders = ("baton", "benchmarks", "configs", "infra", "jobs", "pipeline", "stages")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_command_and_every_released_metric_and_python_name_is_documented():
    surface = json.loads((ROOT / "tests/baton/public-surface.json").read_text())
    commands = {name for name, command in get_command(app).commands.items() if not command.hidden}
    # Users name some metrics: those of their own stage, and the second part of `rewards.NAME`.
    built_in = [names for stage, names in surface["metrics"].items() if not stage.startswith("own")]
    metrics = {name.partition(".")[0] for names in built_in for name in names}
    prose = "".join(page.read_text() for page in ROOT.glob("docs/*.md") if page.name != "architecture.md")
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", prose))
    documented = set(re.findall(r"\w+", code))
    assert {*commands, *metrics, *surface["package"]["baton.__all__"]} - documented == set()


def test_the_trl_pages_script_and_recipes_run_and_train_the_same_tensors(data, store, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "mine"))
    here("export", "small/sft", "model", store=store)
    votes = [{"prompt": turns(f"Is it {n}?"), "completion": turns("", "Yes.")[1:], "label": n < 4} for n in range(8)]
    write_rows(Path("votes.jsonl"), votes)
    Path("rules.py").write_text("def polite(prompt, reply):\n    return len(reply)\n")
    Path("tools.py").write_text('def search() -> str:\n    """Search."""\n    return "Nothing."\n')
    page = (ROOT / "docs/trl.md").read_text().replace("200", "2").replace("mine/ppo", "small/ppo")
    script, *recipes = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    for recipe in map(yaml.safe_load, recipes):
        stages = run_here(recipe_of(Path(), **recipe["stages"]), store).stages
        assert {stage.state for stage in stages.values()} == {"done"}

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    exec(script.replace('"out",', '"out", use_cpu=True, bf16=False,'), {})
    theirs, ours = (
        load_file("out/checkpoint-2/adapter_model.safetensors"),
        tensors(store, "kto", "adapter/adapter_model.safetensors"),
    )
    assert {name: each.shape for name, each in theirs.items()} == {name: each.shape for name, each in ours.items()}


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
@pytest.mark.exhaustive
def test_the_sweep_example_runs_in_jupyter_with_progress_and_resumes_after_an_interrupt(data, store, tmp_path):
    run_here(small_recipe(data, "name=mine").until("pretrain"), store)
    shutil.copy(data / "sft.jsonl", tmp_path / "chats.jsonl")
    cell, printed = next(text for text in blocks("python") if "baton.sweep" in text), []
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    kernel.start_kernel(cwd=tmp_path, env=os.environ | {"BATON_STORE": str(store.root), "IPYTHONDIR": str(tmp_path)})
    try:
        client = kernel.client()
        client.start_channels()
        client.wait_for_ready(120)
        client.execute(cell, stop_on_error=False)  # Or the kernel aborts a request that comes just after the error.
        wait_until(lambda: any(run.stage("sft").step for run in store.runs("notebook")))
        kernel.interrupt_kernel()
        while (reply := client.get_shell_msg(timeout=120))["msg_type"] != "execute_reply":
            pass  # A kernel that was slow to start answers each of the client's earlier pings.
        assert reply["content"]["ename"] == "Stopped"
        reply = client.execute_interactive(
            cell, output_hook=lambda each: printed.append(each["content"].get("text", ""))
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "[sft.lr-0.001] sft: done" in "".join(printed)
    assert any(
        run.stage("sft").resumed_from or run.stage("sft").state == "cached" for run in store.runs("notebook")[:2]
    )
