"""Reads pieces of the logs in a task, saves their rejected rows, and sums up for the driver what was found."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines.base import Dataset, Engine
from ctrmill.etl.stages import held_out
from ctrmill.etl.stages.order import Numbers
from ctrmill.etl.stages.scan import ScannedLog, partitions
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.block import REJECTED, Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.logs.applying.blocks import to_block
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import read_raw
from ctrmill.formats.records.parts import Part

_REASONS = 20
_REJECTED_BYTES = 4 << 20  # a piece that is over the whole job's budget by itself is given up after saving so much

AsLog = Callable[[Block], pa.Table]  # gives some of a block's rows back as rows of a log


class StartOver(Exception):
    """The data show that `prepare` needs other `settings`. They enter the version's id, so it has to start again."""

    def __init__(self, reason: str, **settings: Any) -> None:
        self.reason, self.settings = reason, settings


@dataclass
class ParseSummary:
    """What tasks report of the rows that they have parsed. `add` merges two."""

    totals: Totals = field(default_factory=Totals)
    ragged_bytes: int = 0  # the size of the blocks, if they have lists or keys
    values: int = 0  # each block's distinct values of counted fields, in all splits
    counted: int = 0  # partial counts that were sent
    respelled: bool = False  # whether a task has stopped at a value such as 7.0
    given_up: bool = False  # whether a piece had so many bad rows that the rest of it was not read
    rejected: dict[int, int] = field(default_factory=dict)  # lines, by the number of their piece
    held_out: list[Part] = field(default_factory=list)  # the files that were written, if those rows are kept
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)  # each reason's first row, and its place

    def add(self, other: "ParseSummary") -> "ParseSummary":
        self.totals += other.totals
        self.ragged_bytes += other.ragged_bytes
        self.values += other.values
        self.counted += other.counted
        self.respelled |= other.respelled
        self.given_up |= other.given_up
        self.rejected |= other.rejected
        self.held_out += other.held_out
        self.reasons = Counter(dict((self.reasons + other.reasons).most_common(_REASONS)))
        self.examples = {
            reason: min(each[reason] for each in (self.examples, other.examples) if reason in each)
            for reason in self.reasons
        }
        return self

    @staticmethod
    def total(summaries: Iterable["ParseSummary"]) -> "ParseSummary":
        return reduce(ParseSummary.add, summaries, ParseSummary())


@dataclass(frozen=True)
class _Entry:
    piece: Piece
    log: str  # its log's name
    first_row: int  # of that log, among all the logs
    rejected: str  # the version's file for its rejected lines. All pieces of an unpacked log share one


@dataclass(frozen=True)
class Reader:
    """Reads any piece of the logs by its number, and sets its rejected lines aside."""

    folder: str
    pieces: Sequence[_Entry]
    size: int  # of all the logs, in bytes
    recipe: Recipe
    budget: float  # the rows that may be rejected in all

    @staticmethod
    def of(logs: Sequence[ScannedLog], folder: str, recipe: Recipe, max_rejected: float) -> "Reader":
        """A reader that saves rejected rows in a version's `folder`. `logs` are in the order of their rows."""
        entries, number = [], -1
        for log, first_row in zip(logs, accumulate((log.rows for log in logs), initial=0), strict=False):
            # The lines name their log, so a concurrent job that reads a renamed copy must write another file.
            suffix = hashlib.sha256(ascii(log.name).encode()).hexdigest()[:8]
            for index, piece in enumerate(log.pieces):
                number += not (index and piece.unpacked)
                entries.append(_Entry(piece, log.name, first_row, f"rejected/part-{number:05d}-{suffix}.parquet"))
        budget = max_rejected * sum(log.rows for log in logs)
        return Reader(folder, entries, sum(log.size for log in logs), recipe, budget)

    @property
    def tasks(self) -> int:
        """How many tasks should share the pieces."""
        return max(partitions(self.size), sum(entry.piece.unpacked is not None for entry in self.pieces))

    def numbers(self, engine: Engine) -> Dataset:
        """A dataset of the pieces' numbers, whose partitions are the tasks that will read them."""
        return engine.range(len(self.pieces), self.tasks)

    def blocks(self, number: int, summary: ParseSummary) -> Iterator[tuple[Block, Numbers, AsLog]]:
        """Yield a piece's blocks, each with its rows' numbers among all the logs. Rejected rows go to a file."""
        entry = self.pieces[number]
        piece, writer, lines, size = entry.piece, None, 0, 0
        with ExitStack() as stack:
            for raw in read_raw(piece):
                split, block = raw.rows, to_block(raw, self.recipe)
                if rejected := block.rejected:
                    rejected = rejected.set_column(0, "file", pa.repeat(entry.log, len(rejected)))
                    writer = writer or stack.enter_context(_rejected_writer(self._own_file(entry)))
                    writer.write_batch(rejected)
                    lines, size = lines + len(rejected), size + rejected.nbytes
                    summary.add(_reasons(rejected, entry.first_row))
                if lines > self.budget and size > _REJECTED_BYTES:
                    summary.given_up = True
                    break
                # A log that has grown has rows with no position. `read_raw` says so when the piece ends.
                if len(block) and block.rows[-1] < piece.first_row + (piece.rows or 0):
                    yield block, block.rows + entry.first_row, partial(held_out.as_log, raw, split, self.recipe)
        if lines:
            summary.rejected[number] = lines

    def rejected_files(self, engine: Engine, summary: ParseSummary) -> list[Part]:
        """The version's files of rejected lines. Those of an unpacked log are joined here."""
        found = [(self.pieces[number], lines) for number, lines in sorted(summary.rejected.items())]
        requests = []
        for name, group in groupby(found, lambda each: each[0].rejected):
            entries, lines = zip(*group, strict=True)
            requests.append((name, sum(lines), [self._own_file(each) for each in entries if each.piece.unpacked]))
        return engine.map("Saving rejected lines", partial(_finish, self.folder), requests, partitions(self.size))

    def _own_file(self, entry: _Entry) -> str:
        return f"{entry.piece.unpacked}.rejected" if entry.piece.unpacked else files.join(self.folder, entry.rejected)


@contextmanager
def _rejected_writer(path: str) -> Iterator[pq.ParquetWriter]:
    with files.atomic_output(path) as stream, pq.ParquetWriter(stream, REJECTED) as writer:
        yield writer


def _finish(folder: str, request: tuple[str, int, Sequence[str]]) -> Part:
    """The manifest's entry for a file of so many rejected lines, after joining it from any scratch files."""
    name, lines, paths = request
    if paths:
        with _rejected_writer(files.join(folder, name)) as writer:
            for path in paths:
                with files.open_input(path) as file:
                    saved = pq.ParquetFile(file)
                    for group in range(saved.num_row_groups):
                        writer.write_table(saved.read_row_group(group, use_threads=False).combine_chunks())
    return Part.of(folder, name, lines)


def _reasons(rejected: pa.RecordBatch, first_row: int) -> ParseSummary:
    firsts = [(name, "first") for name in ("file", "line", "row")]
    groups = pa.table(rejected).group_by("reason", use_threads=False).aggregate([([], "count_all"), *firsts])
    summary = ParseSummary()
    for group in groups.sort_by([("count_all", "descending")]).slice(0, _REASONS).to_pylist():
        summary.reasons[group["reason"]] = group["count_all"]
        place = f"{group['file_first']}:{group['line_first']}"
        summary.examples[group["reason"]] = first_row + group["row_first"], place
    return summary
