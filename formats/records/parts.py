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

import google_crc32c
import numpy as np
import pyarrow as pa

from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, StoredError, blaming_stored
from ctrmill.formats.core.metadata.documents import Document, omit_default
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
    crc32c: int | None = omit_default(None)  # of a part of rows. Reading checks this, as it takes a tenth of the time

    def __post_init__(self) -> None:
        if self.path != posixpath.normpath(self.path) or self.path.startswith(("/", "..")) or ":" in self.path:
            raise ValueError(f"the path {self.path!r} must stay inside the version's folder")

    def fault(self, folder: str) -> str | None:
        """Read the file, and say how it differs from this entry. Returns None if it is intact."""
        size = files.info(files.join(folder, self.path)).size
        if size != self.bytes:
            return "is missing" if size is None else f"has {size:,} bytes, not {self.bytes:,}"
        return (
            None if Part.of(folder, self.path, 0).digest == self.digest else "has changed: its SHA-256 digest differs"
        )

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


class _Checked(io.RawIOBase):
    """Wraps a file, to take the CRC32C of all that is read or written, and with `sha256`, that digest too."""

    def __init__(self, file: pa.NativeFile, sha256: bool) -> None:
        self._file, self.digest, self.crc32c, self.size = file, hashlib.sha256() if sha256 else None, 0, 0

    def _add(self, content: Any) -> int:
        if self.digest:
            self.digest.update(content)
        self.crc32c = google_crc32c.extend(self.crc32c, np.frombuffer(content, np.uint8))
        self.size += len(content)
        return len(content)

    def readinto(self, buffer: Any, /) -> int:
        return self._add(buffer[: self._file.readinto(buffer)])

    def write(self, content: Any, /) -> int:
        self._file.write(content)
        return self._add(content)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def check(self, part: Part, path: str) -> None:
        """Read the rest of the file, and raise `StoredError` unless it is the one that `part` describes."""
        while self._add(self._file.read_buffer(CHUNK_BYTES)):
            pass
        if self.digest.hexdigest() != part.digest if self.digest else self.crc32c != part.crc32c:
            raise StoredError(f"{path} is damaged: its checksum is not the one in the manifest. {_RESTORE}", path)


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
        sink = _Checked(file, sha256=True)
        CODECS[format].write(sink, layout.columns, blocks(), compression, threads)
    assert sink.digest
    return Part(name, rows, sink.size, sink.digest.hexdigest(), sink.crc32c)


def read_part(
    folder: str,
    part: Part,
    schema: Schema,
    format: Format,
    compression: str | None = None,
    threads: int = 1,
    skip: int = 0,
) -> Iterator[Batch]:
    """Yield a part's rows after the first `skip`. If it is damaged, `StoredError` comes before any damaged row.

    TFRecord has a checksum for each record, so it is read only once, and the whole file is checked before the last
    batch. Any other part is checked first, in a pass of its own.
    """
    path, layout = files.join(folder, part.path), Layout(schema, format)

    def damaged(cause: str) -> DataError:
        return StoredError(f"{path} {cause}. {_RESTORE}", path)

    size = files.info(path).size
    if size != part.bytes:
        raise damaged("is missing" if size is None else f"ends at offset {size}, and should have {part.bytes} bytes")
    with blaming_stored(path), files.open_input(path, whole=True) as file, ExitStack() as stack:
        checked, streamed = _Checked(file, sha256=part.crc32c is None), format == "tfrecord"
        stream: Any = checked if streamed else file
        if not streamed:
            if files.is_uri(path):  # a local copy saves a second download
                with files.writing(tempfile.gettempdir()):
                    shutil.copyfileobj(checked, stream := stack.enter_context(tempfile.TemporaryFile()), CHUNK_BYTES)
            checked.check(part, path)
            stream.seek(0)
        if compression and format != "parquet":
            stack.enter_context(streams.explaining_damage(path))
            stream = streams.inflating(pa.PythonFile(stream, "r"), compression)
        rows, chunks = min(skip, part.rows), CODECS[format].read_from(stream, path, layout.columns, skip, threads)
        for columns in ordered_map(lambda chunk: chunk.decode(), chunks, threads):
            try:
                batch = layout.from_arrow(columns)
            except (KeyError, ValueError, TypeError) as error:
                raise damaged(f"does not fit the manifest's schema after row {rows}: {error}") from None
            rows += len(batch)
            if streamed and rows >= part.rows:
                checked.check(part, path)
            yield batch
        if streamed:
            checked.check(part, path)
    if rows != part.rows:
        raise damaged(f"has {rows} rows, but the manifest says {part.rows}")
