import pytest

from pipeline.core.errors import UsageError
from tests.support.ranks import on_ranks
from tests.support.small import distance, on_deepspeed, run_stages, small_recipe, tensors


def deepspeed_config(pg, recipe, store):
    import deepspeed

    configs, initialize = [], deepspeed.initialize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed, "initialize", lambda **given: configs.append(given["config"]) or initialize(**given))
        run_stages(pg, recipe, store)
    return configs[0]


@pytest.mark.slow
def test_further_settings_reach_deepspeed_and_change_only_rounding(data, trained, fresh):
    def recipe(size):
        zero = f"{{reduce_bucket_size: {size}, contiguous_gradients: false}}"
        return small_recipe(data, *on_deepspeed(2), f"resources.deepspeed.zero_optimization={zero}").until("pretrain")

    zero = on_ranks(2, deepspeed_config, recipe("5e3"), store := fresh())[0]["zero_optimization"]
    assert (zero["stage"], zero["reduce_bucket_size"]) == (2, 5000)
    assert distance(tensors(store, "pretrain"), tensors(trained, "pretrain")) < 1e-5
    with pytest.raises(UsageError, match="bad `reduce_bucket_size`"):
        on_ranks(2, run_stages, recipe("large"), fresh())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{gradient_accumulation_steps: 4}", "scale of the loss"),
        ("{fp16: {enabled: true}}", "scale of the loss"),
        ("{communication_data_type: fp16}", "loss scaling"),
        ("{zero_optimization: {zenflow: {}}}", "would not be exact"),
        ("{zero_optimization: {stage: 3}}", "`resources.zero`"),
        ("{zero_optimization: 3}", "must be a mapping"),
        ("{zero_optimization: {round_robin_gradients: true}}", "reorders"),
        ("{overlap_comm: true}", "belongs under"),
        ("{zero_optimization: {overlap_com: true}}", "Did you mean `overlap_comm`"),
    ],
)
def test_deepspeed_settings_that_would_change_the_result_are_refused(data, settings, message):
    with pytest.raises(UsageError, match=message):
        small_recipe(data, f"resources.deepspeed={settings}")
