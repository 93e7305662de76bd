"""The steps that add columns to the events, and the queries and facts that each makes of a batch of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.etl.enrich.blocks import only, with_columns
from ctrmill.etl.enrich.clocks import NEVER, SECOND, Clock, LogTimes
from ctrmill.etl.enrich.columns import EventColumn, has_key, key_of
from ctrmill.etl.enrich.expressions.formula import Formula
from ctrmill.etl.enrich.lookups import QUERIES, Entries, before
from ctrmill.etl.enrich.measures import Joined, Measure, Next, Recent
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells


@dataclass(frozen=True)
class DueRows:
    """Which events a run writes: those from row `first` and the time `since` on, up to the time `closed`."""

    first: int = 0
    since: int = -NEVER
    closed: int = NEVER

    def asked(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        """A mask of the rows that are written now, or else held back for a later run."""
        return np.asarray((np.asarray(rows["row"]) >= self.first) & (np.asarray(rows["time"]) >= self.since))

    def mask(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        return np.asarray(self.asked(rows) & (np.asarray(rows["time"]) <= self.closed))


@dataclass(eq=False)
class EnrichStep:
    """Adds `columns` to each event. Of the event itself it reads only `inputs`: a key's columns, or a formula's."""

    inputs: Sequence[EventColumn]
    columns: Sequence[EventColumn]


@dataclass(eq=False)
class DerivedStep(EnrichStep):
    formula: Formula

    def apply(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return with_columns(rows, [self.columns[0].slot], [self.formula.values(rows)])


@dataclass(eq=False)
class JoinStep(EnrichStep):
    """Adds the columns of a side table's matching row: its only one, or its last that was known before the event."""

    measure: Joined
    side_on: Sequence[EventColumn]
    delay: int | None  # from a row's time until it is known. By default, that is when its unit of the `clock` ends
    clock: Clock

    def settle(self, times: LogTimes, row_bytes: int, first_order: int) -> None:
        """Take in what reading the table has shown."""
        self.measure = replace(self.measure, first_order=first_order, row_bytes=row_bytes)
        self.clock = replace(self.clock, unit=times.unit)

    def queries(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        at = rows["time" if self.measure.time else "row"]  # a large key can be cut by either
        return pa.record_batch({"key": key_of(self.inputs, rows), "at": at, "row": rows["row"]})

    def facts(self, side: pa.RecordBatch) -> Entries:
        keys, time = key_of(self.side_on, side), np.asarray(side["time"])
        if not self.measure.time:
            at = np.full(len(side), -1)
        else:
            at = self.clock.start(time, 1) - 1 if self.delay is None else time + self.delay
        order, values = np.asarray(side["row"]) + self.measure.first_order, (side[each.slot] for each in self.columns)
        yield self.measure.place, only(self.measure.batch(keys, at, time, order, *values), has_key(keys))


@dataclass(eq=False)
class OutcomeStep(EnrichStep):
    """Adds an outcome, and when it became known: a 1 at its first match, and a 0 when its window closes."""

    measure: Next
    side_on: Sequence[EventColumn]
    where: Formula | None
    within: int
    logs: str  # as the spec spells them
    clock: Clock  # times are compared in its units
    end: int = NEVER  # its log is whole up to this time

    @property
    def side_columns(self) -> list[EventColumn]:
        """The columns of its own log that it reads, besides the time."""
        return [*self.side_on, *(self.where.inputs if self.where else ())]

    def settle(self, events: LogTimes, own: LogTimes, until: int | None) -> None:
        """Take in the end of its log; and the coarser unit, if the log's times and the events' differ in that."""
        units = {each.unit for each in (events, own) if each.lasts}
        unit = max(units) if len(units) > 1 else 1
        if self.within < unit:
            raise DataError(
                f"{self.measure.place}: the times of {'the events' if events.unit == unit else self.logs} go in steps "
                f"of {unit / SECOND:g} s, which is longer than `within`, so no match can be told to lie inside the "
                "window. Give finer times, or a longer `within`."
            )
        self.clock, self.end = replace(self.clock, unit=unit), own.end if until is None else until

    @property
    def closed(self) -> int:
        """The time of the last events whose windows have closed."""
        return self.clock.at(self.end + 1, -(self.within // self.clock.unit)) - 1 if self.end > -NEVER else -NEVER

    def queries(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        at = 1 - self.clock.start(np.asarray(rows["time"]))
        return pa.record_batch({"key": key_of(self.inputs, rows), "at": at, "row": rows["row"]})

    def facts(self, side: pa.RecordBatch) -> Entries:
        keys = key_of(self.side_on, side)
        wanted = has_key(keys) & (self.where.holds(side) if self.where else True)
        yield self.measure.place, only(self.measure.batch(keys, -np.asarray(side["time"])), wanted)

    def label(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Replace the time of each row's next match, which `measure` has added, by the outcome."""
        closes = self.clock.start(np.asarray(rows["time"]), self.within // self.clock.unit + 1) - 1
        first = np.asarray(rows[(own := self.columns[0]).slot])
        hit, known = first <= closes, np.where(closes <= self.end, closes, NEVER)
        known[hit] = self.clock.start(first[hit], 1) - 1
        return with_columns(rows.drop_columns(own.slot), (own.slot, own.known_at), [hit.astype(np.int32), known])


@dataclass(frozen=True)
class KeyFeature:
    """An entry of [[histories]] or [[counts]]: the `columns` that its measure makes of the values `of` earlier rows."""

    by: tuple[EventColumn, ...]
    measure: Measure
    columns: Sequence[EventColumn]
    of: Sequence[EventColumn]
    where: Formula | None

    @property
    def reads(self) -> list[EventColumn]:
        """The columns that its facts are made from."""
        return [*self.by, *self.of, *(self.where.inputs if self.where else ())]

    def facts(self, rows: pa.RecordBatch, keys: pa.Array, usable: NDArray[np.bool_], first: int) -> Entries:
        """Make facts of the `usable` rows that meet `where` and lack no value. Row 0 has the order `first`."""
        waits = (np.asarray(rows[slot]) for column in self.reads for slot in column.outcomes)
        at = reduce(np.maximum, waits, np.asarray(rows["time"]))
        values = [each.present(rows) if isinstance(self.measure, Recent) else each.numbers(rows) for each in self.of]
        usable = usable & (at < NEVER) & (self.where.holds(rows) if self.where else True)
        usable = reduce(np.logical_and, (cells.to_mask(each.is_valid()) for each in values), usable)
        terms = pa.record_batch({"key": keys, "at": at, "time": rows["time"], "order": np.asarray(rows["row"]) + first})
        terms = only(with_columns(terms, (each.slot for each in self.of), values), usable)
        return ((self.measure.place, facts) for facts in self.measure.facts(terms))


class FeatureGroup(EnrichStep):
    """Features that share a key, and so share one pass. Those of one `round` do not read each other."""

    def __init__(self, features: Sequence[KeyFeature], round: int = 0) -> None:
        super().__init__(features[0].by, [column for each in features for column in each.columns])
        self.features, self.round, self.measures = features, round, [each.measure for each in features]

    @staticmethod
    def by_key(features: Sequence[KeyFeature], round: int = 0) -> list["FeatureGroup"]:
        keys = dict.fromkeys(each.by for each in features)
        return [FeatureGroup([each for each in features if each.by == key], round) for key in keys]

    def entries(self, first: int, asking: DueRows, last: int, rows: pa.RecordBatch) -> Entries:
        """The queries of the `asking` rows, and the facts of all that are known before the time `last`."""
        keys = key_of(self.inputs, rows)
        queries = pa.record_batch({"key": keys, "at": rows["time"], "row": rows["row"]})
        yield QUERIES, only(queries, has_key(keys) & asking.mask(rows))
        yield from ((tag, before(facts, last)) for tag, facts in self.facts(first, NEVER, rows, keys))

    def facts(self, first: int, closed: int, rows: pa.RecordBatch, keys: pa.Array | None = None) -> Entries:
        """The facts of the rows up to the time `closed`. Row 0 has the order `first`."""
        keys = key_of(self.inputs, rows) if keys is None else keys
        usable = has_key(keys) & (np.asarray(rows["time"]) <= closed)
        for feature in self.features:
            yield from feature.facts(rows, keys, usable, first)
