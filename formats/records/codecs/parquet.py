"""Parquet, through Arrow's own reader and writer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.codecs import arrays
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, CHUNK_ROWS, Chunk, Codec
from ctrmill.formats.records.codecs.streams import Readable, Writable

_GROUP_BYTES = 16 << 20


@contextmanager
def blamed(path: str) -> Iterator[None]:
    """Arrow's complaints in a block that reads a Parquet file, with the file's name and the fix."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().rstrip(".")
        raise DataError(f"{path} cannot be read as Parquet: {cause}. Copy or write it again.") from None


@contextmanager
def opened(file: Readable, path: str, column_buffer: int = 1 << 16) -> Iterator[pq.ParquetFile]:
    with blamed(path):
        yield pq.ParquetFile(file, pre_buffer=False, buffer_size=column_buffer, page_checksum_verification=True)


class Parquet(Codec):
    name, ending, compressions = "parquet", ".parquet", ("snappy", "zstd", "gzip")

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1\x15")

    def file_name(self, index: int, digits: int, compression: str | None) -> str:
        return super().file_name(index, digits, None)  # its pages are compressed, not the file

    def stored(self, column: pa.Field) -> pa.DataType:
        return column.type

    def read(self, stream: Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        with opened(stream, path) as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                rows = min(CHUNK_ROWS, 1 + CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1))
                for batch in file.iter_batches(rows, [index], use_threads=False):
                    yield Chunk(len(batch), batch.slice)

    def write(
        self,
        sink: Writable,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
        compression: str | None,
        threads: int,
    ) -> None:
        # Packed deltas make ids about as small as a dictionary does, and are several times as fast to write.
        kinds = {
            column.name + ".list.element" * arrays.is_list(column.type): arrays.item_type(column.type)
            for column in schema
            if not pa.types.is_dictionary(column.type)
        }
        packed = {name: "DELTA_BINARY_PACKED" for name, kind in kinds.items() if kind in (pa.int32(), pa.int64())}
        coded = [name for name, kind in kinds.items() if not pa.types.is_primitive(kind)]
        coded += [column.name for column in schema if pa.types.is_dictionary(column.type)]
        options = {"use_dictionary": coded, "column_encoding": packed}
        with pq.ParquetWriter(sink, schema, compression=compression, write_page_checksum=True, **options) as writer:
            group, size = [], 0
            for batch in batches:
                group.append(batch)
                size += batch.nbytes
                if size >= _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group, schema))
                    group, size = [], 0
            if group:
                writer.write_table(pa.Table.from_batches(group, schema))
