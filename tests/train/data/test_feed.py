"""The order of rows, on bare row numbers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrmill.formats.core.batch import Batch
from ctrmill.train.data.feed import Feed, Position, Source, ahead
from ctrmill.train.settings import Settings


def feed(sizes, batch_size, **settings):
    def source(start, stop):
        numbers = np.arange(start, stop)[:, None]
        batch = Batch(numbers[:, :0], numbers[:, :0], numbers)
        return Source(stop - start, lambda: (batch.slice(at, at + 3) for at in range(0, len(batch), 3)))

    parts = [source(*span) for span in itertools.pairwise(np.cumsum([0, *sizes]).tolist())]
    return Feed(parts, Settings(architecture="none", **settings), batch_size)


def listed(made, start=None, epochs=2):
    return [(batch.sparse[:, 0].tolist(), after) for batch, after in made.batches(start or Position(), epochs)]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=5).filter(sum), st.integers(1, 9), st.integers(1, 20))
def test_each_row_comes_once_an_epoch_and_any_position_resumes_exactly(sizes, batch_size, buffer):
    made = feed(sizes, batch_size, shuffle_buffer=buffer)
    batches, steps = listed(made), -(-sum(sizes) // batch_size)
    assert len(batches) == 2 * steps
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(row for rows, _ in epoch for row in rows) == list(range(sum(sizes)))
        assert all(len(rows) == batch_size for rows, _ in epoch[:-1])
    for step, (_, after) in enumerate(batches, 1):
        assert listed(made, after) == batches[step:]


def test_each_epoch_and_each_seed_has_its_own_order():
    (first, _), (second, _) = listed(feed([20, 20, 20], 60))
    assert first != second
    assert first != listed(feed([20, 20, 20], 60, seed=1))[0][0]


def test_without_shuffling_rows_come_as_stored():
    assert [rows for rows, _ in listed(feed([5, 0, 4], 9, shuffle=False, shuffle_buffer=4))] == [list(range(9))] * 2


def test_rows_move_only_within_the_buffer():
    order = np.array(listed(feed([100], 100, shuffle_buffer=10))[0][0])
    assert (order // 10 == np.arange(100) // 10).all()
    assert (order != np.arange(100)).any()


def test_an_error_while_reading_ahead_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(ahead((1 / number for number in (2, 1, 0)), 4))
