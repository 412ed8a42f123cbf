"""These skip where there is no GPU."""

import pytest
import torch

from tests.support.ranks import on_ranks
from tests.support.small import TRAINING, history, on_deepspeed, run_stages, small_recipe

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SAVING = ("resources.offload_optimizer=true", "resources.activation_checkpointing=true", "resources.deterministic=true")


@pytest.mark.parametrize("more", [(), SAVING])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_gpus_follow_the_cpu(data, trained, fresh, zero, precision, tolerance, more):
    store, recipe = fresh(), small_recipe(data, *on_deepspeed(zero, precision), "evaluate.text=valid-text.jsonl", *more)
    on_ranks(min(2, torch.cuda.device_count()), run_stages, recipe, store, device="cuda")
    for name in TRAINING[:3]:
        ours, theirs = ([step["loss"] for step in history(each, name)] for each in (store, trained))
        assert ours == pytest.approx(theirs, abs=tolerance)
    assert history(store, "ppo")[0]["ratio_gap"] < tolerance
