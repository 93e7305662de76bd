"""Checks every file of a version against its manifest, for `versions verify`."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from rich.console import RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.filesystems import StoreError
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.versions import ID, MANIFEST, Version


@dataclass(frozen=True)
class Verified:
    """The result of `versions verify`, for a version with no fault."""

    version: str
    files: int
    rows: int
    bytes: int

    def __rich__(self) -> RenderableType:
        sizes = f"{self.files:,} files, {self.rows:,} rows, {self.bytes:,} bytes"
        return terminal.plain(f"{self.version} is whole: {sizes}.")


def verify(version: Version) -> Verified:
    """Read every file of a version. Raises a `DataError` that names all the faults found."""
    manifest, size = version.manifest, sum(part.bytes for part in version.parts)
    faults = list(_layout_faults(version))
    with terminal.progress("Verifying", size) as advance:
        for name, split in manifest.splits.items():
            found = []
            for part, outcome in ordered_map(lambda part: (part, _scan(version, part)), split.parts, pa.cpu_count()):
                if isinstance(outcome, str):
                    faults.append(f"{part.path}: {outcome}")
                else:
                    found.append(outcome)
                advance(part.bytes)
            positives = tuple(np.sum(found, axis=0).tolist()) if found else (0,) * len(split.positives)
            if len(found) == len(split.parts) and positives != split.positives:
                faults.append(f"{name}: has {list(positives)} positive rows, not {list(split.positives)}")
        for part in manifest.files:
            if fault := _file_fault(version, part):
                faults.append(f"{part.path}: {fault}")
            advance(part.bytes)
    if faults:
        advice = "Restore it from a copy, or delete its folder and run `prepare` again."
        raise DataError("\n  ".join([f"{version.path} does not match its manifest:", *faults]) + f"\n{advice}")
    return Verified(manifest.id, len(version.parts), sum(split.rows for split in manifest.splits.values()), size)


def _file_fault(version: Version, part: Part) -> str | None:
    """Say what is wrong with a file's size, its digest or, in Parquet, its count of rows."""
    if (fault := part.fault(version.path)) or not part.path.endswith(".parquet"):
        return fault
    with files.open_input(files.join(version.path, part.path)) as file:
        rows = pq.read_metadata(file).num_rows
    return None if rows == part.rows else f"has {rows:,} rows, not {part.rows:,}"


def _scan(version: Version, part: Part) -> NDArray[np.int64] | str:
    """Decode a part. Returns its positive rows for each label, or a message if it is damaged."""
    positives, limit = np.zeros(len(version.manifest.schema.labels), np.int64), version.manifest.ids
    try:
        for batch in version.read(part):
            positives += (batch.labels[:, : len(positives)] == 1).sum(axis=0)
            for ids in (batch.sparse, *(column.flatten().to_numpy() for column in batch.lists)):
                if ids.size and not 0 <= ids.min() <= ids.max() < limit:
                    raise DataError(f"has ids from {ids.min():,} to {ids.max():,}, and the version has {limit:,}")
    except StoreError:
        raise
    except (DataError, OSError, pa.ArrowException) as error:
        return _file_fault(version, part) or str(error)
    return positives


def _layout_faults(version: Version) -> Iterator[str]:
    manifest, name = version.manifest, posixpath.basename(version.path)
    if ID.fullmatch(name) and name != manifest.id:
        yield f"{MANIFEST}: belongs to version {manifest.id}"
    rejected = sum(part.rows for part in manifest.files if part.path.startswith("rejected/"))
    if rejected != manifest.rejected:
        yield f"rejected: lists {rejected:,} lines, not {manifest.rejected:,}"
    known = {part.path for part in version.parts}
    for split in manifest.splits:
        for entry in files.children(files.join(version.path, split)):
            path = f"{split}/{entry.base_name}"
            if path not in known and not entry.base_name.startswith((".", "_")):
                yield f"{path}: is not in the manifest, but programs that read the folder would take it for a part"
