"""Stored work whose gpt-oss completions an earlier release misread."""

import pytest

from jobs.plan.plan import make_plan
from pipeline.generation.replies import ReplyFormat
from stages import KINDS
from stages.upgrades import lookup
from tests.support.small import recipe_of, run_here, write_rows
from tests.support.stock import EXPERTS
from tests.support.templates import template_model

TOOLS = [{"type": "function", "function": {"name": "price", "description": "Give a price."}}]
REASONING_ALONE = "<think>\nHm.\n</think>\n\n"
STAGES = {
    "sample": (2, {"replies": 2}),
    "grpo": (3, {"reward": ["rule.py:score"], "steps": 1, "batch_size": 2, "group_size": 2}),
}


@pytest.mark.parametrize(
    ("kind", "family", "completion", "tools", "fault"),
    [
        ("grpo", "gpt_oss", "final7", [], "channel"),
        ("sample", "gpt_oss", "commentary to=functions.price json{}", TOOLS, "channel"),
        ("sample", "gpt_oss", REASONING_ALONE, TOOLS, "tool calls were left out"),
        ("sample", "gpt_oss", REASONING_ALONE, [], None),
        ("sample", "qwen3_moe", "finally 7", [], None),
    ],
)
def test_a_run_stops_only_if_its_completions_show_it(fresh, tmp_path, kind, family, completion, tools, fault):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1} if family == "gpt_oss" else EXPERTS
    model = template_model(tmp_path / "model", "gptoss", model_type=family, **experts)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "How much?", "tools": tools}])
    (tmp_path / "rule.py").write_text("def score(completion):\n    return len(completion)\n")
    revision, keys = STAGES[kind]
    recipe = recipe_of(tmp_path, **{kind: {"from": str(model), "data": "rows.jsonl", "max_new_tokens": 2} | keys})
    store = fresh()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KINDS[kind].config, "revision", revision)
        patch.setattr(ReplyFormat, "text", lambda *_: completion)
        patch.setattr(lookup, "stage_fault", lambda *_: None)
        run_here(recipe, store)
    [planned] = make_plan(recipe, store).stages
    assert fault in planned.blocker if fault else planned.action == "skip"
