"""What a release made public must stay: later code may add to it, but not remove or change any of it.

`public-surface.json` has sections, which have subjects, which have lists of facts. Each test gathers the same facts
from today's code, and fails on any recorded one that is no longer true.

At a release, record what is new. This only adds, and writes nothing for a test that fails:

    BATON_RECORD_SURFACE=1 pytest tests/baton/test_public_surface.py --numprocesses 0
"""

import dataclasses
import importlib
import inspect
import json
import os
import shutil
import typing
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import typer.main
import uvicorn
import yaml
from fastapi.testclient import TestClient
from pydantic import BaseModel
from typer.testing import CliRunner

import baton
from tests.support.command import app, here, here_json
from tests.support.small import recipe_of, run_here

SNAPSHOT = Path(__file__).with_name("public-surface.json")
# Only its recipe and data are used. The stages are trained anew, so that today's code names the metrics.
EXAMPLE = Path(__file__).parents[1] / "pipeline/store/format-1-full"


# The snapshot


def missing(recorded, found):
    """A line for each subject that has lost facts, with those that may have taken their place."""
    for subject, facts in recorded.items():
        if subject not in found:
            yield f"{subject}: is gone"
        elif lost := [fact for fact in facts if fact not in found[subject]]:
            new = sorted(found[subject] - set(facts))
            yield f"{subject}: has lost {lost}" + (f", and gained {new}" if new else "")


def hold(**sections):
    snapshot = json.loads(SNAPSHOT.read_text())
    lost = [f"{name}: {line}" for name, found in sections.items() for line in missing(snapshot.get(name, {}), found)]
    if lost:
        pytest.fail("The public surface has changed:\n" + "\n".join(lost), pytrace=False)
    if os.environ.get("BATON_RECORD_SURFACE") == "1":
        assert "PYTEST_XDIST_WORKER" not in os.environ, "Record in one process, with `--numprocesses 0`."
        SNAPSHOT.write_text(formatted(snapshot | sections))  # Nothing is lost, so each section has all that it had.
    else:
        assert all(snapshot.get(name) for name in sections), f"{SNAPSHOT.name} lacks one of {list(sections)}."


def formatted(snapshot):
    """Sorted JSON, with as many facts to a line as fit."""

    def entry(subject, facts):
        lines = [f"    {json.dumps(subject)}: ["]
        for fact in map(json.dumps, sorted(facts)):
            if len(lines[-1]) + len(fact) > 118:
                lines.append("      ")
            lines[-1] += f"{fact}, "
        return "\n".join(line.rstrip() for line in lines).removesuffix(",") + "]"

    def section(name, subjects):
        return f'  "{name}": {{\n' + ",\n".join(entry(*each) for each in sorted(subjects.items())) + "\n  }"

    return "{\n" + ",\n".join(section(*each) for each in sorted(snapshot.items())) + "\n}\n"


def spelt(value):
    return repr(str(value) if isinstance(value, Path) else value)


# Commands


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for each in typing.get_args(annotation) for choice in choices(each)]


def parameter_facts(name, parameter):
    yield f"{name} is required" if parameter.required else f"{name} = {spelt(parameter.default)}"
    if parameter.multiple or parameter.nargs == -1:
        yield f"{name} repeats"
    if getattr(parameter, "is_flag", False):
        yield f"{name} is a switch"
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
    yield from (f"{name} reads ${variable}" for variable in variables)
    yield from (f"{name} takes {choice}" for choice in choices(parameter.type_descriptor.annotation))


def commands(command, path):
    facts = {f"required parameters: {sum(parameter.required for parameter in command.params)}"}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for place, argument in enumerate(arguments, 1):
        facts.update(parameter_facts(f"<{place}: {argument.name}>", argument))
    for option in (parameter for parameter in command.params if parameter not in arguments):
        for flag in (*option.opts, *option.secondary_opts):
            facts.update(parameter_facts(flag, option))
            facts.update(f"{flag} is also {other}" for other in option.opts if flag in option.opts and other > flag)
    yield path, facts
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def test_commands_keep_their_arguments_and_flags():
    hold(commands=dict(commands(typer.main.get_command(app), "baton")))


# Recipes


def alternatives(node, schema):
    """All that a key may be. The names under `$defs` are those of internal classes, so they are only followed."""
    if "$ref" in node:
        yield from alternatives(schema["$defs"][node["$ref"].rpartition("/")[2]], schema)
        return
    yield node
    for each in (*node.get("anyOf", ()), *(node[key] for key in ("items", "then") if key in node)):
        yield from alternatives(each, schema)


def block_name(parent, key, block):
    """A block that several keys take has one name, so that it is spelt out once."""
    if "source" in block["properties"]:
        return "source"
    return key if parent == "recipe" or key in ("evaluate", "lora", "resources") else f"{parent}.{key}"


def recipe_keys(schema):
    sources = [block for block in schema["$defs"].values() if "source" in block["properties"]]
    plain_source = min(sources, key=lambda block: len(block["properties"]))
    found, blocks = defaultdict(set), {"recipe": schema, "source": plain_source}
    queue = list(blocks)
    for name in queue:
        found[name].add("required keys: " + (", ".join(sorted(blocks[name].get("required", ()))) or "none"))
        for key, node in blocks[name]["properties"].items():
            options = list(alternatives(node, schema))
            inner = next((each for each in options if "properties" in each), None)
            # A block's default is made of those of its keys, and grows with them.
            plain = "default" in node and not (inner and isinstance(node["default"], dict))
            found[name].add(f"{key} = {spelt(node['default'])}" if plain else key)
            values = (value for each in options for value in each.get("enum", ()))
            found[name].update(f"{key} takes {value}" for value in values if value not in (None, "auto"))
            if inner:
                inner_name = block_name(name, key, inner)
                if inner_name not in blocks:
                    queue.append(inner_name)
                # A block may extend another, as a corpus's source and an evaluation's do.
                if blocks.setdefault(inner_name, inner)["properties"].items() <= inner["properties"].items():
                    found[name].add(f"{key} takes block {inner_name}")
    return found


# The released defaults that have since changed. Each change needs a new revision, so that stored results stay cached.
CHANGED_DEFAULTS = {
    "pretrain": {"weight_decay": 0.1, "warmup_steps": 20, "decay": 0.4},
    "ppo": {"gae_lambda": 0.95},
    "grpo": {"kl_coef": 0.04},
}


def test_recipes_keep_their_keys_and_defaults():
    found = recipe_keys(json.loads(here("schema").stdout))
    for name, defaults in CHANGED_DEFAULTS.items():
        found[f"stages.{name}"].update(f"{key} = {spelt(old)}" for key, old in defaults.items())
    hold(recipes=found)


# The package


def signature_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    needed = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name}({', '.join(needed)})"
    for place, each in enumerate(parameters, 1):
        where = f" {place}" if "POSITIONAL" in each.kind.name else ""
        if each.default is not each.empty:
            yield f"{name}: {each.name} = {spelt(each.default)}, {each.kind.description}{where}"
        elif each.kind is not each.POSITIONAL_OR_KEYWORD:
            yield f"{name}: {each.name}, {each.kind.description}{where}"


def attribute_facts(owner, name):
    value = getattr(owner, name)
    if isinstance(value, property):
        yield f"property {name}"
    elif callable(value):
        yield from signature_facts(name, value)
        if not inspect.isfunction(inspect.getattr_static(owner, name)):
            yield f"{name} is a {type(inspect.getattr_static(owner, name)).__name__}"
    elif isinstance(value, tuple | frozenset | dict):
        yield from (name, *(f"{name} has {each}" for each in value))
    else:
        yield f"{name} = {spelt(value)}"


def class_facts(cls):
    public = [each for each in map(baton.__dict__.get, baton.__all__) if inspect.isclass(each) and each is not cls]
    yield from (f"subclass of {base.__name__}" for base in (*public, Exception, BaseModel) if issubclass(cls, base))
    inherited = dir(Exception if issubclass(cls, Exception) else BaseModel if issubclass(cls, BaseModel) else object)
    # These two take an internal object, so no user can have called or overridden them.
    for name in set(dir(cls)) - {*inherited, "task", "shared_steps"}:
        if not name.startswith("_"):
            yield from attribute_facts(cls, name)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
        yield from (f"field {place}: {name}" for place, name in enumerate(names, 1))
        yield "is frozen" if cls.__dataclass_params__.frozen else "is mutable"
    if issubclass(cls, BaseModel):
        yield "must define " + ", ".join(sorted(cls.__abstractmethods__))
        for name, field in cls.model_fields.items():
            default = field.get_default(call_default_factory=True)
            plain = not field.is_required() and not isinstance(default, BaseModel)
            yield f"field {name}" + (f" = {spelt(default)}" if plain else "")
            if field.alias:
                yield f"field {name} is written {field.alias}"


def package():
    found = {"baton.__all__": set(baton.__all__)}
    for path in ("baton.artifacts", "baton.recipes"):
        module = importlib.import_module(path)
        found[path] = {name for name in baton.__all__ if getattr(module, name, None) is getattr(baton, name)}
    for name in baton.__all__:
        value = getattr(baton, name)
        found[f"baton.{name}"] = set(class_facts(value) if inspect.isclass(value) else attribute_facts(baton, name))
    return found


def test_the_package_keeps_its_names_and_signatures():
    hold(package=package())


# What runs, commands and servers give back

PROBE = """
import json
from pathlib import Path

from baton import Stage


def described(path, value):
    yield f"{path}: {type(value).__name__}"
    if isinstance(value, list) and value:
        yield from described(f"{path}[]", value[0])
    for key in value if isinstance(value, dict) else ():
        yield from described(f"{path}[{key}]", value[key])


class Chat(Stage):
    def conversations(self, row):
        facts = [fact for name in dir(row) if name[0] != "_" for fact in described(name, getattr(row, name))]
        Path(__file__).with_name(f"{self.layout}-row.json").write_text(json.dumps(facts))
        return [[{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]]

    def loss(self, row, logprobs, reference):
        return -logprobs[0].mean()


class Ranked(Chat):
    layout = "ranked"


class Prompts(Chat):
    layout = "prompts"
"""
LAYOUTS = {"chat": "chats.jsonl", "ranked": "rankings.jsonl", "prompts": "prompts.jsonl"}
QUESTION = [{"role": "user", "content": "What colour is the kite?"}]


class Fields(defaultdict):
    """The keys of JSON values, by subject and path. `[]` is any item of a list, and `*` any key that a user names."""

    def __init__(self):
        super().__init__(set)

    def add(self, subject, value, named=(), closed=(), path=""):
        """`named` are the paths whose keys are users' names, and `closed` the keys that are not looked into."""
        if isinstance(value, list):
            for item in value:
                self.add(subject, item, named, closed, f"{path}[]")
        elif isinstance(value, dict):
            for key, inner in value.items():
                if path not in named:
                    self[f"{subject} {path}".strip()].add(key)
                if key not in closed:
                    self.add(subject, inner, named, closed, f"{path}.{'*' if path in named else key}")

    def request(self, client, server, route, body=None, case=""):
        response = client.request(*route.split(), json=body)
        subject, kind = f"{server}: {route} {case}".strip(), response.headers["content-type"].partition(";")[0]
        self[subject].add(f"({response.status_code} {kind})")
        if kind == "application/json":
            self.add(subject, response.json(), named=[".choices[].logprobs.top_logprobs[]"])
            return response.json()
        if kind == "text/event-stream":
            *chunks, last = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
            self[subject].add(f"(ends with {last})")
            self.add(subject, list(map(json.loads, chunks)))
        return None


@pytest.fixture
def serve(monkeypatch):
    """Runs a command that serves, and hands `visit` a client of its application where it would wait for requests."""

    def run(*arguments, store, visit):
        def instead(server, sockets=None):
            with TestClient(server.config.app, base_url="http://127.0.0.1") as client:
                visit(client)

        monkeypatch.setattr(uvicorn.Server, "run", instead)
        return here_json(*arguments, "--port", 0, store=store)

    monkeypatch.delenv("BATON_API_KEY", raising=False)
    return run


def visit_label_server(client, routes):
    def ask(route, body=None, case=""):
        return routes.request(client, "label", route, body, case)

    for page in ("/", "/page.css", "/page.js"):
        ask(f"GET {page}")
    ask("POST /api/rater", {})
    for rater in ("rater-1", "rater-1", "rater-2", "rater-2"):
        view = ask("POST /api/next", {"rater": rater})
        visit, item = {"rater": rater, "samples": view["samples"]}, view["item"]
        ask("POST /api/judge", visit | {"item": item["number"], "ranks": [*range(1, len(item["replies"]) + 1)]})
    ask("POST /api/undo", visit)
    ask("POST /api/undo", visit | {"samples": "others"}, "(stale)")


def visit_model_server(client, routes, server):
    def ask(route, body=None, case=""):
        return routes.request(client, server, route, body, case)

    for path in ("/health", "/v1/models", "/v1/models/served", "/v1/models/unknown"):
        ask(f"GET {path}")
    if server == "serve reward":
        ask("POST /v1/score", {"messages": QUESTION, "responses": ["Red.", "Blue."]})
        ask("POST /v1/score", {}, "(empty)")
        return
    common = {"model": "served", "max_tokens": 4, "temperature": 1, "seed": 0, "n": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    for route, body, logprobs in (
        ("POST /v1/completions", {"prompt": "The kite"}, {"logprobs": 2}),
        ("POST /v1/chat/completions", {"messages": QUESTION}, {"logprobs": True, "top_logprobs": 2}),
    ):
        ask(route, common | body | logprobs)
        ask(route, common | body | streamed, "(stream)")
        ask(route, {}, "(empty)")


def write_recipe(folder):
    """The example's recipe with a short PPO, and a stage of each layout that describes the rows that it is given."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("store"), dirs_exist_ok=True)
    (folder / "probe.py").write_text(PROBE)
    recipe = yaml.safe_load((folder / "full.yaml").read_text())
    recipe["stages"]["tokenize"]["held_out"] = 0.4  # Enough for a `held_out_loss`.
    recipe["stages"]["ppo"] |= {"steps": 2, "pretrain_coef": 0.1}
    for layout, file in LAYOUTS.items():
        probe = {"kind": f"probe.py:{layout.title()}", "from": "sft", "data": file, "steps": 1, "batch_size": 2}
        recipe["stages"][layout] = probe
    (folder / "full.yaml").write_text(json.dumps(recipe))
    return recipe


def train(recipe, folder, store, names):
    overrides = [f"{key}={json.dumps(value)}" for key, value in recipe.items() if key != "stages"]
    run_here(recipe_of(folder, *overrides, **{name: recipe["stages"][name] for name in names}), store)


def add_runs(outputs, store):
    planned = here_json("plan", "full.yaml", store=store)
    assert {stage["action"] for stage in planned["stages"].values()} == {"skip"}, "These runs would start Ray."
    for command in (("status", "full"), ("run", "full.yaml", "--tag", "kept"), ("resume", "full")):
        outputs.add(command[0], here_json(*command, store=store), named=[".stages"], closed=["metrics"])
    status = baton.run("full.yaml", store=store.root, progress=False)
    outputs.add("baton.run()", status, named=[".stages"], closed=["metrics"])


def add_store_commands(outputs, store, stages):
    varying = ["versions", "mended", "dropped"]  # Their keys are libraries and prose.
    for name in stages:
        shown = here_json("show", f"full/{name}", store=store)
        outputs.add("show", shown, closed=[*varying, "metrics", "settings", "inputs"])
        for earlier in shown["inputs"].values():
            outputs["show .inputs.*"].update(earlier)
        outputs[f"show full/{name} .inputs"].update(shown["inputs"])
        outputs[f"show full/{name} .settings"].update(shown["settings"])
    outputs["show full/sft .metrics"].update(here_json("show", "full/sft", store=store)["metrics"])
    outputs.add("ls", here_json("ls", "full/sft", store=store))
    outputs.add("diff", here_json("diff", "full/sft", "full/lora", store=store))
    outputs.add("diff", here_json("diff", "full/sft", "full/sft", store=store))  # `loss` needs the same data in both.
    outputs.add("gc", here_json("gc", "--dry-run", store=store))
    outputs.add("export", here_json("export", "full/sft", "exported", store=store))
    outputs.add("report", here_json("report", "full", "--samples", 0, store=store))
    outputs.add("label --status", here_json("label", "full/sample", "--status", store=store))


def add_data_commands(outputs, store):
    for layout, file in ({"text": "corpus.jsonl"} | LAYOUTS).items():
        read = here_json("data", file, "--as", layout, "--dump", "--model", "full/sft", store=store)
        outputs.add(f"data --as {layout}", read, closed=["mended", "dropped"])
    outputs.add("init", here_json("init", "corpus.jsonl", "chats.jsonl", store=store), named=[".data"])


def add_model_commands(outputs, store):
    sets = ["--text", "valid.jsonl", "--last-word", "valid.jsonl", "--choices", "choices.jsonl"]
    sets += ["--answers", "answers.jsonl", "--prompts", "prompts.jsonl", "--memorisation", "--overlap"]
    options = ["--judge", "full/reward", "--reference", "full/sft", "--max-tokens", 4]
    outputs.add("eval", here_json("eval", "full/ppo", *sets, *options, store=store))
    outputs.add("eval", here_json("eval", "full/reward", "--rankings", "rankings.jsonl", store=store))
    outputs.add("generate", here_json("generate", "full/sft", "Well?", "--max-tokens", 2, store=store))
    outputs.add("chat", here_json("chat", "full/sft", "--max-tokens", 2, store=store, stdin="Well?\n"), named=[""])
    outputs.add("tokens", here_json("tokens", "full/sft", "Well?", store=store))
    outputs.add("next", here_json("next", "full/sft", "Well?", store=store), named=[""])


def metric_names(store, stages):
    found, status = {}, here_json("status", "full", store=store)["stages"]
    for name in stages:
        found[name] = set(status[name]["metrics"])
        if (file := Path(status[name]["path"]) / "metrics.jsonl").exists():
            found[f"{name}: metrics.jsonl"] = {key for row in file.read_text().splitlines() for key in json.loads(row)}
    return found


def test_runs_commands_and_servers_keep_their_fields(fresh, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, recipe, outputs, routes = fresh(), write_recipe(tmp_path), Fields(), Fields()
    stages = [name for name in recipe["stages"] if name not in LAYOUTS]

    planned = here_json("plan", "full.yaml", store=store)
    outputs.add("plan", planned, named=[".stages"])
    train(recipe, tmp_path, store, stages[: stages.index("sample") + 1])
    outputs.add("label", serve("label", "full/sample", store=store, visit=partial(visit_label_server, routes=routes)))
    train(recipe, tmp_path, store, recipe["stages"])

    metrics = metric_names(store, stages)
    add_runs(outputs, store)
    add_store_commands(outputs, store, stages)
    add_data_commands(outputs, store)
    add_model_commands(outputs, store)
    for model, server in (("full/sft", "serve"), ("full/reward", "serve reward")):
        visit = partial(visit_model_server, routes=routes, server=server)
        outputs.add("serve", serve("serve", model, "--name", "served", store=store, visit=visit))

    (baton.open_artifact("full/dpo", store=store.root).path / "model.safetensors").unlink()
    outputs.add("verify", here_json("verify", "--discard", store=store))
    refused = CliRunner().invoke(app, ["run", "absent.yaml", "--store", str(store.root), "--json"])
    outputs.add("run (refused)", json.loads(refused.stdout))

    rows = {layout: set(json.loads(Path(f"{layout}-row.json").read_text())) for layout in LAYOUTS}
    hold(json=outputs, metrics=metrics, routes=routes, rows=rows)


def test_a_loss_is_named_and_an_addition_is_not():
    recorded = {"baton gc": ["--yes = False"], "baton ls": ["--json = False"], "baton show": []}
    found = {"baton gc": {"--yes = True"}, "baton ls": {"--json = False", "--all = False"}, "baton new": set()}
    assert list(missing(recorded, found)) == [
        "baton gc: has lost ['--yes = False'], and gained ['--yes = True']",
        "baton show: is gone",
    ]
