"""Groups events into sequences. These are saved as Parquet logs, which the rest of `prepare` reads like any others.

Spark sorts the events by user and time, spilling to disk as it must, and a task streams through them. So one user may
have any number. Equal times keep the logs' order, and nothing depends on Spark's parallelism.
"""

import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import functions as sql

from ctrmill.etl.engines import tasks
from ctrmill.etl.stages.reader import Reader, Summary
from ctrmill.formats.core import files
from ctrmill.formats.features import cells
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs import events, log
from ctrmill.formats.logs.pieces import Piece
from ctrmill.formats.logs.prose import row_starts

if TYPE_CHECKING:  # executors import this module, and lack what the driver's modules need
    from ctrmill.etl.engines.cluster import Cluster
    from ctrmill.etl.stages.inputs import Source

TASK_EVENTS = 1 << 20

# A task's last row holds its summary, and nothing else. `owner` is the number of the event's group of logs.
_SCHEMA = pa.schema([*events.SCHEMA, ("row", pa.int64()), ("owner", pa.int64()), ("summary", pa.binary())])
_SPARK_SCHEMA = "user string, item string, time double, spelled string, row long, owner long, summary binary"


@dataclass(frozen=True)
class _Saved:
    partition: int
    path: str
    rows: list[int]  # of each row group
    sizes: tuple[int, ...]


def _sequences(batches: tasks.Batches) -> Iterator[pa.RecordBatch]:
    """From sorted events, `TASK_EVENTS` at a time: rows of a user and their items."""
    held = pa.table({"user": pa.array([], pa.string()), "item": pa.array([], pa.string())})
    for batch in chain(batches, [None]):
        held = held if batch is None else pa.concat_tables([held, pa.table(batch)])
        while len(held) > (0 if batch is None else TASK_EVENTS):
            users, items = map(cells.whole, held[:TASK_EVENTS].columns)
            starts = row_starts(np.cumsum(np.append(True, cells.flags(pc.not_equal(users[1:], users[:-1])))))
            bounds = starts if len(held) > TASK_EVENTS else np.append(starts, len(held))  # the last row may go on
            lists = pa.ListArray.from_arrays(bounds.astype(np.int32), items)
            yield pa.record_batch({"user": users.take(bounds[:-1]), "items": lists})
            held = held[int(bounds[-1]) :]


def _save(folder: str, batches: tasks.Batches) -> Iterator[_Saved]:
    path, rows, sizes = files.join(folder, f"sequences-{tasks.partition():05d}.parquet"), [], []
    schema = pa.schema([("user", pa.string()), ("items", pa.list_(pa.string()))])
    with files.atomic_output(path) as stream, pq.ParquetWriter(stream, schema) as writer:
        for batch in _sequences(batches):
            writer.write_batch(batch, len(batch))
            rows.append(len(batch))
            sizes.append(batch.nbytes)
    yield _Saved(tasks.partition(), path, rows, tuple(sizes))


def _pieces(saved: _Saved, recipe: Recipe) -> Iterator[Piece]:
    """One for each row group, as rows alone do not say how much memory a block of them takes."""
    source = log.Source(saved.path, sum(saved.sizes), log.Reading(), saved.sizes)
    grouped = log.Log(source, replace(recipe, sequences=None), (*(recipe.keys or [""]), *recipe.schema.lists))
    for index, (first, rows) in enumerate(zip(accumulate(saved.rows, initial=0), saved.rows, strict=False)):
        yield Piece(grouped, index, index + 1, first, first, rows)


def group(
    cluster: "Cluster", groups: Sequence[Sequence["Source"]], recipe: Recipe, folder: str
) -> tuple[list[list["Source"]], Summary]:
    """Each group of logs as logs of sequences, and what was rejected. A user's events meet only within a group."""
    from ctrmill.etl.stages.inputs import Source

    sources = [source for each in groups for source in each]
    reader, rows = Reader.of(sources, folder), sum(source.rows for source in sources)
    owners = [index for index, each in enumerate(groups) for source in each for _ in source.pieces]

    def read(batches: tasks.Batches) -> tasks.Batches:
        summary = Summary()
        for number in tasks.numbers(batches):
            for block, numbers in reader.blocks(number, summary):
                table = block.table.drop_columns("row").append_column("row", pa.array(numbers))
                table = table.append_column("owner", pa.repeat(owners[number], len(block)))
                yield table.append_column("summary", pa.nulls(len(block), pa.binary()))
        yield pa.RecordBatch.from_pylist([{"summary": pickle.dumps(summary)}], _SCHEMA)

    cache = cluster.keep(cluster.apply(reader.numbers(cluster), read, _SPARK_SCHEMA))
    summaries = cluster.collect("Reading events", cache.select("summary").dropna())
    each = math.ceil(rows / TASK_EVENTS)  # partitions a group
    partition = sql.col("owner") * each + sql.pmod(sql.xxhash64("user"), sql.lit(each))
    moved = tasks.shuffle(cache.where("summary is null"), each * (owners[-1] + 1), partition, ordered=False)
    ordered, scratch = moved.sortWithinPartitions("user", "time", "spelled", "row"), cluster.scratch()
    found = cluster.results("Grouping", ordered.select("user", "item"), lambda batches: _save(scratch, batches))
    result: list[list[Source]] = [[] for _ in groups]
    for saved in sorted(found, key=lambda saved: saved.partition):
        source = Source(saved.path, sum(saved.rows), sum(saved.sizes), "", list(_pieces(saved, recipe)))
        result[saved.partition // each].append(source)
    return result, Summary.total(summaries)
