"""Turns pieces of logs into blocks, on an executor: with fixed types and parsed times, and without the bad rows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.engines.base import Batches, Outputs, keys
from ctrmill.etl.enrich import blocks, clocks, state
from ctrmill.etl.enrich.clocks import LogTimes
from ctrmill.etl.enrich.columns import EventColumn, likeness
from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells, times
from ctrmill.formats.logs.decoding.common_types import conformed
from ctrmill.formats.logs.detecting.matching import renamed
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import RawRows, read_raw

LATE, HELD = "its time is before the state's end", "the state holds back a row with the same time and values"
NUMBER, TIME = "a number", "a time"

Use = tuple[str, str]  # a column's name, and what the spec takes its cells as: `NUMBER` or `TIME`


@dataclass(frozen=True)
class ParseItem:
    """A piece of the log `name`, whose first row has the number `first`. With no piece, a state's file of held rows."""

    name: str
    first: int
    piece: Piece | None = None


@dataclass
class Tally:
    """What reading has found."""

    bytes: int = 0
    times: LogTimes = field(default_factory=LogTimes)
    rejected: Counter[str] = field(default_factory=Counter)  # by reason
    places: dict[str, tuple[int, str]] = field(default_factory=dict)  # each reason's first row, and where that is
    starts: dict[str, int] = field(default_factory=dict)  # the time of each log's first row
    likenesses: list[arrays.Ints] = field(default_factory=list)  # of the new rows that may repeat held ones
    filled: Counter[Use] = field(default_factory=Counter)  # cells
    unread: Counter[Use] = field(default_factory=Counter)  # those of them that cannot be read so
    examples: dict[Use, str] = field(default_factory=dict)  # and one of those

    def count(self, use: Use, column: cells.Column, missing: NDArray[np.bool_], unread: NDArray[np.bool_]) -> None:
        self.filled[use], self.unread[use] = int((~missing).sum()), int(unread.sum())
        if unread.any():
            self.examples[use] = cells.trimmed(column.slice(int(unread.argmax()), 1))[0].as_py()

    @staticmethod
    def merged(tallies: Sequence["Tally"]) -> "Tally":
        """Add up tallies that are in the order of their rows."""
        total = Tally(sum(each.bytes for each in tallies), LogTimes.merged([each.times for each in tallies]))
        for each in reversed(tallies):
            total.likenesses += each.likenesses
            for name in ("rejected", "places", "starts", "filled", "unread", "examples"):
                getattr(total, name).update(getattr(each, name))  # a counter adds, and a dict replaces
        return total


@dataclass(frozen=True)
class BlockParser:
    """`run` is the task that reads one table."""

    columns: Mapping[str, EventColumn]  # by the names that they are read under
    time: str | None
    format: times.TimeFormat
    time_key: str  # where the spec would give the format
    since: int  # an earlier row is rejected
    size: int  # the rows of a block
    held_times: LogTimes  # a new row from within these may repeat one that the state holds back
    compared: Sequence[EventColumn]  # the columns that tell whether it does
    repeats: arrays.Ints | tuple[()] = ()  # the `likeness` of those that are known to

    def run(self, work: Sequence[ParseItem], _: int, batches: Batches) -> Outputs[Tally]:
        tallies = []
        for own in (work[key] for key in keys(batches)):
            for rows, tally in self._read(own, own.piece) if own.piece else self._read_held(own):
                tally.bytes = rows.nbytes
                tallies.append(tally)
                yield from blocks.to_blocks(blocks.ROWS, rows, self.size)
        return Tally.merged(tallies)

    def held_among(self, likenesses: arrays.Ints, held_rows: int, _: int, batches: Batches) -> arrays.Ints:
        """A task on what `run` has saved: those of the `likenesses` that its first rows, the held ones, have too."""
        held = (
            likeness(self.compared, rows) for _, rows in blocks.receive(batches) if rows["row"][0].as_py() < held_rows
        )
        return np.concatenate([likenesses[:0], *(marks[np.isin(marks, likenesses)] for marks in held)])

    def _batch(
        self, numbers: arrays.Ints, instants: arrays.Ints, found: Mapping[str, pa.Array], log: str
    ) -> pa.RecordBatch:
        """Give each column its type. One that the log lacks is null."""
        columns = {"row": numbers, "time": instants}
        for name, column in self.columns.items():
            try:
                columns[column.slot] = conformed(found.get(name, pa.nulls(len(numbers))), column.type, self.format.zone)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
                raise DataError(
                    f"{log}: '{name}' holds {found[name].type} here, which does not fit its type in the other logs: "
                    f"{error}. Give it one type in all of them."
                ) from None
        return pa.record_batch(columns)

    def _read_held(self, work: ParseItem) -> Iterator[tuple[pa.RecordBatch, Tally]]:
        first = work.first
        for held in state.read_table(work.name):
            found, instants = dict(zip(held.schema.names, held.columns, strict=True)), np.asarray(held[state.INSTANT])
            rows = self._batch(first + np.arange(len(held)), instants, found, work.name)
            yield rows, Tally(times=LogTimes.of(instants, self.format.zone))
            first += len(held)

    def _read(self, work: ParseItem, piece: Piece) -> Iterator[tuple[pa.RecordBatch, Tally]]:
        """Yield each batch of a piece's good rows, with what reading it has found."""
        own = renamed({name: name for name in piece.log.names}, self.columns)
        for raw in read_raw(piece):
            tally, instants = Tally(), np.zeros(len(raw.rows), np.int64)
            if self.time:
                raw.columns[""] = pa.nulls(len(instants))
                instants = self._instants(raw, own.get(self.time, ""), tally)
            for name, spelled in own.items():
                _tally_cells(raw, spelled, name, self.columns[name], tally)
            found = {name: raw.columns[spelled] for name, spelled in own.items()}
            rows = self._batch(raw.rows + work.first, instants, found, work.name)
            near = self.held_times.covers(instants) & (instants >= self.since)
            # Rows that all have one time are left alone, as the parts of a day with dates may have equal rows.
            if near.any() and (len(rows) == 1 or instants.min() < instants.max()):
                tally.likenesses.append((marks := likeness(self.compared, rows))[near])
                raw.faults.append((HELD, np.isin(marks, self.repeats)))
            if len(rows := raw.drop_faulty(rows)):
                tally.starts[work.name] = rows["time"][0].as_py()
            if rejected := raw.rejected():
                figures = [("row", "count"), ("row", "min"), ("line", "min")]
                for each in pa.table(rejected).group_by("reason", False).aggregate(figures).to_pylist():
                    tally.rejected[each["reason"]] = each["row_count"]
                    tally.places[each["reason"]] = each["row_min"] + work.first, f"{work.name}, line {each['line_min']}"
            yield rows, tally

    def _instants(self, raw: RawRows, name: str, tally: Tally) -> times.Instants:
        instants, column = raw.instants(name, self.format), raw.columns[name]
        unread = f"'{self.time}' is not a time (for another spelling, give {self.time_key})"
        raw.faults.append((f"'{self.time}' is empty, or is 0 or -1", instants == times.MISSING))
        raw.faults.append((unread, instants == times.UNREADABLE))
        raw.faults.append((LATE, (instants > times.UNREADABLE) & (instants < self.since)))
        if (good := instants >= self.since).any():
            unit = clocks.precision(column if good.all() else column.filter(good), instants[good], self.format)
            example = cells.trimmed(column.slice(int(good.argmax()), 1))[0].as_py()
            tally.times = replace(LogTimes.of(instants[good], self.format.zone, unit), example=example)
        return instants


def _tally_cells(raw: RawRows, spelled: str, name: str, column: EventColumn, tally: Tally) -> None:
    """Count the cells that are not what the spec takes them for. A time may be in any spelling that the spec tries."""
    own = raw.columns[spelled]
    if column.number_for:
        numbers = np.asarray(arrays.decoded(raw.numbers(spelled)))
        tally.count((name, NUMBER), own, np.isnan(numbers), np.isinf(numbers))
    if column.time_for:
        found = np.array([parse(arrays.decoded(cells.unchunked(own))) for parse in column.time_parsers.values()])
        tally.count((name, TIME), own, (found == times.MISSING).any(0), (found == times.UNREADABLE).all(0))
