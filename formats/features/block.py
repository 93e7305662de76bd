"""Parsed rows, before anything fitted is applied."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import read_only, split_lists
from ctrmill.formats.core.compute.kernels import in_place_kernel
from ctrmill.formats.features import cells

REJECTED = pa.schema(
    [("file", pa.string()), ("line", pa.int64()), ("row", pa.int64()), ("reason", pa.string()), ("text", pa.string())]
)

Mask = NDArray[np.bool_] | None


@dataclass(frozen=True)
class Block:
    """The kept rows of a run of lines, and its rejected ones.

    `table` has the columns `row`, `weight` and `instant`, and these before a name:
      `label:`, `target:`, `key:`
      `number:`      NaN where missing, and infinite where unreadable. It may be dictionary-encoded
      `vector:`      a list of numbers, NaN where one is missing; or an empty list
      `field:`       a dictionary of text, or a list of such; "" is missing
      `class:`       a dictionary of text, for a label of several classes; "" is missing
      `unreadable:`  marks the rows that lack a calendar part because their time cannot be read
    """

    table: pa.RecordBatch
    rejected: pa.RecordBatch = field(default_factory=lambda: pa.RecordBatch.from_pylist([], REJECTED))
    respelled: bool = False  # whether reading it changed a value's spelling, as from 7.0 to 7

    def __len__(self) -> int:
        return len(self.table)

    @property
    def rows(self) -> NDArray[np.int64]:
        """Each kept row's number among all rows, rejected ones included."""
        return np.asarray(self.table["row"])

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        return self._matrix("label:").astype(np.int32, "C")

    @property
    def targets(self) -> NDArray[np.float32]:
        return self._matrix("target:").astype(np.float32, "C")

    @property
    def classes(self) -> dict[str, pa.DictionaryArray]:
        """The labels of several classes that were read, by name."""
        return {
            name[len("class:") :]: self.table[name] for name in self.table.schema.names if name.startswith("class:")
        }

    def vectors(self, name: str, length: int) -> NDArray[np.float32]:
        """[rows, length], with NaN where a row has none."""
        items, offsets = split_lists(self.table[f"vector:{name}"])
        matrix = np.full((len(self), length), np.nan, np.float32)
        matrix[np.diff(offsets) > 0] = np.asarray(items).reshape(-1, length)
        return matrix

    @property
    def keys(self) -> tuple[pa.StringArray, ...]:
        return tuple(self.table[name] for name in self.table.schema.names if name.startswith("key:"))

    @property
    def weight(self) -> NDArray[np.float32] | None:
        return np.asarray(self.table["weight"]) if "weight" in self.table.schema.names else None

    def numbers(self, name: str) -> NDArray[np.float64]:
        return np.asarray(arrays.decoded(self.table[f"number:{name}"]), np.float64)

    def coded_numbers(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.integer]]:
        """A field's numbers, dictionary-encoded: values, which may include unused ones, and each row's index."""
        column = self.table[f"number:{name}"]
        if pa.types.is_dictionary(column.type):
            return np.asarray(column.dictionary), np.asarray(column.indices)
        return np.asarray(column, np.float64), np.arange(len(column), dtype=np.int32)

    def values(self, name: str) -> pa.StringArray:
        """A field's distinct values. There may be some that no row holds."""
        return self._items(name).dictionary

    def codes(self, name: str) -> NDArray[np.integer]:
        """The index in `values` of each row's value, or of each item of a list."""
        return np.asarray(self._items(name).indices)

    def offsets(self, name: str) -> NDArray[np.int32] | None:
        """Where each row's items start in `codes`, if the field is a list."""
        column = self.table[f"field:{name}"]
        return np.asarray(column.offsets) if pa.types.is_list(column.type) else None

    def all_counts(self, name: str, mask: Mask = None) -> NDArray[np.int64]:
        """How often each of a field's `values` occurs in the rows of `mask`."""
        items, offsets = self._items(name), self.offsets(name)
        mask = mask if mask is None or offsets is None else np.repeat(mask, np.diff(offsets))
        return bincount(np.asarray(items.indices), len(items.dictionary), mask)

    def counts(self, name: str, mask: Mask = None) -> tuple[pa.StringArray, NDArray[np.int64]]:
        """The values that occur in the rows of `mask`, but for the missing one, and how often each does."""
        values, counts = self.values(name), self.all_counts(name, mask)
        wanted = (counts > 0) & (np.asarray(pc.binary_length(values)) > 0)
        return values.filter(wanted), counts[wanted]

    def unreadable_times(self, name: str, mask: NDArray[np.bool_]) -> int:
        """How many rows of `mask` lack a calendar part because their time cannot be read. 0 for other fields."""
        column = self.table.schema.get_field_index(f"unreadable:{name}")
        return int(np.count_nonzero(cells.to_mask(self.table[column]) & mask)) if column >= 0 else 0

    def filter(self, mask: NDArray[np.bool_]) -> "Block":
        return Block(self.table.filter(mask))

    def to_bytes(self) -> pa.Buffer:
        """Serialise the kept rows, without `row` and `instant`, in the narrowest types that lose nothing."""
        table = _narrowed(self.table.drop_columns([*{"row", "instant"}.intersection(self.table.schema.names)]))
        content = pa.allocate_buffer(_write(table, pa.MockOutputStream()))  # a stream that grows would copy itself
        _write(table, pa.FixedSizeBufferWriter(content))
        return content

    def plain_size(self) -> int:
        """The size in bytes with no number dictionary-encoded. It must not change: the count of parts follows it."""
        names = self.table.schema.names
        columns = [
            arrays.decoded(self.table[name]) if name.startswith("number:") else self.table[name] for name in names
        ]
        return _write(_narrowed(pa.record_batch(columns, names)), pa.MockOutputStream())

    @staticmethod
    def from_bytes(content: bytes | memoryview | pa.Buffer) -> "Block":
        return Block(pa.ipc.open_stream(content).read_next_batch())

    def _matrix(self, prefix: str) -> NDArray[np.generic]:
        columns = [np.asarray(self.table[name]) for name in self.table.schema.names if name.startswith(prefix)]
        return np.array(columns).reshape(len(columns), len(self)).T

    def _items(self, name: str) -> pa.DictionaryArray:
        column = self.table[f"field:{name}"]
        return column.values if pa.types.is_list(column.type) else column


def bincount(codes: NDArray[np.integer], size: int, mask: Mask = None) -> NDArray[np.int64]:
    """`np.bincount(codes[mask], minlength=size)`, with no copy and without the GIL."""
    counts, mask = np.zeros(size, np.int64), np.ones(len(codes), bool) if mask is None else mask
    if len(mask) != len(codes) or not _bincount(read_only(codes.astype(np.int32, copy=False)), read_only(mask), counts):
        raise IndexError("the codes do not match their mask or their dictionary")
    return counts


@in_place_kernel
def _bincount(codes: NDArray[np.int32], mask: NDArray[np.bool_], counts: NDArray[np.int64]) -> bool:
    for row in range(len(codes)):
        if not 0 <= codes[row] < len(counts):
            return False
        counts[codes[row]] += mask[row]
    return True


def _write(table: pa.RecordBatch, sink: pa.NativeFile) -> int:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_batch(table)
    return int(sink.tell())


def _narrowed(table: pa.RecordBatch) -> pa.RecordBatch:
    return pa.record_batch([_narrow(column) for column in table.columns], table.schema.names)


def _narrow(column: pa.Array) -> pa.Array:
    if column.type == pa.float64():
        wide = np.asarray(column)
        narrow = wide.astype(np.float32)
        return pa.array(narrow) if ((narrow == wide) | np.isnan(wide)).all() else column
    if pa.types.is_dictionary(column.type) and len(column.dictionary) < 1 << 15:
        codes = np.asarray(column.indices).astype(np.int8 if len(column.dictionary) < 1 << 7 else np.int16)
        return pa.DictionaryArray.from_arrays(codes, column.dictionary, safe=False)
    return column
