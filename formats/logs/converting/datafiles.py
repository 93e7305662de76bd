"""Reads files that have no manifest, with all their columns: parts from any writer, and any log that `source` opens."""

import math
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from threading import Event

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.decoding import common_types, typed_files
from ctrmill.formats.logs.detecting import layout
from ctrmill.formats.logs.finding import partitions, search
from ctrmill.formats.logs.finding.listing import top_folder
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import containers, twins
from ctrmill.formats.logs.opening.log import Log, LogFile, Reading
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import read_raw
from ctrmill.formats.logs.source import open_whole
from ctrmill.formats.records.codecs import CODECS, columns, inference
from ctrmill.formats.records.codecs.base import CHUNK_ROWS, Chunk, Codec, skip_rows
from ctrmill.formats.records.codecs.text import TEXT_SCHEMA, Text, TextSchema

_OTHERS_TEXT = Text(exact=True)
_NO_FLAGS = Reading()
_LEAVE_OUT = "To leave it out, give a pattern such as part-*."


@dataclass(frozen=True)
class DataFile:
    """One file of rows. A `codec` reads the formats that ctrmill also writes, and the source reads the others."""

    source: LogFile
    format: str | None  # None if the file is empty
    codec: Codec | None = None
    schema: pa.Schema | None = None  # of text, if it is known
    log: Log | None = None  # of delimited text or JSON Lines
    folders: Mapping[str, pa.Scalar] = field(default_factory=dict)  # the columns that its partition folders give

    @property
    def path(self) -> str:
        return self.source.path

    @staticmethod
    def at(
        found: Found, schema: pa.Schema | None = None, reading: Reading = _NO_FLAGS, most_bytes: int | None = None
    ) -> "DataFile":
        """Identify a file. Text parts take their types from _schema.json, or else from `schema`."""
        source = LogFile.of(found, reading)
        if source.format != "text":
            whole = source.format == "parquet" and (source.packing or source.table_file)
            return DataFile(source, source.format, None if whole else CODECS.get(source.format))
        if files.exists(beside := files.join(posixpath.dirname(source.path), TEXT_SCHEMA)):
            spelled = documents.read_json(TextSchema, beside, TextSchema.layout).columns
            own = pa.schema({name: columns.parse_type(each) for name, each in spelled.items()})
            return DataFile(source, "text", CODECS["text"], own)
        with containers.unpacked(source.path, source.packing) as stream:
            head = stream.read(containers.HEAD_BYTES)
        if not head:
            return DataFile(source, None)
        if not (reading.encoding or CODECS["text"].recognises(head)):
            raise DataError(
                f"{source.path}, offset 0: this is not how TFRecord, OFRecord, Parquet or UTF-8 text starts. If it is "
                f"other text, pass --encoding. {_LEAVE_OUT}"
            )
        if replace(reading, where=None) == _NO_FLAGS and _is_text_part(head, schema):
            return DataFile(source, "text", _OTHERS_TEXT, schema)
        try:
            log = open_whole(found, reading, most_bytes=most_bytes)
        except DataError as error:
            raise DataError(f"{error} {_LEAVE_OUT}") from None
        return DataFile(
            log.source, "delimited text" if log.source.is_delimited else "JSON Lines", None, log.schema, log
        )

    def _chunks(self, skip: int = 0, threads: int = 1) -> Iterator[Chunk]:
        """Its rows after the first `skip`, in the file's own columns and types."""
        if self.codec:
            with containers.unpacked(self.path, self.source.packing) as stream:
                yield from self.codec.read_from(stream, self.path, self.schema, skip, threads)
        elif self.format:
            batches = _rows(self.log) if self.log else typed_files.batches(self.source, slice(None), None, CHUNK_ROWS)
            yield from skip_rows((Chunk(len(batch), batch.slice) for batch in batches), skip)

    def _with_folders(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Add the partition columns that the file has no column of its own for."""
        for name, value in self.folders.items():
            batch = batch if name in batch.schema.names else batch.append_column(name, pa.repeat(value, len(batch)))
        return batch

    def survey(self, infer: bool, threads: int, stop: Event, most: float = math.inf) -> tuple[pa.Schema, int]:
        """Count its rows, until there are `most`, and `infer` its schema if it states none. Setting `stop` ends it."""
        schema, rows = self.schema or pa.schema([]), 0

        def look(chunk: Chunk) -> tuple[pa.Schema, int]:
            return inference.observe(chunk.decode()) if infer and self.schema is None else pa.schema([]), chunk.rows

        if self.format in ("parquet", "orc"):
            with typed_files.opened(self.source) as file:
                schema, rows = columns.distinct(file.schema, self.path), file.count(range(len(file.sizes)))
        else:
            for seen, count in ordered_map(look, self._chunks(), threads):
                if stop.is_set():
                    raise CancelledError
                schema, rows = inference.merge(schema, seen, self.path), rows + count
                if rows >= most:
                    break
        added = [(name, value.type) for name, value in self.folders.items() if name not in schema.names]
        return pa.schema([*schema, *added]) if schema or rows else schema, rows

    def read(
        self, schema: pa.Schema, lossy: bool = False, threads: int = 1, skip: int = 0, select: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Its rows after the first `skip`, cast to `schema`. Other columns are an error, unless `select` or `lossy`."""

        def decode(chunk: Chunk) -> pa.RecordBatch:
            batch = self._with_folders(chunk.decode())
            if not (lossy or select):
                columns.refuse_others(batch, schema, self.path)
            return columns.conform(batch, schema, self.path, lossy)

        file = replace(self, codec=CODECS["text"]) if lossy and self.codec is _OTHERS_TEXT else self
        return ordered_map(decode, file._chunks(skip, threads), threads)


def _is_text_part(head: bytes, schema: pa.Schema | None) -> bool:
    """Whether text that starts so is in the format `text`, which has tabs and no header, and is not a log."""
    line = head.decode("utf-8-sig", "replace").lstrip("\r\n").partition("\n")[0]
    if re.match(r'\s*\[?\s*\{\s*["}]', line):
        return False
    if schema is not None:
        return not set(re.split(r'["\s,;|\x01]+', line)) & set(schema.names)
    blocks = line.split("\t")
    return not re.search(r"[^\d\s.,eE+%N-]", line) or (len(blocks) == 3 and not layout.looks_like_names(blocks))


def _rows(log: Log) -> Iterator[pa.RecordBatch]:
    """The rows of delimited text or JSON Lines. A conversion loses none, so a bad one raises a `DataError`."""
    for rows in read_raw(Piece(log)):
        for bad in rows.rejected()[:1].to_pylist():
            raise DataError("{file}, line {line}: {reason}. Mend the line.".format_map(bad))
        found = rows.columns
        if log.source.is_delimited:
            found = {name: common_types.conformed(column, pa.string()) for name, column in found.items()}
        yield arrays.batch_of(list(found.values()), list(found), len(rows.rows))


def _find(path: str, where: str | None) -> list[Found]:
    """The files that `path` stands for. Folders in it must be partitions, as others may be splits of a dataset."""
    found = search.find([path], where)
    for name in (each for each in found if isinstance(each, str)):
        if name.startswith(f"{path}/") and not all("=" in folder for folder in name[len(path) + 1 :].split("/")[:-1]):
            raise UsageError(f"{path} has folders in it, with files such as {name}. Name one, or give a pattern.")
    return found


def _partition_columns(found: Sequence[str], top: str) -> dict[str, pa.Array]:
    """Each partition column, with a value for each file. It is int64 if that loses nothing, or else text."""
    rows, table = [partitions.values(path, top) for path in found], {}
    for name in partitions.names(found, top):
        texts = pa.array([row.get(name) for row in rows], pa.string())
        whole = pc.all(pc.match_substring_regex(texts, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        table[name] = texts.cast(pa.int64()) if whole else texts
    return table


def open_files(
    paths: Iterable[str],
    schema: pa.Schema | None = None,
    format: str | None = None,
    reading: Reading = _NO_FLAGS,
    most_bytes: int | None = None,
    repeats: bool = False,
) -> list[DataFile]:
    """Find and identify the files of `paths`, which must all have one format: `format`, if that is given.

    The keys of JSON Lines are gathered from all rows, or from the first `most_bytes` of each file. A file whose
    content repeats another's is left out, unless `repeats` are wanted.
    """
    paths = list(paths)
    found, top = [each for path in paths for each in _find(path, reading.where)], top_folder(paths)
    found = found if repeats else twins.distinct(found)
    folders = _partition_columns([each if isinstance(each, str) else "" for each in found], top)
    own = schema and pa.schema([each for each in schema if each.name not in folders])

    def at(index: int) -> DataFile:
        values = {name: column[index] for name, column in folders.items()}
        return replace(DataFile.at(found[index], own, reading, most_bytes), folders=values)

    opened = list(ordered_map(at, range(len(found)), pa.io_thread_count()))
    format = format or format_of(opened)
    for file in opened:
        if file.format not in (None, format):
            raise DataError(f"{file.path} is {file.format}, where {format} parts are being read. {_LEAVE_OUT}")
    return opened


def format_of(parts: list[DataFile]) -> str | None:
    """The format of the first file that is not empty."""
    return next((file.format for file in parts if file.format), None)


def survey(
    parts: list[DataFile], schema: pa.Schema | None = None, most: float = math.inf
) -> tuple[pa.Schema, list[int]]:
    """Infer the schema that holds all `parts`, unless it is given, and count each one's rows, up to `most` in all."""
    cores = pa.cpu_count() if most == math.inf else 1  # so that nothing is read ahead
    workers, stop = min(cores, len(parts)), Event()
    surveys = ordered_map(lambda file: file.survey(schema is None, cores // workers, stop, most), parts, workers, stop)
    merged, rows = pa.schema([]), []
    for file, (seen, count) in zip(parts, surveys, strict=True):
        merged = inference.merge(merged, seen, file.path) if schema is None else schema
        rows.append(count)
        if (most := most - count) <= 0:
            break
    return merged, rows
