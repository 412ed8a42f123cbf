"""The settings that follow from a model's size and its tokens."""

import json
from dataclasses import replace

import pytest
import torch

from pipeline.config.shapes import Dimensions
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.models.architecture import Architecture
from pipeline.store import Store
from pipeline.training.muon import equalise_neurons
from stages.pretrain.config import PretrainConfig
from tests.support.command import here_json
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import copy_of, history, run_here, small_recipe

BY_RULE = ("stages.pretrain.steps=null", "stages.pretrain.batch_size=optimal")


def resolved(parameters, width=64, **settings):
    config = PretrainConfig.model_validate(
        {"kind": "pretrain", "tokens": "optimal", "batch_size": "optimal"} | settings
    )
    dims = Dimensions.of(Architecture(width=width).hf_config(100))
    return config.resolved(replace(dims, parameters=parameters), 1024, 0, published=False)


def test_a_larger_model_gets_more_tokens_in_larger_batches_at_a_lower_rate():
    small, gpt2, large = map(resolved, (3 * 10**6, 124 * 10**6, 7 * 10**9))
    assert (gpt2.tokens, gpt2.batch_size * 1024) == (2_480_000_000, 2**19)
    assert small.batch_size < gpt2.batch_size < large.batch_size
    assert small.lr > gpt2.lr > large.lr
    assert small.warmup_steps < gpt2.warmup_steps < large.warmup_steps
    assert 1 > small.weight_decay > gpt2.weight_decay > large.weight_decay > 0.1


def test_only_a_new_model_under_the_tuned_muon_gets_a_higher_rate_for_being_tiny():
    assert resolved(10**4).lr == resolved(10**5).lr > resolved(10**6).lr > resolved(26 * 10**5).lr == 6e-3
    for settings in ({"optimizer": "adamw"}, {"muon": "plain"}, {"from": "mine/pretrain"}):
        assert resolved(10**6, **settings).lr == 6e-3


def test_a_setting_that_is_given_overrides_its_rule():
    config = resolved(10**8, lr=1e-3, weight_decay=0.2, warmup_steps=10, beta2=0.9, batch_size=7)
    assert (config.lr, config.weight_decay, config.warmup_steps, config.beta2) == (1e-3, 0.2, 10, 0.9)
    assert config.batch_size == 7


@pytest.mark.parametrize(
    ("width", "settings", "warmup"),
    [
        (768, {"steps": 1000}, 40),
        (768, {"steps": 60}, 15),
        (768, {"steps": 8}, 10),
        (768, {"steps": 1000, "warmup_steps": 10}, 10),
        (768, {"steps": 1000, "from": "mine/pretrain"}, 10),
        (704, {"steps": 1000}, 10),
    ],
)
def test_a_new_wide_model_warms_up_for_40_steps_in_a_run_that_is_long_enough(width, settings, warmup):
    assert resolved(10**8, width, tokens=None, batch_size=32, **settings).warmup_steps == warmup


@pytest.mark.parametrize(
    ("model", "head_dim"),
    [
        ({"layers": 12}, 128),
        ({"width": 2048, "kv_heads": 4}, 128),
        ({"width": 640}, 64),
        ({"width": 832}, 64),
        ({"width": 768, "heads": 12}, 64),
        ({"width": 768, "kv_heads": 4}, 64),
    ],
)
def test_a_new_wide_model_has_heads_of_128_where_they_divide(model, head_dim):
    assert Architecture(**model).hf_config(100)["head_dim"] == head_dim


def test_the_default_weight_decay_written_out_has_another_fingerprint_than_the_rule(data):
    by_rule = small_recipe(data, *BY_RULE).stages["pretrain"].config
    written_out = small_recipe(data, *BY_RULE, "stages.pretrain.weight_decay=0.2").stages["pretrain"].config
    assert by_rule.fingerprinted_settings() != written_out.fingerprinted_settings()


def test_an_optimal_batch_needs_the_tokens(data):
    with pytest.raises(UsageError, match="give `tokens` or `epochs`"):
        small_recipe(data, "stages.pretrain.batch_size=optimal")


def test_a_run_trains_with_the_values_that_its_plan_prints_and_resumes_exactly(data, tmp_path):
    recipe = small_recipe(data, *BY_RULE, "stages.pretrain.tokens=2000").until("pretrain")
    run_here(recipe.until("tokenize"), store := Store(tmp_path / "store"))
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe.document))
    planned = here_json("plan", path, store=store)["stages"]["pretrain"]["settings"]
    run_here(recipe, unbroken := copy_of(store, tmp_path / "unbroken"))
    steps = history(unbroken, "pretrain")
    assert max(step["lr"] for step in steps) == pytest.approx(planned["lr"])
    assert len(steps) == -(-2000 // (64 * planned["batch_size"]))

    run_until_step(ProcessGroup(), recipe, store, "pretrain", 5)
    assert run_here(recipe, store).stages["pretrain"].resumed_from == 5
    assert_same_bits(store, unbroken, ["pretrain"])


@pytest.mark.parametrize(("shape", "neurons"), [((2, 9, 4), 2), ((2, 4, 9), 1)])
def test_equalising_gives_every_neuron_the_same_update_size_and_keeps_the_matrixs(shape, neurons):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    norms = equalise_neurons(matrices).norm(dim=neurons)
    torch.testing.assert_close(norms, (matrices.norm(dim=(1, 2)) / 3)[:, None].expand(2, 9))
