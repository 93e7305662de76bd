"""The steps that add columns to the events, and the queries and facts that each makes of a batch of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.enrich.blocks import only, with_columns
from ctrmill.etl.enrich.clocks import NEVER, Clock
from ctrmill.etl.enrich.columns import Column, has_key, key_of
from ctrmill.etl.enrich.formulas import Formula
from ctrmill.etl.enrich.lookups import QUERIES, Entries, before
from ctrmill.etl.enrich.measures import History, Joined, Measure, Next
from ctrmill.formats.features import cells

_EXACT = Clock()


@dataclass(frozen=True)
class Written:
    """Which events a run writes: those from row `first` and the time `since` on, up to the time `closed`."""

    first: int = 0
    since: int = -NEVER
    closed: int = NEVER

    def asked(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        return np.asarray((np.asarray(rows["row"]) >= self.first) & (np.asarray(rows["time"]) >= self.since))

    def mask(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        return np.asarray(self.asked(rows) & (np.asarray(rows["time"]) <= self.closed))


@dataclass(frozen=True)
class DerivedStep:
    column: Column
    formula: Formula

    def apply(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return with_columns(rows, [self.column.slot], [self.formula.values(rows)])


@dataclass(frozen=True)
class JoinStep:
    """Adds the columns of a side table's matching row: its only one, or its last that was known before the event."""

    measure: Joined
    on: Sequence[Column]
    side_on: Sequence[Column]
    columns: Sequence[Column]
    delay: int | None  # from a row's time until it is known. By default, that is when its unit of the `clock` ends
    clock: Clock = _EXACT

    @property
    def matched(self) -> str:
        return self.measure.slots[-1]

    def queries(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        at = rows["time" if self.measure.time else "row"]  # a large key can be cut by either
        return pa.record_batch({"key": key_of(self.on, rows), "at": at, "row": rows["row"]})

    def facts(self, side: pa.RecordBatch) -> Entries:
        keys, time = key_of(self.side_on, side), np.asarray(side["time"])
        if not self.measure.time:
            at = np.full(len(side), -1)
        else:
            at = self.clock.start(time, 1) - 1 if self.delay is None else time + self.delay
        order, values = np.asarray(side["row"]) + self.measure.first_order, (side[each.slot] for each in self.columns)
        yield self.measure.place, only(self.measure.batch(keys, at, time, order, *values), has_key(keys))


@dataclass(frozen=True)
class OutcomeStep:
    """Adds an outcome, and when it became known: a 1 at its first match, and a 0 when its window closes."""

    measure: Next
    on: Sequence[Column]
    side_on: Sequence[Column]
    column: Column
    where: Formula | None
    within: int
    logs: str  # as the spec spells them
    clock: Clock = _EXACT  # times are compared in its units
    end: int = NEVER  # its log is whole up to this time

    @property
    def columns(self) -> list[Column]:
        return [self.column]

    @property
    def closed(self) -> int:
        """The time of the last events whose windows have closed."""
        if self.end == -NEVER:
            return -NEVER
        return int(self.clock.start(np.array([self.end + 1]), -(self.within // self.clock.unit))[0]) - 1

    def queries(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        at = 1 - self.clock.start(np.asarray(rows["time"]))
        return pa.record_batch({"key": key_of(self.on, rows), "at": at, "row": rows["row"]})

    def facts(self, side: pa.RecordBatch) -> Entries:
        keys = key_of(self.side_on, side)
        wanted = has_key(keys) & (self.where.holds(side) if self.where else True)
        yield self.measure.place, only(self.measure.batch(keys, -np.asarray(side["time"])), wanted)

    def label(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Replace the time of each row's next match, which `measure` has added, by the outcome."""
        closes = self.clock.start(np.asarray(rows["time"]), self.within // self.clock.unit + 1) - 1
        first = np.asarray(rows[self.column.slot])
        hit, known = first <= closes, np.where(closes <= self.end, closes, NEVER)
        known[hit] = self.clock.start(first[hit], 1) - 1
        names = self.column.slot, self.column.known_at
        return with_columns(rows.drop_columns(names[0]), names, [hit.astype(np.int32), known])


def keyed_queries(step: JoinStep | OutcomeStep, rows: pa.RecordBatch) -> Entries:
    queries = step.queries(rows)
    yield QUERIES, only(queries, has_key(queries["key"]))


@dataclass(frozen=True)
class Feature:
    """An entry of [[histories]] or [[counts]]: the `columns` that its measure makes of the values `of` earlier rows."""

    measure: Measure
    columns: Sequence[Column]
    of: Sequence[Column]
    where: Formula | None

    @property
    def reads(self) -> list[Column]:
        return [*self.of, *(self.where.inputs.values() if self.where else ())]

    def facts(self, rows: pa.RecordBatch, keys: pa.Array, usable: NDArray[np.bool_], first: int) -> Entries:
        """Make facts of the `usable` rows that meet `where` and lack no value. Row 0 has the order `first`."""
        waits = (np.asarray(rows[slot]) for column in self.reads for slot in column.outcomes)
        at = reduce(np.maximum, waits, np.asarray(rows["time"]))
        values = [each.present(rows) if isinstance(self.measure, History) else each.numbers(rows) for each in self.of]
        usable = usable & (at < NEVER) & (self.where.holds(rows) if self.where else True)
        usable = reduce(np.logical_and, (cells.to_mask(each.is_valid()) for each in values), usable)
        terms = pa.record_batch({"key": keys, "at": at, "time": rows["time"], "order": np.asarray(rows["row"]) + first})
        terms = only(with_columns(terms, (each.slot for each in self.of), values), usable)
        return ((self.measure.place, facts) for facts in self.measure.facts(terms))


@dataclass(frozen=True)
class FeatureGroup:
    """The features that share a key, and so share one pass."""

    by: Sequence[Column]
    features: Sequence[Feature]

    @property
    def measures(self) -> list[Measure]:
        return [feature.measure for feature in self.features]

    @property
    def columns(self) -> list[Column]:
        return [column for feature in self.features for column in feature.columns]

    @property
    def reads(self) -> list[Column]:
        return [*self.by, *(column for feature in self.features for column in feature.reads)]

    def entries(self, first: int, asking: Written, last: int, rows: pa.RecordBatch) -> Entries:
        """The queries of the `asking` rows, and the facts of all that are known before the time `last`."""
        keys = key_of(self.by, rows)
        queries = pa.record_batch({"key": keys, "at": rows["time"], "row": rows["row"]})
        yield QUERIES, only(queries, has_key(keys) & asking.mask(rows))
        yield from ((tag, before(facts, last)) for tag, facts in self.facts(first, NEVER, rows, keys))

    def facts(
        self, first: int, closed: int, rows: pa.RecordBatch, keys: pa.Array | None = None
    ) -> Iterator[tuple[str, pa.RecordBatch]]:
        """The facts of the rows up to the time `closed`. Row 0 has the order `first`."""
        keys = key_of(self.by, rows) if keys is None else keys
        usable = has_key(keys) & (np.asarray(rows["time"]) <= closed)
        for feature in self.features:
            yield from feature.facts(rows, keys, usable, first)
