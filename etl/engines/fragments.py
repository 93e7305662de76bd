"""Fragments: runs of rows as opaque bytes, which are all that an engine stores and shuffles.

A fragment has a `key`, its rows' fixed-width `records` end to end, and their `strings` end to end. A task sorts its
rows by destination, and sends one fragment to each. The receiver joins its fragments, and so has one array of records
again. Neither side runs Python for a row. Within a batch of fragments, keys never fall.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import Bytes, allocate, offsets_of
from ctrmill.formats.core.compute.intrinsics import copy
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.strings import Offsets, unwrap

SCHEMA = pa.schema([("key", pa.int64()), ("records", pa.binary()), ("strings", pa.binary())])


def binary(offsets: NDArray[np.integer], content: Any) -> pa.BinaryArray:
    """A buffer cut at `offsets`, without a copy."""
    if offsets[-1] >= 2**31:  # the cast below would wrap round
        raise DataError("A task got over 2 GB of one column. Shorten or leave out the longest values, keys or lists.")
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def single(key: int, records: Any, strings: Any = b"") -> pa.RecordBatch:
    """One fragment of any two buffers."""
    cells = (binary(np.array([0, buffer.size]), buffer) for buffer in map(pa.py_buffer, (records, strings)))
    return pa.record_batch([pa.array([key], pa.int64()), *cells], schema=SCHEMA)


@dataclass(frozen=True)
class RowFormat:
    """How rows travel: the NumPy fields of their records, and how many strings each row has."""

    fields: list[tuple[Any, ...]]
    strings: int

    @cached_property
    def record(self) -> np.dtype[np.void]:
        return np.dtype([*self.fields, ("lengths", "<i4", (self.strings,))])

    def scatter(
        self,
        keys: NDArray[np.int64],
        chosen: NDArray[np.integer],
        records: NDArray[np.void],
        strings: Sequence[pa.Array],
    ) -> pa.RecordBatch:
        """The fragments that send each row to `keys[chosen[row]]`. `strings` are columns of text or bytes."""
        for index, column in enumerate(strings):
            records["lengths"][:, index] = pc.binary_length(column)
        columns = [column.view(pa.binary()) for column in strings] or [
            binary(np.zeros(len(records) + 1, np.int32), b"")
        ]
        offsets, content = unwrap(pc.binary_join_element_wise(*columns, b"") if columns[1:] else columns[0])
        packed, joined, ends = (
            allocate(records.nbytes, np.uint8),
            allocate(len(content), np.uint8),
            np.zeros((2, len(keys)), np.int64),
        )
        rows = np.ascontiguousarray(records).view(np.uint8)
        if not _partition(
            chosen.astype(np.int64, copy=False), rows, records.itemsize, offsets, content, packed, joined, ends
        ):
            raise IndexError("a row was sent to a key that does not exist")
        used = np.flatnonzero(np.diff(ends[0], prepend=0))
        cells = (binary(np.append(0, own[used]), buffer) for own, buffer in zip(ends, (packed, joined), strict=True))
        return pa.record_batch([pa.array(keys[used]), *cells], schema=SCHEMA)

    def gather(self, fragments: Iterable[pa.RecordBatch]) -> tuple[NDArray[np.void], pa.BinaryArray]:
        """The rows of these fragments, in no set order: their records, and their strings row after row."""
        batches = [*fragments]
        fixed, content = (_joined([unwrap(batch[name])[1] for batch in batches]) for name in ("records", "strings"))
        records = fixed.view(self.record)
        return records, binary(offsets_of(records["lengths"].ravel()), content)


@in_place_kernel
def _partition(
    chosen: NDArray[np.int64],
    records: Bytes,
    size: int,
    offsets: Offsets,
    content: Bytes,
    packed: Bytes,
    joined: Bytes,
    ends: NDArray[np.int64],
) -> bool:
    """A counting sort of records, each of `size` bytes, into `packed`, and of their strings into `joined`.

    `ends` [2, keys] comes as zeros, and is left with the place in each of the two where each key's rows end.
    """
    for row in range(len(chosen)):
        if not 0 <= chosen[row] < ends.shape[1]:
            return False
        ends[0, chosen[row]] += size
        ends[1, chosen[row]] += offsets[row + 1] - offsets[row]
    for side in range(2):
        total = 0
        for key in range(ends.shape[1]):
            ends[side, key], total = total, total + ends[side, key]
    for row in range(len(chosen)):
        key, length = chosen[row], offsets[row + 1] - offsets[row]
        copy(packed, ends[0, key], records, row * size, size)
        copy(joined, ends[1, key], content, offsets[row], length)
        ends[0, key] += size
        ends[1, key] += length
    return True


def _joined(buffers: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return np.concatenate([np.empty(0, np.uint8), *buffers], out=allocate(sum(map(len, buffers)), np.uint8))


def sorted_by_key(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
    held = [*batches]
    return [pa.concat_batches(held).sort_by("key")] if held else []


def by_key(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
    """Each run of fragments that have the same key."""

    def runs() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            starts = np.flatnonzero(np.diff(batch["key"].to_numpy(), prepend=-1))
            yield from map(batch.slice, starts, np.diff(starts, append=len(batch)))

    return groupby(runs(), key=lambda run: int(run["key"][0].as_py()))


def pack(rows: pa.Table | pa.RecordBatch) -> pa.Buffer:
    """Any Arrow rows as bytes."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write(rows)
    return sink.getvalue()


def unpack(content: Any) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
