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

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.strings import pooled, unwrap
from ctrmill.formats.records.codecs.arrays import offsets_of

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
        order = np.argsort(chosen.astype(np.min_scalar_type(len(keys))), kind="stable")  # narrow keys sort by radix
        sizes = np.bincount(chosen, minlength=len(keys))
        used = np.flatnonzero(sizes)
        bounds = offsets_of(sizes[used])
        records, joined = records.take(order, out=pooled(len(order), records.dtype), mode="clip"), binary(0 * bounds, b"")
        if strings:
            columns = [column.view(pa.binary()).take(order) for column in strings]
            for index, column in enumerate(columns):
                records["lengths"][:, index] = pc.binary_length(column)
            starts, content = unwrap(pc.binary_join_element_wise(*columns, b"") if columns[1:] else columns[0])
            joined = binary(starts[bounds], content)
        packed = binary(bounds * records.itemsize, records.view(np.uint8))
        return pa.record_batch([pa.array(keys[used]), packed, joined], schema=SCHEMA)

    def gather(self, fragments: Iterable[pa.RecordBatch]) -> tuple[NDArray[np.void], pa.BinaryArray]:
        """The rows of these fragments, in no set order: their records, and their strings row after row."""
        batches = [*fragments]
        fixed, content = (_joined([unwrap(batch[name])[1] for batch in batches]) for name in ("records", "strings"))
        records = fixed.view(self.record)
        return records, binary(offsets_of(records["lengths"].ravel()), content)


def _joined(buffers: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return np.concatenate([np.empty(0, np.uint8), *buffers], out=pooled(sum(map(len, buffers)), np.uint8))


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
