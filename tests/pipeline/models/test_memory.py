"""The memory estimate against the tensors that really get allocated. They are fake, so they take no memory."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from pipeline.config.resources import Resources
from pipeline.config.shapes import Dimensions, Workload
from pipeline.core.distributed import ProcessGroup
from pipeline.core.hardware import Hardware, find_gpu, local_gpus
from pipeline.data.sequences import TokenSequence
from pipeline.models.fast_paths import CHUNKED_LOSS, FUSED_NORMS, PACKING, FastPaths
from pipeline.models.kernels import Kernels
from pipeline.models.memory import MemoryFootprint, TrainingLayout
from pipeline.models.sizes import StageModels
from pipeline.models.spec import ModelSpec
from pipeline.planning import training_estimates
from pipeline.training.engine import OptimizerConfig, TorchEngine
from pipeline.training.learner import Learner, LossTerm
from pipeline.training.setup import DataProfile, Setup
from pipeline.training.workloads import stage_models
from stages.ppo.config import PPOConfig
from stages.reward.config import RewardConfig
from stages.sft.config import SFTConfig
from tests.support.fake_gpu import PeakMemory, as_on_a_gpu
from tests.support.grids import exhaustive
from tests.support.stock import outputs, stock_tokenizer

KEYS = "model_type num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
SHAPES = {
    "Gemma-3-270M": (("gemma3_text", 18, 640, 2048, 4, 1, 256), {"vocab_size": 262_144, "sliding_window": 512}),
    "Qwen3-0.6B": (("qwen3", 28, 1024, 3072, 16, 8, 128), {"vocab_size": 151_936, "tie_word_embeddings": True}),
    "Llama-3-8B": (("llama", 32, 4096, 14_336, 32, 8, 128), {"vocab_size": 128_256, "tie_word_embeddings": False}),
}
QWEN3_8B = {
    "Qwen3-8B": (("qwen3", 36, 4096, 12_288, 32, 8, 128), {"vocab_size": 151_936, "tie_word_embeddings": False})
}
CONFIGS = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
LENGTH = 1024


def sequences(count, last_only=False):
    """Of nearly the full length, and not all the same, so that they are packed."""
    rows = (np.random.default_rng(row).integers(3, 250, LENGTH - row) for row in range(count))
    return [TokenSequence.for_lm(ids, len(ids) - 1 if last_only else 1) for ids in rows]


def one_step(kind, policy, scorer, layout, rows):
    """Build a stage's models, and run the forward passes and the updates of one step."""
    setup = Setup(engine="torch", workers=1, device="cpu", precision="bf16", threads=1, **asdict(layout))

    def learner(spec):
        engine = TorchEngine(spec, OptimizerConfig("adamw", 0, 1), setup, Resources(), ProcessGroup())
        data = DataProfile(2 * LENGTH if kind == "reward" else LENGTH, 1, 1)
        return Learner("", engine, CONFIGS[kind].model_construct(), 1e-5, data)

    def update(model, rows, *temperature):
        model.update(LossTerm(rows, list, lambda _, batch: {"loss": model(batch, *temperature).sum()}, 1))

    if kind == "sft":
        update(learner(policy), [[sequence] for sequence in sequences(rows)])
    elif kind == "reward":
        update(learner(scorer), list(zip(*[iter(sequences(2 * rows, last_only=True))] * 2, strict=True)))
    else:
        actor, critic, batch = learner(policy), learner(scorer), sequences(rows)
        reference, reward = (actor.engine.load_frozen(spec).model for spec in (policy, scorer))
        with torch.no_grad():
            outputs(reference, batch[: setup.micro_batch], 1.0)
            outputs(reward, batch[: setup.micro_batch])
        update(actor, [[sequence] for sequence in batch], 1.0)
        update(critic, [[sequence] for sequence in batch])


def cases():
    """On the torch engine. tests/pipeline/training/test_counted_memory.py counts eight workers under DeepSpeed."""
    usual = ("gpu", 8, False)
    default = [("Qwen3-0.6B", "sft", *usual)]
    layouts = [usual, ("cpu", 8, False), ("gpu", 1, False), ("gpu", 8, True)]
    grid = [(shape, kind, *layout) for shape in SHAPES for kind in CONFIGS for layout in layouts]
    return default + exhaustive(*(case for case in grid if case not in default))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "kind", "kernels", "micro_batch", "recompute"), cases())
def test_the_estimate_is_within_15_percent_of_the_counted_peak(
    tmp_path, monkeypatch, shape, kind, kernels, micro_batch, recompute
):
    stock_tokenizer().save_pretrained(tmp_path)
    config = dict(zip(KEYS.split(), SHAPES[shape][0], strict=True)) | SHAPES[shape][1]
    policy, scorer = ModelSpec(tmp_path, "chat", config), ModelSpec(tmp_path, "reward", config, new_head=True)
    if kernels == "gpu":
        as_on_a_gpu(monkeypatch)
    else:  # The self-checks need real values.
        paths = FastPaths(frozenset([PACKING, CHUNKED_LOSS, FUSED_NORMS]), kernels=Kernels())
        monkeypatch.setattr(ModelSpec, "fast_paths", lambda *_: paths)

    rows = 2 * micro_batch
    layout = TrainingLayout(micro_batch=micro_batch, activation_checkpointing=recompute)
    stage = CONFIGS[kind].model_construct(batch_size=rows, mini_batches=1)
    hardware = Hardware.gpus("H100", 1, "bf16") if kernels == "gpu" else Hardware.cpus(1, "bf16")
    workload = stage.workload(LENGTH, None)
    dims = (scorer if kind == "reward" else policy).dimensions
    models = stage_models(stage, workload, dims, {}, adapts_embeddings=False)
    footprint = MemoryFootprint(models, workload, hardware, on_deepspeed=False)
    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as counted:
        one_step(kind, policy, scorer, layout, rows)
    assert footprint.peak(layout) == pytest.approx(counted.peak, rel=0.15)


def counted_on_one_rank(spec, layout, tokens):
    """The most that a micro-batch adds on one rank of its group."""
    local = replace(layout, zero=1, sequence_parallel=1)
    setup = Setup(engine="torch", workers=1, device="cpu", precision="bf16", threads=1, **asdict(local))
    rows = [TokenSequence.for_lm(np.full(tokens, 7 + row)) for row in range(layout.micro_batch)]
    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as counted:
        engine = TorchEngine(spec, OptimizerConfig("adamw", 0, 1), setup, Resources(), ProcessGroup())
        state = counted.peak = counted.current
        batch = engine.model.pack(rows).split(ProcessGroup(size=layout.sequence_parallel))
        engine.backward(engine(batch, 1.0).sum())
    return counted.peak - state


SFT_32K = Workload(None, 32_768, 64, 32_768)
PRETRAINING_128K = Workload(None, 131_072, 32, 131_072)


@pytest.fixture(params=["Llama-3-8B", "Qwen3-8B"])
def spec_8b(request, tmp_path, monkeypatch):
    stock_tokenizer().save_pretrained(tmp_path)
    sizes, more = (SHAPES | QWEN3_8B)[request.param]
    config = dict(zip(KEYS.split(), sizes, strict=True)) | more | {"max_position_embeddings": 131_072}
    as_on_a_gpu(monkeypatch)
    for collective in ("all_to_all_single", "all_reduce"):  # Their buffers are counted, and have no values to send.
        monkeypatch.setattr(torch.distributed, collective, lambda *_, **__: None)
    return ModelSpec(tmp_path, "chat", config)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("workload", "layout"),
    [
        (SFT_32K, TrainingLayout(activation_checkpointing=True)),
        (SFT_32K, TrainingLayout(sequence_parallel=8)),
        (replace(SFT_32K, row_tokens=24_576), TrainingLayout(mlp_tiles=3)),
        (PRETRAINING_128K, TrainingLayout(activation_checkpointing=True, mlp_tiles=16)),
    ],
    ids=["recomputed", "split", "tiled", "tiled and recomputed"],
)
def test_the_activations_of_long_rows_are_as_estimated(spec_8b, workload, layout):
    """The estimate adds a recomputed block to the loss's logits, though the two never exist at once."""
    footprint = MemoryFootprint(StageModels(spec_8b.dimensions), workload, Hardware.gpus("H100", 8, "bf16"))
    activations = counted_on_one_rank(spec_8b, layout, workload.row_tokens)
    assert 0.9 * activations < footprint.backward(layout) < 1.25 * activations


@pytest.mark.exhaustive
@pytest.mark.parametrize("recompute", [False, True])
def test_the_activations_of_linear_attention_are_as_estimated(tmp_path, monkeypatch, recompute):
    stock_tokenizer().save_pretrained(tmp_path)
    config = dict(zip(KEYS.split(), ("qwen3_5_text", 4, 2048, 6144, 8, 2, 256), strict=True)) | {"vocab_size": 8000}
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_value_head_dim": 128}
    spec = ModelSpec(tmp_path, "chat", config | linear)
    as_on_a_gpu(monkeypatch)
    models = StageModels(spec.dimensions)
    footprint = MemoryFootprint(models, Workload(None, 512, 8, 512), Hardware.gpus("H100", 1, "bf16"))
    layout = TrainingLayout(micro_batch=8, activation_checkpointing=recompute)
    activations = counted_on_one_rank(spec, layout, 512)
    assert footprint.backward(layout) == pytest.approx(activations, rel=0.15)


def test_a_mixtures_flops_count_only_the_experts_that_a_token_is_routed_to():
    shape = {"num_hidden_layers": 48, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
    rest = {"vocab_size": 151_936, "max_position_embeddings": 4096, "tie_word_embeddings": False}
    dims = Dimensions.of({"model_type": "qwen3_moe"} | shape | experts | rest)  # Qwen3-30B-A3B.
    assert (dims.parameters, dims.forward_flops(0) / 2) == pytest.approx((30.5e9, 3.3e9), rel=0.02)


def test_a_gpu_that_baton_does_not_know_is_planned_with_its_own_memory_and_no_time(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA RTX A4000, 16376'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(training_estimates, "local_gpus", local_gpus.__wrapped__)
    hardware = training_estimates.planned_hardware(Resources())
    assert (hardware.name, hardware.memory, hardware.has_known_speed) == ("NVIDIA RTX A4000", 16376 * 2**20, False)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("NVIDIA A100-SXM4-40GB", 40), ("NVIDIA A100-PCIE-40GB", 40), ("A100 40 GB", 40), ("NVIDIA A100 80GB PCIe", 80)],
)
def test_an_a100_is_planned_with_its_own_memory(name, gigabytes):
    assert find_gpu(name).gigabytes == gigabytes
