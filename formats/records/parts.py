"""A version's parts: `Batch`es to files and back, in every format."""

import hashlib
import io
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, StoredError, blaming_stored
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs import CODECS, Format, streams
from ctrmill.formats.records.codecs.base import CHUNK_BYTES
from ctrmill.formats.records.part_layout import Layout

# Rows are encoded in blocks of this many, however they arrive. A block's widest id sets the width of all its ids.
_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Part(Document):
    """A manifest's entry for one file of a version."""

    path: str  # from the version's folder
    rows: int
    bytes: int
    digest: str  # SHA-256 of the file, in hex

    def __post_init__(self) -> None:
        if self.path != posixpath.normpath(self.path) or self.path.startswith(("/", "..")) or ":" in self.path:
            raise ValueError(f"the path {self.path!r} must stay inside the version's folder")

    def is_intact(self, folder: str) -> bool:
        """Whether the file is there, and holds what was written."""
        return files.exists(files.join(folder, self.path)) and Part.of(folder, self.path, self.rows) == self

    @staticmethod
    def of(folder: str, path: str, rows: int) -> "Part":
        """Read a file, and return its entry with the size and digest that it has now."""
        digest = hashlib.sha256()
        with files.open_input(files.join(folder, path), whole=True) as file:
            while chunk := file.read_buffer(8 << 20):
                digest.update(chunk)
            return Part(path, rows, file.size(), digest.hexdigest())

    def check(self, folder: str) -> str:
        """The file's full path. Raises a `DataError` if the file is missing or damaged."""
        path = files.join(folder, self.path)
        if not self.is_intact(folder):
            raise StoredError(
                f"{path} is missing or damaged. Restore it from a copy, or build the version again.", path
            )
        return path


def part_name(split: str, index: int, schema: Schema, format: Format, compression: str | None = None) -> str:
    """A part's path from its version's folder."""
    return f"{split}/{CODECS[format].file_name(index, schema.features.part_digits, compression)}"


class _Digested(io.RawIOBase):
    """A file that keeps the size and the digest of all that is read from it or written to it."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file, self.digest, self.size = file, hashlib.sha256(), 0

    def read(self, size: int = -1, /) -> bytes:
        content: bytes = self._file.read(size)
        self.digest.update(content)
        return content

    def readinto(self, buffer: Any, /) -> int:
        count = int(self._file.readinto(buffer))
        self.digest.update(buffer[:count])
        return count

    def write(self, content: Any, /) -> int:
        self.digest.update(content)
        self.size += len(content)
        return int(self._file.write(content))

    def writable(self) -> bool:
        return True

    def drain(self) -> str:
        while self.read(CHUNK_BYTES):
            pass
        return self.digest.hexdigest()


@contextmanager
def _local_copy(source: _Digested) -> Iterator[streams.Readable]:
    """So that a remote file which is read twice is downloaded once."""
    with tempfile.TemporaryFile() as copy:
        with files.writing(tempfile.gettempdir()):
            shutil.copyfileobj(source, copy, CHUNK_BYTES)
        yield copy


def write_part(
    folder: str,
    name: str,
    batches: Iterable[Batch],
    schema: Schema,
    format: Format,
    compression: str | None = None,
    threads: int = 1,
) -> Part:
    """Write `folder`/`name`, whole or not at all. The bytes depend on the rows, not on how they came in batches."""
    layout, rows = Layout(schema, format), 0
    if compression and format != "parquet":
        threads = 1  # several would deflate it to other bytes

    def blocks() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for block in rebatch(batches, _BLOCK_ROWS):
            rows += len(block)
            yield layout.to_arrow(block)

    with files.atomic_output(files.join(folder, name)) as file:
        sink = _Digested(file)
        CODECS[format].write(sink, layout.columns, blocks(), compression, threads)
    return Part(name, rows, sink.size, sink.digest.hexdigest())


def read_part(
    folder: str,
    part: Part,
    schema: Schema,
    format: Format,
    compression: str | None = None,
    threads: int = 1,
    skip: int = 0,
) -> Iterator[Batch]:
    """A part's rows from row `skip` on, in batches of bounded size. Its digest is checked before the last batch."""
    path, layout = files.join(folder, part.path), Layout(schema, format)

    def damaged(cause: str) -> DataError:
        return StoredError(f"{path} {cause}. Restore it from a copy, or build the version again.", path)

    def check(digest: str) -> None:
        if digest != part.digest:
            raise damaged("is damaged: its digest is not the one in the manifest")

    size = files.info(path).size
    if size != part.bytes:
        raise damaged(
            "is missing" if size is None else f"ends at offset {size}, but was written with {part.bytes} bytes"
        )
    with blaming_stored(path), files.open_input(path, whole=True) as file, ExitStack() as stack:
        digested = _Digested(file)
        stream: streams.Readable = digested
        if format == "parquet":  # it is not read from start to end, so its digest takes a pass of its own
            stream = stack.enter_context(_local_copy(digested)) if files.is_uri(path) else file
            check(digested.drain())
        elif compression:
            stream = streams.Inflated(digested, path, compression)
        rows, chunks = min(skip, part.rows), CODECS[format].read_from(stream, path, layout.columns, skip, threads)
        for columns in ordered_map(lambda chunk: chunk.decode(), chunks, threads):
            try:
                batch = layout.from_arrow(columns)
            except (KeyError, ValueError, TypeError) as error:
                raise damaged(
                    f"is damaged: after row {rows}, it does not fit the manifest's schema ({error})"
                ) from None
            rows += len(batch)
            if rows >= part.rows and format != "parquet":
                check(digested.drain())
            yield batch
        if format != "parquet":
            check(digested.drain())
    if rows != part.rows:
        raise damaged(f"has {rows} rows, but the manifest says {part.rows}")
