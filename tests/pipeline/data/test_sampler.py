from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.rng import permutation
from pipeline.data.sampler import WINDOW, ShuffledSampler


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(any), st.integers(0, 5))
def test_every_epoch_has_each_sample_once(sizes, seed):
    order = ShuffledSampler(sizes, seed)
    everything = [(shard, sample) for shard, size in enumerate(sizes) for sample in range(size)]
    for epoch in (1, 2):
        assert sorted(order.batch(epoch, len(everything), 10**9)) == everything


def test_a_stream_of_12_rows_stopped_after_3_gives_each_once_in_the_same_order():
    unbroken = [ShuffledSampler([12], 7).batch(step, 1, 12) for step in range(1, 13)]
    first, second = ShuffledSampler([12], 7), ShuffledSampler([12], 7)
    resumed = [(first if step <= 3 else second).batch(step, 1, 12) for step in range(1, 13)]
    assert resumed == unbroken != sorted(unbroken)
    assert sorted(row for [(_, row)] in resumed) == list(range(12))


def test_only_a_window_of_shards_is_needed_at_a_time():
    assert len({shard for shard, _ in ShuffledSampler([100] * 50, 0).batch(2, 100 * WINDOW, 10**9)}) == WINDOW


def test_the_order_differs_by_seed_and_epoch():
    assert ShuffledSampler([50], 0).batch(1, 50, 100) != ShuffledSampler([50], 1).batch(1, 50, 100)
    assert ShuffledSampler([50], 0).batch(1, 50, 100) != ShuffledSampler([50], 0).batch(2, 50, 100)


def test_the_keyed_order_never_changes_as_stored_checkpoints_rely_on_it():
    assert permutation((0, "samples", 0, 0), 8).tolist() == [0, 3, 4, 5, 2, 7, 1, 6]
