"""The first pass over logs and DataFrames: it counts their rows, digests their content, and cuts them for tasks."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ctrmill.etl.engines import tasks
from ctrmill.etl.engines.cluster import Cluster
from ctrmill.formats.core import files
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs import pieces
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.logs.log import Log, Reading
from ctrmill.formats.records.parts import Part

FRAME_ROWS = 1 << 18


@dataclass(frozen=True)
class Source:
    """A log or a DataFrame, after the first pass."""

    name: str
    rows: int  # kept and rejected
    size: int  # in bytes
    digest: str
    pieces: Sequence[pieces.Piece]
    modified: int | None = None  # of a file, as it was before the pass

    def check_unchanged(self) -> None:
        """The version's id promises the content that was digested."""
        if self.modified is not None and ((now := files.info(self.name)).size, now.mtime_ns) != (
            self.size,
            self.modified,
        ):
            raise DataError(f"{self.name} changed while it was being read. Wait until it is whole, and run again.")


def scan_logs(cluster: Cluster, logs: Sequence[Log]) -> Iterator[Source]:
    size = sum(log.size for log in logs)
    cuts = [pieces.cut(log, tasks.piece_bytes(size)) for log in logs]
    every = [piece for cut in cuts for piece in cut]
    times = [files.info(log.path).mtime_ns for log in logs]
    scans = iter(cluster.map("Scanning", pieces.scan, every, size))
    for log, cut, modified in zip(logs, cuts, times, strict=True):
        settled, rows, digest = pieces.settle(cut, list(islice(scans, len(cut))))
        yield Source(log.path, rows, log.size, digest, settled, modified)


def scan_frame(cluster: Cluster, frame: DataFrame, recipe: Recipe, reading: Reading) -> Source:
    """Saves the rows as Parquet logs, which hold still even if the DataFrame is random or its table changes.

    The files are cut by row numbers, so their bytes do not depend on the DataFrame's partitions.
    """
    names = frame.columns
    frame = frame.toDF(*(f"c{index}" for index in range(len(names))))  # a user's names may hold dots and backticks
    if set(recipe.inputs) <= set(names) and not (reading.columns or reading.skip_columns):
        frame, names = frame.select(*(f"c{names.index(name)}" for name in recipe.inputs)), list(recipe.inputs)
    folder, piece_rows = cluster.scratch(), FRAME_ROWS
    numbered = cluster.keep(frame.zipWithIndex("key"))
    rows = numbered.count()
    if not rows:
        return Source("DataFrame", 0, 0, "", ())

    def save(batches: tasks.Batches) -> Iterator[Part]:
        table = pa.Table.from_batches(batches).drop_columns("key").rename_columns(names).combine_chunks()
        name = f"DataFrame-{tasks.partition():09d}.parquet"
        with files.atomic_output(files.join(folder, name)) as stream:
            pq.write_table(table, stream, piece_rows, store_schema=False)
        yield Part.of(folder, name, len(table))

    moved = tasks.shuffle(numbered, math.ceil(rows / piece_rows), sql.expr(f"key div {piece_rows}"), ordered=True)
    saved = sorted(cluster.results("Reading the DataFrame", moved, save), key=lambda part: part.path)
    (log,) = open_logs([files.join(folder, saved[0].path)], recipe, reading)
    cut = []
    for index, part in enumerate(saved):
        source = replace(log.source, path=files.join(folder, part.path), size=part.bytes)
        first = index * piece_rows
        cut.append(pieces.Piece(replace(log, source=source), first_row=first, lines_above=first, rows=part.rows))
    digest = hashlib.sha256("".join(part.digest for part in saved).encode()).hexdigest()
    return Source("DataFrame", rows, sum(part.bytes for part in saved), digest, cut)


def scan(
    cluster: Cluster, groups: Sequence[DataFrame | Sequence[Log]], recipe: Recipe, reading: Reading
) -> list[list[Source]]:
    logs = [log for group in groups if not isinstance(group, DataFrame) for log in group]
    scanned = scan_logs(cluster, logs)
    return [
        [scan_frame(cluster, group, recipe, reading)]
        if isinstance(group, DataFrame)
        else list(islice(scanned, len(group)))
        for group in groups
    ]
