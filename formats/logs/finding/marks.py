"""Recognises, by marker files, the folders that cannot be read as plain files: tables, and unfinished output."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.publisher import UNFINISHED
from ctrmill.formats.logs.finding.partitions import Condition

DELTA, ICEBERG = "Delta", "Iceberg"
ICEBERG_METADATA = re.compile(r"v?(\d+)(-.+)?(\.gz)?\.metadata\.json")
BEING_COPIED = re.compile(r"(\._COPYING_|_\.gstmp|\.crdownload|\.filepart|\.inprogress|\.partial|\.part|\.tmp)$")

Listed = Mapping[str, Collection[str]]  # folders that have been listed, with all names in each, hidden ones included

_COMMIT_LOGS = {"_delta_log": DELTA, ".hoodie": "Hudi", "_spark_metadata": "Structured Streaming", "metadata": ICEBERG}
_DATABRICKS = re.compile(r"_(committed|started)_\d+")
_HIVE_ACID = re.compile(r"(base|(delete_)?delta_\d{7})_\d{7}(_v?\d+)*")
_STAGING = re.compile(rf"_temporary|{UNFINISHED}|\.(spark|hive)-staging.*|__magic.*")
_FIXED_NAMES = *_COMMIT_LOGS, "_temporary", "__magic", UNFINISHED
_USUAL_ENDINGS = ".part", ".tmp"  # which whole files may have too


def names_in(folder: str) -> list[str]:
    """All names in a folder. One that may not be listed has none, as its files may still be readable."""
    with suppress(OSError):
        return [entry.base_name for entry in files.children(folder)] if files.is_uri(folder) else os.listdir(folder)
    return []


def probed(folder: str) -> list[str]:
    """The markers with fixed names that a folder has. It is not listed, as it may hold far more than the logs."""
    exists = files.exists if files.is_uri(folder) else os.path.exists
    with suppress(OSError):  # a user may have no rights above their logs
        return [name for name in _FIXED_NAMES if exists(files.join(folder, name))]
    return []


def table_kind(folder: str, names: Collection[str] | None = None) -> str | None:
    """The kind of table whose top folder this is, if any. `names` are those in it, if they are known."""
    names = probed(folder) if names is None else names
    for mark, kind in _COMMIT_LOGS.items():
        if mark in names and (kind != ICEBERG or any(map(ICEBERG_METADATA.fullmatch, names_in(f"{folder}/{mark}")))):
            return kind
    return "Databricks (DBIO)" if any(map(_DATABRICKS.fullmatch, names)) else None


def _folders_above(path: str) -> Iterator[str]:
    """From the path's own folder up to the bucket, or to the folder below /."""
    while (path := path.rpartition("/")[0]) and not path.endswith("/"):
        yield path


def refuse_table_files(paths: Sequence[str], listed: Listed) -> None:
    """Refuse files that lie anywhere inside a table, as only its commit log says which of their rows count."""
    real = [path if files.is_uri(path) else os.path.realpath(path) for path in paths]
    listed = {folder: names_in(folder) for folder in {*map(posixpath.dirname, real)} - listed.keys()} | dict(listed)
    above = sorted({folder for path in real for folder in _folders_above(path)})
    threads = pa.io_thread_count() if any(map(files.is_uri, above)) else 1
    kinds = ordered_map(lambda folder: table_kind(folder, listed.get(folder)), above, threads)
    for folder, kind in zip(above, kinds, strict=True):
        if _HIVE_ACID.fullmatch(posixpath.basename(folder)):
            folder, kind = re.sub(r"(/[^/=]+=[^/]*)*/[^/]+$", "", folder), "Hive ACID"
        if kind:
            fix = "Read it with Spark, and give ctrmill the DataFrame"
            if kind in (DELTA, ICEBERG):
                fix = f"Give {folder} itself, though not as the `logs` of `daily`, and choose partitions with --where"
            raise UsageError(
                f"These files belong to the {kind} table at {folder}, whose folder also holds deleted, replaced and "
                f"uncommitted rows. {fix}."
            )


def refuse_unfinished(paths: Sequence[str], listed: Listed, where: Condition | None) -> None:
    """Refuse files that are being copied, and folders that a job is writing to, unless `where` leaves those out."""
    all_alike = len({posixpath.splitext(path)[1] for path in paths}) == 1
    for path in paths:
        if (ending := BEING_COPIED.search(path)) and not (all_alike and ending[0] in _USUAL_ENDINGS):
            raise UsageError(
                f"{path} is still being copied, or its copy failed, so rows are missing. Wait until it is whole, or "
                f"delete it. If it is whole, take {ending[0]} off its name."
            )
    for folder, names in listed.items():
        if (mark := next(filter(_STAGING.fullmatch, names), None)) and (not where or where.may_be_met(folder)):
            raise UsageError(
                f"{folder} holds {mark}: a job is writing there or has died, so rows may be missing. Wait, or run "
                f"that job again{' with --overwrite' * (mark == UNFINISHED)}. If the files are whole, delete {mark}."
            )
