"""Parsed rows, before anything fitted is applied."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

REJECTED = pa.schema(
    [("file", pa.string()), ("line", pa.int64()), ("row", pa.int64()), ("reason", pa.string()), ("text", pa.string())]
)

Mask = NDArray[np.bool_] | None


@dataclass(frozen=True)
class Block:
    """The kept rows of a stretch of a log, and its rejected ones.

    `table` has the columns `row`, `weight`, and `label:`, `number:`, `field:` or `key:` before a name. A number is NaN
    where missing, and infinite where unreadable. A field is a dictionary of text, or a list of such; "" is missing.
    """

    table: pa.RecordBatch
    rejected: pa.RecordBatch = field(default_factory=lambda: pa.RecordBatch.from_pylist([], REJECTED))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def rows(self) -> NDArray[np.int64]:
        """Each kept row's number among all rows, rejected ones included."""
        return np.asarray(self.table["row"])

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        columns = [np.asarray(self.table[name]) for name in self.table.schema.names if name.startswith("label:")]
        return np.array(columns, np.int32).reshape(len(columns), len(self)).T.copy()

    @property
    def keys(self) -> tuple[pa.StringArray, ...]:
        return tuple(self.table[name] for name in self.table.schema.names if name.startswith("key:"))

    @property
    def weight(self) -> NDArray[np.float32] | None:
        return np.asarray(self.table["weight"]) if "weight" in self.table.schema.names else None

    def numbers(self, name: str) -> NDArray[np.float64]:
        return np.asarray(self.table[f"number:{name}"]).astype(np.float64, copy=False)

    def values(self, name: str) -> pa.StringArray:
        """A field's distinct values. There may be some that no row holds."""
        return self._items(name).dictionary

    def codes(self, name: str, mask: Mask = None) -> NDArray[np.integer]:
        """The place in `values` of each row's value, or of each item of a list."""
        codes = np.asarray(self._items(name).indices)
        if mask is None:
            return codes
        offsets = self.offsets(name)
        return codes[mask if offsets is None else np.repeat(mask, np.diff(offsets))]

    def offsets(self, name: str) -> NDArray[np.int32] | None:
        """Where each row's items start in `codes`, if the field is a list."""
        column = self.table[f"field:{name}"]
        return np.asarray(column.offsets) if pa.types.is_list(column.type) else None

    def counts(self, name: str, mask: Mask = None) -> tuple[pa.StringArray, NDArray[np.int64]]:
        """The values that occur in the rows of `mask`, but for the missing one, and how often each does."""
        values = self.values(name)
        counts = np.bincount(self.codes(name, mask), minlength=len(values))
        wanted = (counts > 0) & (np.asarray(pc.binary_length(values)) > 0)
        return values.filter(wanted), counts[wanted]

    def filter(self, mask: NDArray[np.bool_]) -> "Block":
        return Block(self.table.filter(mask))

    def to_bytes(self) -> bytes:
        """The kept rows, in the narrowest types that lose nothing."""
        table = pa.record_batch([_narrow(column) for column in self.table.columns], self.table.schema.names)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_batch(table)
        return bytes(sink.getvalue())

    @staticmethod
    def from_bytes(content: bytes | memoryview | pa.Buffer) -> "Block":
        return Block(pa.ipc.open_stream(content).read_next_batch())

    def _items(self, name: str) -> pa.DictionaryArray:
        column = self.table[f"field:{name}"]
        return column.values if pa.types.is_list(column.type) else column


def _narrow(column: pa.Array) -> pa.Array:
    if column.type == pa.float64():
        wide = np.asarray(column)
        narrow = wide.astype(np.float32)
        return pa.array(narrow) if ((narrow == wide) | np.isnan(wide)).all() else column
    if pa.types.is_dictionary(column.type) and len(column.dictionary) < 1 << 15:
        codes = np.asarray(column.indices).astype(np.int8 if len(column.dictionary) < 1 << 7 else np.int16)
        return pa.DictionaryArray.from_arrays(codes, column.dictionary, safe=False)
    return column
