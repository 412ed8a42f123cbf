"""Packing sequences, and cutting a global batch into micro-batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.micro_batches import MicroBatchLimits, cut_by_tokens, fixed_sizes
from pipeline.data.packing import Packing, packed_tokens

# Few distinct tokens, so that prefixes are shared at every depth.
SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array), min_size=1, max_size=6)


def tokens_in(rows, indices):
    return packed_tokens([sequence for index in indices for sequence in rows[index]])


def skewed_rows(rng, count, mean=200):
    """A chat template's first tokens, and then log-normal lengths of up to 20 times the mean."""
    lengths = np.clip(mean * rng.lognormal(-0.5, 1, count), 8, 20 * mean).astype(int)
    return [[np.append([1, 2, 3], rng.integers(5, 999, length))] for length in lengths]


@given(SEQUENCES)
def test_each_token_sees_exactly_its_own_sequences_tokens_up_to_itself(sequences):
    packing = Packing.packed(sequences, lambda tokens: tokens + 3)
    places = np.arange(len(packing.ends))
    visible = (places <= places[:, None]) & (places[:, None] < packing.ends)
    for sequence, indices in zip(sequences, packing.token_indices, strict=True):
        assert packing.ids[0, indices].tolist() == sequence.tolist()
        assert packing.positions[indices].tolist() == list(range(len(sequence)))
        for position, index in enumerate(indices):
            assert np.flatnonzero(visible[index]).tolist() == indices[: position + 1].tolist()
    assert visible[packing.tokens :].sum(1).tolist() == [1, 1, 1]
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert packing.tokens == packed_tokens(sequences) == len(prefixes)


@given(st.integers(0, 10**6), st.integers(0, 300))
def test_spare_room_is_used_to_pack_a_common_prefix_again(seed, room):
    rng = np.random.default_rng(seed)
    sequences = [np.append(np.arange(20), rng.integers(999, size=rng.integers(1, 400))) for _ in range(100)]
    packing = Packing.packed(sequences, lambda tokens: tokens + room)
    for sequence, indices in zip(sequences, packing.token_indices, strict=True):
        assert packing.ids[0, indices].tolist() == sequence.tolist()
        assert np.flatnonzero(packing.ends[: indices[-1] + 1] > indices[-1]).tolist() == indices.tolist()
    most_queries = (packing.ends - np.arange(len(packing.ends))).max()
    assert most_queries <= max(len(packing.ends) * 22 / max(room, 1), 1024) + 420


@given(st.lists(SEQUENCES, min_size=1, max_size=12), st.integers(1, 4), st.sampled_from([None, 1, 3]), st.booleans())
def test_every_row_is_in_one_micro_batch_and_none_is_over_its_limits(rows, ranks, max_rows, is_fixed):
    longest = max(map(packed_tokens, rows))
    sizes = fixed_sizes(30, longest, 2 * longest, multiple=2) if is_fixed else ()
    cuts = cut_by_tokens(rows, ranks, MicroBatchLimits(2 * longest, max_rows, sizes))
    assert sorted(index for cut in cuts for indices in cut.rows_by_rank for index in indices) == list(range(len(rows)))
    for cut in cuts:
        assert len(cut.rows_by_rank) == ranks
        assert cut.size in sizes if is_fixed else cut.size is None
        assert max(map(len, cut.rows_by_rank)) <= (max_rows or len(rows))
        assert 0 < max(tokens_in(rows, indices) for indices in cut.rows_by_rank) <= (cut.size or 2 * longest)


@pytest.mark.parametrize(("batch_size", "ranks", "max_tokens"), [(32, 1, 10**5), (64, 2, 10**5), (256, 4, 5000)])
def test_skewed_rows_get_four_sizes_under_a_tenth_of_padding_and_ranks_within_5_percent(batch_size, ranks, max_tokens):
    rng = np.random.default_rng(0)
    batches = [skewed_rows(rng, batch_size) for _ in range(20)]
    longest = max(len(row[0]) for rows in batches for row in rows)
    sizes = fixed_sizes(200 * batch_size // ranks, longest, max_tokens, multiple=128)
    assert len(sizes) <= 4
    tokens = padded = 0
    for rows in batches:
        cuts = cut_by_tokens(rows, ranks, MicroBatchLimits(max_tokens, sizes=sizes))
        by_rank = np.array([[tokens_in(rows, indices) for indices in cut.rows_by_rank] for cut in cuts]).sum(0)
        assert by_rank.max() < 1.05 * by_rank.min()
        tokens += by_rank.sum()
        padded += ranks * sum(cut.size for cut in cuts)
    assert 1 - tokens / padded < 0.1


@pytest.mark.parametrize("micro_batch", [1, 2, 3, 32])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_micro_batch_holds_as_many_of_the_longest_rows_as_it_is_sized_for(micro_batch, is_fixed):
    rows = [[np.append([1, 2, 3], np.full(1997, 5 + row))] for row in range(96)]
    sizes = fixed_sizes(96 * 2000, 2000, micro_batch * 2000, multiple=128) if is_fixed else ()
    cuts = cut_by_tokens(rows, 1, MicroBatchLimits(micro_batch * 2000, sizes=sizes))
    assert {len(cut.rows_by_rank[0]) for cut in cuts} == {micro_batch}


def test_completions_of_one_prompt_find_each_other_in_a_shuffled_batch():
    rng = np.random.default_rng(0)
    prompts = rng.integers(5, 999, (16, 500))
    rows = [[np.append(prompts[row % 16], rng.integers(5, 999, rng.integers(10, 50)))] for row in range(128)]
    cuts = cut_by_tokens(rows, 2, MicroBatchLimits(3000))
    tokens = sum(tokens_in(rows, indices) for cut in cuts for indices in cut.rows_by_rank)
    assert tokens < 1.3 * tokens_in(rows, range(128))
