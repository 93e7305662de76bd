"""A Spark DataFrame as input to `prepare`."""

import hashlib
import math
from dataclasses import replace
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from ctrmill.etl.engines.base import Batches, Engine
from ctrmill.etl.engines.spark import SparkEngine, repartition
from ctrmill.etl.stages.scan import ScannedLog
from ctrmill.formats.core import files
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.inspection import open_logs
from ctrmill.formats.logs.log import Reading
from ctrmill.formats.logs.pieces import Piece
from ctrmill.formats.records.parts import Part

PIECE_ROWS = 1 << 18

_PARTITION = 1 << 33  # `monotonically_increasing_id` is this times a row's partition, plus its place there


def _numbered(engine: SparkEngine, frame: DataFrame) -> tuple[DataFrame, int]:
    """The rows, with their numbers from 0 in a last column `key`, and how many they are."""
    cache = engine.cache(frame.selectExpr("*", "monotonically_increasing_id() as key"))
    found = cache.selectExpr(f"key div {_PARTITION} as partition").groupBy("partition").count().collect()
    sizes = {partition: size for partition, size in found}  # noqa: C416
    starts = list(accumulate((sizes.get(at, 0) for at in range(max(sizes, default=0) + 1)), initial=0))
    key = f"array({','.join(map(str, starts))})[int(key div {_PARTITION})] + key % {_PARTITION} as key"
    return cache.selectExpr(*frame.columns, key), starts[-1]


def scan_frame(engine: Engine, frame: DataFrame, recipe: Recipe, reading: Reading) -> ScannedLog:
    """Saves the rows as Parquet logs, which hold still even if the DataFrame is random or its table changes.

    The files are cut by row numbers, so their bytes do not depend on the DataFrame's partitions.
    """
    assert isinstance(engine, SparkEngine)
    names = frame.columns
    frame = frame.toDF(*(f"c{index}" for index in range(len(names))))  # a user's names may hold dots and backticks
    if set(recipe.inputs) <= set(names) and not (reading.columns or reading.skip_columns):
        frame, names = frame.select(*(f"c{names.index(name)}" for name in recipe.inputs)), list(recipe.inputs)
    folder, piece_rows = engine.scratch(), PIECE_ROWS
    numbered, rows = _numbered(engine, frame)
    if not rows:
        return ScannedLog("DataFrame", 0, 0, "", ())

    def save(partition: int, batches: Batches) -> Part:
        table = pa.Table.from_batches(batches).drop_columns("key").rename_columns(names).combine_chunks()
        name = f"DataFrame-{partition:09d}.parquet"
        with files.atomic_output(files.join(folder, name)) as stream:
            pq.write_table(table, stream, piece_rows, store_schema=False)
        return Part.of(folder, name, len(table))

    moved = repartition(numbered, math.ceil(rows / piece_rows), piece_rows, ordered=True)
    saved = engine.run("Reading the DataFrame", moved, save)
    (log,) = open_logs([files.join(folder, saved[0].path)], recipe, reading)
    cut = []
    for index, part in enumerate(saved):
        source = replace(log.source, path=files.join(folder, part.path), size=part.bytes)
        first = index * piece_rows
        cut.append(Piece(replace(log, source=source), first_row=first, lines_above=first, rows=part.rows))
    digest = hashlib.sha256("".join(part.digest for part in saved).encode()).hexdigest()
    return ScannedLog("DataFrame", rows, sum(part.bytes for part in saved), digest, cut)
