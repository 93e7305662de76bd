"""The one parse of the logs. Its blocks, with their rows' positions and their values' counts, wait in Spark's cache."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from ctrmill.etl import counts, exchange, tasks
from ctrmill.etl.order import Numbers, Order
from ctrmill.formats import files
from ctrmill.formats.logs.block import Block
from ctrmill.formats.logs.pieces import Piece, read
from ctrmill.formats.manifest import Part
from ctrmill.formats.recipe import Recipe
from ctrmill.formats.transforms import Totals

if TYPE_CHECKING:  # executors import this module, and lack what the driver's modules need
    from ctrmill.etl.cluster import Cluster
    from ctrmill.etl.inputs import Source

# The cache holds three kinds of rows, told apart by key. Keys from 0 are fragments of counts.
_SUMMARY = -1
_BLOCK = -2  # and below: minus the number of the block's first row

_REASONS = 20
_HELD_ENTRIES = 1 << 19


@dataclass
class Summary:
    """What the driver learns from the parse."""

    totals: Totals = field(default_factory=Totals)
    block_bytes: int = 0
    counted: int = 0  # partial counts that were sent
    rejected: list[Part] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)  # each reason's first row, and its place

    def add(self, other: "Summary") -> "Summary":
        self.totals += other.totals
        self.block_bytes += other.block_bytes
        self.counted += other.counted
        self.rejected += other.rejected
        self.reasons = Counter(dict((self.reasons + other.reasons).most_common(_REASONS)))
        self.examples = {
            reason: min(each[reason] for each in (self.examples, other.examples) if reason in each)
            for reason in self.reasons
        }
        return self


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
    folder: str
    pieces: Sequence[tuple[Piece, str, int]]  # each with its log's name, and the number of that log's first row

    def __call__(self, batches: tasks.Batches) -> tasks.Batches:
        summary = Summary()
        held: list[counts.Partial] = []  # sent several blocks at a time, so that fragments are few
        for number in tasks.numbers(batches):
            for block in read_piece(self.pieces[number], number, self.folder, summary):
                yield from self._place(block, block.rows + self.pieces[number][2], summary, held)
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
        content = block.to_bytes()
        summary.block_bytes += len(content)
        yield _row(_BLOCK - int(rows[0]), content, positions, b"")

    def _counts(self, held: list[counts.Partial], summary: Summary) -> tasks.Batches:
        if held:
            summary.counted += sum(len(values) for each in held for values, _ in each)
            fragments = counts.scatter(held, self.ranges)
            held.clear()
            yield fragments.append_column("summary", pa.repeat(b"", len(fragments)))


def read_piece(placed: tuple[Piece, str, int], number: int, folder: str, summary: Summary) -> Iterator[Block]:
    """A piece's blocks. Their rejected lines go to a file of the piece's own."""
    piece, log, first_row = placed
    # The lines name their log, so a twin job that reads a copy under another name must not write the same file.
    name = f"rejected/part-{number:05d}-{hashlib.sha256(ascii(log).encode()).hexdigest()[:8]}.parquet"
    writer, lines = None, 0
    with ExitStack() as stack:
        for block in read(piece):
            if rejected := block.rejected:
                rejected = rejected.set_column(0, "file", pa.repeat(log, len(rejected)))
                if writer is None:
                    stream = stack.enter_context(files.atomic_output(files.join(folder, name)))
                    writer = stack.enter_context(pq.ParquetWriter(stream, rejected.schema))
                writer.write_batch(rejected)
                lines += len(rejected)
                summary.add(_reasons(rejected, first_row))
            # A log that has grown has rows with no position. `read` says so when the piece ends.
            if len(block) and block.rows[-1] < piece.first_row + (piece.rows or 0):
                yield block
    if lines:
        summary.rejected.append(Part.of(folder, name, lines))


def _reasons(rejected: pa.RecordBatch, first_row: int) -> Summary:
    firsts = [(name, "first") for name in ("file", "line", "row")]
    groups = pa.table(rejected).group_by("reason", use_threads=False).aggregate([([], "count_all"), *firsts])
    summary = Summary()
    for group in groups.sort_by([("count_all", "descending")]).slice(0, _REASONS).to_pylist():
        summary.reasons[group["reason"]] = group["count_all"]
        place = f"{group['file_first']}:{group['line_first']}"
        summary.examples[group["reason"]] = first_row + group["row_first"], place
    return summary


def parse(
    cluster: "Cluster", sources: Sequence["Source"], recipe: Recipe, order: Order, ranges: int, folder: str
) -> Parsed:
    """`sources` come in the order of their rows' numbers."""
    starts = accumulate((source.rows for source in sources), initial=0)
    every = [(each, source.name, at) for source, at in zip(sources, starts, strict=False) for each in source.pieces]
    numbers = cluster.numbers(len(every), tasks.partitions(sum(source.size for source in sources)))
    task = _Task(recipe, order, ranges, folder, every)
    cache = cluster.keep(cluster.apply(numbers, task, f"{counts.WIRE.spark_schema}, summary binary"))
    summaries = cluster.collect("Parsing", cache.where(f"key = {_SUMMARY}").select("summary"))
    cache = cache.drop("summary")
    return Parsed(
        reduce(Summary.add, map(pickle.loads, summaries), Summary()),
        cache.where("key >= 0"),
        cache.where(f"key <= {_BLOCK}").withColumn("key", _BLOCK - sql.col("key")),
    )
