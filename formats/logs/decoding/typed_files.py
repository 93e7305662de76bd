"""Reads typed logs as Arrow batches: Parquet, ORC, TFRecord, OFRecord, and tables in memory.

A typed log is a series of groups that can each be read alone: row groups, stripes, or else the whole file.
"""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.finding.table_file import TableFile
from ctrmill.formats.logs.opening import containers
from ctrmill.formats.logs.opening.lines import CHUNK_BYTES
from ctrmill.formats.logs.opening.log import LogFile
from ctrmill.formats.records.codecs import CODECS, parquet

BLOCK_CELLS = 1 << 22
BLOCK_ROWS = 1 << 17
HEAD_BYTES = 16 << 20


def _slices(batch: Any, rows: int) -> Iterator[Any]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


class TypedFile(ABC):
    """An open typed log."""

    @abstractmethod
    def sizes(self) -> tuple[int, ...]:
        """About how many bytes each group takes once it is unpacked."""

    @abstractmethod
    def count(self, groups: range) -> int:
        """The rows of these groups."""

    @abstractmethod
    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        """At most so many `rows` at a time, with all columns, or at least those that `names` are taken from."""

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Its columns, as far as they are known without reading rows."""

    def head(self, rows: int) -> pa.RecordBatch:
        """Its first rows. There are fewer if its columns change before then, as those of records may."""
        found: list[pa.RecordBatch] = []
        for batch in filter(len, self.batches(range(len(self.sizes())), None, rows)):
            if found and not batch.schema.equals(found[0].schema):
                break
            found.append(batch)
            if sum(map(len, found)) >= rows or sum(each.nbytes for each in found) >= HEAD_BYTES:
                break
        if not found:
            return pa.RecordBatch.from_pylist([], self.schema())
        return (pa.concat_batches(found) if found[1:] else found[0])[:rows]


@dataclass
class _Parquet(TypedFile):
    file: Any

    def sizes(self) -> tuple[int, ...]:
        groups = map(self.file.metadata.row_group, range(self.file.num_row_groups))
        # Repeated values are stored once, so the stored size alone would say too little of the work.
        return tuple(max(group.total_byte_size, 6 * group.num_rows * len(self.file.schema_arrow)) for group in groups)

    def count(self, groups: range) -> int:
        return sum(self.file.metadata.row_group(group).num_rows for group in groups)

    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        if groups:
            stored = typed.top_columns(names, self.file.schema_arrow.names) if names else None
            yield from parquet.batches_of(self.file, rows, list(groups), stored)

    def schema(self) -> pa.Schema:
        return parquet.schema_of(self.file)


@dataclass
class _OfTable(_Parquet):
    """The live rows of a Delta or Iceberg table's file, in the table's columns."""

    live: TableFile

    def count(self, groups: range) -> int:
        return self.live.count(self.file, groups)

    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        return self.live.batches(self.file, rows, groups, names and typed.top_columns(names, self.schema().names))

    def schema(self) -> pa.Schema:
        return self.live.schema


@dataclass
class _Orc(TypedFile):
    file: Any

    def sizes(self) -> tuple[int, ...]:
        stripes: int = self.file.nstripes
        return (6 * int(self.file.nrows) * len(self.file.schema) // (stripes or 1),) * stripes

    def count(self, groups: range) -> int:
        if len(groups) == self.file.nstripes:
            return int(self.file.nrows)
        return sum(len(self.file.read_stripe(group, self.file.schema.names[:1])) for group in groups)

    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        stored = names and typed.top_columns(names, self.file.schema.names)
        for group in groups:
            yield from _slices(self.file.read_stripe(group, stored), rows)

    def schema(self) -> pa.Schema:
        return self.file.schema


@dataclass
class _Records(TypedFile):
    """TFRecord or OFRecord. Every feature is decoded as a list, and a batch has only those that its records hold."""

    source: LogFile
    stream: Any

    def _chunks(self) -> Iterator[Any]:
        return CODECS[self.source.format].read(self.stream, self.source.path, None)

    def sizes(self) -> tuple[int, ...]:
        return (self.source.size,)

    def count(self, groups: range) -> int:
        return sum(chunk.rows for chunk in self._chunks())

    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        for chunk in self._chunks():
            yield from _slices(typed.of_records(chunk.decode()), rows)

    def schema(self) -> pa.Schema:
        return pa.schema([])


@dataclass
class _InMemory(TypedFile):
    table: pa.Table

    def sizes(self) -> tuple[int, ...]:
        return (self.table.nbytes,)

    def count(self, groups: range) -> int:
        return len(self.table)

    def batches(self, groups: range, names: Sequence[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        table = self.table.select(typed.top_columns(names, self.table.column_names)) if names else self.table
        return (batch for part in _slices(table, rows) for batch in part.combine_chunks().to_batches())

    def schema(self) -> pa.Schema:
        return self.table.schema


@contextmanager
def _seekable(source: LogFile) -> Iterator[pa.NativeFile]:
    """Open a file for random access. A packed one is first unpacked under TMPDIR."""
    if not source.packing:
        with files.open_input(source.path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as copy:
        with containers.unpacked(source.path, source.packing) as stream:
            shutil.copyfileobj(stream, copy, CHUNK_BYTES)
        yield pa.PythonFile(copy, "r")


@contextmanager
def opened(source: LogFile) -> Iterator[TypedFile]:
    """Open a typed log. Errors in the block name the file."""
    if source.table is not None:
        yield _InMemory(source.table)
    elif source.format == "parquet":
        with _seekable(source) as file, parquet.opened(file, source.path, CHUNK_BYTES) as stored:
            yield _OfTable(stored, source.table_file) if source.table_file else _Parquet(stored)
    elif source.format == "orc":
        from pyarrow import orc

        with _seekable(source) as file, parquet.explaining_errors(source.path, "ORC"):
            yield _Orc(orc.ORCFile(file))
    else:
        with containers.unpacked(source.path, source.packing) as stream:
            yield _Records(source, stream)


def batches(source: LogFile, groups: slice, names: Sequence[str] | None, rows: int = 0) -> Iterator[pa.RecordBatch]:
    """Read some groups, with all columns or those that `names` are in, at most `rows` or `BLOCK_ROWS` at a time."""
    rows = rows or min(BLOCK_CELLS // max(len(names or ()), 1), BLOCK_ROWS)
    with opened(source) as file:
        yield from file.batches(range(len(file.sizes()))[groups], names, rows)
