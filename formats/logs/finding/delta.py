"""Lists the live files of a Delta table, through `deltalake`."""

import base64
import json
import os
import re
import string
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.finding import marks
from ctrmill.formats.logs.finding.table_file import Snapshot, TableColumn, TableFile, packed, partition_texts

_LOG = "_delta_log"
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint\..*(parquet|json))")
_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_Z85_TO_BASE85 = str.maketrans(
    string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
    string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)
_SPARK = "Read it with Spark, and give ctrmill the DataFrame"


def live_files(path: str) -> list[TableFile]:
    """The files of the latest version of the table in the folder `path`, oldest first.

    The library reads a local copy of the log. So a table is reached by the same client, endpoint and credentials as
    any other file, and a commit that comes meanwhile is not seen.
    """
    with tempfile.TemporaryDirectory() as temporary:
        copy = os.path.realpath(temporary)
        _copy(path, copy, _log_files(path))
        try:
            return _read(path, copy)
        except (DeltaError, pa.ArrowException) as error:
            cause = str(error).replace(f"file://{copy}", path).replace(copy, path).strip().rstrip(".")
            raise DataError(f"The Delta table at {path} cannot be read: {cause}. {_SPARK}.") from None


def _log_files(folder: str) -> list[str]:
    """The names of the last checkpoint's files, and of the commits since."""
    first, pointer = 0, files.join(folder, _LOG, "_last_checkpoint")
    if files.exists(pointer):
        with suppress(ValueError, KeyError, TypeError):  # it is only a hint, and may be half written
            first = int(json.loads(files.read_bytes(pointer))["version"])
    found = (_LOG_FILE.fullmatch(entry.base_name) for entry in files.children(files.join(folder, _LOG)))
    sidecars = [f"_sidecars/{entry.base_name}" for entry in files.children(files.join(folder, _LOG, "_sidecars"))]
    return [f"{_LOG}/{name}" for name in [each[0] for each in found if each and int(each[1]) >= first] + sidecars]


def _copy(folder: str, copy: str, names: Sequence[str]) -> None:
    list(ordered_map(lambda name: files.copy(f"{folder}/{name}", f"{copy}/{name}"), names, pa.io_thread_count()))


def _read(folder: str, copy: str) -> list[TableFile]:
    table = DeltaTable(copy)
    if unknown := {name.removesuffix("-preview") for name in table.protocol().reader_features or ()} - _FEATURES:
        raise DataError(f"The Delta table at {folder} uses {', '.join(sorted(unknown))}, which is not read. {_SPARK}.")
    metadata, actions = table.metadata(), pa.table(table.get_add_actions())
    if not len(actions):
        return []
    actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
    stored_as = partial(_stored_as, metadata.configuration.get("delta.columnMapping.mode", "none"))
    columns = tuple(TableColumn.of(each, stored_as) for each in pa.schema(table.schema().to_arrow()))
    snapshot = Snapshot(marks.DELTA, folder, str(metadata.id), table.version())
    values = {name: actions["partition"].combine_chunks().field(name) for name in metadata.partition_columns}
    texts = {name: partition_texts(column) for name, column in values.items()}
    deleted = _deleted(table, actions, folder, copy)
    return [
        TableFile(
            _located(path, folder),
            snapshot,
            tuple((name, own[at]) for name, own in texts.items()),
            columns,
            {name: own[at] for name, own in values.items()},
            deleted.get(at, b""),
        )
        for at, path in enumerate(actions["path"].to_pylist())
    ]


def _located(uri: str, folder: str) -> str:
    """The path of a file that the log names. A shallow clone's lie outside its folder."""
    return files.absolute(unquote(uri)) if re.match(r"\w+:/|/", uri) else files.join(folder, unquote(uri))


def _stored_as(mapping: str, column: pa.Field) -> tuple[int | None, tuple[str, ...]]:
    notes = (column.metadata or {}) if mapping != "none" else {}
    name, number = (notes.get(b"delta.columnMapping." + key, b"").decode() for key in (b"physicalName", b"id"))
    return int(number) if mapping == "id" and number else None, (name or column.name,)


def _deleted(table: DeltaTable, actions: pa.Table, folder: str, copy: str) -> dict[int, bytes]:
    """The deleted rows of each file that has a deletion vector, by the file's place in `actions`."""
    if "deletion_vector" not in actions.column_names:
        return {}
    vectors = {at: each for at, each in enumerate(actions["deletion_vector"].to_pylist()) if each}
    if any(each["storageType"] == "p" for each in vectors.values()):
        raise DataError(f"The Delta table at {folder} keeps deletion vectors outside its folder. {_SPARK}.")
    stored = {_vector_file(each["pathOrInlineDv"]) for each in vectors.values() if each["storageType"] == "u"}
    _copy(folder, copy, list(stored))
    masks = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()) if vectors else ():
        for path, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            masks[_located(path, copy)] = packed(~np.asarray(kept.values))
    return {at: masks[_located(actions["path"][at].as_py(), copy)] for at in vectors}


def _vector_file(spelled: str) -> str:
    """The file that the log spells as a folder's name, if any, and then a UUID in 20 characters of Z85."""
    name = uuid.UUID(bytes=base64.b85decode(spelled[-20:].translate(_Z85_TO_BASE85)))
    return files.join(spelled[:-20], f"deletion_vector_{name}.bin")
