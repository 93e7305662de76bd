"""Runs the steps of `enrich` on the few rows of a request.

An event gives its facts at once, as if no outcome will come: they become known when its window closes. An outcome
takes those back, and gives the right ones. So nothing waits for a timer, and either may arrive first, or late.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.etl.enrich.blocks import RowStep, only, with_columns
from ctrmill.etl.enrich.clocks import MINUTE, NEVER, SECOND
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn, has_key, key_of, likeness
from ctrmill.etl.enrich.kernels import hashed
from ctrmill.etl.enrich.live import inputs
from ctrmill.etl.enrich.live.inputs import Given, SentLog
from ctrmill.etl.enrich.live.shelves import Shelf
from ctrmill.etl.enrich.plan import EnrichPlan
from ctrmill.etl.enrich.state import EVENTS, INSTANT, StateRecord
from ctrmill.etl.enrich.steps import DerivedStep, EnrichStep, FeatureGroup, JoinStep, OutcomeStep
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.decoding.json_values import limit_repeats

RESENT = 10 * MINUTE  # for so long, a row with no time that comes again is taken for the same event
MARK, IS_NOW = "_ctrmill_mark", "_ctrmill_is_now"  # in a batch, beside `INSTANT` and what was sent

_HELD = "held"

Route = tuple[dict[str, EventColumn | None], set[EventColumn], list[EnrichStep]]


def _waits(columns: Iterable[EventColumn]) -> bool:
    return any(column.outcomes for column in columns)


def _batch(values: Given, rows: int = 0) -> pa.RecordBatch:
    """Repeat the shared values, as often as the longest column needs, or for so many rows."""
    first = np.zeros(rows or max(map(len, values.values())), np.int64)
    return pa.record_batch({name: own if len(own) == len(first) else own.take(first) for name, own in values.items()})


class Rules:
    """All that is fixed while one state of `enrich` and one version of the side tables are served.

    `outcomes` go by their names, and `joins` by their places in the spec.
    """

    def __init__(
        self,
        plan: EnrichPlan,
        events: SentLog,
        outcomes: Mapping[str, tuple[OutcomeStep, SentLog]],
        joins: Mapping[str, RowStep],
        record: StateRecord,
    ) -> None:
        self.plan, self.events, self.outcomes, self.joins = plan, events, outcomes, joins
        self.decimal, self._routes = record.reading.decimal, dict[object, Route]()
        self.knows_columns = record.run > 0  # of the events. With no state, it knows only those that the spec names
        self.end = record.end  # the state has all the events up to then
        # The end of its logs. It holds back the events after `end`, and any strays after this time.
        self.read_until = record.times[EVENTS].end if record.times else -NEVER
        coarse = (step.clock for step in plan.outcomes if step.clock.unit > 1 and self.end > -NEVER)
        # The time up to which neither an event nor an outcome can change anything.
        self.covered = min((clock.at(self.end) - 1 for clock in coarse), default=self.end)
        self.made = ColumnSet("the spec", [column for step in plan.steps for column in step.columns])
        self.for_facts = self.needed(column for feature in plan.features for column in feature.reads)
        self.logged = [column for column in events.columns if column in self.for_facts]
        # The features that read an outcome; the steps whose columns they wait for; and the slots that an event keeps,
        # to give its facts again when an outcome comes.
        self.waiting = FeatureGroup.by_key(waiting := [each for each in plan.features if _waits(each.reads)])
        self.labelling = [step for step in plan.steps if _waits(self.for_facts.intersection(step.columns))]
        read = chain(*(step.inputs for step in self.labelling), *(each.reads for each in waiting))
        self.kept = ["row", "time", *dict.fromkeys(column.slot for column in read if not column.outcomes)]

    def needed(self, wanted: Iterable[EventColumn]) -> set[EventColumn]:
        """These columns, and all that they are made from."""
        found = set(wanted)
        for step in reversed(self.plan.steps):
            found.update(() if found.isdisjoint(step.columns) else step.inputs)
        return found

    def find(self, name: str) -> EventColumn | None:
        return self.events.columns.find(name) or self.made.find(name)

    def route(self, names: tuple[str, ...], everything: bool) -> Route:
        """The named columns, all that they are made from, and the steps that make those."""
        if (names, everything) not in self._routes:
            chosen = {name: self.find(name) for name in names}
            chosen |= {column.name: column for column in self.made if everything and not column.outcomes}
            needed = self.needed(column for column in chosen.values() if column and not column.outcomes)
            steps = [step for step in self.plan.steps if not needed.isdisjoint(step.columns)]
            self._routes[names, everything] = chosen, needed, steps
        return self._routes[names, everything]

    def asked_for(self, names: Collection[str]) -> list[str]:
        """The columns that a caller sends, for the named ones to be made."""
        needed = self.needed(filter(None, map(self.find, names))) | {self.events.time}
        logged = [own.name for own in self.events.columns if own in needed]
        return logged + [own for own in names if not self.find(own)]

    def sent(self, outcome: str | None) -> SentLog:
        if outcome is not None and outcome not in self.outcomes:
            raise DataError(f"'outcome' is {outcome!r:.60}, and the spec has: {', '.join(self.outcomes) or 'none'}.")
        return self.events if outcome is None else self.outcomes[outcome][1]

    def batch(self, outcome: str | None, rows: Sequence[Mapping[str, Any]], given: Given, now: int) -> pa.RecordBatch:
        """The form in which rows are kept and applied: their columns, which are `given`, with times and marks."""
        given = (sent := self.sent(outcome)).named(given)
        spelled, instants, is_now = sent.timed(given, now)
        if outcome is None:  # the others are checked as they are taken in
            plain = (own for own in sent.columns if own.name in given and not pa.types.is_nested(own.type))
            sent.typed(given, (own for own in plain if own not in (*self.logged, sent.time)))
        else:
            step, names = self.outcomes[outcome][0], list(given)
            absent = [own for own in step.side_columns if not typed.top_columns([own.name], names)]
            for key in (own for own in absent if own in step.side_on):
                raise DataError(f"No row has '{key.name}', by which the outcome finds its events.")
            lacking = [sent.time] * bool(is_now.any()) + absent
            for name in (name for name in names if lacking and not sent.has(name)):  # it may be that one, misspelled
                raise DataError(
                    f"A row has no '{lacking[0].name}', and '{name:.100}' is no column of the outcome's log. "
                    "Mend that name, or leave it out."
                )
        extra = {INSTANT: instants, MARK: inputs.marks(rows), IS_NOW: is_now}
        return _batch(given | {sent.time.name: spelled} | {name: pa.array(own) for name, own in extra.items()})


@dataclass(frozen=True)
class LiveFeatures:
    """The rules and all the facts so far. It never changes: readers need no lock, and a bad batch leaves no trace."""

    rules: Rules
    shelves: Mapping[str, Shelf]  # each measure's by its place, and those that `_shelf` adds
    rows: int  # the order of the next event
    newest: int = -NEVER  # the time of the newest event that callers have sent
    last_held: int = -NEVER  # and of the last that the state holds back

    def _shelf(self, name: str) -> Shelf:
        return self.shelves.get(name) or Shelf()

    def changed(self, name: str, change: Callable[[Shelf], Shelf]) -> "LiveFeatures":
        return replace(self, shelves={**self.shelves, name: change(self._shelf(name))})

    def _added(self, entries: Iterable[tuple[str, pa.RecordBatch]], sign: int = 1) -> "LiveFeatures":
        shelves = dict(self.shelves)
        for name, facts in entries:
            shelves[name] = (shelves.get(name) or Shelf()).added(facts, self.newest, sign)
        return replace(self, shelves=shelves)

    def tidied(self, sealed: bool = False) -> "LiveFeatures":
        return replace(self, shelves={name: shelf.tidied(sealed) for name, shelf in self.shelves.items()})

    def _applied(self, step: EnrichStep, rows: pa.RecordBatch, needed: Collection[EventColumn]) -> pa.RecordBatch:
        """Add a step's columns to the rows, if any of them is needed."""
        if not any(column in needed for column in step.columns):
            return rows
        if isinstance(step, DerivedStep):
            return step.apply(rows)
        if isinstance(step, JoinStep):
            return self.rules.joins[step.measure.place](rows)
        if isinstance(step, OutcomeStep):
            queries = step.queries(rows)
            found = self.shelves[step.measure.place].answer(hashed(queries["key"]), np.array(queries["at"]))
            return step.label(with_columns(rows, step.measure.slots, found))
        assert isinstance(step, FeatureGroup)
        keys, at = hashed(key_of(step.inputs, rows)), np.array(rows["time"])
        measures = [own.measure for own in step.features if any(column in needed for column in own.columns)]
        found = [column for each in measures for column in self.shelves[each.place].answer(keys, at)]
        return with_columns(rows, (slot for each in measures for slot in each.slots), found)

    def values(self, given: Given, names: Iterable[str], now: int, everything: bool = False) -> dict[str, pa.Array]:
        """The named columns as `enrich` would write them, and with `everything`, all that the spec makes.

        A column that is made only from shared values is computed once, and is shared too.
        """
        rules, given, time = self.rules, self.rules.events.named(given), self.rules.events.time
        chosen, needed, steps = rules.route(tuple(names), everything)
        instants = rules.events.clock.start(np.array([now]))
        if time in needed or typed.top_columns([time.name], list(given)):
            given[time.name], instants, _ = rules.events.timed(given, now)
        if instants.min() < rules.end:
            raise DataError(f"'{time.name}' is before {times.isoformat(rules.end)}, where the state ends.")
        values = rules.events.typed(given, (column for column in rules.events.columns if column in needed))
        for step in steps:
            read = {own.slot: values[own.slot] for own in step.inputs}
            row = np.zeros(max(map(len, (instants, *read.values()))), np.int64)
            limit_repeats(read.values(), len(row))
            rows = self._applied(step, _batch({"row": pa.array(row), "time": pa.array(row + instants)} | read), needed)
            values |= {own.slot: rows[own.slot] for own in step.columns if own in needed}
        return {name: values[own.slot] if own in needed else typed.reached(given, name) for name, own in chosen.items()}

    def warm_up(self, now: int) -> None:
        """Take in made-up rows, ask about them, and forget them. That compiles the kernels before any request."""
        features, rules, now = self, self.rules, max(now, self.rules.read_until + SECOND, self.rules.end + 1)
        for at, outcome in enumerate([None, *rules.outcomes, None] * 2):
            plain = (own for own in rules.sent(outcome).columns if own.is_text or pa.types.is_integer(own.type))
            given = {own.name: pa.array(["1"]) for own in plain if own != rules.sent(outcome).time}
            with suppress(DataError, UsageError):
                features = features.taking(outcome, rules.batch(outcome, [{"": at}], given, now + at), now + at)[0]
                features.values(given, (), now + at + 1, everything=True)

    def _numbered(self, batch: pa.RecordBatch, values: dict[str, pa.Array]) -> pa.RecordBatch:
        return _batch({"row": pa.array(self.rows + np.arange(len(batch))), "time": batch[INSTANT]} | values, len(batch))

    def _rows(self, sent: SentLog, batch: pa.RecordBatch, columns: Iterable[EventColumn]) -> pa.RecordBatch:
        return self._numbered(batch, sent.typed(dict(zip(batch.schema.names, batch.columns, strict=True)), columns))

    def holding(self, held: pa.RecordBatch) -> "LiveFeatures":
        """Take in events that the state holds back, with their cells as they are. Callers may have sent them too."""
        rows = self._numbered(held, {column.slot: held[column.name] for column in self.rules.logged})
        marks = pa.record_batch({"key": likeness(self.rules.logged, rows), "at": rows["time"]})
        last = max(self.last_held, int(np.max(rows["time"])))
        return replace(self, last_held=last)._added([(_HELD, marks)])._with_events(rows)

    def taking(
        self, outcome: str | None, batch: pa.RecordBatch, now: int
    ) -> tuple["LiveFeatures", pa.RecordBatch, Counter[str]]:
        """Take in what `Rules.batch` made. Gives the next features, the new rows, and a count of each sort."""
        rules, name, sent = self.rules, f"marks of {outcome or ''}", self.rules.sent(outcome)
        at, marks = np.asarray(batch[INSTANT]), np.asarray(batch[MARK])
        late = at <= (rules.end if outcome is None else rules.covered)
        seen, order = self._shelf(name).has(marks, RESENT - at), np.lexsort((at, marks))  # the facts' times are negated
        seen[order[1:]] |= (np.diff(marks[order]) == 0) & (np.diff(at[order]) < RESENT)
        if outcome is None and at.min() <= self.last_held:
            seen |= self._shelf(_HELD).has(likeness(rules.logged, self._rows(sent, batch, rules.logged)), at + 1)
        if outcome is None:  # a log has these events under times of its own, which may be cut to the second
            seen |= (at < rules.read_until + SECOND) & batch[IS_NOW].to_numpy(zero_copy_only=False)
        batch = only(batch, ~(late | seen))
        counts = Counter(accepted=len(batch), repeated=int((seen & ~late).sum()), too_late=int(late.sum()))
        if not len(batch):
            return self, batch, counts
        taken = self._added([(name, pa.record_batch({"key": batch[MARK], "at": -np.asarray(batch[INSTANT])}))])
        if outcome is None:
            return taken._with_events(self._rows(sent, batch, rules.logged), now).tidied(), batch, counts
        step = rules.outcomes[outcome][0]
        return taken._with_outcomes(step, self._rows(sent, batch, step.side_columns)).tidied(), batch, counts

    def _with_events(self, rows: pa.RecordBatch, now: int = -NEVER) -> "LiveFeatures":
        rules, newest = self.rules, max(self.newest, min(int(np.asarray(rows["time"]).max()), now))
        taken = replace(self, rows=self.rows + len(rows), newest=newest)
        for step in rules.plan.steps:
            if isinstance(step, FeatureGroup):  # first, as a row sees the earlier ones of its own batch
                taken = taken._added(step.facts(0, NEVER, rows))
            rows = taken._applied(step, rows, rules.for_facts)
        return taken._added(self._open_events(rows))

    def _open_events(self, rows: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Facts that keep each event under the key of each outcome, for `_with_outcomes` to find."""
        for step in (step for step in self.rules.labelling if isinstance(step, OutcomeStep)):
            keys, kept = key_of(step.inputs, rows), {slot: rows[slot] for slot in self.rules.kept}
            events = pa.record_batch({"key": keys, "at": step.clock.start(np.asarray(rows["time"]))} | kept)
            yield f"events of {step.measure.place}", only(events, has_key(keys))

    def _with_outcomes(self, step: OutcomeStep, side: pa.RecordBatch) -> "LiveFeatures":
        """Take in an outcome's rows, and replace the facts of the events whose outcome they change."""
        ((place, facts),), (column,) = step.facts(side), step.columns
        if column not in self.rules.for_facts or not len(facts):
            return self
        taken, last = self._added([(place, facts)]), int(np.asarray(side["time"]).max())
        if not (found := self._shelf(f"events of {place}").before(hashed(facts["key"]), last + 1)):
            return taken
        old = new = pa.concat_batches(found).select(self.rules.kept)
        for each in self.rules.labelling:
            old, new = self._applied(each, old, each.columns), taken._applied(each, new, each.columns)
        names = column.slot, column.known_at
        differs = np.logical_or(*(np.asarray(old[name]) != np.asarray(new[name]) for name in names))
        for rows, sign in ((old, -1), (new, 1)) if differs.any() else ():
            for group in self.rules.waiting:
                taken = taken._added(group.facts(0, NEVER, only(rows, differs)), sign)
        return taken
