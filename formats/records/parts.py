"""Writes `Batch`es to a version's parts, in any format, and reads them back with their digests checked."""

import hashlib
import io
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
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
_RESTORE = "Restore it from a copy, or build the version again."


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

    def fault(self, folder: str) -> str | None:
        """Read the file, and say how it differs from this entry. Returns None if it is intact."""
        size = files.info(files.join(folder, self.path)).size
        if size != self.bytes:
            return "is missing" if size is None else f"has {size:,} bytes, not {self.bytes:,}"
        return None if Part.of(folder, self.path, self.rows) == self else "has changed: its SHA-256 digest differs"

    @staticmethod
    def of(folder: str, path: str, rows: int) -> "Part":
        """Read a file, and return its entry with the size and digest that it has now."""
        digest = hashlib.sha256()
        with files.open_input(files.join(folder, path), whole=True) as file:
            while chunk := file.read_buffer(8 << 20):
                digest.update(chunk)
            return Part(path, rows, file.size(), digest.hexdigest())

    def check(self, folder: str) -> str:
        """Return the file's full path. Raises `StoredError` if the file is missing or damaged."""
        path = files.join(folder, self.path)
        if fault := self.fault(folder):
            raise StoredError(f"{path} is missing or damaged: it {fault}. {_RESTORE}", path)
        return path


def part_name(split: str, index: int, schema: Schema, format: Format, compression: str | None = None) -> str:
    """Return a part's path within its version's folder, such as train/part-00000.tfrecord."""
    return f"{split}/{CODECS[format].file_name(index, schema.features.part_digits, compression)}"


class _Digested(io.RawIOBase):
    """Wraps a file, to take the digest of all that is read or written, and to count the bytes written."""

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

    def readable(self) -> bool:
        return True

    def check(self, digest: str, path: str) -> None:
        """Read the rest of the file, and raise `StoredError` unless its digest is `digest`."""
        while self.read(CHUNK_BYTES):
            pass
        if self.digest.hexdigest() != digest:
            raise StoredError(f"{path} is damaged: its digest is not the one in the manifest. {_RESTORE}", path)

    def writable(self) -> bool:
        return True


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
    """Yield a part's rows after the first `skip`. If it is damaged, `StoredError` comes before the last batch."""
    path, layout = files.join(folder, part.path), Layout(schema, format)

    def damaged(cause: str) -> DataError:
        return StoredError(f"{path} {cause}. {_RESTORE}", path)

    size = files.info(path).size
    if size != part.bytes:
        raise damaged("is missing" if size is None else f"ends at offset {size}, and should have {part.bytes} bytes")
    with blaming_stored(path), files.open_input(path, whole=True) as file, ExitStack() as stack:
        digested = _Digested(file)
        stream: Any = digested
        if format == "parquet":  # it is not read from start to end, so its digest takes a pass of its own
            stream = stack.enter_context(tempfile.TemporaryFile()) if files.is_uri(path) else file
            if stream is not file:  # a local copy saves a second download
                with files.writing(tempfile.gettempdir()):
                    shutil.copyfileobj(digested, stream, CHUNK_BYTES)
            digested.check(part.digest, path)
        elif compression:
            stack.enter_context(streams.explaining_damage(path))
            stream = streams.inflating(pa.PythonFile(digested, "r"), compression)
        rows, chunks = min(skip, part.rows), CODECS[format].read_from(stream, path, layout.columns, skip, threads)
        for columns in ordered_map(lambda chunk: chunk.decode(), chunks, threads):
            try:
                batch = layout.from_arrow(columns)
            except (KeyError, ValueError, TypeError) as error:
                raise damaged(f"does not fit the manifest's schema after row {rows}: {error}") from None
            rows += len(batch)
            if rows >= part.rows and format != "parquet":
                digested.check(part.digest, path)
            yield batch
        if format != "parquet":
            digested.check(part.digest, path)
    if rows != part.rows:
        raise damaged(f"has {rows} rows, but the manifest says {part.rows}")
