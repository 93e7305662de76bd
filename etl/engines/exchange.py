"""Rows through Spark's shuffle, in fragments that the JVM never looks into.

A task sorts its rows by destination, and sends one Spark row for each destination: a key, the bytes of the rows'
fixed-width records, and the bytes of each column of varying width. The receiver finds its fragments end to end in one
buffer, which is again an array of records. So neither side runs Python for a row, or even for a fragment.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.codecs.arrays import offsets_of


def binary(offsets: NDArray[np.integer], content: Any) -> pa.BinaryArray:
    """The stretches of a buffer between `offsets`."""
    if offsets[-1] >= 2**31:  # the cast below would wrap round
        raise DataError("A task got over 2 GB of one column. Shorten or leave out the longest values, keys or lists.")
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def unwrap(column: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """The offsets of a column of strings or bytes, from 0, and the bytes that they point into."""
    column = column.cast(pa.binary())  # a session may be set to send 64-bit offsets
    _, offsets, content = column.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return bounds - bounds[0], np.frombuffer(content or b"", np.uint8)[bounds[0] : bounds[-1]]


@dataclass(frozen=True)
class Wire:
    """How rows travel: the fields of their records, and how many columns of bytes go beside them."""

    fields: list[tuple[Any, ...]]
    ragged: int

    @property
    def record(self) -> np.dtype[np.void]:
        return np.dtype([*self.fields, ("lengths", "<i4", (self.ragged,))])

    @property
    def columns(self) -> list[str]:
        return ["key", "records", *(f"ragged{index}" for index in range(self.ragged))]

    @property
    def spark_schema(self) -> str:
        return ", ".join(["key long", *(f"{name} binary" for name in self.columns[1:])])

    def scatter(
        self,
        keys: NDArray[np.int64],
        chosen: NDArray[np.integer],
        records: NDArray[np.void],
        ragged: Sequence[pa.Array],
    ) -> pa.RecordBatch:
        """The fragments that send each row to `keys[chosen[row]]`."""
        order = np.argsort(chosen.astype(np.min_scalar_type(len(keys))), kind="stable")  # narrow keys sort by radix
        sizes = np.bincount(chosen, minlength=len(keys))
        used = np.flatnonzero(sizes)
        bounds = offsets_of(sizes[used])
        records = records.take(order)
        columns = [pa.array(keys[used]), binary(bounds * records.itemsize, records.view(np.uint8))]
        for index, column in enumerate(ragged):
            starts, content = unwrap(column.take(order))
            records["lengths"][:, index] = np.diff(starts)
            columns.append(binary(starts[bounds], content))
        return pa.record_batch(columns, names=self.columns)

    def gather(self, fragments: Iterable[pa.RecordBatch]) -> tuple[NDArray[np.void], list[pa.BinaryArray]]:
        """The rows of these fragments, in no set order."""
        contents = [bytearray() for _ in self.columns[1:]]  # grown in place, so that each batch can be freed at once
        for batch in fragments:
            for content, name in zip(contents, self.columns[1:], strict=True):
                content += unwrap(batch[name])[1].data
        records = np.frombuffer(contents[0], self.record)
        return records, [binary(offsets_of(records["lengths"][:, i]), each) for i, each in enumerate(contents[1:])]


def by_key(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Iterator[pa.RecordBatch]]]:
    """Each run of Spark rows that have the same key."""

    def runs() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            starts = np.flatnonzero(np.diff(batch["key"].to_numpy(), prepend=-1))
            yield from map(batch.slice, starts, np.diff(starts, append=len(batch)))

    return groupby(runs(), key=lambda run: int(run["key"][0].as_py()))


def pack(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue()


def unpack(content: Any) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()
