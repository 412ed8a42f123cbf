"""Files that a `trl` stage's `args` name."""

from jobs.plan.plan import make_plan
from pipeline.store import Store
from tests.support.small import recipe_of, run_here, write_rows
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
