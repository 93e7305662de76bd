"""How a task reads pieces of the logs, and what it reports to the driver."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines.base import Dataset, Engine
from ctrmill.etl.stages.order import Numbers
from ctrmill.etl.stages.scan import ScannedLog, partitions
from ctrmill.formats.core import files
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.transforms import Totals
from ctrmill.formats.logs.pieces import Piece, read
from ctrmill.formats.records.parts import Part

_REASONS = 20


@dataclass
class Summary:
    """What the driver learns from the parse."""

    totals: Totals = field(default_factory=Totals)
    ragged_bytes: int = 0  # the size of the blocks, if they have lists or keys
    values: int = 0  # each block's distinct values of counted fields, in all splits
    counted: int = 0  # partial counts that were sent
    rejected: list[Part] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)  # each reason's first row, and its place

    def add(self, other: "Summary") -> "Summary":
        self.totals += other.totals
        self.ragged_bytes += other.ragged_bytes
        self.values += other.values
        self.counted += other.counted
        self.rejected += other.rejected
        self.reasons = Counter(dict((self.reasons + other.reasons).most_common(_REASONS)))
        self.examples = {
            reason: min(each[reason] for each in (self.examples, other.examples) if reason in each)
            for reason in self.reasons
        }
        return self

    @staticmethod
    def total(summaries: Iterable["Summary"]) -> "Summary":
        return reduce(Summary.add, summaries, Summary())


@dataclass(frozen=True)
class Reader:
    """Reads any piece of the logs by its number, and sets its rejected lines aside."""

    folder: str
    pieces: Sequence[tuple[Piece, str, int]]  # each with its log's name, and the number of that log's first row
    size: int

    @staticmethod
    def of(sources: Sequence[ScannedLog], folder: str) -> "Reader":
        """`sources` come in the order of their rows' numbers."""
        starts = accumulate((source.rows for source in sources), initial=0)
        every = [(each, source.name, at) for source, at in zip(sources, starts, strict=False) for each in source.pieces]
        return Reader(folder, every, sum(source.size for source in sources))

    def numbers(self, engine: Engine) -> Dataset:
        """The pieces' numbers, shared among tasks."""
        return engine.numbers(len(self.pieces), partitions(self.size))

    def blocks(self, number: int, summary: Summary) -> Iterator[tuple[Block, Numbers]]:
        """Each with its rows' numbers among all the logs. Rejected lines go to a file of the piece's own."""
        piece, log, first_row = self.pieces[number]
        # The lines name their log, so a twin job that reads a copy under another name must not write the same file.
        name = f"rejected/part-{number:05d}-{hashlib.sha256(ascii(log).encode()).hexdigest()[:8]}.parquet"
        writer, lines = None, 0
        with ExitStack() as stack:
            for block in read(piece):
                if rejected := block.rejected:
                    rejected = rejected.set_column(0, "file", pa.repeat(log, len(rejected)))
                    if writer is None:
                        stream = stack.enter_context(files.atomic_output(files.join(self.folder, name)))
                        writer = stack.enter_context(pq.ParquetWriter(stream, rejected.schema))
                    writer.write_batch(rejected)
                    lines += len(rejected)
                    summary.add(_reasons(rejected, first_row))
                # A log that has grown has rows with no position. `read` says so when the piece ends.
                if len(block) and block.rows[-1] < piece.first_row + (piece.rows or 0):
                    yield block, block.rows + first_row
        if lines:
            summary.rejected.append(Part.of(self.folder, name, lines))


def _reasons(rejected: pa.RecordBatch, first_row: int) -> Summary:
    firsts = [(name, "first") for name in ("file", "line", "row")]
    groups = pa.table(rejected).group_by("reason", use_threads=False).aggregate([([], "count_all"), *firsts])
    summary = Summary()
    for group in groups.sort_by([("count_all", "descending")]).slice(0, _REASONS).to_pylist():
        summary.reasons[group["reason"]] = group["count_all"]
        place = f"{group['file_first']}:{group['line_first']}"
        summary.examples[group["reason"]] = first_row + group["row_first"], place
    return summary
