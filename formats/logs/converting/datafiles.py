"""Data files with no manifest, from any writer. Their first bytes tell their format and compression."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import partitions, search
from ctrmill.formats.logs.finding.listing import top_folder
from ctrmill.formats.logs.finding.table_file import Found, TableFile
from ctrmill.formats.logs.opening import containers, twins
from ctrmill.formats.records.codecs import CODECS, columns, inference, parquet, streams
from ctrmill.formats.records.codecs.base import CHUNK_ROWS, Chunk, Codec, skip_rows
from ctrmill.formats.records.codecs.text import TEXT_SCHEMA, Text, TextSchema

_HEAD_BYTES = 64
_OTHERS_TEXT = Text(exact=True)


def find(path: str, where: str | None = None) -> list[Found]:
    """A file, the files of a folder or a table, or those that a pattern matches; but no markers, such as _SUCCESS."""
    found = search.find([path], where)
    plain = (each for each in found if isinstance(each, str))
    for name in plain:  # other folders than partitions may be splits, which must not be joined
        if name.startswith(f"{path}/") and not all("=" in folder for folder in name[len(path) + 1 :].split("/")[:-1]):
            raise UsageError(f"{path} has folders in it, with files such as {name}. Name one, or give a pattern.")
    return found


def _partition_rows(found: Sequence[str], top: str) -> list[pa.RecordBatch]:
    """For each file, a row of its partition columns. One is int64 if that loses nothing, and otherwise text."""
    rows, table = [partitions.values(path, top) for path in found], {}
    for name in partitions.names(found, top):
        texts = pa.array([row.get(name) for row in rows], pa.string())
        whole = pc.all(pc.match_substring_regex(texts, r"^(0|-?[1-9]\d{0,17})$")).as_py()
        table[name] = texts.cast(pa.int64()) if whole else texts
    batch = arrays.batch_of(list(table.values()), list(table), len(found))
    return [batch.take([index]) if table else batch[:1] for index in range(len(found))]


@dataclass(frozen=True)
class DataFile:
    """One file of rows, with the format and compression that it was found to have."""

    path: str
    codec: Codec | None  # None where it is empty
    compression: str | None
    blocks: pa.Schema | None = None  # of text
    folders: pa.RecordBatch | None = None  # one row, of the columns that its partition folders give
    table_file: TableFile | None = None  # where it is a file of a Delta or Iceberg table

    @staticmethod
    def at(path: str, schema: pa.Schema | None = None) -> "DataFile":
        """Detect the format of the file at `path`. Text takes its types from _schema.json, or else from `schema`."""
        with files.open_input(path) as file:
            head, compression = file.read(_HEAD_BYTES), None
            codec = _recognise(head)
            if not codec and (compression := streams.compression_of(head)):
                file.seek(0)
                head = streams.Inflated(file, path, compression).read(_HEAD_BYTES)
                codec = _recognise(head)
        if head and (not codec or (compression and codec.name == "parquet")):
            packing, format = containers.identify(path)  # which refuses by name all that nothing reads
            if format == "orc" or (packing and (packing[0] != compression or format == "parquet")):
                what = f"packed with {packing[0]}" if packing else "ORC"
                raise DataError(f"{path} is {what}, which is read only as a log, by `init`, `prepare` and `predict`.")
            raise DataError(
                f"{path}, offset 0: this is not how TFRecord, OFRecord, Parquet or text starts. The file is damaged, "
                "or is something else. To leave it out, give a pattern such as part-*."
            )
        beside = files.join(posixpath.dirname(path), TEXT_SCHEMA)
        if (not codec or codec.name == "text") and files.exists(beside):
            spelled = documents.read_json(TextSchema, beside, TextSchema.layout).columns
            codec = CODECS["text"]
            schema = pa.schema({name: columns.parse_type(each) for name, each in spelled.items()})
        elif codec and codec.name == "text":
            codec = _OTHERS_TEXT
        return DataFile(path, codec, compression, schema if codec and codec.name == "text" else None)

    @contextmanager
    def _opened(self) -> Iterator[streams.Readable]:
        with files.open_input(self.path) as file:
            yield streams.Inflated(file, self.path, self.compression) if self.compression else file

    def chunks(self, skip: int = 0, threads: int = 1) -> Iterator[Chunk]:
        """Its rows after the first `skip`, in the file's own types, with the partition columns added."""
        if self.table_file:
            with self._opened() as stream, parquet.opened(stream, self.path) as file:
                batches = self.table_file.batches(file, CHUNK_ROWS, range(file.num_row_groups))
                yield from skip_rows((Chunk(len(batch), batch.slice) for batch in batches), skip)
        elif self.codec:
            with self._opened() as stream:
                for chunk in self.codec.read_from(stream, self.path, self.blocks, skip, threads):
                    yield chunk if self.folders is None else Chunk(chunk.rows, partial(self._with_folders, chunk))

    def _from_folders(self, own: pa.Schema) -> list[pa.Field]:
        """The partition columns. A file's own column comes before a folder's of the same name."""
        return [] if self.folders is None else [each for each in self.folders.schema if each.name not in own.names]

    def _with_folders(self, chunk: Chunk) -> pa.RecordBatch:
        assert self.folders is not None
        batch = chunk.decode()
        for added in self._from_folders(batch.schema):
            batch = batch.append_column(added, pa.repeat(self.folders[added.name][0], len(batch)))
        return batch

    def declared(self) -> tuple[pa.Schema | None, int | None]:
        """Its schema and its number of rows, where they are known without reading the rows."""
        if self.codec and self.codec.name == "parquet":
            with self._opened() as stream, parquet.opened(stream, self.path) as file:
                if self.table_file:
                    return self.table_file.schema, self.table_file.count(file, range(file.num_row_groups))
                # Some writers leave the footer's own total at 0.
                rows = sum(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))
                own = columns.distinct(parquet.schema_of(file), self.path)
                return pa.schema([*own, *self._from_folders(own)]), rows
        return None if self.blocks is None else pa.schema([*self.blocks, *self._from_folders(self.blocks)]), None

    def survey(self, infer: bool, threads: int, stop: Event) -> tuple[pa.Schema, int]:
        """Its schema and its number of rows. Every record is looked at, as any may bring a new feature."""
        schema, rows = self.declared()
        if schema is not None and rows is not None:
            return schema, rows

        def look(chunk: Chunk) -> tuple[pa.Schema, int]:
            return inference.observe(chunk.decode()) if infer and schema is None else pa.schema([]), chunk.rows

        merged, rows = schema or pa.schema([]), 0
        for seen, count in ordered_map(look, self.chunks(), threads):
            if stop.is_set():
                raise CancelledError
            merged, rows = inference.merge(merged, seen, self.path) if infer else merged, rows + count
        return merged, rows

    def read(
        self, schema: pa.Schema, lossy: bool = False, threads: int = 1, skip: int = 0, select: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Its rows after the first `skip`, cast to `schema`. Other columns are an error, unless `select` or `lossy`."""

        def decode(chunk: Chunk) -> pa.RecordBatch:
            batch = chunk.decode()
            if not (lossy or select):
                columns.refuse_others(batch, schema, self.path)
            return columns.conform(batch, schema, self.path, lossy)

        file = replace(self, codec=CODECS["text"]) if lossy and self.codec is _OTHERS_TEXT else self
        return ordered_map(decode, file.chunks(skip, threads), threads)


def _recognise(head: bytes) -> Codec | None:
    return next((codec for codec in CODECS.values() if head and codec.recognises(head)), None)


def open_files(
    paths: Iterable[str], schema: pa.Schema | None = None, format: str | None = None, where: str | None = None
) -> list[DataFile]:
    """The parts at `paths`, which must all have one format: `format`, if that is given."""
    paths = list(paths)
    named, top = [each for path in paths for each in find(path, where)], top_folder(paths)
    (found,) = twins.once([named], lambda each: (each, tuple(partitions.values(str(each), top).items())))
    folders = _partition_rows([each if isinstance(each, str) else "" for each in found], top)

    def at(index: int) -> DataFile:
        path, row = found[index], folders[index]
        if isinstance(path, TableFile):
            return DataFile(path.path, CODECS["parquet"], None, table_file=path)
        if not row.num_columns:
            return DataFile.at(path, schema)
        own = schema and pa.schema([each for each in schema if each.name not in row.schema.names])
        return replace(DataFile.at(path, own), folders=row)

    opened = list(ordered_map(at, range(len(found)), pa.io_thread_count()))
    format = format or format_of(opened)
    for file in opened:
        if file.codec and file.codec.name != format:
            fix = "To leave it out, give a pattern such as part-*"
            raise DataError(f"{file.path} is {file.codec.name}, where {format} parts are being read. {fix}.")
    return opened


def format_of(parts: list[DataFile]) -> str | None:
    return next((file.codec.name for file in parts if file.codec), None)


def survey(parts: list[DataFile], schema: pa.Schema | None = None) -> tuple[pa.Schema, list[int]]:
    """The schema of all `parts`, unless it is given, and the rows of each."""
    workers, stop = min(pa.cpu_count(), len(parts)), Event()
    surveys = ordered_map(lambda f: f.survey(schema is None, pa.cpu_count() // workers, stop), parts, workers, stop)
    merged, rows = pa.schema([]), []
    for file, (seen, count) in zip(parts, surveys, strict=True):
        merged = inference.merge(merged, seen, file.path) if schema is None else schema
        rows.append(count)
    return merged, rows
