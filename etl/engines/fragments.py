"""Packs rows into fragments: the opaque runs of bytes that an engine saves and shuffles.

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

from ctrmill.formats.core.columns.arrays import Bytes, allocate, concatenate, join_bytes, offsets_of
from ctrmill.formats.core.compute.intrinsics import copy
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.strings import Offsets, unwrap

SCHEMA = pa.schema([("key", pa.int64()), ("records", pa.binary()), ("strings", pa.binary())])


def binary(offsets: NDArray[np.integer], content: Any) -> pa.BinaryArray:
    """Cut a buffer into values at `offsets` [N + 1], without a copy. Raises `DataError` beyond 2 GB."""
    if offsets[-1] >= 2**31:  # the cast below would wrap round
        raise DataError("A task got over 2 GB of one column. Shorten or leave out the longest values, keys or lists.")
    return join_bytes(content, offsets.astype(np.int32))


def single(key: int, records: Any, strings: Any = b"") -> pa.RecordBatch:
    """Make a batch of one fragment from any two buffers."""
    cells = (binary(np.array([0, buffer.size]), buffer) for buffer in map(pa.py_buffer, (records, strings)))
    return pa.record_batch([pa.array([key], pa.int64()), *cells], schema=SCHEMA)


@dataclass(frozen=True)
class RowFormat:
    """Turns rows into fragments and back. A row is a NumPy record with these `fields`, and so many `strings`."""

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
        """Pack rows into fragments, sending each to `keys[chosen[row]]`. `strings` are columns of text or bytes."""
        for index, column in enumerate(strings):
            records["lengths"][:, index] = pc.binary_length(column)
        columns = [column.view(pa.binary()) for column in strings or [pa.repeat(b"", len(records))]]
        offsets, content = unwrap(pc.binary_join_element_wise(*columns, b"") if columns[1:] else columns[0])
        packed, joined = allocate(records.nbytes, np.uint8), allocate(len(content), np.uint8)
        rows, ends = np.ascontiguousarray(records).view(np.uint8), np.zeros((2, len(keys)), np.int64)
        chosen = chosen.astype(np.int64, copy=False)
        if not _partition(chosen, rows, records.itemsize, offsets, content, packed, joined, ends):
            raise IndexError("a row was sent to a key that does not exist")
        used = np.flatnonzero(np.diff(ends[0], prepend=0))
        cells = (binary(np.append(0, own[used]), buffer) for own, buffer in zip(ends, (packed, joined), strict=True))
        return pa.record_batch([pa.array(keys[used]), *cells], schema=SCHEMA)

    def gather(self, fragments: Iterable[pa.RecordBatch]) -> tuple[NDArray[np.void], pa.BinaryArray]:
        """Unpack fragments. Returns the records [N], and the strings [N × `strings`], row after row."""
        batches = [*fragments] or [single(0, b"")]
        fixed, content = (concatenate([unwrap(each[name])[1] for each in batches]) for name in ("records", "strings"))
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
    """Sort rows by `chosen` key: their records of `size` bytes go into `packed`, and their strings into `joined`.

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
        if length:
            copy(joined, ends[1, key], content, offsets[row], length)
        ends[0, key] += size
        ends[1, key] += length
    return True


def sorted_by_key(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
    held = [*batches]
    return [pa.concat_batches(held).sort_by("key")] if held else []


def by_key(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
    """Group consecutive fragments by key, as `itertools.groupby` does."""

    def runs() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            starts = np.flatnonzero(np.diff(batch["key"].to_numpy(), prepend=-1))
            yield from map(batch.slice, starts, np.diff(starts, append=len(batch)))

    return groupby(runs(), key=lambda run: int(run["key"][0].as_py()))


def pack(rows: pa.Table | pa.RecordBatch) -> pa.Buffer:
    """Serialise any Arrow rows, for `unpack`."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write(rows)
    return sink.getvalue()


def unpack(content: Any) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
