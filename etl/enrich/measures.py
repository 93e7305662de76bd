"""What a key's facts add up to at a given time: one class for each kind of feature.

A measure answers queries from the facts that they see on a `Timeline`. It can also replace facts by a `summary`: a few
that give every later query the same answer. That is how a large key's slices, and a state's runs, go on from each
other.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich import kernels
from ctrmill.etl.enrich.blocks import only
from ctrmill.etl.enrich.clocks import NEVER, SECOND
from ctrmill.etl.enrich.columns import parts_of
from ctrmill.etl.enrich.timeline import Timeline, Visible
from ctrmill.formats.core.columns.arrays import Ints, join_lists, offsets_of
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import times

# Sums are kept in decimals, where adding and taking away are exact. Floats would depend on how the rows are cut.
_EXACT, _LARGEST_TERM = pa.decimal128(38, 12), 1e16


@dataclass(frozen=True)
class Measure(ABC):
    """One kind of feature, as the module describes it."""

    TIES: ClassVar[str | None] = None  # the field that orders a key's facts of one instant
    place: str  # in the spec, such as "counts.0"
    slots: Sequence[str]  # of the columns that it gives

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, pa.DataType]:
        """The columns that its facts have after `key` and `at`."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({"key": pa.string(), "at": pa.int64(), **self.fields})

    @property
    def width(self) -> int:
        """About how many bytes an answer takes."""
        return 16

    def batch(self, *columns: Any) -> pa.RecordBatch:
        return pa.record_batch(list(columns), schema=self.schema)

    def facts(self, terms: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Make facts of `key`, `at`, a row's own `time`, its `order` in the logs, and then its values."""
        yield self.batch(*terms.columns)

    def timeline(self, facts: Sequence[pa.RecordBatch]) -> Timeline:
        joined = (
            facts[0] if len(facts) == 1 else pa.concat_batches([pa.RecordBatch.from_pylist([], self.schema), *facts])
        )
        return Timeline(joined, self.TIES)

    @abstractmethod
    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        """A column for each of `slots`, with a row for each query."""

    @abstractmethod
    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        """The fewest facts that stand for all those of `line`, in queries from `now` on. None may be later."""


class Additive(Measure):
    """A measure that adds its facts up. So a fact is taken back by one with the other sign."""

    @abstractmethod
    def running(self, line: Timeline) -> list[pa.Array]:
        """For each place, the `fields` of one fact that stands for it and for all the earlier ones of its key."""


@dataclass(frozen=True)
class Total(Additive):
    """A count, a sum or a mean. A row leaves a window through a second fact, with the other sign."""

    over: int | None = None
    of: str | None = None  # the name of the column to add up
    is_exact: bool = False  # its terms go to `sum`. Small integers go to `count`, which is faster
    is_mean: bool = False

    @property
    def fields(self) -> Mapping[str, pa.DataType]:
        return {"count": pa.int64()} | ({"sum": _EXACT} if self.is_exact else {})

    def facts(self, terms: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if self.over:
            terms = only(terms, np.asarray(terms["at"]) < np.asarray(terms["time"]) + self.over)
        if self.of and not self.is_exact:
            terms = only(terms, np.asarray(terms[4]) != 0)
            values = [terms[4].cast(pa.int64())]
        else:
            values = [pa.repeat(1, len(terms)), *map(self._decimals, terms.columns[4:])]
        yield self.batch(terms["key"], terms["at"], *values)
        if self.over:
            yield self.batch(terms["key"], pc.add(terms["time"], self.over), *map(pc.negate, values))

    def _decimals(self, numbers: pa.Array) -> pa.Array:
        """Round each number, as it would be printed, to 12 decimals."""
        coded = numbers.dictionary_encode()
        distinct = np.asarray(coded.dictionary)
        for value in distinct[np.abs(distinct) > _LARGEST_TERM][:1]:
            raise DataError(
                f"{self.place}: '{self.of}' holds {value:g}, and the limit is {_LARGEST_TERM:g}. "
                "Scale or clip it under [columns]."
            )
        texts = pa.array(np.where(np.abs(distinct) < 1e-13, 0, distinct)).cast(pa.string())
        rounded = pc.round(texts.cast(pa.decimal256(60, 32)), _EXACT.scale, "half_towards_infinity")
        return rounded.cast(_EXACT).take(coded.indices)

    def _totals(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        counts = offsets_of(line["count"])
        found = [pa.array(counts[seen.ends] - counts[seen.starts])]
        if self.is_exact:  # a decimal is four words of 32 bits, which are added apart, and then carried
            terms, running = line.facts["sum"].take(line.rows()), np.zeros((len(counts), 4), np.int64)
            words = np.frombuffer(terms.buffers()[1] or b"", np.uint32, 4 * len(terms))
            np.cumsum(words.reshape(-1, 4), 0, np.int64, running[1:])
            sums = running[seen.ends] - running[seen.starts]
            for word in range(3):
                sums[:, word + 1] += sums[:, word] >> 32
            found.append(pa.Array.from_buffers(_EXACT, len(sums), [None, pa.py_buffer(sums.astype(np.uint32).ravel())]))
        return found

    def running(self, line: Timeline) -> list[pa.Array]:
        starts = np.repeat(line.bounds[:-1], np.diff(line.bounds))
        return self._totals(line, Visible(starts, np.arange(len(starts)) + 1, line.at))

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        return self.of_totals(*self._totals(line, seen))

    def of_totals(self, count: pa.Array, *exact: pa.Array) -> list[pa.Array]:
        """The answer, from the totals of its `fields`."""
        if not exact:
            return [count.cast(pa.float64(), safe=False) if self.of else count]
        total = exact[0].cast(pa.string()).cast(pa.float64())  # a direct cast may miss the nearest double
        return [pc.divide(total, pc.if_else(pc.equal(count, 0), None, count)) if self.is_mean else total]

    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        totals = self.batch(line.keys, line.whole().at, *self._totals(line, line.whole()))
        return only(totals, np.asarray(totals["count"]) != 0)


@dataclass(frozen=True)
class Decayed(Additive):
    """A count or a sum in which a row's part halves with each `half_life` since its own time."""

    TIES = "weight"  # floats must be added in one order, however they arrive
    half_life: int

    @property
    def fields(self) -> Mapping[str, pa.DataType]:
        return {"weight": pa.float64()}

    def _left(self, ages: Ints) -> kernels.Floats:
        return np.asarray(np.exp2(-np.maximum(ages, 0) / self.half_life))

    def facts(self, terms: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        weights = self._left(np.asarray(terms["at"]) - np.asarray(terms["time"]))
        yield self.batch(terms["key"], terms["at"], weights * (np.asarray(terms[4]) if terms.columns[4:] else 1))

    def _totals(self, line: Timeline) -> kernels.Floats:
        kernels.add_decayed(line.bounds, self._left(np.diff(line.at, prepend=0)), totals := line["weight"])
        return totals

    def running(self, line: Timeline) -> list[pa.Array]:
        return [pa.array(self._totals(line))]

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        totals, known = np.append(0, self._totals(line)), np.append(0, line.at)
        return [pa.array(totals[seen.ends] * self._left(seen.at - known[seen.ends]))]

    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        whole = line.whole()
        return self.batch(line.keys, whole.at, self._totals(line)[whole.ends - 1])


@dataclass(frozen=True)
class Extreme(Measure):
    """The largest value in a window, or with a `sign` of −1, the smallest. With no window, each `time` is 0."""

    sign: int
    over: int | None

    @property
    def fields(self) -> Mapping[str, pa.DataType]:
        return {"time": pa.int64(), "value": pa.float64()}

    def facts(self, terms: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        own = terms["time"] if self.over else pa.repeat(0, len(terms))
        yield self.batch(terms["key"], terms["at"], own, pc.add(terms[4], 0.0))  # which turns −0 into 0

    def _scan(self, line: Timeline, seen: Visible) -> tuple[Ints, Ints]:
        picks, kept = np.full(len(seen.at), -1), np.empty_like(line.at)
        values, oldest = self.sign * line["value"], seen.at - (self.over or NEVER)
        kernels.pick_largest(line.bounds, line["time"], values, oldest, *line.waiting(seen), picks, kept)
        return picks, kept

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        return [line.facts["value"].take(line.rows(self._scan(line, seen)[0]))]

    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        kept = self._scan(line, line.whole())[1]
        return _since(line.facts.take(line.rows(kept[kept >= 0])), now, self.over)


def _since(facts: pa.RecordBatch, now: int, over: int | None) -> pa.RecordBatch:
    return only(facts, np.asarray(facts["time"]) >= now - over) if over else facts


def _seconds(now: Ints, then: pa.Array) -> pa.Array:
    return pc.divide(pc.subtract(now, then).cast(pa.float64(), safe=False), float(SECOND))


@dataclass(frozen=True)
class Recent(Measure):
    """For each of `values`, a list from the `items` latest rows, oldest first; and with `ages`, one of their ages."""

    values: Mapping[str, pa.DataType] = field(default_factory=dict)  # by their names in the facts
    ages: bool = False
    items: int = 1
    over: int | None = None

    @property
    def fields(self) -> Mapping[str, pa.DataType]:
        return {"time": pa.int64(), "order": pa.int64(), **self.values}

    @property
    def width(self) -> int:
        return 16 * self.items * len(self.slots)

    def _picks(self, line: Timeline, seen: Visible) -> tuple[Ints, Ints]:
        offsets = offsets_of(np.minimum(seen.ends - seen.starts, self.items))
        picks, kept = np.empty(offsets[-1], np.int64), np.empty_like(line.at)
        waiting = line.waiting(seen)
        kernels.pick_latest(line.bounds, line["time"], line["order"], self.items, *waiting, offsets, picks, kept)
        return picks, offsets

    def _columns(self, line: Timeline, places: Ints, now: Ints) -> list[pa.Array]:
        rows = line.rows(places)
        found = [line.facts[name].take(rows) for name in self.values]
        return [*found, _seconds(now, line.facts["time"].take(rows))] if self.ages else found

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        picks, offsets = self._picks(line, seen)
        now = np.repeat(seen.at, np.diff(offsets)) if self.ages else seen.at
        return [join_lists(column, offsets) for column in self._columns(line, picks, now)]

    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        return _since(line.facts.take(line.rows(self._picks(line, line.whole())[0])), now, self.over)


@dataclass(frozen=True)
class Last(Recent):
    """A history of one row, as single values. They are null if there is no row in the window."""

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        places = np.full(len(seen.at), -1)
        places[seen.ends > 0] = self._picks(line, seen)[0]
        if self.over:
            places[np.append(line["time"], 0)[places] < seen.at - self.over] = -1
        return self._columns(line, places, seen.at)


@dataclass(frozen=True, kw_only=True)
class Joined(Recent):
    """The columns of a side table's last row, and then whether there is one. Repeated rows are refused."""

    TIES = "order"
    table: str
    on: Sequence[str]
    time: str | None
    first_order: int = 0  # a fact below it is from the state, and gives way to a row that is read again
    row_bytes: int = 0

    @property
    def width(self) -> int:
        return self.row_bytes

    def timeline(self, facts: Sequence[pa.RecordBatch]) -> Timeline:
        line = super().timeline(facts)
        new = np.flatnonzero(line["order"] >= self.first_order)
        codes, own = np.searchsorted(line.bounds, new, "right") - 1, line["time"][new]
        for at in np.flatnonzero((codes[1:] == codes[:-1]) & (own[1:] == own[:-1]))[:1]:
            parts = parts_of(line.keys.slice(codes[at], 1), len(self.on))
            shown = [f"{name} = {part[0].as_py()!r:.60}" for name, part in zip(self.on, parts, strict=True)]
            shown += [f"{self.time} = {times.isoformat(int(own[at]))}"] if self.time else []
            fix = "Keep one" + ("" if self.time else ", or give the join a `time` if they are versions of one row")
            count = ((codes == codes[at]) & (own == own[at])).sum()
            raise DataError(
                f"{self.place}: {self.table} has a repeated key, in {count:,} rows with {', '.join(shown)}. "
                f"A join would repeat events. {fix}."
            )
        return line

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        return [*self._columns(line, seen.ends - 1, seen.at), pa.array(seen.ends > 0)]


@dataclass(frozen=True)
class Next(Measure):
    """The time of the first fact after a query. Both give their times negated, which makes it the last before."""

    @property
    def fields(self) -> Mapping[str, pa.DataType]:
        return {}

    def answer(self, line: Timeline, seen: Visible) -> list[pa.Array]:
        return [pa.array(np.append(NEVER, -line.at)[seen.ends])]

    def summary(self, line: Timeline, now: int) -> pa.RecordBatch:
        return self.batch(line.keys, line.whole().at)
