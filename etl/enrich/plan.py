"""Turns a spec into steps, in an order in which each finds the columns that it reads. No row is read here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from ctrmill.etl.enrich import measures
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.etl.enrich.formulas import Formula, names_in
from ctrmill.etl.enrich.reading import LogTable
from ctrmill.etl.enrich.spec import Count, Derived, Entry, History, Join, Outcome, Spec, microseconds
from ctrmill.etl.enrich.steps import DerivedStep, Feature, FeatureGroup, JoinStep, OutcomeStep
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.detecting.matching import name_key

T = TypeVar("T")

Round = list[FeatureGroup]  # features that do not read each other
Step = DerivedStep | JoinStep | OutcomeStep | Round

_SMALL_INTEGERS = pa.bool_(), pa.int8(), pa.int16(), pa.int32()


@dataclass(frozen=True)
class EnrichPlan:
    steps: list[Step]
    output: list[Column]

    def of_kind(self, kind: type[T]) -> list[T]:
        return [step for step in self.steps if isinstance(step, kind)]

    @property
    def rounds(self) -> list[Round]:
        return self.of_kind(list)

    @property
    def keys(self) -> list[FeatureGroup]:
        """For each key, its features from all the rounds."""
        return _grouped((group.by, each) for round in self.rounds for group in round for each in group.features)


def _grouped(features: Iterable[tuple[Sequence[Column], Feature]]) -> list[FeatureGroup]:
    groups: dict[tuple[Column, ...], list[Feature]] = {}
    for by, feature in features:
        groups.setdefault(tuple(by), []).append(feature)
    return [FeatureGroup(by, own) for by, own in groups.items()]


def names_read(entry: Entry) -> list[str]:
    """The names that an entry may take from the events."""
    if isinstance(entry, Derived):
        return names_in(entry.sql)
    if isinstance(entry, Join | Outcome):
        return list(entry.on)
    return [*entry.by, *entry.values, *names_in(entry.where)]


def _as_values(columns: Sequence[Column]) -> dict[str, pa.DataType]:
    """The names and types that columns have in facts, and so in a state."""
    return {f"of {column.name.casefold()}": column.type for column in columns}


def _taken(place: str, join: Join, table: LogTable) -> list[Column]:
    if join.columns is None:
        keys = [table.time, *(table.columns.find(name) for name in join.on)]
        return [column for column in table.columns if column not in keys and not column.is_member]
    found = {name: table.columns.find(name) for name in join.columns}
    for name, column in found.items():
        if column is None:
            raise UsageError(f"{place}.columns: {table.columns.lacks(name)}")
    return list(dict.fromkeys(filter(None, found.values())))


def names_made(place: str, entry: Entry, sides: Mapping[str, LogTable]) -> list[str]:
    if isinstance(entry, Join):
        return [entry.prefix + each.name for each in _taken(place, entry, sides[place])]
    return entry.names if isinstance(entry, History) else [entry.name]


class _Planner:
    def __init__(self, zone: str, events: LogTable, sides: Mapping[str, LogTable]) -> None:
        self.zone, self.sides = zone, sides
        self.columns = Columns(events.name, events.columns)
        self.made: dict[str, list[Column]] = {}  # by the place of their entry
        self.orders: dict[frozenset[Column], list[Column]] = {}  # a key's columns, in the order of its first use

    def step(self, place: str, entry: Derived | Join | Outcome) -> Step:
        if isinstance(entry, Derived):
            formula = Formula.of(entry.sql, self.columns, self.zone, place)
            outcomes = frozenset(slot for column in formula.inputs.values() for slot in column.outcomes)
            return DerivedStep(self._add(place, Column(entry.name, formula.expression.type, outcomes)), formula)
        table, on = self.sides[place], self._keys(entry.on, f"{place}.on")
        side_on = [table.use(name, f"{place}.on") for name in entry.on]
        if isinstance(entry, Join):
            taken = _taken(place, entry, table)
            table.used.update(taken)
            for column in taken:
                column.name, column.is_member = entry.prefix + column.name, False
                self._add(place, column, "Give the join a `prefix`, or list the `columns` to take")
            slots = [*(column.slot for column in taken), f"{place} matched"]
            joined = measures.Joined(place, slots, _as_values(taken), table=table.name, on=entry.on, time=entry.time)
            return JoinStep(joined, on, side_on, taken, microseconds("delay", entry.delay, 0) if entry.delay else None)
        where = self._condition(entry.where, table.columns, place)
        table.used.update(where.inputs.values() if where else ())
        column, within = self._add(place, Column(entry.name, pa.int32())), microseconds("within", entry.within)
        column.outcomes = frozenset([column.known_at])
        return OutcomeStep(measures.Next(place, [column.slot]), on, side_on, column, where, within, entry.logs)

    def feature(self, place: str, entry: History | Count) -> tuple[list[Column], Feature]:
        by = self._keys(entry.by, f"{place}.by")
        where = self._condition(entry.where, self.columns, place)
        key = f"{place}.{'of' if isinstance(entry, History) else entry.kind}"
        of = list(dict.fromkeys(self.columns.get(name, key) for name in entry.values))
        if len(of) < len(entry.values):
            raise UsageError(f"{key} names one column twice.")
        if isinstance(entry, History):
            kinds = zip(entry.names, [*(column.type for column in of), pa.float64()], strict=False)
            slots = [self._add(place, Column(name, pa.list_(kind))).slot for name, kind in kinds]
            measure: measures.Measure = measures.History(place, slots, _as_values(of), entry.ages, entry.max_items)
        else:
            measure = self._count(place, entry, of)
        return self.orders.setdefault(frozenset(by), by), Feature(measure, self.made[place], of, where)

    def _count(self, place: str, entry: Count, of: Sequence[Column]) -> measures.Measure:
        kind, over = entry.kind, microseconds("over", entry.over) if entry.over else None
        result = pa.int64() if kind == "count" and not entry.half_life else pa.float64()
        slots = [self._add(place, Column(entry.name, of[0].type if kind == "last" else result)).slot]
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

    def _condition(self, sql: str | None, columns: Columns, place: str) -> Formula | None:
        return None if sql is None else Formula.of(sql, columns, self.zone, f"{place}.where", condition=True)

    def _keys(self, names: tuple[str, ...], place: str) -> list[Column]:
        keys = [self.columns.get(name, place) for name in names]
        for key in keys:
            if key.outcomes:
                raise UsageError(
                    f"{place}: '{key.name}' depends on the row's own outcome, which is not known at its time, so the "
                    "result would leak the label. Use it in `where`, `of` or `sum` instead."
                )
        return keys

    def _add(self, place: str, column: Column, fix: str = "Choose another name") -> Column:
        self.made.setdefault(place, []).append(self.columns.add(column, place, fix))
        return column


def make(spec: Spec, events: LogTable, sides: Mapping[str, LogTable]) -> EnrichPlan:
    """Check the spec against the tables, and order its steps. `sides` has each join's and outcome's table, by place."""
    planner, pending = _Planner(spec.zone, events, sides), dict(spec.entries())
    makes = {place: set(map(name_key, names_made(place, entry, sides))) for place, entry in pending.items()}
    own = {column.name for column in events.columns}
    reads = {
        place: {name_key(name) for name in names_read(entry) if name not in own} for place, entry in pending.items()
    }
    steps: list[Step] = []
    while pending:
        ready = {
            place: entry
            for place, entry in pending.items()
            if not any(reads[place] & makes[other] for other in pending if other != place)
        }
        if not ready:
            raise UsageError(f"Some of {', '.join(pending)} need each other's columns, in a circle. Break it.")
        # Features wait until nothing else can run, so that as many as possible share their passes.
        if others := {place: entry for place, entry in ready.items() if not isinstance(entry, History | Count)}:
            steps += [planner.step(place, entry) for place, entry in others.items()]
        else:
            features = (planner.feature(at, each) for at, each in ready.items() if isinstance(each, History | Count))
            steps.append(_grouped(features))
        pending = {place: entry for place, entry in pending.items() if place not in (others or ready)}
    events.used.update(events.columns)
    made = (column for place, _ in spec.entries() for column in planner.made.get(place, ()))
    return EnrichPlan(steps, [*(column for column in events.columns if not column.is_member), *made])
