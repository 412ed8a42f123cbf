import math

import pytest

from pipeline.config.gates import parse_gate
from pipeline.core.errors import GateFailed, UsageError
from pipeline.evaluation.gates import gate_failure
from tests.support.small import run_here, small_recipe

METRICS = {"loss": 2.0, "sft.loss": 1.95, "kl": math.nan}


@pytest.mark.parametrize(
    ("text", "passes"),
    [("loss < 3", True), ("loss<2", False), ("loss >= 2e0", True), ("loss < 1.05 * sft.loss", True),
     ("loss <= sft.loss", False), ("kl < 9", False), ("kl > 9", False)],
)  # fmt: skip
def test_a_gate_compares_a_metric_with_a_number_or_another(text, passes):
    assert (gate_failure(parse_gate(text, METRICS), METRICS) is None) == passes


@pytest.mark.parametrize("text", ["loss", "loss == 2", "loss < 1 + 1", "loss < print(1)", "los < 3"])
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError):
        parse_gate(text, METRICS)


def test_a_failed_gate_on_a_cached_stage_stops_what_follows_and_loosening_it_goes_on(data, store):
    gated = (
        "evaluate.text=valid-text.jsonl",
        "stages.sft.require=text.bits_per_byte < 0.5 * pretrain.text.bits_per_byte",
    )
    with pytest.raises(GateFailed, match=r"small/sft:v1 is kept.*text.bits_per_byte is \d"):
        run_here(small_recipe(data, *gated), store)
    states = [stage.state for stage in store.latest_run().status().stages.values()]
    assert states == ["cached", "cached", "gated", "pending", "pending"]
    status = run_here(small_recipe(data, gated[0], gated[1].replace("0.5", "5")), store)
    assert {stage.state for stage in status.stages.values()} == {"cached"}


def test_every_metric_that_a_gate_may_name_is_reported(data, store):
    wanted = ("evaluate={text: valid-text.jsonl, rankings: valid-rankings.jsonl, answers: valid-answers.jsonl}",)
    recipe = small_recipe(data, *wanted, "evaluate.max_new_tokens=3")
    status = run_here(recipe, store)
    for name, stage in recipe.stages.items():
        assert set(stage.metrics()) <= status.stages[name].metrics.keys()
