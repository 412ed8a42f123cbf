"""The choice of a layout. It is arithmetic, so no model is built."""

import json
import pickle
from dataclasses import replace

import pytest

from pipeline.config.resources import Resources
from pipeline.config.shapes import Dimensions, Workload
from pipeline.config.stage import Lora
from pipeline.core.errors import BatonError, UsageError
from pipeline.core.hardware import Hardware
from pipeline.models.memory import MemoryFootprint, TrainingLayout, generation_bytes
from pipeline.models.sizes import StageModels
from pipeline.planning.layouts import describe_choice, describe_shortfall
from pipeline.training.ladder import Ladder, LayoutTooLarge
from tests.support.command import here, here_json
from tests.support.shapes import LLAMA_8B


def ladder(length, workers=8, config=LLAMA_8B, packs=True, gpu="H100", node_size=8, lora=False, **settings):
    hardware = Hardware.gpus(gpu, workers, "bf16") if gpu else Hardware.cpus(workers, "bf16")
    hardware = replace(hardware, node_size=node_size)
    models = StageModels(Dimensions.of(config), lora=Lora() if lora else None)
    footprint = MemoryFootprint(models, Workload(None, length, 64, length), hardware)
    return Ladder(footprint, Resources(**settings), packs)


@pytest.fixture
def long_recipe(tmp_path):
    (tmp_path / "text.txt").write_text("Some text.\n")
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "word " * 26_000}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?", "answer": "So."}\n')
    model = {"layers": 36, "width": 4096, "heads": 32, "kv_heads": 8, "context": 131_072, "tied": False}
    stages = {
        "tokenize": {"data": "text.txt", "vocab_size": 128_256},
        "pretrain": {"model": model, "steps": 10, "batch_size": 32},
        "sft": {"data": "chat.jsonl", "max_length": 32_768, "steps": 10, "held_out": 0},
        "grpo": {"data": "prompts.jsonl", "reward": "builtin:exact", "max_new_tokens": 8192, "steps": 10},
    }
    path = tmp_path / "long.yaml"
    path.write_text(json.dumps({"resources": {"workers": 8, "gpu": "H100"}, "stages": stages}))
    return path


def test_plan_fits_long_rows_on_eight_h100s_with_no_other_setting(long_recipe, tmp_path):
    stages = here_json("plan", long_recipe, "--store", tmp_path / "store")["stages"]
    for name in ("pretrain", "sft", "grpo"):
        stage = stages[name]
        assert stage["parameters"] > 7.2e9
        assert stage["memory_bytes"][str(stage["zero"])] < 72e9
        assert not stage["layout"]["offload_optimizer"]
        assert "fastest that fits" in stage["layout_reason"]
    assert [stages[name]["layout"]["sequence_parallel"] > 1 for name in ("pretrain", "sft", "grpo")] == [1, 0, 0]


def test_plan_refuses_a_split_that_does_not_divide_the_workers(long_recipe, tmp_path):
    with pytest.raises(UsageError, match="must divide the number of workers"):
        here("plan", long_recipe, "resources.sequence_parallel=16", "--store", tmp_path / "store")


def test_a_small_model_takes_the_plain_layout():
    small = LLAMA_8B | {"num_hidden_layers": 4}
    assert replace(ladder(2048, config=small).choose(), micro_batch=1) == TrainingLayout()


@pytest.mark.parametrize(("length", "lora"), [(2048, False), (4096, True), (8192, False), (32_768, False)])
@pytest.mark.parametrize("workers", [8, 16])
def test_rows_stay_whole_where_splitting_them_would_gain_little(length, workers, lora):
    assert ladder(length, workers, lora=lora).choose().sequence_parallel == 1


@pytest.mark.parametrize("slow", [{"gpu": "H100 PCIe"}, {"gpu": "NVIDIA A100 80GB PCIe"}, {"node_size": 1}])
def test_rows_are_split_over_pcie_or_between_nodes_only_if_they_must_be(slow):
    assert ladder(131_072, 128).choose().sequence_parallel > 1  # Half of the workers would have no row.
    assert ladder(131_072, 128, **slow).choose().sequence_parallel == 1
    assert ladder(524_288, 128, **slow).choose().sequence_parallel > 1


@pytest.mark.parametrize(
    "heads",
    [
        {"num_attention_heads_per_layer": [32, 18] * 16},
        {"swa_num_attention_heads": 18},
        {"num_sliding_attention_heads": 18},
        {"per_layer_config": {"03": {"num_attention_heads": 18}, "04": {"head_dim": 64}}},
    ],
)
def test_a_model_whose_layers_have_different_heads_is_split_only_as_they_all_allow(heads):
    config = LLAMA_8B | heads
    assert ladder(524_288, config=config).choose().sequence_parallel == 2
    with pytest.raises(UsageError, match="different numbers of heads"):
        ladder(1024, config=config, sequence_parallel=4).choose()


def test_a_tight_fit_is_tried_before_offloading():
    steps = ladder(131_072, sequence_parallel=1)
    layout = steps.choose()
    assert (steps.fits(layout), steps.has_room_for(layout), layout.offload_optimizer) == (True, False, False)


def test_offloading_is_planned_with_the_hosts_memory():
    steps = ladder(2048, workers=1)
    assert "hosts must have about 161 GB" in describe_choice(steps, steps.choose())


def test_one_worker_takes_zero_3_only_to_offload_its_gradients():
    assert ladder(2048, workers=1, gpu="H200").choose().zero == 1
    steps = ladder(2048, workers=1, gpu="L40S")
    layout = steps.choose()
    assert (layout.zero, layout.offload_optimizer, steps.has_room_for(layout)) == (3, True, True)


def test_zero_3_is_not_chosen_for_a_family_that_fails_under_it():
    assert ladder(8192).choose().zero == 3
    assert ladder(8192, config=LLAMA_8B | {"model_type": "gemma3n_text"}).choose().zero == 2


@pytest.mark.parametrize(("zero", "bytes_a_parameter"), [(1, 12), (2, 12), (3, 16)])
def test_in_bf16_only_zero_3_offloads_its_gradients_too(zero, bytes_a_parameter):
    footprint = ladder(2048).footprint
    kept, offloaded = (footprint.state(TrainingLayout(zero, offload_optimizer=on)) for on in (False, True))
    assert kept - offloaded == pytest.approx(bytes_a_parameter * footprint.dims.parameters / 8)


def test_a_recipe_that_asks_to_compile_gets_a_zero_stage_that_can():
    assert (ladder(8192).choose().zero, ladder(8192, compile=True).choose().zero) == (3, 2)


def test_a_micro_batch_of_short_rows_takes_the_memory_that_would_otherwise_be_kept_free():
    steps = ladder(512, config=LLAMA_8B | {"num_hidden_layers": 27}, zero=1, activation_checkpointing=True)
    layout = steps.choose()
    assert steps.needs(replace(layout, micro_batch=1)) > 60e9
    assert (layout.micro_batch, steps.has_room_for(layout)) == (8, True)


def test_a_micro_batch_that_the_recipe_sets_counts_only_as_far_as_it_can_be_packed():
    steps = ladder(32_768, micro_batch=8, sequence_parallel=1)
    assert steps.fits(steps.choose())
    assert "2 x 32,768 tokens" in describe_choice(steps, steps.choose())


def test_a_cpu_takes_the_plain_layout_whatever_its_memory():
    assert ladder(131_072, gpu=None).choose() == TrainingLayout()


@pytest.mark.parametrize(
    "settings",
    [{"zero": 3}, {"activation_checkpointing": False}, {"sequence_parallel": 1}, {"offload_optimizer": True}],
)
def test_what_the_recipe_sets_stays_and_the_rest_makes_room(settings):
    steps = ladder(32_768, **settings)
    layout = steps.choose()
    assert layout == replace(layout, **settings)
    assert steps.fits(layout)


def test_a_model_that_is_not_packed_is_neither_split_nor_tiled():
    layout = ladder(131_072, packs=False).choose()
    assert (layout.sequence_parallel, layout.mlp_tiles) == (1, 1)
    with pytest.raises(UsageError, match="not packed"):
        ladder(1024, packs=False, sequence_parallel=2).choose()


def test_running_out_of_memory_needs_less_each_time_until_nothing_is_left():
    steps = ladder(32_768, zero=2)
    layouts = [steps.choose()]
    with pytest.raises(BatonError, match=r"no layout needs less.*`resources.zero`"):  # noqa: PT012
        for _ in range(30):
            failure = LayoutTooLarge(layouts[-1], layouts[-1].micro_batch // 2)
            layouts.append(steps.below(pickle.loads(pickle.dumps(failure))))
    needs = list(map(steps.needs, layouts))
    assert needs == sorted(set(needs), reverse=True)
    assert {layout.zero for layout in layouts} == {2}
    assert layouts[-1].offload_optimizer


def test_running_out_of_memory_while_loading_shards_more():
    steps = ladder(32_768, sequence_parallel=1)
    layout = steps.below(LayoutTooLarge(steps.choose(), halved=None))
    assert (layout.zero, layout.offload_optimizer, steps.fits(layout)) == (3, False, True)


def test_a_layout_that_could_not_be_loaded_is_never_tried_again():
    steps = ladder(4096)
    sharded = steps.below(LayoutTooLarge(TrainingLayout(zero=2), halved=None))
    assert steps.below(LayoutTooLarge(sharded, halved=0)).zero == 3


def test_if_nothing_fits_it_says_how_many_gpus_would():
    large = LLAMA_8B | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672}
    steps = ladder(8192, config=large, offload_optimizer=False)
    assert steps.fastest_that_fits() is None
    assert "on 24 of these GPUs" in describe_shortfall(steps, steps.choose(), steps.needs(steps.choose()))
    assert ladder(8192, 16, large, offload_optimizer=False).fastest_that_fits() is None


def test_if_only_sampling_does_not_fit_it_names_rollout_workers():
    steps = ladder(4096, 8, LLAMA_8B | {"num_hidden_layers": 140}, zero=3)
    workload = replace(steps.footprint.workload, sampled=256, completion_tokens=3072)
    steps = replace(steps, footprint=replace(steps.footprint, workload=workload))
    assert "`resources.rollout_workers`" in describe_shortfall(steps, steps.choose(), steps.needs(steps.choose()))


def test_a_group_holds_its_prompt_once_and_a_sliding_layer_only_its_window():
    def kv_tokens(config, group_size):
        dims = replace(Dimensions.of(config), mlp_width=0, vocab_size=0)
        workload = Workload(None, 8192, 8, 8192, group_size=group_size, completion_tokens=1024)
        return generation_bytes(dims, workload, 2, rows=8) / (dims.layers * 2 * dims.kv_width * 2)

    assert kv_tokens(LLAMA_8B, 1) == 8 * 8192
    assert kv_tokens(LLAMA_8B, 8) == 7168 + 8 * 1024
    assert kv_tokens(LLAMA_8B | {"model_type": "mistral", "sliding_window": 512}, 1) == 8 * (512 + 64)
    assert kv_tokens(LLAMA_8B | {"full_attention_interval": 4}, 8) == 8 * 8192 / 4  # A hybrid shares no prompt.
