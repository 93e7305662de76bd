"""Lists the live files of an Iceberg table, through `pyiceberg` and with no catalog."""

import io
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import index_by_id
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform, VoidTransform

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import marks
from ctrmill.formats.logs.finding.table_file import Snapshot, TableColumn, TableFile, field_id, packed, partition_texts
from ctrmill.formats.records.codecs import parquet


class _Input(InputFile):
    def __len__(self) -> int:
        return int(files.info(self.location).size)

    def exists(self) -> bool:
        return files.exists(self.location)

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(files.read_bytes(self.location))


class _Files(FileIO):
    """Has the library read through ctrmill's own clients. A table that was copied is read at its new place."""

    def __init__(self, written_at: str, folder: str) -> None:
        super().__init__()
        self._written_at, self._folder = files.absolute(written_at), folder

    def located(self, location: str) -> str:
        path = files.absolute(location)
        return self._folder + path.removeprefix(self._written_at) if path.startswith(f"{self._written_at}/") else path

    def new_input(self, location: str) -> InputFile:
        return _Input(self.located(location))

    def new_output(self, location: object) -> NoReturn:
        raise NotImplementedError("ctrmill only reads tables")

    delete = new_output


def live_files(path: str) -> list[TableFile]:
    """The files of the current snapshot, oldest first. `path` is the table's folder, or one of its metadata files."""
    try:
        return _read(path if files.info(path).is_file else _current_metadata(path))
    except (ValueError, NotImplementedError, EOFError) as error:
        cause = str(error).strip().rstrip(".")[:500]
        fix = "Read it with Spark, and give ctrmill the DataFrame"
        raise DataError(f"The Iceberg table at {path} cannot be read: {cause}. {fix}.") from None


def _metadata(path: str) -> TableMetadata:
    return FromInputFile.table_metadata(_Input(path))


def _current_metadata(folder: str) -> str:
    """The metadata file with the highest number. Where numbers repeat, no rival may be as high, or newer."""
    found = map(marks.ICEBERG_METADATA.fullmatch, marks.names_in(files.join(folder, "metadata")))
    numbers = {files.join(folder, "metadata", each[0]): int(each[1]) for each in found if each}
    last, times = max(numbers, key=numbers.__getitem__), Counter(numbers.values())
    rivals = [path for path, number in numbers.items() if times[number] > 1 and path != last]
    written = _metadata(last).last_updated_ms if rivals else 0
    for rival in rivals:
        if numbers[rival] == numbers[last] or _metadata(rival).last_updated_ms > written:
            raise UsageError(
                f"Only its catalog knows whether the Iceberg table at {folder} is now {last} or {rival}. In place of "
                "the folder, give the file that the catalog names as the table's metadata_location."
            )
    return last


def _read(metadata_file: str) -> list[TableFile]:
    metadata, (folder, own) = _metadata(metadata_file), posixpath.split(posixpath.dirname(metadata_file))
    if own != "metadata" or "write.metadata.path" in metadata.properties:
        folder = files.absolute(metadata.location)
    if not (current := metadata.current_snapshot()):
        return []
    reader, schema = _Files(metadata.location, folder), metadata.schema()
    entries = [entry for manifest in current.manifests(reader) for entry in manifest.fetch_manifest_entry(reader)]
    for file in (entry.data_file for entry in entries):
        if file.content == DataFileContent.EQUALITY_DELETES:
            raise ValueError("it has equality deletes, which pyiceberg cannot apply until the table is compacted")
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise ValueError(f"{file.file_path} is {file.file_format.name}, and only Parquet is read")
    for each in index_by_id(schema).values():
        if each.initial_default is not None and (each not in schema.fields or not each.field_type.is_primitive):
            raise ValueError(f"the nested column '{each.name}' has a default value, which is not applied")
    mapped = dict(_mapped_names(mapping.root if (mapping := metadata.name_mapping()) else ()))
    columns = tuple(
        TableColumn.of(column, lambda each: (field_id(each), mapped.get(field_id(each), ())))
        for column in schema_to_pyarrow(schema)
    )
    snapshot = Snapshot(marks.ICEBERG, folder, str(metadata.table_uuid), current.snapshot_id)
    added = {entry.data_file.file_path: entry.sequence_number or 0 for entry in entries}
    tasks = sorted(DataScan(metadata, reader).plan_files(), key=lambda t: (added[t.file.file_path], t.file.file_path))
    positions = cache(partial(_positions, reader))
    return [_file(task, metadata, reader, snapshot, columns, positions) for task in tasks]


def _mapped_names(fields: Iterable[MappedField]) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    """Each field id, with the names that it has in files that were written without ids."""
    for each in fields:
        yield each.field_id, tuple(each.names)
        yield from _mapped_names(each.fields)


def _positions(reader: _Files, deletes: DataFile) -> dict[str, Any]:
    """The numbers of the rows that a delete file deletes, by data file."""
    path = reader.located(deletes.file_path)
    if deletes.file_format == FileFormat.PUFFIN:
        vectors = deletion_vectors_from_puffin_file(PuffinFile(files.read_bytes(path)))
        return {each.referenced_data_file: each.to_vector() for each in vectors}
    with files.open_input(path) as stream, parquet.opened(stream, path) as file:
        found = file.read(["file_path", "pos"]).group_by("file_path").aggregate([("pos", "list")])
    return {name.as_py(): own.values for name, own in zip(found["file_path"], found["pos_list"], strict=True)}


def _file(
    task: FileScanTask,
    metadata: TableMetadata,
    reader: _Files,
    snapshot: Snapshot,
    columns: tuple[TableColumn, ...],
    positions: Callable[[DataFile], dict[str, Any]],
) -> TableFile:
    file, schema, partition = task.file, metadata.schema(), {}
    kinds = {each.id: each for each in columns}
    constants = {
        each.name: pa.scalar(each.initial_default, kinds[each.field_id].type)
        for each in schema.fields
        if each.initial_default is not None
    }
    for at, each in enumerate(metadata.specs()[file.spec_id].fields):
        value, column = file.partition[at], kinds.get(each.source_id)
        if column and isinstance(each.transform, IdentityTransform):
            constants[column.name] = pa.scalar(value, column.type)
            partition[column.name] = partition_texts(pa.repeat(constants[column.name], 1))[0]
        elif not isinstance(each.transform, VoidTransform) and each.source_id in schema.field_ids:
            source = schema.find_type(each.source_id)
            partition[each.name] = None if value is None else each.transform.to_human_string(source, value)
    deleted = np.zeros(file.record_count if task.delete_files else 0, bool)
    for deletes in task.delete_files:
        deleted[np.asarray(positions(deletes).get(file.file_path, ()), np.int64)] = True
    path = reader.located(file.file_path)
    return TableFile(path, snapshot, tuple(partition.items()), columns, constants, packed(deleted))
