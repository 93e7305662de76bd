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

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core import files
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.schema import Schema
from ctrmill.formats.records.codecs import CODECS, Format, arrays, streams
from ctrmill.formats.records.codecs.base import CHUNK_BYTES

# Rows are encoded in blocks of this many, however they arrive. A block's widest id sets the width of all its ids.
_BLOCK_ROWS = 8192
_MATRICES = {"labels": np.int32, "dense": np.float32, "sparse": np.int64}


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
            raise DataError(f"{path} is missing or damaged. Restore it from a copy, or build the version again.")
        return path


def part_name(split: str, index: int, schema: Schema, format: Format, compression: str | None = None) -> str:
    """A part's path from its version's folder."""
    return f"{split}/{CODECS[format].file_name(index, schema.features.part_digits, compression)}"


class Layout:
    """Converts between a `Batch` and a format's columns: one for each field in Parquet, and lists in the others."""

    def __init__(self, schema: Schema, format: Format) -> None:
        self._schema = schema
        names, first_cross = schema.features, len(schema.sparse) - len(schema.crosses)
        # A column's name, its matrix, and the matrix's column or columns that it holds.
        self._groups: list[tuple[str, str, int | slice]]
        if format == "parquet":
            self._groups = [(name, role, at) for role in _MATRICES for at, name in enumerate(getattr(schema, role))]
        else:
            cut = first_cross if names.crosses and format != "text" else len(schema.sparse)
            label = (names.label, "labels", slice(0, len(schema.labels)))
            dense, sparse = (names.dense, "dense", slice(0, len(schema.dense))), (names.sparse, "sparse", slice(0, cut))
            crosses = (names.crosses or "", "sparse", slice(cut, len(schema.sparse)))
            filled = [group for group in (label, dense, sparse, crosses) if group[2].stop > group[2].start]
            self._groups = [dense, sparse, label] if format == "text" else [*filled]
        self.widths = {name: at.stop - at.start for name, _, at in self._groups if isinstance(at, slice)}
        narrow = format == "ofrecord" and names.int32
        ids = pa.int32() if narrow else pa.int64()
        kinds = {"labels": pa.int32() if format == "parquet" else ids, "dense": pa.float32(), "sparse": ids}
        columns = [
            (name, kinds[role] if format == "parquet" else pa.list_(kinds[role])) for name, role, _ in self._groups
        ]
        columns += [(name, pa.list_(ids)) for name in schema.lists]
        columns += [(name, pa.string()) for name in schema.key_columns]
        columns += [(schema.weight, pa.float32())] if schema.weight else []
        columns += [(name, pa.float32()) for name in schema.targets]
        columns += [(name, pa.list_(pa.float32())) for name in schema.vector_names]
        self.columns = pa.schema([pa.field(name, kind, nullable=False) for name, kind in columns])

    def to_arrow(self, batch: Batch) -> pa.RecordBatch:
        columns = []
        for _, role, where in self._groups:
            values = getattr(batch, role)[:, where]
            columns.append(arrays.matrix_lists(values) if values.ndim == 2 else pa.array(np.ascontiguousarray(values)))
        # A copy sheds unused null bitmaps, whose size would otherwise have a say in where Parquet's row groups end.
        columns += [pa.concat_arrays([column]) for column in (*batch.lists, *batch.keys)]
        columns += [] if batch.weight is None else [pa.array(batch.weight)]
        columns += [*map(pa.array, batch.targets.T), *map(arrays.matrix_lists, batch.vectors)]
        try:
            columns = [column.cast(kind) for column, kind in zip(columns, self.columns.types, strict=True)]
        except pa.ArrowInvalid as error:
            raise DataError(f"An id does not fit int32: {error}. Turn `int32` off in the recipe.") from None
        return pa.record_batch(columns, schema=self.columns)

    def from_arrow(self, rows: pa.RecordBatch) -> Batch:
        """Decoded columns as a `Batch`. Raises `KeyError` or `ValueError` if they do not fit the schema."""
        schema, count = self._schema, len(rows)
        if any(column.null_count for column in rows.columns):
            raise ValueError("a value is missing")
        matrices: list[NDArray[Any]] = []
        for role, dtype in _MATRICES.items():
            held = [_values(rows[name]).to_numpy() for name, owner, _ in self._groups if owner == role]
            shape = (count, len(getattr(schema, role)))
            if len(held) == shape[1]:
                matrix = np.array(held, dtype).reshape(shape[::-1]).T
            else:
                matrix = held[0] if len(held) == 1 else np.hstack([each.reshape(count, -1) for each in held])
            matrices.append(np.require(matrix.reshape(shape), dtype, "C"))
        return Batch(
            matrices[0],
            matrices[1],
            matrices[2],
            tuple(rows[name].cast(pa.list_(pa.int64())) for name in schema.lists),
            tuple(_values(rows[name]).cast(pa.string()) for name in schema.key_columns),
            _values(rows[schema.weight]).to_numpy() if schema.weight else None,
            np.array([_values(rows[name]) for name in schema.targets], np.float32)
            .reshape(len(schema.targets), count)
            .T,
            tuple(_values(rows[name]).to_numpy().reshape(count, length) for name, length in schema.vectors),
        )


def _values(column: pa.Array) -> pa.Array:
    """The values of a column with no nulls. Unlike `flatten`, it never has to wait to get the GIL back."""
    if not arrays.is_list(column.type):
        return column
    offsets = arrays.string_offsets(column)
    return column.values[offsets[0] : offsets[-1]]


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


def rebatch(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same rows in batches of `size`, but for the last."""
    held, rows = [], 0
    for batch in batches:
        start = 0
        while start < len(batch):
            held.append(batch.slice(start, start + size - rows))
            start, rows = start + len(held[-1]), rows + len(held[-1])
            if rows == size:
                yield Batch.concat(held)
                held, rows = [], 0
    if held:
        yield Batch.concat(held)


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
        return DataError(f"{path} {cause}. Restore it from a copy, or build the version again.")

    def check(digest: str) -> None:
        if digest != part.digest:
            raise damaged("is damaged: its digest is not the one in the manifest")

    size = files.info(path).size
    if size != part.bytes:
        raise damaged(
            "is missing" if size is None else f"ends at offset {size}, but was written with {part.bytes} bytes"
        )
    with files.open_input(path, whole=True) as file, ExitStack() as stack:
        digested = _Digested(file)
        stream: streams.Readable = digested
        if format == "parquet":  # it is not read from start to end, so its digest takes a pass of its own
            stream = stack.enter_context(_local_copy(digested)) if files.is_uri(path) else file
            check(digested.drain())
        elif compression:
            stream = streams.Inflated(digested, path, compression)
        rows, chunks = min(skip, part.rows), CODECS[format].read_from(stream, path, layout.columns, skip, threads)
        for columns in streams.in_order(lambda chunk: chunk.decode(), chunks, threads):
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
