"""Reads a state of `enrich` and the side tables. It takes no lock, and writes nothing beside them."""

import posixpath
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines.base import Batches, Engine
from ctrmill.etl.engines.local import LocalEngine
from ctrmill.etl.enrich import blocks, expressions, job, lookups, plan, reading
from ctrmill.etl.enrich import state as states
from ctrmill.etl.enrich.clocks import NEVER, SECOND, Clock, Times
from ctrmill.etl.enrich.columns import Column, Columns
from ctrmill.etl.enrich.live.features import INSTANT, Features, Rules
from ctrmill.etl.enrich.live.inputs import Sent
from ctrmill.etl.enrich.live.shelves import Segment, Shelf
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.reading import LogTable
from ctrmill.etl.enrich.spec import Derived, Join, Outcome, Spec, stated
from ctrmill.etl.enrich.state import EVENTS, Progress, State
from ctrmill.etl.enrich.steps import JoinStep, OutcomeStep
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.times import TimeFormat
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import find_files


def _table(name: str, columns: Iterable[Column], time: str, format: str | None, zone: str) -> LogTable:
    """A log whose rows callers will send."""
    spelling = TimeFormat(stated(format), zone)
    table = LogTable(name, [], [], lambda _: [], Columns(name, columns), {}, "", spelling, None)
    table.time = table.use(time, "time")
    table.time.time_format = spelling
    return table


def _texts(names: Iterable[str], made: Collection[str] = ()) -> list[Column]:
    """Columns for a log whose types are not known."""
    distinct = {name_key(name): name for name in names if name_key(name) not in map(name_key, made)}
    return [Column(name, pa.string(), is_read=True, is_member="." in name) for name in distinct.values()]


def _named_in(spec: Spec, sides: dict[str, LogTable]) -> list[Column]:
    """The events' columns, as far as the spec tells them."""
    read, made = [spec.time], []
    for place, entry in spec.entries():
        if isinstance(entry, Join | Outcome):
            read += entry.on
        else:
            read += [] if isinstance(entry, Derived) else [*entry.by, *entry.values]
            read += expressions.names_read((entry.sql if isinstance(entry, Derived) else entry.where) or "true")
        made += plan.names_made(place, entry, sides)
    return _texts(read, made)


def _segments(measure: Measure, _: int, batches: Batches) -> list[Segment]:
    return [each for _, facts in blocks.receive(batches) for each in Shelf(measure).added(facts, -NEVER).segments]


def _shelf(engine: Engine, state: State, measure: Measure) -> Shelf:
    found = (engine.run("Loading", own.dataset, partial(_segments, measure)) for own in state.facts(engine, [measure]))
    segments, empty = [each for tasks in found for own in tasks for each in own], Shelf(measure)
    return Shelf(measure, tuple(empty.merged(segments) if segments[1:] else segments))


@dataclass(frozen=True)
class Files:
    """Where a server's features start from."""

    spec: str  # the path of the spec, which names the side tables
    state: str | None  # the folder of `enrich --state`

    def _read(self) -> tuple[Spec, dict[str, str]]:
        spec = documents.check(Spec, documents.read_toml(self.spec), self.spec)
        return spec, spec.side_paths(posixpath.dirname(self.spec))

    @property
    def has_state(self) -> bool:
        return self.state is not None and files.exists(files.join(self.state, states.NAME))

    def stamp(self) -> object:
        """A value that changes when the spec, the state or the table of a join does."""
        (spec, paths), sides = self._read(), Progress(Times(), ())
        for join in spec.joins:
            sides.to_open(find_files([paths[join.logs]], Reading()))
        return (
            spec,
            sides.marks,
            self.state and self.has_state and files.read_bytes(files.join(self.state, states.NAME)),
        )

    def load(self) -> Features:
        """The features just after the state's logs end; with no state, empty ones."""
        (spec, paths), has_state = self._read(), self.has_state
        with ExitStack() as stack:
            empty = stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrmill-"))
            engine = LocalEngine(stack, empty, threads=1)  # the other cores are for the requests
            state = State(self.state or empty, spec, lambda: None)
            state.check(engine)
            record, held, sides = state.record, state.progress(EVENTS), {}
            for place, entry in spec.entries():
                if isinstance(entry, Join | Outcome):
                    with suppress(*(DataError, UsageError, OSError) if isinstance(entry, Outcome) else ()):
                        sides[place] = job.open_side(spec, place, entry, [paths[entry.logs]], record.reading, state)
                if isinstance(entry, Outcome) and place not in sides:  # only its types are read, so it may be elsewhere
                    time, format = entry.time or spec.time, entry.time_format or spec.time_format
                    named = _texts([time, *entry.on, *expressions.names_read(entry.where or "true")])
                    sides[place] = _table(entry.logs, named, time, format, spec.zone)
            columns = held.columns if has_state else _named_in(spec, sides)
            columns = [replace(each, is_read=True, decimal=record.reading.decimal) for each in columns]
            events = _table("the events", columns, spec.time, spec.time_format, spec.zone)
            rules = _rules(engine, state, spec, events, sides)
            measures = [each for group in rules.plan.keys for each in group.measures]
            measures += [step.measure for step, _ in rules.outcomes.values()]
            features = Features(rules, {own.place: _shelf(engine, state, own) for own in measures}, record.rows)
            for rows in (rows for path in held.held for rows in states.read_table(path) if len(rows)):
                features = features.holding(rows.rename_columns({states.INSTANT: INSTANT})).tidied().tidied(sealed=True)
            return features


def _rules(engine: Engine, state: State, spec: Spec, events: LogTable, sides: dict[str, LogTable]) -> Rules:
    record, made, joins, loaded = state.record, plan.make(spec, events, sides), {}, {}
    seen = {place: record.times.get(place, Times()) for place in (EVENTS, *sides)}
    for place in (step.measure.place for step in made.of_kind(JoinStep)):
        scanned = reading.scan_table(engine, sides[place])
        loaded[place] = reading.load(engine, sides[place], scanned, record.max_rejected, blocks.BLOCK_ROWS)
    steps = (job.with_side(step, loaded, spec.zone, record.rows) for step in made.steps)
    made = replace(made, steps=[job.with_clock(step, seen, spec.zone, NEVER) for step in steps])
    for step in made.of_kind(JoinStep):
        side = loaded[step.measure.place]
        facts = [lookups.Source(side.saved, side.rows, side.bytes, step.facts), *state.facts(engine, [step.measure])]
        join = joins[step.measure.place] = lookups.in_place(engine, step.measure, facts, step.queries)
        blank = {"row": np.zeros(1, np.int64), "time": [0]} | {own.slot: pa.nulls(1, own.type) for own in step.on}
        join(pa.record_batch(blank))  # which builds its index, so that no request has to

    def sent(table: LogTable, place: str) -> Sent:
        assert table.time
        unit = seen[place].unit if seen[place].lasts else 1
        return Sent(table.columns, table.time, seen[place].example, Clock(spec.zone, unit if unit > SECOND else 1))

    places = ((step, step.measure.place) for step in made.of_kind(OutcomeStep))
    outcomes = {step.column.name: (step, sent(sides[place], place)) for step, place in places}
    until, decimal = seen[EVENTS].end, record.reading.decimal
    return Rules(made, sent(events, EVENTS), outcomes, joins, record.end, until, decimal, record.run > 0)
