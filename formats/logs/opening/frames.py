"""Reads data frames as logs, through Arrow. It imports neither pandas, Polars nor Spark."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.logs.finding.table_file import Found, TableFile

NAME = "DataFrame"  # stands for a log's path
PIECE_ROWS = 1 << 18


def is_from(value: object, library: str, name: str = "DataFrame") -> bool:
    """Whether `value` is of a library's class `name`, without importing the library."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


def is_spark(value: object) -> bool:
    """Whether this is a Spark DataFrame, of a classic session or of Spark Connect."""
    return is_from(value, "pyspark")


def _from_pandas(frame: Any) -> pa.Table:
    """Convert a pandas frame. A named index gives columns, and a column of mixed Python objects becomes text."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame, columns = frame.reset_index(named) if named else frame, []
    for _, series in frame.items():
        try:
            columns.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError, TypeError):
            columns.append(pa.array(series.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True))
    return pa.table(columns, list(map(str, frame.columns)))


def _from_spark(frame: Any) -> pa.Table:
    """Collect a Spark frame. Batches travel as bytes, as Spark 3.5 has no `toArrow`. Executors need no ctrmill."""

    def pack(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"content": [sink.getvalue().to_pybytes()]})

    packed = numbered_columns(frame).mapInArrow(pack, "content binary").toLocalIterator()
    tables = [pa.ipc.open_stream(bytes(content)).read_all() for (content,) in packed]
    if not tables:
        return pa.table([pa.nulls(0)] * len(frame.columns), frame.columns)
    return pa.concat_tables(tables).rename_columns(frame.columns)


def numbered_columns(frame: Any) -> Any:
    """A Spark frame with its columns named c0, c1 and so on, as a user's names may hold dots and backticks."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def _normalized(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast away a library's own types, such as Polars's string views and categoricals."""
    if pa.types.is_primitive(column.type) or column.type == pa.large_string():
        return column
    chunks = [arrays.decoded(chunk) for chunk in column.chunks or [column.combine_chunks()]]
    return pa.chunked_array([chunk.cast(_normalized_type(chunk.type)) for chunk in chunks])


def _normalized_type(kind: pa.DataType) -> pa.DataType:
    if arrays.is_list(kind):
        return pa.large_list(_normalized_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_normalized_type(member.type)) for member in kind])
    if kind in (pa.string(), pa.string_view()):
        return pa.large_string()
    return pa.large_binary() if kind in (pa.binary(), pa.binary_view()) else kind


@dataclass(frozen=True)
class Frame:
    """A pandas, Polars, Arrow or Spark frame, or anything else that gives a stream of Arrow batches."""

    value: Any
    is_head: bool = False

    @property
    def sparkSession(self) -> Any:
        """A Spark frame's session, and None for any other frame."""
        return self.value.sparkSession if is_spark(self.value) else None

    def head(self, rows: int) -> "Frame":
        """A Spark frame cut to its first `rows`, so that inspecting it collects no more. Any other stays whole."""
        return Frame(self.value.limit(rows), True) if is_spark(self.value) and not self.is_head else self

    @cached_property
    def arrow(self) -> pa.Table:
        """All its rows, in this process's memory."""
        value = self.value.collect() if is_from(self.value, "polars", "LazyFrame") else self.value
        try:
            if is_spark(value):
                return _from_spark(value)
            return _from_pandas(value) if is_from(value, "pandas") else pa.table(value)
        except (pa.ArrowException, TypeError) as error:
            raise DataError(f"The {type(value).__name__} cannot be read as a table: {error}.") from None

    @cached_property
    def table(self) -> pa.Table:
        """`arrow`, in types that do not depend on the frame's library."""
        return pa.table(list(map(_normalized, self.arrow.columns)), self.arrow.column_names)

    def parquet_files(self) -> Iterator[tuple[int, pa.Buffer]]:
        """Its rows as Parquet files, each with its number of rows. Their digests identify the frame's content."""
        for start in range(0, len(self.table), PIECE_ROWS):
            rows, sink = self.table.slice(start, PIECE_ROWS).combine_chunks(), pa.BufferOutputStream()
            try:
                pq.write_table(rows, sink, PIECE_ROWS, store_schema=False)
            except pa.ArrowException as error:
                raise DataError(f"A column of the {NAME} cannot be saved: {error}. Drop it, or cast it.") from None
            yield len(rows), sink.getvalue()

    def digest(self) -> str:
        return joint_digest(hashlib.sha256(content).hexdigest() for _, content in self.parquet_files())


def joint_digest(digests: Iterable[str]) -> str:
    """A frame's digest, from those of its Parquet files."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()


PathsOrFrame: TypeAlias = Sequence[Found] | Frame  # logs: patterns, files that were found already, or a frame


def collected(logs: PathsOrFrame) -> PathsOrFrame:
    """A Spark frame's rows, brought to the driver; and paths, or any other frame, as they are."""
    return Frame(logs.arrow) if isinstance(logs, Frame) and is_spark(logs.value) else logs


def paths_or_frame(logs: Any) -> list[Found] | Frame:
    """Turn a caller's `logs` into a list of paths, or a `Frame`. Anything else raises a `UsageError`."""
    if isinstance(logs, Frame):
        return logs
    known = is_spark(logs) or is_from(logs, "pandas") or is_from(logs, "polars", "LazyFrame")
    if known or isinstance(logs, pa.RecordBatch) or hasattr(logs, "__arrow_c_stream__"):
        return Frame(logs)
    several = isinstance(logs, Iterable) and not isinstance(logs, str | bytes | dict)
    locations = list(logs) if several else [] if logs is None else [logs]
    for each in locations:
        if not isinstance(each, str | os.PathLike | TableFile):
            raise UsageError(
                f"Logs are paths, or one pandas, Polars, Arrow or Spark frame; not {'a list of ' * several}"
                f"{type(each).__name__}."
            )
    return [each if isinstance(each, TableFile) else os.fspath(each) for each in locations]
