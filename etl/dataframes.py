"""Saves a data frame as scratch files for `prepare` or `enrich` to read. Only a Spark frame imports PySpark."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.stages.scan import ScannedLog
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.frames import PIECE_ROWS
from ctrmill.formats.logs.opening.log import Log, LogFile
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.source import SAMPLE_ROWS
from ctrmill.formats.records.codecs import parquet
from ctrmill.formats.records.parts import Part

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def _save_from_spark(engine: Engine, frame: "DataFrame", wanted: Sequence[str] | None, folder: str) -> list[Part]:
    """Computes the frame once, and then cuts the saved rows into files of equal length."""
    from ctrmill.etl.engines.spark import SparkEngine

    assert isinstance(engine, SparkEngine)
    names, frame, piece_rows = frame.columns, frames.numbered_columns(frame), PIECE_ROWS
    if wanted and set(wanted) <= set(names):
        frame, names = frame.select(*(f"c{names.index(name)}" for name in wanted)), list(wanted)
    spills = engine.save("Reading the DataFrame", frame)
    *starts, rows = accumulate((sum(each.sizes) for each in spills), initial=0)

    def save(piece: tuple[int, str]) -> Part:  # it names nothing of this module, whose imports executors lack
        low, name = piece
        found = (each.read(low - at, low - at + piece_rows) for each, at in zip(spills, starts, strict=True))
        table = pa.Table.from_batches(chain(*found)).rename_columns(names).combine_chunks()
        with files.atomic_output(files.join(folder, name)) as stream:
            pq.write_table(table, stream, piece_rows, store_schema=False)
        return Part.of(folder, name, len(table))

    pieces = [(low, _file_name(low // piece_rows)) for low in range(0, rows, piece_rows)]
    return engine.map("Cutting the DataFrame", save, pieces, len(pieces))


def _save_from_memory(frame: frames.Frame, folder: str) -> Iterator[Part]:
    for index, (rows, content) in enumerate(frame.parquet_files()):
        files.write_bytes(files.join(folder, _file_name(index)), content)
        yield Part(_file_name(index), rows, len(content), hashlib.sha256(content).hexdigest())


def _file_name(index: int) -> str:
    return f"{frames.NAME}-{index:09d}.parquet"


def scan_frame(
    engine: Engine,
    frame: frames.Frame,
    open_head: Callable[[frames.Frame], list[Log]],
    needed: Sequence[str] | None = None,
) -> ScannedLog:
    """Save a frame's rows as Parquet logs, which hold still even if a Spark frame is random or its table changes.

    The files are cut by row numbers, so their bytes do not depend on the frame's partitions. `open_head` opens the
    first rows as a log. A Spark frame that has all the `needed` columns is saved with those alone.
    """
    folder = engine.scratch()
    if frame.sparkSession:
        saved = _save_from_spark(engine, frame.value, needed, folder)
    else:
        saved = list(_save_from_memory(frame, folder))
    if not saved:
        return ScannedLog(frames.NAME, 0, 0, "", ())
    # The first rows are inspected in memory, so that a message names the frame and not a scratch file.
    with files.open_input(files.join(folder, saved[0].path)) as file, parquet.opened(file, frames.NAME) as stored:
        head = frames.Frame(next(stored.iter_batches(SAMPLE_ROWS)))
    (log,) = open_head(head)
    cut, first = [], 0
    for part in saved:
        source = LogFile(files.join(folder, part.path), part.bytes, log.source.reading, (part.bytes,))
        cut.append(Piece(replace(log, source=source), first_row=first, lines_above=first, rows=part.rows))
        first += part.rows
    digest = frames.joint_digest(part.digest for part in saved)
    return ScannedLog(frames.NAME, first, sum(part.bytes for part in saved), digest, cut)
