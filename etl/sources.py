"""Spark data sources that read and write TFRecord and OFRecord, in Python, on Arrow batches."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark.sql.datasource import (
    DataSource,
    DataSourceArrowWriter,
    DataSourceReader,
    InputPartition,
    WriterCommitMessage,
)
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.records.output import Output

_HADOOP_CODECS = {"GzipCodec": "gzip", "DefaultCodec": "zlib", "DeflateCodec": "zlib"}


def _paths(options: Mapping[str, str]) -> list[str]:
    paths = [*json.loads(options.get("paths", "[]")), *([options["path"]] if "path" in options else [])]
    if not paths:
        raise UsageError("No path was given. Pass one to load() or save().")
    return [files.absolute(path) for path in paths]


def _compression(options: Mapping[str, str]) -> str | None:
    """Read the option `compression`, or else `codec`, which the TFRecord jars set to a Hadoop class."""
    codec = options.get("codec")
    return options.get("compression", codec and _HADOOP_CODECS.get(codec.rpartition(".")[2], codec))


def _check_options(options: Mapping[str, str], known: Sequence[str]) -> None:
    for name in options:
        if name.lower() not in ("path", "paths", *map(str.lower, known)):
            raise UsageError(f"'{name}' is not an option here. The options are: {', '.join(known)}.")


def _check_record_type(asked: str | None, schema: pa.Schema) -> None:
    """Refuse an option `recordType` that disagrees with the columns, which alone decide the records' type."""
    if asked not in (None, "SequenceExample" if any(map(arrays.is_sequence, schema.types)) else "Example"):
        rule = "a SequenceExample's feature lists are the columns that are arrays of arrays"
        raise UsageError(f"The option recordType cannot be '{asked}' for these columns: {rule}. Drop it, or cast them.")


def _to_arrow(schema: StructType) -> pa.Schema:
    """Convert a schema, with timestamps in UTC. Spark 4.0 assumes that zone, and later ones must be told it."""
    zoned = "timezone" in inspect.signature(to_arrow_schema).parameters
    return to_arrow_schema(schema, timezone="UTC") if zoned else to_arrow_schema(schema)


def _lossy(options: Mapping[str, str]) -> bool:
    if (lossy := options.get("lossy", "false").lower()) not in ("true", "false"):
        raise UsageError(f"The option lossy must be true or false, not '{lossy}'.")
    return lossy == "true"


@dataclass
class _Reader(DataSourceReader):
    found: list[datafiles.DataFile]
    schema: pa.Schema
    lossy: bool

    def partitions(self) -> Sequence[InputPartition]:
        return [InputPartition(file) for file in self.found]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        file: datafiles.DataFile = partition.value
        return file.read(self.schema, self.lossy, select=True)  # in Spark, a given schema picks columns


@dataclass
class _Staged(WriterCommitMessage):
    path: str | None  # None where the partition had no rows


@dataclass
class _Writer(DataSourceArrowWriter):
    """Stages a file for each attempt of a task, and publishes those that Spark reports as done."""

    output: Output
    overwrite: bool

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Staged:
        first = next(filter(len, iterator), None)
        return _Staged(None if first is None else self.output.write(chain([first], iterator)))

    def commit(self, messages: list[WriterCommitMessage | None]) -> None:
        try:
            staged = [message.path for message in messages if isinstance(message, _Staged) and message.path]
            if not staged and (self.overwrite or not files.children(self.output.path)):
                staged = [self.output.write([])]  # so that the folder reads as no rows, not as a wrong path
            self.output.publish(staged, self.overwrite, append=not self.overwrite)
        finally:
            self.output.end()

    def abort(self, messages: list[WriterCommitMessage | None]) -> None:
        self.output.end()


class _Ignorer(DataSourceArrowWriter):
    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Staged:
        return _Staged(None)


class _RecordSource(DataSource):
    @classmethod
    def name(cls) -> str:
        return cls.__name__.removesuffix("Source").lower()

    def _files(self) -> list[datafiles.DataFile]:
        return datafiles.open_files(_paths(self.options), format=self.name(), repeats=True)  # as Spark's own do

    def schema(self) -> StructType:
        return from_arrow_schema(datafiles.survey(self._files())[0])

    def reader(self, schema: StructType) -> _Reader:
        _check_options(self.options, ("lossy", "recordType", "compression", "codec"))  # the files show the last three
        return _Reader(self._files(), _to_arrow(schema), _lossy(self.options))

    def writer(self, schema: StructType, overwrite: bool) -> DataSourceArrowWriter:
        options, columns = self.options, _to_arrow(schema)
        _check_options(options, ("compression", "codec", "lossy", "ifExists", "recordType"))
        _check_record_type(options.get("recordType"), columns)
        output = Output(_paths(options)[0], columns, self.name(), _compression(options), _lossy(options))
        # Spark refuses its modes "error" and "ignore" for every Python source, so an option stands in for them.
        existing = options.get("ifExists")
        if existing not in (None, "error", "ignore"):
            raise UsageError(f"The option ifExists must be 'error' or 'ignore', not '{existing}'.")
        if existing and files.children(output.path):
            if existing == "ignore":
                return _Ignorer()
            raise UsageError(f"{output.path} is not empty. Choose another path, or drop the option ifExists.")
        output.check(overwrite, append=not overwrite)
        output.begin()
        return _Writer(output, overwrite)


class TFRecordSource(_RecordSource):
    """The format "tfrecord"."""


class OFRecordSource(_RecordSource):
    """The format "ofrecord"."""
