"""Delta and Iceberg tables. Their libraries write no deletion vectors or delete files, so those are made by hand."""

import base64
import json
import string
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyroaring import BitMap

_BASE85_TO_Z85 = str.maketrans(
    string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
    string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#",
)


def clicks(ids, day="2024-01-01"):
    ids = list(ids)
    users = [f"u{each % 7}" for each in ids]
    return pa.table({"id": ids, "click": [each % 2 for each in ids], "user": users, "day": [day] * len(ids)})


def delta_actions(folder, kind):
    commits = sorted(Path(folder, "_delta_log").glob("*.json"))
    return [each[kind] for path in commits for each in map(json.loads, path.read_text().splitlines()) if kind in each]


def commit_to_delta(folder, *actions):
    log = Path(folder, "_delta_log")
    number = max(int(path.stem) for path in log.glob("*.json")) + 1
    (log / f"{number:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def _bitmap(rows):
    return struct.pack("<IQI", 1681511377, 1, 0) + BitMap(rows).serialize()


def _framed(content):
    return struct.pack(">I", len(content)) + content + struct.pack(">I", zlib.crc32(content))


def _z85(content):
    return base64.b85encode(content, pad=True).decode().translate(_BASE85_TO_Z85)


def delete_by_vector(folder, add, rows, inline=False):
    """Delete the `rows` of the file that the action `add` added."""
    bitmap, name = _bitmap(rows), uuid.uuid4()
    vector = {"storageType": "i", "pathOrInlineDv": _z85(bitmap), "sizeInBytes": len(bitmap), "cardinality": len(rows)}
    if not inline:
        Path(folder, "ab").mkdir(exist_ok=True)
        Path(folder, "ab", f"deletion_vector_{name}.bin").write_bytes(b"\x01" + _framed(bitmap))
        vector |= {"storageType": "u", "pathOrInlineDv": "ab" + _z85(name.bytes), "offset": 1}
    removal = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit_to_delta(folder, {"remove": removal}, {"add": add | {"deletionVector": vector}})


def new_iceberg(folder, schema):
    """An empty table at `folder`, in a catalog beside it."""
    catalog = SqlCatalog("tests", uri=f"sqlite:///{folder}.db", warehouse=f"file://{folder}-warehouse")
    catalog.create_namespace_if_not_exists("db")
    return catalog.create_table(f"db.t{uuid.uuid4().hex}", schema, f"file://{folder}")


class _DeleteManifest(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES


def delete_from_iceberg(table, data, rows, kind):
    """Commit a delete file for the `rows` of the `DataFile` `data`. `kind` is position, vector or equality."""
    stem, parent = f"{table.location()}/metadata/{uuid.uuid4()}", table.current_snapshot()
    path, number, sequence = Path(stem.removeprefix("file://")), parent.snapshot_id // 2, parent.sequence_number + 1
    if kind == "vector":
        blob = _framed(_bitmap(rows))
        entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
        entry |= {"length": len(blob), "properties": {"referenced-data-file": data.file_path}}
        footer = json.dumps({"blobs": [entry]}).encode()
        path.write_bytes(b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    else:
        deletes = {"id": rows} if kind == "equality" else {"file_path": [data.file_path] * len(rows), "pos": rows}
        pq.write_table(pa.table(deletes), path)
    file = DataFile.from_args(
        content=DataFileContent.EQUALITY_DELETES if kind == "equality" else DataFileContent.POSITION_DELETES,
        file_path=stem,
        file_format=FileFormat.PUFFIN if kind == "vector" else FileFormat.PARQUET,
        partition=data.partition,
        record_count=len(rows),
        file_size_in_bytes=path.stat().st_size,
    )
    with _DeleteManifest(table.spec(), table.schema(), table.io.new_output(f"{stem}.avro"), number, "null") as manifest:
        manifest.add_entry(
            ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=number, data_file=file)
        )
    output = table.io.new_output(f"{stem}-list.avro")
    with write_manifest_list(2, output, number, parent.snapshot_id, sequence, "null") as listing:
        listing.add_manifests([manifest.to_manifest_file(), *parent.manifests(table.io)])
    snapshot = Snapshot(
        snapshot_id=number,
        parent_snapshot_id=parent.snapshot_id,
        sequence_number=sequence,
        manifest_list=output.location,
        summary=Summary(Operation.DELETE),
    )
    updates = (
        AddSnapshotUpdate(snapshot=snapshot),
        SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=number),
    )
    table.catalog.commit_table(table, (), updates)
    table.refresh()
