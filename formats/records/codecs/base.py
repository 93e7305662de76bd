"""The interface that each file format implements, and the limits that all share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from ctrmill.formats.core.columns.arrays import Bytes
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.records.codecs.streams import Readable, Writable, write_blocks

# A chunk of this size stays in the processor's cache, and is still large enough to hide Python's cost a call.
CHUNK_BYTES = 2 << 20
CHUNK_ROWS = 16384
MAX_RECORD_BYTES = 256 << 20
MAX_FEATURES = 10_000
MAX_BLANK_LINES = 1_500_000  # more than a spreadsheet has rows

Batches = Iterable[pa.RecordBatch]


def check_blank_lines(path: str, count: int) -> None:
    """Refuse a block of text with too many blank lines. A small gzip can hold billions, and take minutes to skip."""
    if count > MAX_BLANK_LINES:
        raise DataError(f"{path} has over {MAX_BLANK_LINES:,} blank lines close together, the limit. Remove them.")


@dataclass(frozen=True)
class Chunk:
    """Rows that are counted but not yet decoded, so that they can be skipped, or decoded on another thread."""

    rows: int
    decode: Callable[[], pa.RecordBatch]


def skip_rows(chunks: Iterable[Chunk], skip: int) -> Iterator[Chunk]:
    """Drop the first `skip` rows of some chunks. Chunks that are dropped whole are not decoded."""

    def rest(chunk: Chunk, start: int) -> Chunk:
        return Chunk(chunk.rows - start, lambda: chunk.decode()[start:])

    for chunk in chunks:
        if skip < chunk.rows:
            yield rest(chunk, skip) if skip > 0 else chunk
        skip -= chunk.rows


class Codec(ABC):
    """The reader and writer of one file format, between bytes and Arrow record batches."""

    name: str
    extension: str
    compressions: tuple[str, ...] = ()

    @abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a file that starts with `head` is of this format."""

    @abstractmethod
    def stored(self, column: pa.Field) -> pa.DataType:
        """Return the type that `column` must be cast to before it is written. Raises `DataError` if there is none."""

    @abstractmethod
    def read(self, stream: Readable, path: str, schema: pa.Schema | None) -> Iterator[Chunk]:
        """Yield a file's rows, in its own types. Only text, which stores none, looks at `schema`."""

    def read_from(
        self, stream: Readable, path: str, schema: pa.Schema | None, skip: int, threads: int
    ) -> Iterator[Chunk]:
        """Yield the rows after the first `skip`. A format that decodes as it reads may use `threads` for that."""
        return skip_rows(self.read(stream, path, schema), skip)

    @abstractmethod
    def write(self, sink: Writable, schema: pa.Schema, batches: Batches, compression: str | None, threads: int) -> None:
        """Write a whole file, from batches of stored types."""

    def compression(self, asked: str | None) -> str | None:
        """Check a compression's name, and return it, or None for "none". Raises `UsageError` if the format lacks it."""
        if asked in (None, "none"):
            return None
        if asked not in self.compressions:
            known = ", ".join(("none", *self.compressions))
            raise UsageError(f"{self.name} parts cannot have the compression '{asked}'. Choose from: {known}.")
        return asked

    def file_name(self, index: int, digits: int, compression: str | None) -> str:
        return f"part-{index:0{digits}d}{self.extension}" + {"gzip": ".gz", "zlib": ".zz"}.get(compression or "", "")


class RowCodec(Codec):
    """A format whose files are just their rows end to end, so that batches can be encoded apart and joined."""

    @abstractmethod
    def encode(self, batch: pa.RecordBatch) -> Bytes:
        """Serialise a batch's rows."""

    def write(self, sink: Writable, schema: pa.Schema, batches: Batches, compression: str | None, threads: int) -> None:
        write_blocks(sink, ordered_map(self.encode, batches, threads), compression, threads)
