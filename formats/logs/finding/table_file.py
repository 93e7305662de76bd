"""A Parquet file of a Delta or Iceberg table, with all that the table's log says about reading it.

It is made on the driver and holds only plain values, so executors need neither table library, and a later commit
changes nothing that is read.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.records.codecs import parquet

Partition = tuple[tuple[str, str | None], ...]  # each partition column's name, and its value as text

_PLAIN = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


@dataclass(frozen=True)
class Snapshot(Document):
    """A table, and the version of it that was read."""

    format: str  # Delta or Iceberg
    path: str
    id: str  # which the table keeps when it is moved
    version: int  # Delta's version, or Iceberg's snapshot id


@dataclass(frozen=True)
class TableColumn:
    """A column of the table's current schema, or a member of one, and how files name it."""

    name: str
    type: pa.DataType
    id: int | None  # the Parquet field id
    stored_names: tuple[str, ...]  # for where the column or the file has no ids
    members: tuple["TableColumn", ...]  # of a struct; a list's item; or a map's key and item

    @staticmethod
    def of(column: pa.Field, stored_as: Callable[[pa.Field], tuple[int | None, tuple[str, ...]]]) -> "TableColumn":
        """Describe a field of the table's schema. `stored_as` gives a field's `id` and `stored_names`."""
        kind = column.type
        members = tuple(TableColumn.of(each, stored_as) for each in _members(kind))
        if pa.types.is_struct(kind):
            kind = pa.struct({each.name: each.type for each in members})
        elif members:
            kind = (pa.map_ if pa.types.is_map(kind) else pa.list_)(*(each.type for each in members))
        return TableColumn(column.name, kind if members else _PLAIN.get(kind, kind), *stored_as(column), members)

    def among(self, stored: Sequence[pa.Field]) -> str | None:
        """Its name among a file's fields. None if it was added to the table after the file was written."""
        if self.id is not None and any(ids := [field_id(each) for each in stored]):
            return str(stored[ids.index(self.id)].name) if self.id in ids else None
        if not self.stored_names:
            raise pa.ArrowInvalid(f"it has no field ids, and the table does not say which column is '{self.name}'")
        wanted = {name.lower() for name in self.stored_names}
        found = [each.name for each in stored if each.name.lower() in wanted]
        return min(found, key=lambda name: name not in self.stored_names, default=None)

    def conformed(self, stored: pa.Array) -> pa.Array:
        """A file's values in the current type: members are renamed, added and dropped, and numbers widened."""
        if not self.members or stored.null_count == len(stored):
            return pa.nulls(len(stored), self.type) if self.members else stored.cast(self.type)
        absent = stored.is_null() if stored.null_count else None
        if pa.types.is_struct(self.type):
            found = [(each, each.among(list(stored.type))) for each in self.members]
            members = [each.conformed(stored.field(own) if own else pa.nulls(len(stored))) for each, own in found]
            return pa.StructArray.from_arrays(members, fields=list(self.type), mask=absent)
        if pa.types.is_map(self.type):
            pairs, offsets = arrays.split_lists(stored.cast(pa.list_(pa.struct(_members(stored.type)))))
            keys, items = (each.conformed(own) for each, own in zip(self.members, pairs.flatten(), strict=True))
            return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), keys, items, mask=absent)
        items, offsets = arrays.split_lists(stored)
        return arrays.join_lists(self.members[0].conformed(items), offsets, arrays.absent_rows(stored))


def _members(kind: pa.DataType) -> list[pa.Field]:
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.value_field] if arrays.is_list(kind) else list(kind) if pa.types.is_struct(kind) else []


def field_id(column: pa.Field) -> int | None:
    return int(found) if (found := (column.metadata or {}).get(b"PARQUET:field_id")) else None


def partition_texts(values: pa.Array) -> list[str | None]:
    """A partition column's values as --where spells them: times as 2024-01-31 09:00:00, in UTC, and bytes in hex."""
    if pa.types.is_timestamp(values.type):
        return [each and str(each) for each in values.cast(pa.timestamp(values.type.unit)).to_pylist()]
    spelled = (str(each).lower() if isinstance(each, bool) else each for each in values.to_pylist())
    return [None if each is None else each.hex() if isinstance(each, bytes) else str(each) for each in spelled]


def packed(deleted: NDArray[np.bool_]) -> bytes:
    """Compress a mask of a file's deleted rows, for `TableFile.deleted`."""
    return zlib.compress(np.packbits(deleted).tobytes().rstrip(b"\0")) if deleted.any() else b""


@dataclass(frozen=True)
class TableFile:
    """One live file of a table. As a string, it is its path."""

    path: str
    snapshot: Snapshot
    partition: Partition  # what --where tests. Iceberg's hidden partitions are here, and are not columns
    columns: tuple[TableColumn, ...] = field(compare=False)
    constants: Mapping[str, pa.Scalar] = field(compare=False)  # for columns that the file lacks; others are null
    deleted: bytes = b""  # see `packed`

    def __str__(self) -> str:
        return self.path

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({each.name: each.type for each in self.columns})

    def digest(self) -> bytes:
        """A digest of the schema, constants and deletions, which decide its rows together with the file's own bytes."""
        constants = {name: str(value) for name, value in self.constants.items()}
        return hashlib.sha256(repr((self.columns, constants)).encode() + self._bits()).digest()

    def _bits(self) -> bytes:
        return self.deleted and zlib.decompress(self.deleted)

    def _live(self, file: pq.ParquetFile, groups: Sequence[int]) -> Iterator[NDArray[np.bool_]]:
        """For each of these row groups, a mask of the rows that are not deleted."""
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts, bits = [0, *accumulate(sizes)], np.frombuffer(self._bits(), np.uint8)
        for group in groups:
            skipped, odd = divmod(starts[group], 8)
            own = np.zeros(sizes[group] // 8 + 2, np.uint8)
            found = bits[skipped : skipped + len(own)]
            own[: len(found)] = found
            yield np.unpackbits(own)[odd : odd + sizes[group]] == 0

    def count(self, file: pq.ParquetFile, groups: Sequence[int]) -> int:
        """The live rows of these row groups. `file` is this file, opened."""
        return sum(int(live.sum()) for live in self._live(file, groups))

    def batches(
        self, file: pq.ParquetFile, rows: int, groups: Sequence[int], names: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The live rows of these row groups, at most `rows` at a time, with the table's columns or those in `names`."""
        fields = list(file.schema_arrow)
        try:
            wanted = [(each, each.among(fields)) for each in self.columns if names is None or each.name in names]
        except pa.ArrowInvalid as error:
            raise DataError(f"{self.path}: {error}. Rewrite the file, or give the table a name mapping.") from None
        stored = [own for _, own in wanted if own] or [fields[0].name]  # any column gives the number of rows
        for group, live in zip(groups, self._live(file, groups), strict=True):
            for batch in parquet.batches_of(file, rows, [group], stored):
                kept, live = live[: len(batch)], live[len(batch) :]
                if len(batch := batch if kept.all() else batch.filter(kept)):
                    yield pa.record_batch({each.name: self._column(each, own, batch) for each, own in wanted})

    def _column(self, column: TableColumn, stored_name: str | None, batch: pa.RecordBatch) -> pa.Array:
        if stored_name:
            return column.conformed(batch[stored_name])
        return column.conformed(pa.repeat(self.constants.get(column.name, pa.scalar(None)), len(batch)))


Found: TypeAlias = str | TableFile  # a plain file's path, or a table's file
