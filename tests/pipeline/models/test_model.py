import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.core.errors import UsageError
from pipeline.data.sequences import TokenSequence
from pipeline.models import chunked_loss
from pipeline.models.attention import supports_packing
from pipeline.models.chunked_loss import Head, LogitTransform
from pipeline.models.frozen import FrozenModel
from pipeline.models.model import LinearHeadLM
from pipeline.models.spec import ModelSpec
from tests.support.stock import PACKABLE, outputs, stock_model


@pytest.mark.parametrize(("scale", "softcap", "biased"), [(1, None, False), (0.4, None, True), (0.7, 2.0, True)])
@pytest.mark.parametrize("temperature", [None, 0.6])
def test_the_chunked_head_has_the_plain_ones_value_and_gradients(monkeypatch, temperature, scale, softcap, biased):
    monkeypatch.setattr(chunked_loss, "_chunks", lambda hidden, _: (slice(i, i + 4) for i in range(0, len(hidden), 4)))
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(30, 8, requires_grad=True)
    targets, upstream = torch.randint(30, (11,)), torch.randn(11)
    head = Head(weight, torch.randn(30, requires_grad=True) if biased else None, LogitTransform(scale, softcap))
    logits = scale * F.linear(hidden, weight, head.bias)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    plain = F.cross_entropy(logits / (temperature or 1), targets, reduction="none")
    if temperature:
        ours, theirs = chunked_loss.token_logprobs(hidden, head, targets, temperature) @ upstream, -plain @ upstream
    else:
        ours, theirs = 0.3 * chunked_loss.cross_entropy(hidden, head, targets), 0.3 * plain.sum()
    torch.testing.assert_close(ours, theirs)
    inputs = [hidden, weight, head.bias] if biased else [hidden, weight]
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


def test_the_full_logits_never_exist():
    sizes = []

    def kernel(logits, *rest):
        sizes.append(len(logits))
        return chunked_loss.plain_logprobs(logits, *rest)

    hidden = torch.randn(1000, 4, requires_grad=True)
    chunked_loss.cross_entropy(
        hidden, Head(torch.randn(20_000, 4), kernel=kernel), torch.zeros(1000, dtype=torch.long)
    ).backward()
    assert sum(sizes) == 1000
    assert max(sizes) <= 256


@pytest.mark.parametrize("lengths", [(9, 3, 6), (5, 5)])
@pytest.mark.parametrize("model_type", [*PACKABLE, "bloom"])
def test_rows_in_one_pass_give_what_the_stock_model_gives_each_alone(tmp_path, model_type, lengths):
    stock = stock_model(tmp_path, model_type, **PACKABLE.get(model_type, {}))
    model = ModelSpec(tmp_path, "chat").build(torch.float32).train()
    assert supports_packing(model.hf_model) == (model_type in PACKABLE)
    rows = [np.random.default_rng(length + row).integers(3, 250, length) for row, length in enumerate(lengths)]
    rows += [rows[0][:4], np.append(rows[0][:3], rows[1]), rows[1]] if len(set(lengths)) > 1 else []  # Shared starts.
    ours = outputs(model, [TokenSequence.for_lm(ids, prompt_length=2) for ids in rows])
    theirs = sum(
        F.cross_entropy(stock(i[None]).logits[0, 1:-1], i[2:], reduction="sum") for i in map(torch.tensor, rows)
    )
    torch.testing.assert_close(ours, theirs)
    gradients = (
        torch.autograd.grad(ours, list(model.parameters())),
        torch.autograd.grad(theirs, list(stock.parameters())),
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_in_bf16_the_fast_paths_are_as_near_the_true_gradient_as_the_stock_model(tmp_path, model_type):
    stock, ids = stock_model(tmp_path, model_type), np.random.default_rng(0).integers(3, 250, (4, 100))

    def gradient(model, loss):
        return torch.cat([each.flatten().float() for each in torch.autograd.grad(loss, list(model.parameters()))])

    true, rounded = (
        gradient(stock.to(dtype), stock(torch.tensor(ids), labels=torch.tensor(ids)).loss)
        for dtype in (torch.float32, torch.bfloat16)
    )
    model = ModelSpec(tmp_path, "chat").build(torch.bfloat16).train()
    ours = gradient(model, outputs(model, [TokenSequence.for_lm(row) for row in ids]) / ids[:, 1:].size)
    assert (ours - true).norm() < 1.5 * (rounded - true).norm()


def test_in_bf16_a_token_that_is_all_but_certain_keeps_its_gradient():
    hidden, weight = torch.tensor([[8.0]], requires_grad=True), torch.tensor([[1.0], [0.0]])
    chunked_loss.cross_entropy(hidden.bfloat16(), Head(weight.bfloat16()), torch.tensor([0])).backward()
    assert float(hidden.grad) == pytest.approx(-1 / (1 + np.exp(8)), rel=0.01)


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(tmp_path):
    stock_model(tmp_path, "qwen3")
    assert not ModelSpec(tmp_path, "chat").build(torch.float32).train().hf_model.use_kernels


@pytest.mark.parametrize("model_type", [*PACKABLE, "gpt_neox", "granite", "cohere", "bloom", "mamba"])
def test_whatever_its_head_does_a_model_gives_the_stock_log_probabilities(tmp_path, model_type):
    stock = stock_model(tmp_path, model_type, **(PACKABLE | {"granite": {"logits_scaling": 3.0}}).get(model_type, {}))
    model, ids = FrozenModel(ModelSpec(tmp_path, "chat")).model, np.arange(20, 30)
    assert isinstance(model, LinearHeadLM)
    expected = stock(torch.tensor(ids)[None]).logits[0, :-1].detach().log_softmax(-1)[range(9), ids[1:]]
    torch.testing.assert_close(outputs(model, [TokenSequence.for_lm(ids)], 1.0), expected)
    torch.testing.assert_close(model.predictions([TokenSequence.for_lm(ids)])[:, 0], expected)


def test_pickled_weights_are_never_loaded(tmp_path):
    torch.save(stock_model(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="safetensors"):
        FrozenModel(ModelSpec(tmp_path, "chat"))
