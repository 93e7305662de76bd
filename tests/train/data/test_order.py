"""The order of rows, on bare row numbers."""

import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data import windows
from ctrmill.train.data.order import Order, Position
from ctrmill.train.data.parts import PartReader
from tests.support import samples

SIZES = st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(sum)


def feed(sizes, batch_size, opened=None, **options):
    def part(index, start, stop):
        numbers = np.arange(start, stop)[:, None]
        batch = Batch(numbers[:, :0], numbers[:, :0], numbers)

        def read():
            ([] if opened is None else opened).append(index)
            return (batch.slice(at, at + 3) for at in range(0, len(batch), 3))

        return PartReader(stop - start, read)

    parts = [part(index, *span) for index, span in enumerate(itertools.pairwise(np.cumsum([0, *sizes]).tolist()))]
    options = {"shuffle_buffer": 1000, "seed": 0} | options
    return Order(parts=parts, schema=Schema(sparse=("row",)), batch_size=batch_size, **options)


def listed(made, start=None, epochs=2):
    return [(share.batch.sparse[:, 0].tolist(), share.after) for share in made.shares(start or Position(), epochs)]


@given(SIZES, st.integers(1, 9), st.integers(1, 20), st.integers(1, 5))
def test_each_row_comes_once_an_epoch_and_any_position_resumes_exactly(sizes, batch_size, buffer, streams):
    made = feed(sizes, batch_size, shuffle_buffer=buffer, streams=streams)
    batches, steps = listed(made), -(-sum(sizes) // batch_size)
    assert len(batches) == 2 * steps
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(row for rows, _ in epoch for row in rows) == list(range(sum(sizes)))
        assert all(len(rows) == batch_size for rows, _ in epoch[:-1])
    for step, (_, after) in enumerate(batches, 1):
        assert listed(made, after) == batches[step:]


@given(SIZES, st.integers(1, 9), st.integers(1, 5), st.integers(2, 5))
def test_the_hosts_shares_make_up_the_batches_of_one_host(sizes, batch_size, streams, hosts):
    alone = listed(feed(sizes, batch_size, streams=streams))
    orders = [feed(sizes, batch_size, streams=streams, host=host, hosts=hosts) for host in range(hosts)]
    for (rows, after), *shares in zip(alone, *(order.shares(Position(), 2) for order in orders), strict=True):
        placed = sorted(pair for own in shares for pair in zip(own.numbers, own.batch.sparse[:, 0], strict=True))
        assert placed == list(enumerate(rows))
        assert {(own.rows, own.after) for own in shares} == {(len(rows), after)}


def test_a_host_opens_only_its_own_parts():
    opened = [], []
    for host, own in enumerate(opened):
        listed(feed([10] * 16, 8, own, streams=8, host=host, hosts=2), epochs=1)
    assert [len(own) for own in opened] == [8, 8]
    assert sorted(opened[0] + opened[1]) == list(range(16))


def test_each_epoch_and_each_seed_has_its_own_order():
    (first, _), (second, _) = listed(feed([20, 20, 20], 60))
    assert first != second
    assert first != listed(feed([20, 20, 20], 60, seed=1))[0][0]


def test_without_shuffling_rows_come_as_stored():
    assert [rows for rows, _ in listed(feed([5, 0, 4], 9, seed=None, shuffle_buffer=4))] == [list(range(9))] * 2


def test_rows_move_only_within_the_buffer():
    order = np.array(listed(feed([100], 100, shuffle_buffer=10))[0][0])
    assert (order // 10 == np.arange(100) // 10).all()
    assert (order != np.arange(100)).any()


def test_readers_that_share_turns_never_read_at_once():
    reading, seen, turns = set(), [], threading.Semaphore()

    def items(name):
        for number in range(5):
            reading.add(name)
            time.sleep(0.002)
            seen.append(len(reading))
            reading.remove(name)
            yield number

    readers = [Prefetch(items(name), 1, turns) for name in "abc"]
    assert list(zip(*readers, strict=True)) == [(number,) * 3 for number in range(5)]
    assert set(seen) == {1}


def test_an_error_while_reading_ahead_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError):
        list(Prefetch((1 / number for number in (2, 1, 0)), 4))


@pytest.mark.parametrize("last_id", [5, 2**31, -1])
def test_a_window_is_its_pieces_in_the_given_order_whatever_the_ids(last_id):
    batch, order = samples.rows(samples.RICH, 50), np.random.default_rng(0).permutation(50)
    batch.sparse[-1, -1] = last_id
    window = windows.shuffled((batch.slice(at, at + 16) for at in range(0, 50, 16)), order)
    joined = Batch.concat([window])
    assert joined.sparse.dtype == np.int64
    samples.assert_same([joined], batch.take(order))
