"""Reads and writes Parquet through Arrow."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.batch import gathered
from ctrmill.formats.core.compute.threads import Prefetch
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage.filesystems import StoreError, is_uri
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, CHUNK_ROWS, Batches, Chunk, Codec, skip_rows
from ctrmill.formats.records.codecs.streams import Readable, Writable

_GROUP_BYTES = 16 << 20
_REMOTE_BUFFER = 2 << 20


@contextmanager
def explaining_errors(path: str, format: str = "Parquet") -> Iterator[None]:
    """Turn Arrow's errors, in a block that reads a file, into a `DataError` that names the file."""
    try:
        yield
    except StoreError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().rstrip(".")
        raise DataError(f"{path} cannot be read as {format}: {cause}. Copy or write it again.") from None


@contextmanager
def opened(file: Readable, path: str, column_buffer: int = 1 << 16) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, to read `column_buffer` bytes of a column at a time, or more from a remote store."""
    if is_uri(path):
        column_buffer = max(column_buffer, _REMOTE_BUFFER)
    with explaining_errors(path):
        yield pq.ParquetFile(
            file,
            pre_buffer=False,
            buffer_size=column_buffer,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # as Spark reads them. In nanoseconds, the year 9999 wraps round
        )


def schema_of(file: pq.ParquetFile) -> pa.Schema:
    """Return a file's columns, with the INT96 timestamps of Spark and Hive marked as UTC."""
    schema = file.schema_arrow
    instants = {
        column.path for column in map(file.schema.column, range(len(file.schema))) if column.physical_type == "INT96"
    }
    if not instants:
        return schema
    utc = pa.timestamp("us", "UTC")
    return pa.schema([each.with_type(utc) if each.name in instants else each for each in schema])


def batches_of(
    file: pq.ParquetFile, rows: int, groups: list[int], names: list[str] | None = None, threads: bool = False
) -> Iterator[pa.RecordBatch]:
    """Read some row groups in batches of at most `rows`, in the types of `schema_of`."""
    schema = schema_of(file)
    changed = not schema.equals(file.schema_arrow)
    for batch in file.iter_batches(rows, groups, names, use_threads=threads):
        yield batch.cast(pa.schema(map(schema.field, batch.schema.names))) if changed else batch


class Parquet(Codec):
    name, extension, compressions = "parquet", ".parquet", ("snappy", "zstd", "gzip")

    def __init__(self, all_statistics: bool = True) -> None:
        """Without `all_statistics`, text and lists get none, which saves a third of the time of writing them."""
        self.all_statistics = all_statistics

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1\x15")

    def file_name(self, index: int, digits: int, compression: str | None) -> str:
        return super().file_name(index, digits, None)  # its pages are compressed, not the file

    def stored(self, column: pa.Field) -> pa.DataType:
        return column.type

    def read(self, stream: Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        return self.read_from(stream, path, schema, 0, 1)

    def read_from(
        self, stream: Readable, path: str, schema: pa.Schema | None, skip: int, threads: int
    ) -> Iterator[Chunk]:
        with opened(stream, path) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if skip < group.num_rows:
                    rows = min(CHUNK_ROWS, 1 + CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1))
                    batches = batches_of(file, rows, [index], threads=threads > 1)
                    yield from skip_rows((Chunk(len(batch), batch.slice) for batch in batches), skip)
                skip -= group.num_rows

    def write(self, sink: Writable, schema: pa.Schema, batches: Batches, compression: str | None, threads: int) -> None:
        # Packed deltas make ids about as small as a dictionary does, and are several times as fast to write.
        kinds = {
            column.name + ".list.element" * arrays.is_list(column.type): arrays.item_type(column.type)
            for column in schema
            if not pa.types.is_dictionary(column.type)
        }
        packed = {name: "DELTA_BINARY_PACKED" for name, kind in kinds.items() if kind in (pa.int32(), pa.int64())}
        coded = [name for name, kind in kinds.items() if not pa.types.is_primitive(kind)]
        coded += [column.name for column in schema if pa.types.is_dictionary(column.type)]
        ranged = [column.name for column in schema if pa.types.is_primitive(column.type)]
        options = {
            "use_dictionary": coded,
            "column_encoding": packed,
            "write_statistics": self.all_statistics or ranged,
        }
        with pq.ParquetWriter(sink, schema, compression=compression, write_page_checksum=True, **options) as writer:
            # Arrow encodes a file on one thread. Another can meanwhile gather the next row group.
            groups = (pa.Table.from_batches(own, schema) for own in gathered(batches, lambda b: b.nbytes, _GROUP_BYTES))
            with Prefetch(groups, 1) if threads > 1 else closing(groups) as ready:
                for group in ready:
                    writer.write_table(group)
