import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline.errors import UsageError
from pipeline.models import chunked_head
from pipeline.models.architecture import Architecture
from pipeline.models.attention import takes_layouts
from pipeline.models.loading import Blueprint
from pipeline.models.networks import Row
from tests.support.stock import stock_model


@pytest.mark.parametrize("temperature", [None, 0.6])
def test_the_chunked_head_has_the_plain_ones_value_and_gradients(monkeypatch, temperature):
    monkeypatch.setattr(chunked_head, "_chunks", lambda hidden, _: (slice(i, i + 4) for i in range(0, len(hidden), 4)))
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(30, 8, requires_grad=True)
    targets, upstream = torch.randint(30, (11,)), torch.randn(11)
    plain = F.cross_entropy(hidden @ weight.T / (temperature or 1), targets, reduction="none")
    if temperature:
        ours, theirs = chunked_head.token_logprobs(hidden, weight, targets, temperature) @ upstream, -plain @ upstream
    else:
        ours, theirs = 0.3 * chunked_head.cross_entropy(hidden, weight, targets), 0.3 * plain.sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [hidden, weight]), torch.autograd.grad(theirs, [hidden, weight])
    )


def test_the_full_logits_never_exist(monkeypatch):
    sizes, real = [], chunked_head.log_softmax
    monkeypatch.setattr(
        chunked_head, "log_softmax", lambda hidden, *rest: sizes.append(len(hidden)) or real(hidden, *rest)
    )
    hidden = torch.randn(1000, 4, requires_grad=True)
    chunked_head.cross_entropy(hidden, torch.randn(20_000, 4), torch.zeros(1000, dtype=torch.long)).backward()
    assert sum(sizes) == 1000
    assert max(sizes) <= 256


@pytest.mark.parametrize("lengths", [(9, 3, 6), (5, 5)])
@pytest.mark.parametrize(
    ("model_type", "packed"), [("qwen3", True), ("llama", True), ("gpt2", True), ("mistral", False)]
)
def test_rows_in_one_pass_give_what_the_stock_model_gives_each_alone(tmp_path, model_type, packed, lengths):
    stock = stock_model(tmp_path, model_type, **({} if packed else {"sliding_window": 3}))
    network = Blueprint(tmp_path, "chat").build(torch.float32).train()
    assert takes_layouts(network.model) == packed
    rows = [np.random.default_rng(length + row).integers(3, 250, length) for row, length in enumerate(lengths)]
    ours = network([Row.continuing(ids, given=2) for ids in rows])
    theirs = sum(
        F.cross_entropy(stock(i[None]).logits[0, 1:-1], i[2:], reduction="sum") for i in map(torch.tensor, rows)
    )
    torch.testing.assert_close(ours, theirs)
    gradients = (
        torch.autograd.grad(ours, list(network.parameters())),
        torch.autograd.grad(theirs, list(stock.parameters())),
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_model_whose_logits_are_not_a_plain_product_is_refused(tmp_path):
    stock_model(tmp_path, "gemma2")
    with pytest.raises(UsageError, match="caps its logits"):
        Blueprint(tmp_path, "chat").frozen()


def test_pickled_weights_are_never_loaded(tmp_path):
    torch.save(stock_model(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="safetensors"):
        Blueprint(tmp_path, "chat").frozen()


@pytest.mark.parametrize("shape", [{"layers": 3}, {"layers": 4, "width": 192, "heads": 6}])
def test_the_planned_number_of_parameters_is_the_real_one(shape):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**Architecture(**shape).config(1000)))
    assert Architecture(**shape).parameters(1000) == model.num_parameters()
