import numpy as np
import pytest
import torch

from pipeline.generation.decoder import Request, decode
from pipeline.generation.sampling import Sampling, draw, noise_for
from pipeline.models.loading import Blueprint
from tests.support.stock import stock_model

PROMPTS = [(5, 6, 7, 8, 9), (40,), (5, 6, 7, 8, 9), (90, 91, 92)]
STOPS = list(range(3, 40))  # So many that rows end at all sorts of lengths.
LOGPROBS = torch.tensor([[0.20, 0.40, 0.05, 0.35]]).log()


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "gpt2", "mistral"])
def test_cached_decoding_equals_a_full_pass_and_does_not_depend_on_the_batch(tmp_path, model_type):
    stock = stock_model(tmp_path, model_type, **({"sliding_window": 4} if model_type == "mistral" else {}))
    model = Blueprint(tmp_path, "chat").frozen()
    requests = [Request(prompt, (row,)) for row, prompt in enumerate(PROMPTS * 3)]
    replies = decode(model, requests, Sampling(0.7), 12, STOPS)
    assert len({len(reply.ids) for reply in replies}) > 3
    for request, reply in zip(requests, replies, strict=True):
        logits = stock(torch.tensor([[*request.prompt, *reply.ids]])).logits[0, len(request.prompt) - 1 : -1]
        expected = torch.distributions.Categorical(logits=logits.detach() / 0.7)
        np.testing.assert_allclose(reply.logprobs, expected.log_prob(torch.tensor(reply.ids)), atol=1e-4)
        np.testing.assert_allclose(reply.entropies, expected.entropy(), atol=1e-4)
        assert reply.finished == (reply.ids[-1] in STOPS)
        assert decode(model, [request], Sampling(0.7), 12, STOPS)[0].ids == reply.ids


def test_greedy_decoding_equals_transformers(tmp_path):
    stock = stock_model(tmp_path)
    [reply] = decode(Blueprint(tmp_path, "chat").frozen(), [Request(PROMPTS[0], ())], Sampling(0), 10, [2])
    assert reply.ids == stock.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=10, do_sample=False)[0, 5:].tolist()


@pytest.mark.parametrize(
    ("sampling", "kept"),
    [(Sampling(top_p=0.9), [20, 40, 0, 35]), (Sampling(top_k=2), [0, 40, 0, 35]), (Sampling(top_p=0), [0, 1, 0, 0])],
)
def test_top_k_and_top_p_keep_the_likeliest(sampling, kept):
    assert sampling.restrict(LOGPROBS).exp()[0].tolist() == pytest.approx([each / sum(kept) for each in kept])


def test_drawn_frequencies_fit_and_an_impossible_token_never_comes():
    probabilities = torch.zeros(30).index_put((torch.tensor([1, 2, 7, 29]),), torch.tensor([0.4, 0.2, 0.3, 0.1]))
    counts = draw(probabilities.expand(20_000, -1), noise_for(("test",), 20_000, 30)).bincount()
    assert counts[probabilities == 0].sum() == 0
    assert (counts / 20_000).tolist() == pytest.approx(probabilities.tolist(), abs=0.01)


def test_rounding_does_not_change_which_token_is_drawn_from_a_large_vocabulary():
    torch.manual_seed(0)
    logits, noise = torch.randn(500, 20_000), noise_for(("test",), 500, 20_000)
    drifted = logits + torch.linspace(0, 1e-4, 20_000)
    assert torch.equal(draw(logits.softmax(-1), noise), draw(drifted.softmax(-1), noise))
