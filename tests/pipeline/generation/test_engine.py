import numpy as np
import pytest
import torch

from pipeline.generation import kv_cache
from pipeline.generation.engine import DecodeBatch, Request, generate
from pipeline.generation.sampling import SamplingParams
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec
from tests.support.stock import stock_model

PROMPTS = [(5, 6, 7, 8, 9), (40,), (5, 6, 7, 8, 9), (90, 91, 92)]
STOPS = list(range(3, 40))  # So many that rows end at all sorts of lengths.


@pytest.mark.parametrize(
    ("model_type", "changes", "kind"),
    [
        ("qwen3", {}, kv_cache.PreallocatedKVCache),
        ("llama", {}, kv_cache.PreallocatedKVCache),
        ("gpt2", {}, kv_cache.PreallocatedKVCache),
        ("mistral", {"sliding_window": 4}, kv_cache.TransformersKVCache),
        ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}, kv_cache.TransformersKVCache),
        ("openai-gpt", {}, kv_cache.NoKVCache),
    ],
)
def test_cached_decoding_equals_a_full_pass_and_does_not_depend_on_the_batch(
    tmp_path, monkeypatch, model_type, changes, kind
):
    monkeypatch.setattr(kv_cache, "_SPARE_COLUMNS", 2)
    stock = stock_model(tmp_path, model_type, **changes)
    model = FrozenModel(ModelSpec(tmp_path, "chat")).model
    assert type(kv_cache.kv_cache_for(model)) is kind
    requests = [Request(prompt, (row,), SamplingParams(0.7), 12) for row, prompt in enumerate(PROMPTS * 3)]
    replies = generate(model, requests, STOPS)
    assert len({len(reply.ids) for reply in replies}) > 3
    for request, reply in zip(requests, replies, strict=True):
        logits = stock(torch.tensor([[*request.prompt, *reply.ids]])).logits[0, len(request.prompt) - 1 : -1]
        expected = torch.distributions.Categorical(logits=logits.detach() / 0.7)
        np.testing.assert_allclose(reply.logprobs, expected.log_prob(torch.tensor(reply.ids)), atol=1e-4)
        np.testing.assert_allclose(reply.entropies, expected.entropy(), atol=1e-4)
        assert reply.finished == (reply.ids[-1] in STOPS)
        assert generate(model, [request], STOPS)[0].ids == reply.ids


@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_greedy_decoding_equals_transformers(tmp_path, penalty):
    stock, request = stock_model(tmp_path), Request(PROMPTS[0], (), SamplingParams(0, repetition_penalty=penalty), 40)
    expected = stock.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=40, repetition_penalty=penalty)
    assert generate(FrozenModel(ModelSpec(tmp_path, "chat")).model, [request], [2])[0].ids == expected[0, 5:].tolist()


def test_replies_that_join_a_running_batch_with_rules_of_their_own_are_as_they_would_be_alone(tmp_path):
    stock_model(tmp_path, "gpt2")  # Whose positions end at 128, where the second request does.
    model = FrozenModel(ModelSpec(tmp_path, "chat")).model
    early = [Request(PROMPTS[0], (row,), SamplingParams(1.5, top_k=9), 30 + row) for row in range(9)]
    late = [
        Request(tuple(range(3, 128)), ("long",), SamplingParams(0), 3),
        Request((40,), ("short",), SamplingParams(top_p=0.5), 60),
    ]
    batch, replies = DecodeBatch(model, early, []), []
    for request in late:
        batch.step()
        joining = DecodeBatch(model, [request], [])
        assert batch.merge(joining)
        replies += joining.completions
    while batch.active:
        batch.step()
    assert [reply.ids for reply in batch.completions + replies] == [
        generate(model, [each], [])[0].ids for each in early + late
    ]


def test_a_long_prompt_does_not_join_a_batch_of_short_ones(tmp_path):
    stock_model(tmp_path, max_position_embeddings=512)
    model = FrozenModel(ModelSpec(tmp_path, "chat")).model
    short, long = (DecodeBatch(model, [Request((5,) * length, (), SamplingParams(), 4)], []) for length in (3, 400))
    assert not short.merge(long)
