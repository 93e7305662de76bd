"""Reads typed logs as Arrow batches: Parquet, ORC, TFRecord, OFRecord, and tables in memory.

A typed log is a series of groups that can each be read alone: row groups, stripes, or else the whole file.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.opening import containers
from ctrmill.formats.logs.opening.lines import CHUNK_BYTES
from ctrmill.formats.logs.opening.log import LogFile
from ctrmill.formats.records.codecs import CODECS, parquet

BLOCK_CELLS = 1 << 22
BLOCK_ROWS = 1 << 17
HEAD_BYTES = 16 << 20


def _slices(batch: Any, rows: int) -> Iterator[Any]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


@dataclass(frozen=True)
class TypedFile:
    """An open typed log. A format is one function that returns it, and one branch of `opened`."""

    schema: pa.Schema  # its columns, as far as they are known without reading rows
    sizes: tuple[int, ...]  # about how many bytes each group takes once it is unpacked
    count: Callable[[range], int]  # the rows of these groups
    # Takes the rows of a batch, some groups, and the columns that are needed, or None for all.
    read: Callable[[int, list[int], list[str] | None], Iterator[pa.RecordBatch]]

    def head(self, rows: int) -> pa.RecordBatch:
        """Its first rows. There are fewer if its columns change before then, as those of records may."""
        found: list[pa.RecordBatch] = []
        for batch in filter(len, self.read(rows, list(range(len(self.sizes))), None)):
            if found and not batch.schema.equals(found[0].schema):
                break
            found.append(batch)
            if sum(map(len, found)) >= rows or sum(each.nbytes for each in found) >= HEAD_BYTES:
                break
        if not found:
            return pa.RecordBatch.from_pylist([], self.schema)
        return (pa.concat_batches(found) if found[1:] else found[0])[:rows]


def _parquet(source: LogFile, file: Any) -> TypedFile:
    """A Parquet file. That of a Delta or Iceberg table gives its live rows, in the table's columns."""
    groups, width = list(map(file.metadata.row_group, range(file.num_row_groups))), len(file.schema_arrow)
    # Repeated values are stored once, so the stored size alone would say too little of the work.
    sizes = tuple(max(group.total_byte_size, 6 * group.num_rows * width) for group in groups)
    if live := source.table_file:
        return TypedFile(live.schema, sizes, partial(live.count, file), partial(live.batches, file))
    read = partial(parquet.batches_of, file) if groups else lambda *_: iter(())
    return TypedFile(parquet.schema_of(file), sizes, lambda own: sum(groups[at].num_rows for at in own), read)


def _orc(file: Any) -> TypedFile:
    def read(rows: int, groups: Sequence[int], names: list[str] | None) -> Iterator[pa.RecordBatch]:
        return (batch for group in groups for batch in _slices(file.read_stripe(group, names), rows))

    def count(groups: range) -> int:
        whole = len(groups) == file.nstripes
        return int(file.nrows) if whole else sum(map(len, read(BLOCK_ROWS, groups, file.schema.names[:1])))

    sizes = (6 * file.nrows * len(file.schema) // (file.nstripes or 1),) * file.nstripes
    return TypedFile(file.schema, sizes, count, read)


def _records(source: LogFile, stream: Any) -> TypedFile:
    """TFRecord or OFRecord. Every feature is decoded as a list, and a batch has only those that its records hold."""
    chunks = CODECS[source.format].read(stream, source.path, None)

    def read(rows: int, *_: object) -> Iterator[pa.RecordBatch]:
        return (batch for chunk in chunks for batch in _slices(typed.of_records(chunk.decode()), rows))

    return TypedFile(pa.schema([]), (source.size,), lambda _: sum(chunk.rows for chunk in chunks), read)


def _in_memory(source: LogFile, table: pa.Table) -> TypedFile:
    def read(rows: int, _: object, names: list[str] | None) -> Iterator[pa.RecordBatch]:
        parts = _slices(table if names is None else table.select(names), rows)
        return (batch for part in parts for batch in part.combine_chunks().to_batches())

    return TypedFile(table.schema, (source.size,), lambda _: len(table), read)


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
        yield _in_memory(source, source.table)
    elif source.format == "parquet":
        with _seekable(source) as file, parquet.opened(file, source.path, CHUNK_BYTES) as stored:
            yield _parquet(source, stored)
    elif source.format == "orc":
        from pyarrow import orc

        with _seekable(source) as file, parquet.explaining_errors(source.path, "ORC"):
            yield _orc(orc.ORCFile(file))
    else:
        with containers.unpacked(source.path, source.packing) as stream:
            yield _records(source, stream)


def batches(source: LogFile, groups: slice, names: Sequence[str] | None, rows: int = 0) -> Iterator[pa.RecordBatch]:
    """Read some groups, with all columns or those that `names` are in, at most `rows` or `BLOCK_ROWS` at a time."""
    rows = rows or min(BLOCK_CELLS // max(len(names or ()), 1), BLOCK_ROWS)
    with opened(source) as file:
        stored = typed.top_columns(names, file.schema.names) if names else None
        yield from file.read(rows, list(range(len(file.sizes))[groups]), stored)
