import pytest
import torch

from pipeline.generation.sampling import SamplingParams, draw, noise_for

LOGITS = torch.tensor([[0.20, 0.40, 0.05, 0.35]]).log()


def noise(tokens, vocab_size):
    return torch.from_numpy(noise_for(("test",), tokens, vocab_size))


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (SamplingParams(2), [236, 334, 118, 312]),
        (SamplingParams(top_p=0.9), [20, 40, 0, 35]),
        (SamplingParams(top_k=2), [0, 40, 0, 35]),
        (SamplingParams(top_p=0), [0, 1, 0, 0]),
        (SamplingParams(1e-300), [0, 1, 0, 0]),
    ],
)
def test_the_rules_shape_the_distribution_and_drawn_frequencies_fit_it(sampling, shares):
    expected, probabilities = [each / sum(shares) for each in shares], sampling.distribution(LOGITS).exp()
    assert probabilities[0].tolist() == pytest.approx(expected, abs=5e-4)
    counts = draw(probabilities.expand(20_000, -1), noise(20_000, 4)).bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(expected, abs=0.01)
    assert [count > 0 for count in counts] == [share > 0 for share in shares]


def test_openais_penalties_count_the_reply_alone():
    sampling = SamplingParams(presence_penalty=1, frequency_penalty=0.5)
    logprobs = sampling.distribution(torch.zeros(1, 4), [((0,), (1, 2, 2))])[0]
    assert (logprobs - logprobs[3]).tolist() == pytest.approx([0, -1.5, -2, 0], abs=1e-6)


def test_drawn_frequencies_fit_on_every_level_of_the_tree():
    probabilities = torch.zeros(30).index_put((torch.tensor([1, 2, 7, 29]),), torch.tensor([0.4, 0.2, 0.3, 0.1]))
    counts = draw(probabilities.expand(20_000, -1), noise(20_000, 30)).bincount()
    assert counts[probabilities == 0].sum() == 0
    assert (counts / 20_000).tolist() == pytest.approx(probabilities.tolist(), abs=0.01)


def test_rounding_does_not_change_which_token_is_drawn_from_a_large_vocabulary():
    torch.manual_seed(0)
    logits, chances = torch.randn(500, 20_000), noise(500, 20_000)
    drifted = logits + torch.linspace(0, 1e-4, 20_000)
    assert torch.equal(draw(logits.softmax(-1), chances), draw(drifted.softmax(-1), chances))
