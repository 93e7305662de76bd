"""Turns a spec into steps, in an order in which each finds the columns that it reads. No row is read here."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import pyarrow as pa

from ctrmill.etl.enrich import measures
from ctrmill.etl.enrich.clocks import Clock, LogTimes
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.expressions.formula import Formula, names_in
from ctrmill.etl.enrich.reading import LoadedLog, LogTable
from ctrmill.etl.enrich.spec import (
    CountSpec,
    DerivedSpec,
    Entry,
    HistorySpec,
    JoinSpec,
    OutcomeSpec,
    Spec,
    microseconds,
)
from ctrmill.etl.enrich.state import EVENTS
from ctrmill.etl.enrich.steps import DerivedStep, EnrichStep, FeatureGroup, JoinStep, KeyFeature, OutcomeStep
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.detecting.matching import name_key

T = TypeVar("T")

_SMALL_INTEGERS = pa.bool_(), pa.int8(), pa.int16(), pa.int32()


def names_read(entry: Entry, heads: bool = True) -> list[str]:
    """The names that an entry takes from the events, with `heads` as for `names_in`."""
    if isinstance(entry, DerivedSpec):
        return names_in(entry.sql, heads)
    if isinstance(entry, JoinSpec | OutcomeSpec):
        return list(entry.on)
    return [*entry.by, *entry.values, *names_in(entry.where, heads)]


def _as_values(columns: Sequence[EventColumn]) -> dict[str, pa.DataType]:
    """The names and types that columns have in facts, and so in a state."""
    return {f"of {column.name.casefold()}": column.type for column in columns}


def _taken(place: str, join: JoinSpec, table: LogTable) -> list[EventColumn]:
    """The columns that a join takes from its table."""
    if join.columns is None:
        keys = [table.time, *(table.columns.find(name) for name in join.on)]
        return [column for column in table.columns if column not in keys and not column.is_member]
    return list(dict.fromkeys(table.columns.get(name, f"{place}.columns", nested=True) for name in join.columns))


def names_made(place: str, entry: Entry, sides: Mapping[str, LogTable]) -> list[str]:
    """The names of the columns that an entry adds."""
    if isinstance(entry, JoinSpec):
        return [entry.prefix + each.name for each in _taken(place, entry, sides[place])]
    return entry.names if isinstance(entry, HistorySpec) else [entry.name]


class EnrichPlan:
    """The `steps` of a spec, checked against the tables. `sides` has each join's and outcome's table, by its place."""

    def __init__(self, spec: Spec, events: LogTable, sides: Mapping[str, LogTable]) -> None:
        self._zone, self._columns = spec.zone, ColumnSet(events.name, events.columns)
        self._made: dict[str, list[EventColumn]] = {place: [] for place in spec.entries}
        self._orders: dict[frozenset[EventColumn], tuple[EventColumn, ...]] = {}  # each key's, as at its first use
        self.steps: list[EnrichStep] = []
        pending, own = spec.entries, {column.name for column in events.columns}
        makes = {place: set(map(name_key, names_made(place, entry, sides))) for place, entry in pending.items()}
        reads = {at: set(map(name_key, set(names_read(each)) - own)) for at, each in pending.items()}
        while pending:
            ready = [at for at in pending if not any(reads[at] & makes[other] for other in pending if other != at)]
            if not ready:
                raise UsageError(f"Some of {', '.join(pending)} need each other's columns, in a circle. Break it.")
            features = {at: each for at in ready if isinstance(each := pending[at], HistorySpec | CountSpec)}
            # Features wait until nothing else can run, so that as many as possible share their passes.
            if others := [at for at in ready if at not in features]:
                self.steps += [self._step(at, pending.pop(at), sides) for at in others]
            else:
                self.steps += FeatureGroup.by_key([self._feature(*each) for each in features.items()], len(self.steps))
                pending = {at: each for at, each in pending.items() if at not in features}
        events.used.update(events.columns)
        made = (column for columns in self._made.values() for column in columns)
        self.output = [*(column for column in events.columns if not column.is_member), *made]
        self.joins, self.outcomes = self.of_kind(JoinStep), self.of_kind(OutcomeStep)
        self.features = [each for group in self.of_kind(FeatureGroup) for each in group.features]
        self.keys = FeatureGroup.by_key(self.features)  # for each key, its features from all the rounds

    def condition(self, sql: str | None) -> Formula | None:
        """Check the spec's own `where`, which may read any column of the output."""
        return self._condition(sql, self._columns, "spec")

    def of_kind(self, kind: type[T]) -> list[T]:
        return [step for step in self.steps if isinstance(step, kind)]

    def settle(
        self, sides: Mapping[str, LoadedLog], seen: Mapping[str, LogTimes], first: int, until: int | None
    ) -> None:
        """Tell the joins and outcomes what reading has shown. `first` is the order of this run's first row."""
        for join in self.joins:
            join.settle((side := sides[join.measure.place]).times, side.row_bytes, first)
        for label in self.outcomes:
            label.settle(seen[EVENTS], seen[label.measure.place], until)

    def _step(self, place: str, entry: Entry, sides: Mapping[str, LogTable]) -> EnrichStep:
        if isinstance(entry, DerivedSpec):
            formula = Formula.of(entry.sql, self._columns, self._zone, place)
            outcomes = frozenset(slot for column in formula.inputs for slot in column.outcomes)
            column = self._add(place, EventColumn(entry.name, formula.type, outcomes))
            return DerivedStep(formula.inputs, [column], formula)
        assert isinstance(entry, JoinSpec | OutcomeSpec)
        table, on, clock = sides[place], self._keys(entry.on, f"{place}.on"), Clock(self._zone)
        side_on = [table.columns.get(name, f"{place}.on") for name in entry.on]
        if isinstance(entry, JoinSpec):
            table.used.update(side_on, taken := _taken(place, entry, table))
            for column in taken:
                column.name, column.is_member = entry.prefix + column.name, False
                self._add(place, column, "Give the join a `prefix`, or list the `columns` to take")
            slots = [*(column.slot for column in taken), f"{place} matched"]
            joined = measures.Joined(place, slots, _as_values(taken), table=table.name, on=entry.on, time=entry.time)
            delay = microseconds("delay", entry.delay, 0) if entry.delay else None
            return JoinStep(on, taken, joined, side_on, delay, clock)
        where, within = self._condition(entry.where, table.columns, place), microseconds("within", entry.within)
        column = self._add(place, EventColumn(entry.name, pa.int32()))
        column.outcomes = frozenset([column.known_at])
        step = OutcomeStep(on, [column], measures.Next(place, [column.slot]), side_on, where, within, entry.logs, clock)
        table.used.update(step.side_columns)
        return step

    def _feature(self, place: str, entry: HistorySpec | CountSpec) -> KeyFeature:
        by = self._keys(entry.by, f"{place}.by")
        where = self._condition(entry.where, self._columns, place)
        key = f"{place}.{'of' if isinstance(entry, HistorySpec) else entry.kind}"
        of = list(dict.fromkeys(self._columns.get(name, key) for name in entry.values))
        if len(of) < len(entry.values):
            raise UsageError(f"{key} names one column twice.")
        if isinstance(entry, HistorySpec):
            kinds = zip(entry.names, [*(column.type for column in of), pa.float64()], strict=False)
            slots = [self._add(place, EventColumn(name, pa.list_(kind))).slot for name, kind in kinds]
            measure: measures.Measure = measures.Recent(place, slots, _as_values(of), entry.ages, entry.max_items)
        else:
            measure = self._count(place, entry, of)
        return KeyFeature(self._orders.setdefault(frozenset(by), by), measure, self._made[place], of, where)

    def _count(self, place: str, entry: CountSpec, of: Sequence[EventColumn]) -> measures.Measure:
        kind, over = entry.kind, microseconds("over", entry.over) if entry.over else None
        result = pa.int64() if kind == "count" and not entry.half_life else pa.float64()
        slots = [self._add(place, EventColumn(entry.name, of[0].type if kind == "last" else result)).slot]
        if kind in ("last", "since_last"):
            return measures.Last(place, slots, _as_values(of), entry.since_last, over=over)
        for column in of:
            if pa.types.is_temporal(column.type) or column.type == pa.binary():
                raise UsageError(f"{place}.{kind}: '{column.name}' holds {column.type}, and not numbers.")
            column.take_as_number(f"{place}.{kind}")
        if kind in ("min", "max"):
            return measures.Extreme(place, slots, 1 if kind == "max" else -1, over)
        if entry.half_life:
            return measures.Decayed(place, slots, microseconds("half_life", entry.half_life))
        is_exact = kind == "mean" or any(column.type not in _SMALL_INTEGERS for column in of)
        return measures.Total(place, slots, over, of[0].name if of else None, is_exact, kind == "mean")

    def _condition(self, sql: str | None, columns: ColumnSet, place: str) -> Formula | None:
        return None if sql is None else Formula.of(sql, columns, self._zone, f"{place}.where", condition=True)

    def _keys(self, names: tuple[str, ...], place: str) -> tuple[EventColumn, ...]:
        keys = tuple(self._columns.get(name, place) for name in names)
        for key in (key for key in keys if key.outcomes):
            raise UsageError(
                f"{place}: '{key.name}' depends on the row's own outcome, which is not known at its time, so the "
                "result would leak the label. Use it in `where`, `of` or `sum` instead."
            )
        return keys

    def _add(self, place: str, column: EventColumn, fix: str = "Choose another name") -> EventColumn:
        if any(each.name.casefold() == column.name.casefold() for each in self._columns):
            raise UsageError(f"{place}: there is already a column '{column.name}'. {fix}.")
        self._columns.append(column)
        self._made[place].append(column)
        return column
