"""The paged attention kernel, with no GPU: under Triton's interpreter, and compiled for GPUs that are not here."""

import pytest
import torch

from pipeline.core import fallbacks
from pipeline.generation import compilation, passes, runner
from pipeline.generation.generator import Request
from pipeline.generation.paged import PagedGenerator
from pipeline.generation.sampling import SamplingParams
from pipeline.models.attention import AttentionOptions
from pipeline.models.kernels import AttentionCall
from pipeline.models.paged_attention import paged_kernel_fault
from tests.pipeline.generation.test_generator import LONG, assert_as_in_transformers, load
from tests.support.grids import exhaustive
from tests.support.stock import PACKABLE, stock_model

triton = pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("triton")]

UNLIKE = ("qwen3", "gemma2", "gpt_oss", "qwen3_5_text")  # Plain, windows with a soft cap, sinks, and a hybrid.
REQUESTS = [Request(LONG[:64], (0,), SamplingParams(0.7), 3), Request((5, 6), (1,), SamplingParams(), 2)]


def generate_with_kernel(folder, compiled=False):
    """Returns the completions, and the graphs that Dynamo has made."""
    from pipeline.models import paged_kernel

    graphs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "has_kernel", lambda _: True)
        patch.setattr(runner, "has_recurrence_kernels", lambda _: True)
        patch.setattr(runner, "CudaGraphs", lambda: None)
        patch.setattr(passes, "MAX_SPANS", 2)
        patch.setattr(runner, "_PREFILL_SIZES", (32, 128))
        patch.setattr(paged_kernel, "_MAX_SPLITS", 2)
        patch.setattr(torch._inductor, "compile", lambda graph, *_: graphs.append(graph.code) or graph)
        generator = PagedGenerator(load(folder), [], compiled, 2, False)
        if compiled:
            generator.generate([Request((5, 6), (row,), SamplingParams(), 1) for row in range(3)])
        return generator.generate(REQUESTS), graphs


@pytest.mark.parametrize("model_type", [*UNLIKE, *exhaustive(*(name for name in PACKABLE if name not in UNLIKE))])
def test_log_probabilities_are_transformers(interpreted, tmp_path, model_type):
    stock = stock_model(tmp_path, model_type, **PACKABLE[model_type])
    completions, _ = interpreted(generate_with_kernel, tmp_path)
    for request, completion in zip(REQUESTS, completions, strict=True):
        assert_as_in_transformers(stock, request, completion)


def test_blocks_compile_once_for_all_sizes_with_four_matmuls(interpreted, tmp_path):
    stock = stock_model(tmp_path, "qwen2")  # Whose queries, keys and values have biases.
    completions, graphs = interpreted(generate_with_kernel, tmp_path, True)
    assert_as_in_transformers(stock, REQUESTS[0], completions[0])
    prefill, decode, sampler = graphs
    assert prefill.count("linear(") == decode.count("linear(") == 4
    assert sampler.count("linear(") == 1


def test_joined_linear_layers_need_not_lie_end_to_end():
    block, x = torch.nn.Sequential(torch.nn.Linear(4, 3, False), torch.nn.Linear(4, 5, False)), torch.randn(1, 2, 4)
    block.requires_grad_(False)
    weights, expected = list(block.parameters()), torch.cat([layer(x) for layer in block], -1)
    torch.testing.assert_close(compilation._joined_linear(x, weights), expected)
    compilation.lay_end_to_end(block)
    assert compilation._are_end_to_end(weights)
    torch.testing.assert_close(compilation._joined_linear(x, weights), expected)


def test_a_block_of_a_later_kind_that_fails_to_compile_falls_back(monkeypatch):
    def compile_only_tanh(graph, *_):
        assert "tanh" in graph.code
        return graph

    monkeypatch.setattr(torch._inductor, "compile", compile_only_tanh)
    forward, x = compilation.Compiled(compilation.stock_forward, 1, torch.float32), torch.randn(1, 3, 4)
    with fallbacks.reported_to((notices := []).append):
        for block in (torch.nn.Tanh(), torch.nn.Sigmoid()):
            torch.testing.assert_close(forward(block, x), block(x))
    assert len(notices) == 1


def fault_with(ignored, key_dim=24):
    from pipeline.models.paged_kernel import KernelPagedAttention

    attend = KernelPagedAttention.attend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelPagedAttention, "attend", lambda *args: attend(*args[:-1], args[-1]._replace(**ignored)))
        call = AttentionCall(3, 1, key_dim, 8, AttentionOptions(0.2, 4096, 2.0), has_sinks=True)
        return paged_kernel_fault.__wrapped__((call,), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("key_dim", [96, *exhaustive(24)])  # At 96, a page is loaded in two blocks.
def test_its_self_check_passes(interpreted, key_dim):
    assert interpreted(fault_with, {}, key_dim) is None


@pytest.mark.parametrize("ignored", ["sinks", *exhaustive("softcap")])
def test_its_self_check_catches_a_fault(interpreted, ignored):
    assert "its results differ" in interpreted(fault_with, {ignored: None})


def launches(monkeypatch, dtype, head_dim, tile_tokens):
    """Each kernel that attention would launch, with its arguments by name."""
    from pipeline.models import paged_kernel

    launched = []

    def record(kernel, *arguments, grid, warmup, **options):
        launched.append((kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | options))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    query, key = (torch.zeros(64, heads, head_dim, dtype=dtype) for heads in (16, 8))
    longs, tables = torch.zeros(65, dtype=torch.long), torch.zeros(64, 16, dtype=torch.int32)
    options = query[0, :, 0], tile_tokens, tile_tokens == 1, 0.1, 30.0, 4096
    paged_kernel._paged_attention(query, key, key, longs, tables, longs, longs, *options)
    return launched


@pytest.mark.parametrize(
    ("capability", "dtype", "head_dim", "tile_tokens"),
    [
        (80, torch.bfloat16, 128, 1),
        (86, torch.bfloat16, 256, 64),
        (90, torch.bfloat16, 128, 64),
        *exhaustive((86, torch.float32, 256, 1)),
    ],
)
def test_it_compiles_for_ampere_and_hopper_and_fits(monkeypatch, capability, dtype, head_dim, tile_tokens):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    for kernel, arguments in launches(monkeypatch, dtype, head_dim, tile_tokens):
        constants = {name: arguments[name] for name in kernel.arg_names if name.isupper()}
        types = {name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in kernel.arg_names}
        options = {name: arguments[name] for name in ("num_warps", "num_stages") if name in arguments}
        compiled = triton.compile(ASTSource(kernel, types, constants), GPUTarget("cuda", capability, 32), options)
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.metadata.shared <= {80: 163, 86: 99, 90: 227}[capability] * 1024
        if options:  # The pages are loaded ahead, which needs their addresses to be known as aligned.
            assert "cp.async.cg" in compiled.asm["ptx"]
