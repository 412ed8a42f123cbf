"""What every kind of stage gives the compiler. Dynamo and AOTAutograd trace for real, and generate no kernels."""

import numpy as np
import pytest
import torch

from pipeline.models.compilation import can_compile
from pipeline.training.batching import MicroBatcher
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import (
    distance,
    history,
    on_deepspeed,
    recipe_of,
    run_here,
    run_stages,
    snapshot,
    tensors,
    write_rows,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")]

SHORT = {"from": "small/sft", "steps": 3, "batch_size": 4}
ROLLOUTS = SHORT | {"data": "prompts.jsonl", "reward": "small/reward", "max_new_tokens": 6}
STAGES = {
    "reward": SHORT | {"data": "rankings.jsonl"},
    "dpo": SHORT | {"data": "rankings.jsonl", "lora": {"rank": 2}, "resources": {"activation_checkpointing": True}},
    "ppo": ROLLOUTS,
    "grpo": ROLLOUTS | {"group_size": 3},
}


def traced(pg, run, *arguments):
    """Return the blocks' compiled shapes, the graph breaks, and this rank's tokens in each global batch."""
    from torch._dynamo.utils import counters

    real_compile, real_call, shapes, tokens = torch.compile, MicroBatcher.__call__, set(), []

    def backend(graph, inputs):
        shapes.update(tuple(each.shape[:2]) for each in inputs if torch.is_tensor(each) and each.dim() == 3)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def counting(*arguments, **options):
        tokens.append(0)
        for rows, batch in real_call(*arguments, **options):
            tokens[-1] += batch.packing.tokens
            yield rows, batch

    torch.compile = lambda function, **options: real_compile(function, backend=backend, **options)
    MicroBatcher.__call__ = counting
    run(pg, *arguments)
    return shapes, dict(counters["graph_break"]), tokens


def compiled_for(store, name):
    details = snapshot(store, name).manifest.details
    assert "torch.compile" in details.fast_paths
    return {(1, size) for size in details.setup.sizes}


@pytest.mark.parametrize("kind", ["ppo", *exhaustive("dpo", "reward", "grpo")])
def test_a_stage_compiles_at_most_four_shapes_with_no_graph_break_and_learns_the_same(data, store, kind):
    run_here(recipe_of(data, "name=eager", **{kind: STAGES[kind]}), store)
    recipe = recipe_of(data, "name=compiled", "resources.compile=true", **{kind: STAGES[kind]})
    eager = tensors(store, f"eager/{kind}")
    work = store.work(snapshot(store, f"eager/{kind}").fingerprint)
    for slot in work.slots():
        work.remove(slot)
    [(shapes, graph_breaks, _)] = on_ranks(1, traced, run_stages, recipe, store)
    assert not graph_breaks
    assert set() < shapes <= compiled_for(store, f"compiled/{kind}")
    assert len(compiled_for(store, f"compiled/{kind}")) <= 4
    assert distance(tensors(store, f"compiled/{kind}"), eager) < 1e-5


@pytest.fixture
def skewed(trained, tmp_path):
    """A recipe whose rows have a long tail of lengths."""
    rng = np.random.default_rng(0)
    words = ["the", "fox", "lives", "in", "forest", "eats", "nuts"]
    lengths = np.clip(8 * rng.lognormal(0, 0.9, 300), 1, 40).astype(int)
    rows = [{"prompt": str(row), "completion": " ".join(rng.choice(words, n))} for row, n in enumerate(lengths)]
    write_rows(tmp_path / "skewed.jsonl", rows)
    sft = {"from": str(snapshot(trained, "sft").folder), "data": "skewed.jsonl", "steps": 6, "batch_size": 48}
    return recipe_of(tmp_path, *on_deepspeed(2), "resources.compile=true", sft=sft)


def test_skewed_rows_have_little_padding_and_equal_ranks(skewed, fresh):
    store = fresh()
    (shapes, graph_breaks, first), (_, _, second) = on_ranks(2, traced, run_stages, skewed, store)
    assert not graph_breaks
    assert 1 < len(shapes) <= 4
    assert first == pytest.approx(second, rel=0.05)
    assert 0 < np.mean([step["padding_share"] for step in history(store, "sft", padding=True)]) < 0.1


@pytest.mark.exhaustive
def test_skewed_rows_have_the_same_shapes_after_a_resume(skewed, fresh):
    unbroken, resumed = fresh(), fresh()
    shapes = on_ranks(2, traced, run_stages, skewed, unbroken)[0][0]
    on_ranks(2, traced, run_until_step, skewed, resumed, "sft", 3)
    shapes_after_resume = on_ranks(2, traced, run_stages, skewed, resumed)[0][0]
    assert shapes_after_resume <= shapes <= compiled_for(resumed, "sft") == compiled_for(unbroken, "sft")
    assert_same_bits(resumed, unbroken, ["sft"])
