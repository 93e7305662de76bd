"""Writes a folder of parts with no manifest, which appears at its destination only when whole."""

import logging
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.publisher import UNFINISHED, Existing, Publisher
from ctrmill.formats.records.codecs import CODECS, columns, text
from ctrmill.formats.records.codecs.base import CHUNK_BYTES, CHUNK_ROWS, Codec
from ctrmill.formats.records.codecs.records import RecordCodec
from ctrmill.formats.records.codecs.text import TextSchema

_DIGITS = 5
_PART = re.compile(r"part-(\d+)")
_REPLACEABLE = re.compile(rf"\.?(part-.*|_SUCCESS.*|{UNFINISHED}|_(schema|columns)\.json|\.DS_Store|\.lock\..*)")


class Output:
    """Writes a folder of parts: `begin`, `write` each part, `publish`, `end`.

    Parts wait in a hidden folder beside the destination, the stage. In Spark, `write` runs on executors, any number of
    times, and the rest on the driver.
    """

    def __init__(
        self,
        path: str,
        schema: pa.Schema,
        format: str,
        compression: str | None,
        lossy: bool,
        codec: Codec | None = None,
    ) -> None:
        if format not in CODECS:
            raise UsageError(f"'{format}' is not a format. Choose from: {', '.join(CODECS)}.")
        self._publisher = Publisher(path)
        self.path, self._stage = self._publisher.folder, self._publisher.stage
        self._codec, self._lossy = codec or CODECS[format], lossy
        self._compression = self._codec.compression(compression)
        fields = list(columns.distinct(schema, path))
        if format == "text" and set(schema.names) == set(text.THREE_BLOCKS.names):
            fields = [schema.field(name) for name in text.THREE_BLOCKS.names]
        if format != "parquet":
            fields = [
                each.with_type(pa.list_(pa.float64())) if arrays.is_ml_vector(each.type) else each for each in fields
            ]
        self._schema = pa.schema([(field.name, self._codec.stored(field)) for field in fields])
        self._has_values: dict[str, bool] = {}  # of the rows that this process wrote
        self._open_marker = files.join(self._stage, "open")  # it is there from `begin` to `end`

    def check(self, overwrite: bool, append: bool = False) -> None:
        """Refuse a destination that may not be written. Only a folder of nothing but parts is ever replaced."""
        if files.info(self.path).is_file:
            raise UsageError(f"{self.path} is a file, and the output is a folder of parts. Choose another path.")
        files.check_writable(posixpath.dirname(self.path))  # parts are staged beside the destination
        held = files.children(self.path)
        if held and not (overwrite or append):
            raise UsageError(f"{self.path} is not empty. Choose another path, or replace it with --overwrite.")
        if append and any(entry.base_name == UNFINISHED for entry in held):
            raise UsageError(f"{self.path} holds an unfinished job's parts. Replace them with the mode overwrite.")
        for entry in held if overwrite else ():
            if not (entry.is_file and _REPLACEABLE.fullmatch(entry.base_name)):
                raise UsageError(f"{self.path} holds '{entry.base_name}', which is not a part. Choose another path.")

    def begin(self) -> None:
        """Make the stage."""
        files.write_bytes(self._open_marker, b"")

    def end(self) -> None:
        """Remove all that was not published."""
        files.delete(self._open_marker)  # first, so that a task that is still writing knows to clear up after itself
        self._publisher.clear()

    @contextmanager
    def staged(self, overwrite: bool) -> Iterator[None]:
        """Call `check` and `begin` before a block, and `end` after it, for a job that runs in one process."""
        self.check(overwrite)
        try:
            self.begin()
            yield
        finally:
            self.end()
        for name, has_values in self._has_values.items():
            if not has_values and isinstance(self._codec, RecordCodec):
                warning = f"'{name}' is null in every row, so no record names it. Give a schema to read it back."
                logging.getLogger("ctrmill").warning(warning)

    def write(self, batches: Iterable[pa.RecordBatch], threads: int = 1) -> str:
        """Write a part to the stage, and return a path for `publish`. The order there sets its number."""
        path = files.join(self._stage, uuid.uuid4().hex)
        if not files.exists(self._open_marker):
            cause = "the job has ended, or this machine does not see the driver's files"
            raise UsageError(f"{self.path} cannot be written: {cause}. On a cluster, use a shared mount or a URI.")
        try:
            with files.atomic_output(path) as sink:
                self._codec.write(sink, self._schema, self._stored(batches), self._compression, threads)
        finally:
            if not files.exists(self._open_marker):  # a speculative task that outlives its job must leave no part
                self.end()
        return path

    def _stored(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Cut rows into batches of bounded size, and cast them to the types that the format stores."""
        for whole in batches:
            if len(whole) and not self._schema:
                raise DataError(f"{self.path}: the rows have no columns, so there is nothing to write.")
            if not self._lossy:
                columns.refuse_others(whole, self._schema, self.path)
            step = min(CHUNK_ROWS, 1 + 2 * CHUNK_BYTES * len(whole) // max(whole.nbytes, 1))
            for start in range(0, len(whole), step):
                batch = columns.conform(whole[start : start + step], self._schema, self.path, self._lossy)
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    self._has_values.setdefault(name, False)
                    if column.null_count < len(column):
                        self._has_values[name] = True
                if self._codec.name != "parquet":
                    filled = list(map(self._without_null_items, batch.schema.names, batch.columns))
                    batch = pa.record_batch(filled, batch.schema)
                yield batch

    def _without_null_items(self, name: str, column: pa.Array) -> pa.Array:
        """Refuse nulls inside lists, or drop them if lossy. A sequence's step may be null, but not a value in it."""
        if arrays.is_sequence(column.type):
            steps, offsets = arrays.split_lists(column)
            return arrays.join_lists(self._without_null_items(name, steps), offsets, arrays.absent_rows(column))
        if not (arrays.is_list(column.type) and column.flatten().null_count):
            return column
        if not self._lossy:
            cause = f"'{name}' has a null inside a list, which {self._codec.name} cannot hold"
            raise DataError(f"{self.path}: {cause}. Fill it, {columns.LOSSY}.")
        values, offsets = arrays.split_lists(column)
        kept = arrays.offsets_of(values.is_valid().to_numpy(zero_copy_only=False))
        return arrays.join_lists(values.drop_null(), kept[offsets], arrays.absent_rows(column))

    def publish(self, staged: list[str], overwrite: bool, append: bool = False, **beside: object) -> list[str]:
        """Give staged parts their names, in order, and return their paths. Each of `beside` is saved as _NAME.json."""
        self.check(overwrite, append)
        held = [entry.base_name for entry in files.children(self.path)]
        numbers = [match[1] for match in map(_PART.match, held) if match and append]
        first, digits = max(map(int, numbers), default=-1) + 1, min(map(len, numbers), default=_DIGITS)
        moves = {self._codec.file_name(at, digits, self._compression): path for at, path in enumerate(staged, first)}
        paths = [files.join(self.path, name) for name in moves]
        if self._codec.name == "text":
            beside["schema"] = TextSchema(columns={field.name: columns.type_name(field.type) for field in self._schema})
        for name, document in ((f"_{name}.json", document) for name, document in beside.items()):
            moves[name] = files.join(self._stage, name)
            documents.write_json(moves[name], document)
        if last := "_SUCCESS" if files.is_uri(self.path) else None:
            moves[last] = files.join(self._stage, last)
            files.write_bytes(moves[last], b"")
        existing: Existing = "keep" if append else "replace" if overwrite else "refuse"
        self._publisher.publish(moves, existing, last)
        return paths
