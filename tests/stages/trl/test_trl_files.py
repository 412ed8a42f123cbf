"""Files that a `trl` stage's `args` name, and those that it stores."""

import pytest

from jobs.plan.estimates import estimates
from jobs.plan.plan import make_plan
from pipeline.io.paths import sizes
from pipeline.store import Store
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import CHATML, stock_model, turns


def test_an_edit_to_a_file_that_args_name_retrains_the_stage(tmp_path):
    stock_model(tmp_path / "source")
    write_rows(tmp_path / "rows.jsonl", [{"messages": turns("where?", "in the forest")}] * 2)
    template = tmp_path / "chat.jinja"
    template.write_text(CHATML)
    args = {"max_steps": 1, "chat_template_path": str(template)}
    stage = {"trainer": "SFTTrainer", "from": "./source", "data": "rows.jsonl", "batch_size": 2, "args": args}
    recipe = recipe_of(tmp_path, trl=stage)
    store = Store(tmp_path / "store")
    run_here(recipe, store)
    assert make_plan(recipe, store).stages[0].action == "skip"

    template.write_text("Be brief. " + CHATML)
    assert "args_files.chat_template_path" in make_plan(recipe, store).stages[0].reason


def test_the_planned_size_includes_the_checkpoints(data, store):
    stage = {"trainer": "SFTTrainer", "from": "small/sft", "data": "sft.jsonl", "args": {"max_steps": 2}}
    recipe = recipe_of(data, trl=stage | {"checkpoint_every": 1})
    planned = estimates(make_plan(recipe, store))["trl"].stored_bytes
    run_here(recipe, store)
    files = sizes(snapshot(store, "trl").files_root)
    tensors = sum(size for path, size in files.items() if path.endswith((".safetensors", "optimizer.pt")))
    assert planned == pytest.approx(tensors, rel=0.1)
