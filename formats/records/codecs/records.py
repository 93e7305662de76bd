"""Reads and writes TFRecord and OFRecord. In both, a file is a series of frames: a length, then a map of features.

The kernels are imported where they are used, so that commands that read no records never load Numba.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import Bytes, Ints, allocate
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.codecs import columns, streams
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, CHUNK_ROWS, MAX_RECORD_BYTES, Chunk, RowCodec, skip_rows

if TYPE_CHECKING:
    from ctrmill.formats.records.codecs.protobuf.encode import FieldWriter


class RecordCodec(RowCodec):
    """A format whose files are a series of protobuf messages, one for each row."""

    items: Mapping[int, pa.DataType]  # the type of the list in each field of the message `Feature`
    checksums: bool  # whether a frame has them
    examples: bool  # whether a payload is an `Example` around the map, or the map itself

    @abstractmethod
    def payloads(self, batch: pa.RecordBatch) -> "FieldWriter":
        """Prepare to write each row as a protobuf message."""

    @property
    def _margins(self) -> tuple[int, int]:
        """The bytes of a frame before its payload, and after it."""
        return (12, 4) if self.checksums else (8, 0)

    def stored(self, column: pa.Field) -> pa.DataType:
        item = columns.plain_item(column, self.name)
        if item != pa.string() and item not in self.items.values():
            item = pa.int64() if pa.types.is_integer(item) else pa.float32()
        return pa.list_(item) if arrays.is_list(column.type) else item

    def encode(self, batch: pa.RecordBatch) -> Bytes:
        from ctrmill.formats.records.codecs.protobuf.frames import write_frames

        content, bounds = self.payloads(batch).join(*self._margins)
        write_frames(content, self.checksums, bounds)
        return content

    def read(self, stream: streams.Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        return self._chunks(stream, path, CHUNK_BYTES, CHUNK_ROWS)

    def read_from(
        self, stream: streams.Readable, path: str, schema: pa.Schema | None, skip: int, threads: int
    ) -> Iterator[Chunk]:
        # Each chunk holds the GIL for a while, whatever its size, and the trainer's other threads wait for it. So a
        # lone reader takes large ones. Several threads would each keep one in memory.
        times = 1 if threads > 1 else 4
        return skip_rows(self._chunks(stream, path, times * CHUNK_BYTES, times * CHUNK_ROWS), skip)

    def _chunks(self, stream: streams.Readable, path: str, chunk_bytes: int, chunk_rows: int) -> Iterator[Chunk]:
        from ctrmill.formats.records.codecs.protobuf import frames, wire

        rest, offset = np.empty(0, np.uint8), 0  # the start of a frame that is not whole yet, and its place in the file
        while True:
            # A long record's buffer doubles, so memory follows what the file holds and not what a length claims.
            buffer = allocate(len(rest) + max(chunk_bytes, len(rest)) + wire.PADDING, np.uint8)
            buffer.data[: len(rest)] = rest.data
            at, end = 0, len(rest) + stream.readinto(buffer.data[len(rest) : -wire.PADDING])
            if end == len(rest):
                break
            count = chunk_rows
            while count == chunk_rows:
                bounds = np.empty(chunk_rows + 1, np.int64)
                bounds[0] = at
                count, damaged = frames.find_frames(buffer, end, self.checksums, bounds)
                at = int(bounds[count])
                if damaged:
                    cause = "its checksum does not match" if self.checksums else "its length is 0"
                    raise self._damaged(path, offset + at, cause)
                if count:
                    yield Chunk(count, partial(self._decode, buffer, bounds[: count + 1], path, offset))
            rest, offset = buffer[at:end], offset + at
            if len(rest) >= 8 and (size := int.from_bytes(rest[:8].tobytes(), "little")) > MAX_RECORD_BYTES:
                cause = f"it claims {size:,} bytes, and the limit is {MAX_RECORD_BYTES >> 20} MB"
                raise self._damaged(path, offset, cause)
        if len(rest):
            raise self._damaged(path, offset, "the file ends inside it")

    def _decode(self, buffer: Bytes, bounds: Ints, path: str, offset: int) -> pa.RecordBatch:
        from ctrmill.formats.records.codecs.protobuf import decode, scan

        (before, after), message = self._margins, scan.EXAMPLE if self.examples else scan.FEATURES
        try:
            return decode.decode(buffer, bounds[:-1] + before, bounds[1:] - after, message, self.items)
        except decode.BadRecord as bad:
            raise self._damaged(path, offset + bounds[bad.row], bad.cause, bad.fix) from None

    def _damaged(self, path: str, offset: int, cause: str, fix: str | None = None) -> DataError:
        fix = fix or "Copy or write the file again"
        return DataError(f"{path}, offset {offset}: this {type(self).__name__} record cannot be read: {cause}. {fix}.")
