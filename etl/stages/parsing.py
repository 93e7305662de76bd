"""The one parse of the logs. Its blocks, with their rows' positions and their values' counts, wait in Spark's cache."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ctrmill.etl.engines import exchange, tasks
from ctrmill.etl.stages import counts
from ctrmill.etl.stages.order import Numbers, Order
from ctrmill.etl.stages.reader import Reader, Summary
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Totals

if TYPE_CHECKING:  # executors import this module, and lack what the driver's modules need
    from ctrmill.etl.engines.cluster import Cluster

# The cache holds three kinds of rows, told apart by key. Keys from 0 are fragments of counts.
_SUMMARY = -1
_BLOCK = -2  # and below: minus the number of the block's first row

_HELD_ENTRIES = 1 << 19


@dataclass(frozen=True)
class Parsed:
    summary: Summary
    counts: DataFrame  # fragments, on `counts.WIRE`
    blocks: DataFrame  # for `load`. The key is the number of the block's first row


def load(batches: tasks.Batches) -> Iterator[tuple[int, Block, Numbers]]:
    """The rows of `Parsed.blocks`: each key, its block, and the positions of the block's rows."""
    for batch in batches:
        for key, content, positions in zip(batch["key"], batch["records"], batch["ragged0"], strict=True):
            yield key.as_py(), Block.from_bytes(content.as_buffer()), np.frombuffer(positions.as_buffer(), np.int64)


def _row(key: int, *contents: object) -> pa.RecordBatch:
    buffers = (pa.py_buffer(content) for content in contents)
    cells = (exchange.binary(np.array([0, buffer.size]), buffer) for buffer in buffers)
    return pa.record_batch([pa.array([key], pa.int64()), *cells], names=[*counts.WIRE.columns, "summary"])


@dataclass(frozen=True)
class _Task:
    recipe: Recipe
    order: Order
    ranges: int  # of hashes, for counts
    reader: Reader

    def __call__(self, batches: tasks.Batches) -> tasks.Batches:
        summary = Summary()
        held: list[counts.Partial] = []  # sent several blocks at a time, so that fragments are few
        for number in tasks.numbers(batches):
            for block, rows in self.reader.blocks(number, summary):
                yield from self._place(block, rows, summary, held)
                if sum(len(values) for each in held for values, _ in each) >= _HELD_ENTRIES:
                    yield from self._counts(held, summary)
        yield from self._counts(held, summary)
        yield _row(_SUMMARY, b"", b"", pickle.dumps(summary))

    def _place(self, block: Block, rows: Numbers, summary: Summary, held: list[counts.Partial]) -> tasks.Batches:
        positions = self.order.positions(rows)
        train = positions < self.order.spans[0]
        if self.order.negative_rate < 1:
            kept = ~train | (block.labels[:, 0] == 1) | self.order.sampled(rows)
            block, positions, train = block.filter(kept), positions[kept], train[kept]
        if not len(block):
            return
        summary.totals += Totals.of(block, self.recipe, train)
        if self.recipe.counted and train.any():
            held.append([block.counts(name, train) for name in self.recipe.counted])
        summary.values += sum(len(block.values(name)) for name in self.recipe.counted)
        content = block.to_bytes()
        summary.block_bytes += len(content)
        yield _row(_BLOCK - int(rows[0]), content, positions, b"")

    def _counts(self, held: list[counts.Partial], summary: Summary) -> tasks.Batches:
        if held:
            summary.counted += sum(len(values) for each in held for values, _ in each)
            fragments = counts.scatter(held, self.ranges)
            held.clear()
            yield fragments.append_column("summary", pa.repeat(b"", len(fragments)))


def parse(cluster: "Cluster", reader: Reader, recipe: Recipe, order: Order, ranges: int) -> Parsed:
    task = _Task(recipe, order, ranges, reader)
    cache = cluster.keep(cluster.apply(reader.numbers(cluster), task, f"{counts.WIRE.spark_schema}, summary binary"))
    summaries = cluster.collect("Parsing", cache.where(f"key = {_SUMMARY}").select("summary"))
    cache = cache.drop("summary")
    return Parsed(
        Summary.total(summaries),
        cache.where("key >= 0"),
        cache.where(f"key <= {_BLOCK}").withColumn("key", _BLOCK - sql.col("key")),
    )
