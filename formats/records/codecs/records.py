"""What TFRecord and OFRecord share: a file is a row of frames, each a length and then a map of features."""

import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.records.codecs import arrays, columns, decode, encode, streams, wire
from ctrmill.formats.records.codecs.arrays import Bytes, Ints
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, CHUNK_ROWS, MAX_RECORD_BYTES, Chunk, Codec

_LENGTH = struct.Struct("<Q")
_LONG_RUN = 1024


def lengths(pieces: list[encode.Piece]) -> encode.Piece:
    """The 8 bytes that open each frame."""
    sizes = encode.size(pieces)
    return _LENGTH.pack(sizes) if isinstance(sizes, int) else sizes.astype("<u8").view(np.uint8).reshape(-1, 8)


class Records(Codec):
    kinds: decode.Kinds
    before: int  # bytes of a frame before its payload
    after: int

    @abstractmethod
    def entries(self, buffer: Bytes, starts: Ints, ends: Ints) -> wire.Fields:
        """The map's entries in the payloads at those spans; `parent` is the record."""

    @abstractmethod
    def check(self, buffer: Bytes, bounds: Ints) -> None:
        """Raise `Damage` for the first frame that is not sound."""

    @abstractmethod
    def frames(self, entries: list[encode.Piece], batch: pa.RecordBatch) -> Bytes:
        """The records of `batch`, whose map entries these are, end to end."""

    def stored(self, column: pa.Field) -> pa.DataType:
        item = columns.plain_item(column, self.name)
        if item != pa.string() and item not in self.kinds.values():
            item = pa.int64() if pa.types.is_integer(item) else pa.float32()
        return pa.list_(item) if arrays.is_list(column.type) else item

    def write(
        self,
        sink: streams.Writable,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
        compression: str | None,
        threads: int,
    ) -> None:
        numbers = {kind: number for number, kind in self.kinds.items()}
        numbers[pa.string()] = numbers[pa.binary()]
        blocks = streams.in_order(lambda batch: self.frames(encode.entries(batch, numbers), batch), batches, threads)
        streams.write_blocks(sink, blocks, compression)

    def read(self, stream: streams.Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        rest, offset, wanted = b"", 0, 0  # `rest` starts at `offset` in the file, with a frame of `wanted` bytes
        while content := _read(stream, wanted - len(rest)):
            buffer = np.concatenate([np.frombuffer(each, np.uint8) for each in (rest, content, bytes(wire.PADDING))])
            at, end = 0, len(buffer) - wire.PADDING
            while len(bounds := self._bounds(buffer, at, end)) > 1:
                try:
                    self.check(buffer, bounds)
                except wire.Damage as damage:
                    raise self._damaged(path, offset + damage.args[0], damage.args[1]) from None
                yield Chunk(len(bounds) - 1, partial(self._decode, buffer, bounds, path, offset))
                at = int(bounds[-1])
            rest, offset = buffer[at:end].tobytes(), offset + at
            wanted = _LENGTH.unpack_from(rest)[0] if len(rest) >= 8 else 0
            if wanted > MAX_RECORD_BYTES:
                cause = f"it claims {wanted:,} bytes, and the limit is {MAX_RECORD_BYTES >> 20} MB"
                raise self._damaged(path, offset, cause)
        if rest:
            raise self._damaged(path, offset, "the file ends inside it")

    def _bounds(self, buffer: Bytes, at: int, end: int) -> Ints:
        """Where the next whole frames start, and where the last of them ends."""
        unpack, view, frame = _LENGTH.unpack_from, buffer.data, self.before + self.after
        stride: int = unpack(view, at)[0] + frame
        if count := min((end - at) // stride, CHUNK_ROWS):
            alike = np.ndarray(count, "<u8", buffer, at, (stride,)) == stride - frame
            run = count if alike.all() else int(alike.argmin())
            if run >= min(count, _LONG_RUN):
                return at + np.arange(run + 1) * stride
        bounds = [at]
        for _ in range(CHUNK_ROWS):  # each length is found through the one before it, so this one step is a loop
            at += unpack(view, at)[0] + frame
            if at > end:
                break
            bounds.append(at)
        return np.array(bounds)

    def _decode(self, buffer: Bytes, bounds: Ints, path: str, offset: int) -> pa.RecordBatch:
        try:
            return decode.decode(buffer, bounds[:-1] + self.before, bounds[1:] - self.after, self.entries, self.kinds)
        except wire.Damage as damage:
            position, *cause = damage.args
            raise self._damaged(path, offset + bounds[bounds.searchsorted(position) - 1], *cause) from None

    def _damaged(self, path: str, offset: int, cause: str, fix: str = "Copy or write the file again") -> DataError:
        return DataError(f"{path}, offset {offset}: this {type(self).__name__} record cannot be read: {cause}. {fix}.")


def _read(stream: streams.Readable, least: int) -> bytes:
    """The next chunks, up to `least` bytes or more. Memory follows what the file holds, not what a length claims."""
    return b"".join([stream.read(CHUNK_BYTES) for _ in range(max(least, 0) // CHUNK_BYTES + 1)])
