"""Turns a spec into steps, in an order in which each finds the columns that it reads. No row is read here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from pyspark.sql import SparkSession, types

from ctrmill.etl.enrich import expressions
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.etl.enrich.reading import LogTable
from ctrmill.etl.enrich.spec import Count, Derived, Entry, Feature, History, Join, Outcome, Spec, microseconds
from ctrmill.etl.enrich.steps import Aggregate, AggregateGroup, DerivedStep, JoinStep, OutcomeStep
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.detecting.matching import name_key

T = TypeVar("T")

Round = list[AggregateGroup]  # features that do not read each other
Step = DerivedStep | JoinStep | OutcomeStep | Round


@dataclass(frozen=True)
class EnrichPlan:
    steps: list[Step]
    output: list[Column]

    def of_kind(self, kind: type[T]) -> list[T]:
        return [step for step in self.steps if isinstance(step, kind)]

    @property
    def rounds(self) -> list[Round]:
        return self.of_kind(list)


def names_read(entry: Entry) -> list[str]:
    """The names that an entry may take from the events."""
    if isinstance(entry, Derived):
        return expressions.names_in(entry.sql)
    if isinstance(entry, Join | Outcome):
        return list(entry.on)
    value = entry.of if isinstance(entry, History) else entry.sum
    return [*entry.by, *([value] if value else []), *expressions.names_in(entry.where or "")]


class _Planner:
    def __init__(self, spark: SparkSession, events: LogTable, sides: Mapping[str, LogTable]) -> None:
        self.spark, self.sides = spark, sides
        self.columns = Columns(events.name, events.columns)
        self.made: dict[str, list[Column]] = {}  # by the place of their entry

    def names_made(self, place: str, entry: Entry) -> list[str]:
        if isinstance(entry, Join):
            return [entry.prefix + each.name for each in self._taken(place, entry)]
        return [entry.name]

    def step(self, place: str, entry: Derived | Join | Outcome) -> Step:
        if isinstance(entry, Derived):
            expression = expressions.parse(self.spark, entry.sql, self.columns, place)
            return DerivedStep(self._add(place, Column(entry.name, expression.type, expression.outcomes)), expression)
        table, on = self.sides[place], self._keys(entry.on, f"{place}.on")
        side_on = [table.use(name, f"{place}.on") for name in entry.on]
        if isinstance(entry, Join):
            taken = self._taken(place, entry)
            table.used.update(taken)
            for column in taken:
                column.name = entry.prefix + column.name
                column.is_time = False  # in the events' frame, `time` is the event's
                self._add(place, column, "Give the join a `prefix`, or list the `columns` to take")
            return JoinStep(place, table, on, side_on, taken, Column("", types.BooleanType()))
        where = self._condition(entry.where, table.columns, place)
        table.used.update(column for column, _ in (where.inputs.values() if where else ()))
        column = self._add(place, Column(entry.name, types.IntegerType()))
        column.outcomes = frozenset([column])
        return OutcomeStep(place, column, table, on, side_on, where, microseconds("within", entry.within))

    def round(self, entries: Mapping[str, History | Count]) -> Round:
        groups: dict[frozenset[Column], list[Aggregate]] = {}
        for place, entry in entries.items():
            feature = self._feature(place, entry)
            groups.setdefault(frozenset(feature.by), []).append(feature)
        # Lists make rows wide, so they are added last.
        ordered = sorted(groups.values(), key=lambda features: sum(each.items or 0 for each in features))
        return [AggregateGroup(features[0].by, features) for features in ordered]

    def _feature(self, place: str, entry: History | Count) -> Aggregate:
        by, where = self._keys(entry.by, f"{place}.by"), self._condition(entry.where, self.columns, place)
        if isinstance(entry, History):
            of = self.columns.get(entry.of, f"{place}.of")
            column = self._add(place, Column(entry.name, types.ArrayType(of.type)))
            return Aggregate(place, column, by, of, where, items=entry.max_items)
        summed = None if entry.sum is None else self.columns.get(entry.sum, f"{place}.sum")
        if summed:
            if not isinstance(summed.type, types.NumericType | types.BooleanType | types.StringType):
                raise UsageError(f"{place}.sum: '{summed.name}' holds {summed.type.simpleString()}, and not numbers.")
            summed.take_as_number(f"{place}.sum")
        column = self._add(place, Column(entry.name, types.DoubleType() if summed else types.LongType()))
        return Aggregate(
            place, column, by, summed, where, over=microseconds("over", entry.over) if entry.over else None
        )

    def _condition(self, sql: str | None, columns: Columns, place: str) -> expressions.Expression | None:
        return None if sql is None else expressions.parse(self.spark, sql, columns, f"{place}.where", condition=True)

    def _keys(self, names: tuple[str, ...], place: str) -> list[Column]:
        keys = [self.columns.get(name, place) for name in names]
        for key in keys:
            if key.outcomes:
                raise UsageError(
                    f"{place}: '{key.name}' depends on the row's own outcome, which is not known at its time, so the "
                    "result would leak the label. Use it in `where`, `of` or `sum` instead."
                )
        return keys

    def _taken(self, place: str, join: Join) -> list[Column]:
        table = self.sides[place]
        if join.columns is None:
            keys = [table.time, *(table.columns.find(name) for name in join.on)]
            return [column for column in table.columns if column not in keys and not column.is_member]
        found = {name: table.columns.find(name) for name in join.columns}
        for name, column in found.items():
            if column is None:
                raise UsageError(f"{place}.columns: {table.columns.lacks(name)}")
        return list(dict.fromkeys(filter(None, found.values())))

    def _add(self, place: str, column: Column, fix: str = "Choose another name") -> Column:
        self.made.setdefault(place, []).append(self.columns.add(column, place, fix))
        return column


def make(spark: SparkSession, spec: Spec, events: LogTable, sides: Mapping[str, LogTable]) -> EnrichPlan:
    """Check the spec against the tables, and order its steps. `sides` has each join's and outcome's table, by place."""
    planner, pending = _Planner(spark, events, sides), dict(spec.entries())
    makes = {place: set(map(name_key, planner.names_made(place, entry))) for place, entry in pending.items()}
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
        if others := {place: entry for place, entry in ready.items() if not isinstance(entry, Feature)}:
            steps += [planner.step(place, entry) for place, entry in others.items()]
        else:
            steps.append(planner.round({place: each for place, each in ready.items() if isinstance(each, Feature)}))
        pending = {place: entry for place, entry in pending.items() if place not in (others or ready)}
    events.used.update(events.columns)
    made = (column for place, _ in spec.entries() for column in planner.made.get(place, ()))
    return EnrichPlan(steps, [*(column for column in events.columns if not column.is_member), *made])
