"""The memory estimate against the tensors that really get allocated. They are fake, so they take no memory."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.config.resources import Resources
from pipeline.core.distributed import ProcessGroup
from pipeline.core.hardware import find_gpu
from pipeline.data.sequences import TokenSequence
from pipeline.models import attention, chunked_loss
from pipeline.models.fast_paths import CHUNKED_LOSS, FUSED_NORMS, PACKING, FastPaths
from pipeline.models.kv_cache import kv_cache_for
from pipeline.models.memory import MemoryFootprint, loss_chunk_tokens
from pipeline.models.spec import ModelSpec
from pipeline.training.engine import OptimizerConfig, TorchEngine
from pipeline.training.learner import Learner
from pipeline.training.setup import Setup
from stages.ppo.config import PPOConfig
from stages.reward.config import RewardConfig
from stages.sft.config import SFTConfig
from tests.support.stock import stock_tokenizer

KEYS = "model_type num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim"
SHAPES = {
    "Gemma-3-270M": (("gemma3_text", 18, 640, 2048, 4, 1, 256), {"vocab_size": 262_144, "sliding_window": 512}),
    "Qwen3-0.6B": (("qwen3", 28, 1024, 3072, 16, 8, 128), {"vocab_size": 151_936, "tie_word_embeddings": True}),
    "Llama-3-8B": (("llama", 32, 4096, 14_336, 32, 8, 128), {"vocab_size": 128_256, "tie_word_embeddings": False}),
}
CONFIGS = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig}
LENGTH = 1024


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of every storage that an operator returns, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live, self.current, self.peak = set(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if id(storage := tensor.untyped_storage()) not in self.live and not tensor.is_meta:
                self.live.add(id(storage))
                self.current += storage.nbytes()
                self.peak = max(self.peak, self.current)
                weakref.finalize(storage, self.freed, id(storage), storage.nbytes())
        return result

    def freed(self, key, size):
        self.live.remove(key)
        self.current -= size


def sequences(count, last_only=False):
    """Of nearly the full length, and not all the same, so that they are packed."""
    rows = (np.random.default_rng(row).integers(3, 250, LENGTH - row) for row in range(count))
    return [TokenSequence.for_lm(ids, len(ids) - 1 if last_only else 1) for ids in rows]


def one_step(kind, policy, scorer, resources, rows):
    """Build a stage's models, and run the forward passes and the updates of one step."""
    setup = Setup(
        engine="torch", workers=1, device="cpu", zero=1, precision="bf16", micro_batch=resources.micro_batch, threads=1
    )

    def learner(spec):
        engine = TorchEngine(spec, OptimizerConfig("adamw", 0, 1), setup, resources, ProcessGroup())
        return Learner("", engine, CONFIGS[kind].model_construct(), 1e-5)

    def update(model, batch, forward):
        model.update(batch, lambda part: {"loss": forward(part).sum()}, 1)

    if kind == "sft":
        update(model := learner(policy), sequences(rows), model)
    elif kind == "reward":
        pairs = list(zip(*[iter(sequences(2 * rows, last_only=True))] * 2, strict=True))
        update(model := learner(scorer), pairs, lambda part: model([row for pair in part for row in pair]))
    else:
        actor, critic, batch = learner(policy), learner(scorer), sequences(rows)
        reference, reward = (actor.engine.load_frozen(spec).model for spec in (policy, scorer))
        with torch.no_grad():
            cache = kv_cache_for(actor.engine.unsharded())
            cache.prefill([[row] * (LENGTH // 2) for row in range(rows)])
            cache.reshape(range(rows), LENGTH // 2, LENGTH // 2)
            cache.decode(torch.ones(rows, dtype=torch.long))
            del cache
            reference(batch[: setup.micro_batch], 1.0), reward(batch[: setup.micro_batch])
        update(actor, batch, lambda part: actor(part, 1.0))
        update(critic, batch, critic)


def cases():
    for shape in SHAPES:
        for kind in ("sft", "reward", "ppo"):
            for kernels, micro_batch, recompute in (("gpu", 8, 0), ("cpu", 8, 0), ("gpu", 1, 0), ("gpu", 8, 1)):
                marks = () if (kernels, micro_batch, recompute) == ("gpu", 8, 0) else pytest.mark.exhaustive
                yield pytest.param(shape, kind, kernels, micro_batch, bool(recompute), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "kind", "kernels", "micro_batch", "recompute"), list(cases()))
def test_the_estimate_is_within_15_percent_of_the_counted_peak(
    tmp_path, monkeypatch, shape, kind, kernels, micro_batch, recompute
):
    stock_tokenizer().save_pretrained(tmp_path)
    config = dict(zip(KEYS.split(), SHAPES[shape][0], strict=True)) | SHAPES[shape][1]
    policy, scorer = ModelSpec(tmp_path, "chat", config), ModelSpec(tmp_path, "reward", config, new_head=True)
    # The self-checks need real values, and prepacking is not for GPUs or for large models.
    monkeypatch.setattr(ModelSpec, "fast_paths", lambda *_: FastPaths(frozenset([PACKING, CHUNKED_LOSS, FUSED_NORMS])))
    if kernels == "gpu":  # torch's CPU build has no fake CUDA tensors, but flash attention takes fake CPU tensors.
        monkeypatch.setattr(attention, "has_varlen_attention", lambda *_: True)
        monkeypatch.setattr(attention, "causal_attention", flash_attention)
        monkeypatch.setattr(chunked_loss, "loss_chunk_tokens", lambda size, on_gpu: loss_chunk_tokens(size, True))

    rows = 2 * micro_batch
    resources = Resources(engine="torch", micro_batch=micro_batch, activation_checkpointing=recompute)
    stage = CONFIGS[kind].model_construct(batch_size=rows, mini_batches=1)
    gpu_bytes = 1e12 if kernels == "gpu" else None
    footprint = MemoryFootprint(policy.dimensions, stage.workload(LENGTH, None), 1, "bf16", resources, gpu_bytes)
    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as counted:
        one_step(kind, policy, scorer, resources, rows)
    assert footprint.peak(1) == pytest.approx(counted.peak, rel=0.15)


def flash_attention(query, key, value, options):
    """What SDPA runs on a GPU for a batch of equal lengths."""
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("NVIDIA A100-SXM4-40GB", 40), ("NVIDIA A100-PCIE-40GB", 40), ("A100 40 GB", 40), ("NVIDIA A100 80GB PCIe", 80)],
)
def test_an_a100_is_planned_with_its_own_memory(name, gigabytes):
    assert find_gpu(name).gigabytes == gigabytes
