"""The cache of encoded examples."""

import stat
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pytest

from pipeline.core.distributed import ProcessGroup
from pipeline.data.examples import DatasetBuilder
from pipeline.data.rows import Prompt
from pipeline.data.sequences import TokenSequence
from pipeline.data.serialization import deserialize, serialize

ROWS = ["first row", "second row"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def build(rows):
    builder = DatasetBuilder(lambda _: [iter(rows)], lambda row: (row, False), len, 0, ProcessGroup())
    dataset = builder.build("key", lambda: None)
    return [dataset.sources[0][index] for index in range(len(ROWS))], dataset.longest


@pytest.mark.parametrize(("name", "old", "new"), [("0.arrow", b"first", b"fir5t"), ("summary.json", b": 10", b": 11")])
def test_damaged_examples_are_encoded_again(cache, name, old, new):
    assert build(ROWS) == build([]) == (ROWS, 10)
    [path] = cache.rglob(name)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    assert build(ROWS) == (ROWS, 10)


def test_the_cache_is_private_and_one_that_others_could_write_is_not_used(cache):
    build(["planted", "by another"])
    [folder] = cache.glob("files/*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    assert build(ROWS) == (ROWS, 10)


def test_an_example_comes_back_with_the_types_that_its_row_had():
    values = [date(2020, 1, 2), datetime(2020, 1, 2, 3, tzinfo=UTC), time(4, 5), timedelta(6, 7), Decimal("0.10")]
    values += [-(10**30), b"\xff", "\ud800", (1, [2]), {3}, {(4, 5): None}, True, float("inf"), np.float32(0.5)]
    sequence = TokenSequence(np.array([[1, 2]], np.int32), np.array([], np.int64))
    row, copy = deserialize(serialize([Prompt([], {"values": values}), sequence]))
    assert repr(row.columns) == repr({"values": values})
    assert repr(copy) == repr(sequence)
