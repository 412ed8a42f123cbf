"""Counting the bytes that a GPU would hold. The tensors are fake, so a model of any size takes no memory."""

import multiprocessing
import os
import weakref
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tests.support.ranks  # noqa: F401  It names what the fork server imports.
from pipeline.config.resources import Resources
from pipeline.core.distributed import ProcessGroup
from pipeline.data.sequences import TokenSequence
from pipeline.generation import in_process
from pipeline.generation.generator import Request
from pipeline.generation.paged import PagedGenerator
from pipeline.generation.sampling import SamplingParams
from pipeline.models import chunked_loss
from pipeline.models.fast_paths import CHUNKED_LOSS, FUSED_NORMS, PACKING, FastPaths
from pipeline.models.kernels import Kernels
from pipeline.models.memory import FUSED_NORM_FAMILIES, loss_chunk_tokens, planned_kv_bytes
from pipeline.models.spec import ModelSpec
from pipeline.training.optimizer import OptimizerConfig
from pipeline.training.setup import Setup

WORKERS = 8
GPU_BYTES = 80e9
TOKEN = 7


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of every storage that an operator returns, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live, self.current, self.peak = set(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default and getattr(args[0], "constant", 0) is None:
            return 1.0 if args[0].is_floating_point() else 0  # DeepSpeed reads a norm, and whether it has overflowed.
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


class FusedNorm(torch.autograd.Function):
    """Saves what CUDA's RMSNorm does."""

    @staticmethod
    def forward(ctx, x, shape, weight, epsilon):
        ctx.save_for_backward(x, weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return torch.empty_like(x), None, torch.empty_like(weight), None


class LikeGpuKernels(Kernels):
    """They allocate what the GPU's do. torch's CPU build has no fake CUDA tensors."""

    def attention(self, *_):
        return self

    def attend(self, layer, query, key, value, options):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)

    def logprobs(self, *_):
        return lambda logits, *_: logits.new_empty(len(logits), dtype=torch.float32)


def as_on_a_gpu(monkeypatch):
    def fast_paths(spec, *_):  # The self-checks need real values.
        norms = [FUSED_NORMS] if spec.config.model_type in FUSED_NORM_FAMILIES else []
        return FastPaths(frozenset([PACKING, CHUNKED_LOSS, *norms]), kernels=LikeGpuKernels())

    monkeypatch.setattr(ModelSpec, "fast_paths", fast_paths)
    monkeypatch.setattr(F, "rms_norm", FusedNorm.apply)
    monkeypatch.setattr(chunked_loss, "loss_chunk_tokens", lambda size, on_gpu: loss_chunk_tokens(size, True))


@dataclass(frozen=True)
class Step:
    """What the first of eight workers does in one step."""

    learners: list[ModelSpec]
    layout: dict
    rows: list[int]  # The lengths of one micro-batch's sequences.
    optimizer: str = "adamw"
    frozen: list[ModelSpec] = field(default_factory=list)
    prompts: list[tuple[int, ...]] = field(default_factory=list)  # One for each completion that it samples.
    new_tokens: int = 0


@dataclass(frozen=True)
class Count:
    loaded: int  # What is held before the step.
    sampling: int  # The peak of that phase.
    training: int

    @property
    def peak(self):
        return max(self.sampling, self.training)


def count(step):
    """Run real DeepSpeed on a fake process group. Both are global, so that happens in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_count, step).result()


def _count(step):
    import torch.distributed._tools.fake_collectives  # It lets collectives take fake tensors.

    from pipeline.training.zero import ZeroEngine

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(WORKERS))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORKERS)
    patch = pytest.MonkeyPatch()
    as_on_a_gpu(patch)
    patch.setattr(torch.nn.Module, "to", _cast)
    patch.setattr("deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks", list)
    setup = Setup(engine="deepspeed", workers=WORKERS, device="cpu", precision="bf16", threads=1, **step.layout)
    resources = Resources(deepspeed={"zero_optimization": {"overlap_comm": True}})  # As on a GPU.
    optimizer = OptimizerConfig(step.optimizer, 0, 1)
    sizes = {name: weight.numel() for spec in step.learners for name, weight in spec.skeleton.named_parameters()}
    pg = _FirstRank(size=WORKERS, sizes=sizes)

    with FakeTensorMode(allow_non_fake_inputs=True), PeakMemory() as counted:
        engines = [ZeroEngine(spec, optimizer, setup, resources, pg) for spec in step.learners]
        frozen = [engines[0].load_frozen(spec) for spec in step.frozen]
        sampler = engines[0].unsharded() if step.prompts else None
        loaded = counted.peak = counted.current
        if step.prompts:
            patch.setattr(in_process, "_planned_kv_bytes", lambda _: planned_kv_bytes(GPU_BYTES - counted.current))
            patch.setattr(in_process, "_free_kv_bytes", lambda _: GPU_BYTES)
            _sample(sampler, step)
        sampling = counted.peak
        counted.peak = counted.current
        for model in frozen:
            with torch.no_grad():
                _forward(model.model, model.model, model.spec, engines[0].mesh_for(model.spec), step.rows)
        for engine in engines:
            for _ in range(2):  # The second finds the first one's gradients, and ZeRO 3 prefetches for it.
                engine.backward(_forward(engine, engine.model, engine.spec, engine.mesh, step.rows).sum())
            engine.optimizer.updates += 1
            engine.step()
    return Count(loaded, sampling, counted.peak)


def _cast(module, *arguments, dtype=None, **_):
    """`Module.to` cannot swap fake parameters."""
    dtype = next((argument for argument in arguments if isinstance(argument, torch.dtype)), dtype)
    for parameter in module.parameters():
        if dtype and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    return module


def _forward(run, model, spec, mesh, rows):
    ids = [np.full(length, TOKEN + row) for row, length in enumerate(rows)]
    if spec.product == "reward":
        return run(model.pack([TokenSequence.for_reward(row, None) for row in ids]).split(mesh.sequence))
    return run(model.pack(list(map(TokenSequence.for_lm, ids))).split(mesh.sequence), 1.0)


def _sample(model, step):
    """The scheduler and the KV cache are the real ones. The passes are left out, and no completion stops early."""
    generator = PagedGenerator(model, [], compiled=False, read_every=64, batch_invariant=False)
    generator.runner.prefill = lambda spans: None
    generator.runner.decode = lambda steps, spans: [[[TOKEN + row.seed % 200] * 64] * 3 for row in steps]
    prompts = enumerate(step.prompts)
    generator.submit([Request(prompt, (index,), SamplingParams(), step.new_tokens) for index, prompt in prompts])
    while generator.is_busy:
        generator.step()
    generator.release()


@dataclass(frozen=True)
class _FirstRank(ProcessGroup):
    """The second rank has whatever this one lacks of each parameter, and sends nothing."""

    sizes: dict = field(default_factory=dict, compare=False)

    def all_gather(self, spans):
        rest = {name: slice(span.stop, self.sizes.get(name, span.stop)) for name, span in spans.items()}
        return [spans, rest, *[dict.fromkeys(spans, slice(0, 0))] * (self.size - 2)]

    def exchange(self, sends, receives):
        pass
