"""Splits, positions, fragments and grouping, on bare arrays."""

from collections import Counter
from contextlib import ExitStack
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ctrmill.etl.engines import fragments
from ctrmill.etl.engines.local import LocalEngine
from ctrmill.etl.stages import count, write
from ctrmill.etl.stages.order import RowOrder, cut_by_file, cut_by_ratio, permute
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata.schema import Schema


@given(st.integers(0, 3000), st.integers())
def test_a_permutation_takes_each_number_once(size, seed):
    assert sorted(permute(np.arange(size), size, seed, "")) == list(range(size))


def test_a_permutation_needs_no_memory_for_its_size():
    images = permute(np.arange(1000), 5 * 10**9, 0, "")
    assert len(set(images)) == 1000
    assert 4.9e9 < images.max() < 5e9


@pytest.mark.parametrize("size", [10_000, 2**16 + 1])
def test_neither_near_rows_nor_two_seeds_land_together(size):
    first, second = (permute(np.arange(size), size, seed, "") * 10 // size for seed in (0, 1))
    for a, b in ((np.arange(size) * 10 // size, first), (first[1:], first[:-1]), (first, second)):
        assert stats.chi2_contingency(np.bincount(a * 10 + b).reshape(10, 10)).pvalue > 1e-4


@given(st.integers(1, 400), st.integers(0, 50), st.booleans(), st.booleans(), st.integers(1, 9), st.data())
def test_every_row_has_one_place_in_one_part_and_one_chunk(divided, held, random, shuffle, parts, data):
    order = RowOrder(divided, cut_by_ratio(divided, (0.7, 0, 0.3)), (held, 0), random, shuffle, 1, 0)
    cut = data.draw(st.integers(0, divided))
    positions = np.concatenate(
        [order.positions(np.arange(*span)) for span in ((0, cut), (cut, divided), (divided, divided + held))]
    )
    assert (positions[:divided] == order.positions(np.arange(divided))).all()
    assert len(set(positions)) == divided + held
    splits = np.searchsorted(np.cumsum(order.spans), positions, "right")
    assert tuple(np.bincount(splits, minlength=3)) == order.sizes
    assert (splits[divided:] == 1).all()
    for split in () if shuffle else range(3):
        assert (np.diff(positions[splits == split]) > 0).all()

    row_bytes = write.CHUNK_BYTES // data.draw(st.integers(2, 500))
    plan = write.plan("", Schema(sparse=("c",)), "parquet", 9, order, (parts, None, None), row_bytes, {})
    owners = np.searchsorted(plan.edges, positions, "right") - 1
    assert [plan.names[part][0] for part in owners] == splits.tolist()
    tasks = plan.keys[np.searchsorted(plan.cuts, positions, "right") - 1] >> 32
    assert len(set(zip(owners, tasks, strict=True))) == len(set(owners))


def test_a_huge_part_comes_in_chunks_that_fit_in_memory():
    rows = 4 * 10**9
    order = RowOrder(rows, (rows, rows), (0, 0), False, True, 1, 0)
    plan = write.plan("", Schema(sparse=tuple("abcdefgh")), "parquet", 10**9, order, (1, None, None), 0, {})
    assert len(plan.names) == 1
    assert np.diff(plan.cuts, append=rows).max() * plan.row_format.record.itemsize <= write.CHUNK_BYTES


def test_where_chunks_are_many_blocks_share_their_fragments(monkeypatch):
    monkeypatch.setattr(write, "CHUNK_BYTES", 20_000)
    order = RowOrder(5000, (5000, 5000), (0, 0), False, True, 1, 0)
    plan = write.plan("", Schema(sparse=("c",), keys=("row",)), "parquet", 5000, order, (None,) * 3, 50, {})
    rows, none = np.arange(5000), np.zeros((5000, 0), np.int32)
    batch, positions = Batch(none, none, rows[:, None], (), (pa.array(map(str, rows)),), None), order.positions(rows)
    blocks = [(batch.slice(at, at + 100), positions[at : at + 100]) for at in range(0, 5000, 100)]
    sent = pa.Table.from_batches(plan.scatter(blocks))
    assert len(sent) < len(blocks) * len(plan.keys) / 5
    records, keys = plan.row_format.gather(sent.to_batches())
    arrived = zip(records["sparse"][:, 0], records["position"], map(int, keys.to_pylist()), strict=True)
    assert sorted(arrived) == list(zip(rows, positions, rows, strict=True))


def test_offsets_beyond_32_bits_are_refused_and_do_not_wrap_round():
    with pytest.raises(DataError, match="over 2 GB"):
        fragments.binary(np.array([0, 2**32 + 1]), b"x")


@pytest.mark.parametrize(
    ("rows", "shares", "cuts"),
    [
        ([10] * 10, (0.8, 0.1, 0.1), (80, 90)),
        ([10, 10, 10], (0.8, 0.1, 0.1), (10, 20)),
        ([1, 0, 1, 100], (0.8, 0.1, 0.1), (1, 2)),
        ([100, 1], (0.5, 0, 0.5), (100, 100)),
        ([100, 1], (0.99, 0.01, 0), (100, 101)),
        ([5, 5], (1, 0, 0), (10, 10)),
    ],
)
def test_a_split_by_file_gives_each_share_whole_files(rows, shares, cuts):
    assert cut_by_file(rows, shares) == cuts


@given(st.lists(st.tuples(st.integers(0, 3), st.binary(max_size=20))))
def test_rows_arrive_whole_under_their_keys_through_a_shuffle(rows):
    layout = fragments.RowFormat([("number", "<i8")], 1)
    records = np.zeros(len(rows), layout.record)
    records["number"] = range(len(rows))
    chosen, texts = np.array([key for key, _ in rows], int), pa.array([text for _, text in rows], pa.binary())

    def send(partition, _):
        yield layout.scatter(
            np.arange(4) * 10,
            chosen[partition::2],
            records[partition::2],
            [texts.take(np.arange(partition, len(rows), 2))],
        )

    def receive(partition, batches):
        found = ((key, *layout.gather(run)) for key, run in fragments.by_key(batches))
        return [
            (number, (partition, key // 10, text))
            for key, got, column in found
            for number, text in zip(got["number"], column.to_pylist(), strict=True)
        ]

    with ExitStack() as stack:
        engine = LocalEngine(stack, "")
        moved = engine.shuffle("", [engine.apply(engine.range(2, 2), send)], 2, 20, ordered=True)
        arrived = sorted(chain(*engine.run("", moved, receive)))
    assert arrived == [(number, (key // 2, key, text)) for number, (key, text) in enumerate(rows)]


@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab\0é", max_size=10))), st.sampled_from(["", "x" * 1024]))
def test_values_that_share_a_hash_are_counted_apart_and_stored_in_one_order(entries, start):
    """The stored hash reads only a value's first 1,024 bytes."""
    entries = [(field, (start + value).encode()) for field, value in entries]
    fields = np.array([field for field, _ in entries], np.uint16)
    values = pa.array([value for _, value in entries], pa.binary())
    owners, firsts = count.distinct(fields, values, 1)
    assert dict(zip((entries[at] for at in firsts), np.bincount(owners), strict=True)) == Counter(entries)
    hashes = count.hashes(fields, values).tolist()
    stored = firsts[count.stored_order(fields[firsts], values.take(firsts))]
    assert [(hashes[at], entries[at]) for at in stored] == sorted(set(zip(hashes, entries, strict=True)))


def test_the_hash_that_lays_out_stored_counts_never_changes():
    values = pa.array(["a", "68fd1e64", "a longer value, with é"])
    assert count.hashes(np.array([0, 1, 25], np.uint16), values).tolist() == [
        16641577771327858428,
        17578777203284428564,
        16546557271033614946,
    ]


@pytest.mark.parametrize("pattern", ["{:08x}", "{}", "https://example.org/a/long/common/prefix/{}.html"])
def test_unique_values_spread_evenly_over_tasks(pattern):
    values = pa.array([pattern.format(number) for number in range(64_000)])
    sizes = np.bincount(count.range_of(count.hashes(np.zeros(len(values), np.uint16), values), 64))
    assert 850 < sizes.min() <= sizes.max() < 1150
