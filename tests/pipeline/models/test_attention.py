from itertools import pairwise

import numpy as np
import pytest
import torch

from pipeline.data.sequences import TokenSequence
from pipeline.models import attention, attention_kernels
from pipeline.models.attention_kernels import AttentionOptions
from pipeline.models.spec import ModelSpec
from tests.support.stock import PACKABLE, stock_model


def by_definition(query, key, value, scale, left, softcap=None):
    """Attention on [..., H, L, D], in which a token sees itself and at most `left` tokens before it."""
    key, value = (each.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril().triu(-left)
    return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(-3, -2)


@pytest.mark.parametrize("kernel", ["causal_attention", "_matmul_attention"])
@pytest.mark.parametrize(("window", "softcap", "longest"), [(None, None, 99), (3, None, 99), (6, 0.5, 99), (6, 0.5, 8)])
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_every_kernel_has_the_definitions_value_and_gradients(monkeypatch, kernel, window, softcap, longest, kv_heads):
    monkeypatch.setattr(attention_kernels, "_QUERY_BLOCK", 4)
    monkeypatch.setattr(attention_kernels, "MAX_MATMUL_ATTENTION_LENGTH", longest)
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 11, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    ours = getattr(attention_kernels, kernel)(*inputs, AttentionOptions(0.3, window, softcap))
    theirs, upstream = by_definition(*inputs, 0.3, (window or 99) - 1, softcap), torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, theirs)))


@pytest.mark.parametrize("lengths", [(9, 3, 6), (7, 7)])
def test_flash_attention_is_given_each_sequence_with_its_window_and_no_padding(tmp_path, monkeypatch, lengths):
    """The kernel exists only for CUDA, so this stands in for it with what its documentation says that it computes."""
    stock, seen = stock_model(tmp_path, "gemma3_text", **PACKABLE["gemma3_text"]), []
    model = ModelSpec(tmp_path, "chat").build(torch.float32)

    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
        assert (cu_seq_q.dtype, cu_seq_q.diff().max(), window_size[1], enable_gqa) == (torch.int32, max_q, 0, True)
        seen.append(len(query))
        left = max_k if window_size[0] == -1 else window_size[0]
        sequences = ([each[a:b].transpose(0, 1) for each in (query, key, value)] for a, b in pairwise(cu_seq_k))
        return torch.cat([by_definition(*sequence, scale, left) for sequence in sequences])

    monkeypatch.setattr(attention_kernels, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "has_varlen_attention", lambda *_: True)
    rows = [np.append([5, 6], np.random.default_rng(row).integers(3, 250, n - 2)) for row, n in enumerate(lengths)]
    expected = [
        stock(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for ids in map(torch.tensor, rows)
    ]
    torch.testing.assert_close(model([TokenSequence.for_lm(ids) for ids in rows], 1.0), torch.cat(expected)[:, 0])
    assert set(seen) == {sum(lengths) - len(lengths)}


def test_sdpa_never_chooses_cudnn():
    assert not torch.backends.cuda.cudnn_sdp_enabled()
