"""The toy stage of docs/architecture.md, added by the code on that page."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

import stages
from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.core.errors import UsageError
from pipeline.store.work import ARTIFACT, checkpoint_slot
from tests.support.small import checksums, history, recipe_of, run_here, snapshot

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
TOY = {"from": "small/sft", "data": "sft.jsonl", "steps": 4, "batch_size": 4, "checkpoint_every": 2, "lr": 1e-3}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    files = dict(re.findall(r"```python\n# stages/(\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    line = files.pop("__init__.py")
    (tmp_path / "unlearn").mkdir()
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    monkeypatch.setattr(stages, "__path__", [*stages.__path__, str(tmp_path)])
    config = import_module("stages.unlearn.config")
    names = vars(stages) | vars(config)
    [(name, kind)] = eval(f"{{{line}}}", names).items()
    monkeypatch.setitem(stages.KINDS, name, kind)
    yield
    for module in [module for module in sys.modules if module.startswith("stages.unlearn")]:
        del sys.modules[module]


def test_the_toy_is_checked_estimated_trained_cached_and_resumed(toy, data, store):
    with pytest.raises(UsageError, match=r"stages\.unlearn\.data"):
        make_plan(recipe_of(data, unlearn=TOY | {"data": "prompts.jsonl"}), store)
    recipe = recipe_of(data, unlearn=TOY)
    assert estimates(make_plan(recipe, store))["unlearn"].flops > 0

    run_here(recipe, store)
    weights = checksums(store, "unlearn")
    assert all(step["loss"] < 0 for step in history(store, "unlearn"))
    assert weights["model.safetensors"] != checksums(store, "sft")["model.safetensors"]
    assert make_plan(recipe, store).stages[0].action == "skip"
    assert make_plan(recipe_of(data, unlearn=TOY | {"strength": 2}), store).stages[0].action == "run"

    work = store.work(snapshot(store, "unlearn").fingerprint)
    work.remove(ARTIFACT)
    work.remove(checkpoint_slot(4))
    assert run_here(recipe, store).stages["unlearn"].resumed_from == 2
    assert checksums(store, "unlearn") == weights
