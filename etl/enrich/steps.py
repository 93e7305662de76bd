"""The steps that add columns to the events. Each takes a frame, and gives it back with the same rows.

A frame has `row`, a row's number in the logs, `time`, in microseconds since 1970, and the `Column`s made so far.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, functions, types

from ctrmill.etl.enrich import timeline
from ctrmill.etl.enrich.columns import Column, key_of
from ctrmill.etl.enrich.expressions import Expression
from ctrmill.etl.enrich.reading import Loaded, LogTable
from ctrmill.etl.enrich.timeline import Measure, Recent, Slices, Total
from ctrmill.formats.core.errors import DataError

# Sums are kept in decimals, where adding and taking away are exact. Floats would depend on how the rows are cut.
_EXACT = "decimal(38, 12)"
_LARGEST_TERM = 1e16
_BROADCAST_ROWS = 50_000  # a joined table up to this size is sent whole to each executor
_SMALL_INTEGERS = types.BooleanType | types.ByteType | types.ShortType | types.IntegerType


def keyed(frame: DataFrame, by: Sequence[Column], at: str = "time") -> DataFrame:
    """`frame` with the columns `key` and `at`, which `timeline` needs."""
    return frame.selectExpr("*", f"{key_of(by)} as key", f"{at} as at")


@dataclass(frozen=True)
class Context:
    """What steps share while a job runs."""

    tables: Mapping[LogTable, Loaded]
    events: Loaded
    cache: Callable[[DataFrame], DataFrame]

    def cached(self, frame: DataFrame) -> DataFrame:
        """`frame`, for a step that reads it several times. The events as they were read are cached already."""
        return frame if frame is self.events.frame else self.cache(frame)

    def slices(self, rows: DataFrame) -> Slices:
        return Slices.of(rows, self.events.rows)


@dataclass(frozen=True)
class DerivedStep:
    column: Column
    expression: Expression

    def apply(self, frame: DataFrame, _: Context) -> DataFrame:
        return self.expression.add_to(frame, self.column.sql)


@dataclass(frozen=True)
class JoinStep:
    """Adds the columns of a side table's matching row: its only one, or its last before the event."""

    place: str
    table: LogTable
    on: Sequence[Column]
    side_on: Sequence[Column]
    taken: Sequence[Column]
    matched: Column

    def apply(self, frame: DataFrame, context: Context) -> DataFrame:
        names = [name for column in self.taken for name in column.stored]
        side = context.tables[self.table].frame.selectExpr("*", f"{key_of(self.side_on)} as key")
        side = side.where("key is not null")
        self._refuse_repeats(side)
        found = f"struct({', '.join(['true as any', *names])}) as found"
        if self.table.time is None:
            if context.tables[self.table].rows <= _BROADCAST_ROWS:
                side = side.hint("broadcast")
            joined = frame.selectExpr("*", f"{key_of(self.on)} as key").join(
                side.selectExpr("key", found), "key", "left"
            )
        else:
            rows = keyed(context.cached(frame), self.on)
            facts = side.selectExpr("key", "time as at", "row as n", found)
            joined = timeline.as_of(rows, facts, [Recent("found")], context.slices(rows))
        added = (f"found.{name} as {name}" for name in names)
        return joined.selectExpr(*frame.columns, *added, f"found is not null as {self.matched.sql}")

    def _refuse_repeats(self, side: DataFrame) -> None:
        shown = [*self.side_on, *([self.table.time] if self.table.time else [])]
        first = f"min(struct(row, {', '.join(f'string({each.sql})' for each in shown)}))"
        groups = side.groupBy("key", "time").agg(
            functions.expr("count(*) as times"), functions.expr(f"{first} as first")
        )
        for repeated in groups.where("times > 1").orderBy("first").take(1):
            key = ", ".join(
                f"{each.name} = {value!r:.60}" for each, value in zip(shown, repeated["first"][1:], strict=True)
            )
            fix = "Keep one" + (
                "" if self.table.time else ", or give the join a `time` if they are versions of one row"
            )
            raise DataError(
                f"{self.place}: {self.table.name} has a repeated key, in {repeated['times']:,} rows with {key}. "
                f"A join would repeat events. {fix}."
            )


@dataclass(frozen=True)
class OutcomeStep:
    """Adds an outcome, and when it became known: a 1 at its first match, and a 0 when its window closes."""

    place: str
    column: Column
    table: LogTable
    on: Sequence[Column]
    side_on: Sequence[Column]
    where: Expression | None
    within: int

    def apply(self, frame: DataFrame, context: Context) -> DataFrame:
        side = context.tables[self.table].frame
        if self.where:
            side = self.where.add_to(side, "wanted").where("wanted")
        # With time reversed, the last fact before a row is the first outcome at or after it.
        facts = side.selectExpr(f"{key_of(self.side_on)} as key", "-time as at", "row as n", "time as next")
        rows = keyed(context.cached(frame), self.on, "1 - time")
        closes = f"time + {self.within}L"
        return timeline.as_of(rows, facts, [Recent("next")], context.slices(rows)).selectExpr(
            *frame.columns,
            f"if(next <= {closes}, 1, 0) as {self.column.sql}",
            f"least(next, {closes}) as {self.column.known_at}",
        )


@dataclass(frozen=True)
class Aggregate:
    """A history of `items` values, or else a count or a sum."""

    place: str
    column: Column
    by: Sequence[Column]
    of: Column | None
    where: Expression | None
    items: int | None = None
    over: int | None = None

    @property
    def measure(self) -> Measure:
        if self.items is None:
            return Total(self.column.sql)
        return Recent(self.column.sql, None if self.is_late else self.items)

    @property
    def known_at(self) -> str:
        """SQL for the time after which a row's part in it may be seen."""
        outcomes = {outcome for read in (self.of, self.where) if read for outcome in read.outcomes}
        times = sorted(each.known_at for each in outcomes)
        return f"greatest(time, {', '.join(times)})" if times else "time"

    @property
    def is_late(self) -> bool:
        return self.known_at != "time"

    @property
    def is_real_sum(self) -> bool:
        return not (self.items or self.of is None or isinstance(self.of.type, _SMALL_INTEGERS))

    def add_value(self, frame: DataFrame) -> DataFrame:
        """`frame` with what each row adds, or null, under the name of the column."""
        if self.of is None:
            value = "1L"
        elif self.items:
            value = self.of.as_present()
        else:
            value = f"cast({self.of.as_number()} as {_EXACT})" if self.is_real_sum else f"bigint({self.of.sql})"
        conditions = ["wanted" if self.where else "true"]
        if self.over and self.is_late:
            conditions.append(f"{self.known_at} < time + {self.over}L")
        marked = self.where.add_to(frame, "wanted") if self.where else frame
        return marked.selectExpr(*frame.columns, f"if({' and '.join(conditions)}, {value}, null) as {self.column.sql}")

    @property
    def result(self) -> str:
        empty = "array()" if self.items else "0"
        return f"cast(coalesce({self.column.sql}, {empty}) as {self.column.type.simpleString()}) as {self.column.sql}"


@dataclass(frozen=True)
class AggregateGroup:
    """The histories and counts that share a key, and so share one pass."""

    by: Sequence[Column]
    features: Sequence[Aggregate]

    def check(self, events: DataFrame) -> None:
        for each in self.features:
            if each.is_real_sum and each.of:
                number = each.of.as_number()
                for (value,) in events.where(f"abs({number}) > {_LARGEST_TERM}").selectExpr(number).take(1):
                    raise DataError(
                        f"{each.place}.sum: '{each.of.name}' holds {value:g}, and the limit is {_LARGEST_TERM:g}. "
                        "Scale or clip it under [columns]."
                    )

    def compute(self, rows: DataFrame, events: DataFrame, slices: Slices, end: int) -> DataFrame:
        """`rows`, which have `key` and `at`, with each feature of the `events`. No row asks after `end` + 1."""
        for each in self.features:
            events = each.add_value(events)
        events = events.selectExpr("*", f"{key_of(self.by)} as key", "row as n")
        changes: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by the time at which they happen
        facts = []
        for each in self.features:
            name = each.column.sql
            if each.items and each.is_late:
                late = events.selectExpr("key", f"{each.known_at} as at", "n", "time", name)
                facts.append(timeline.lists_by_event_time(late, name, each.items, slices))
                continue
            changes[each.known_at][name] = name
            if each.over:  # a row leaves the window as a second fact, with the other sign
                changes[f"time + {each.over}L"][name] = f"-{name} as {name}"
        for at, values in changes.items():
            counted = events.where(f"{at} <= {end}L and ({' or '.join(f'{name} is not null' for name in values)})")
            facts.append(counted.selectExpr("key", f"{at} as at", "n", *values.values()))
        found = timeline.as_of(rows, timeline.union(facts), [each.measure for each in self.features], slices)
        kept = (name for name in rows.columns if name not in ("key", "at"))
        return found.selectExpr(*kept, *(each.result for each in self.features))
