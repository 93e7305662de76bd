"""Reads a state of `enrich` and the side tables. It takes no lock, and writes nothing beside them."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.local import LocalEngine
from ctrmill.etl.enrich import lookups, reading
from ctrmill.etl.enrich import state as states
from ctrmill.etl.enrich.clocks import NEVER, LogTimes
from ctrmill.etl.enrich.columns import ColumnSet, EventColumn
from ctrmill.etl.enrich.expressions.formula import names_in
from ctrmill.etl.enrich.live.features import LiveFeatures, Rules
from ctrmill.etl.enrich.live.inputs import SentLog
from ctrmill.etl.enrich.live.shelves import Shelf
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.plan import EnrichPlan, names_made, names_read
from ctrmill.etl.enrich.reading import LogTable
from ctrmill.etl.enrich.spec import JoinSpec, Spec, read_spec
from ctrmill.etl.enrich.state import EVENTS, EnrichState, Progress
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import find_files


def _texts(names: Iterable[str], made: Iterable[str] = ()) -> list[EventColumn]:
    """Columns for a log whose types are not known, less those that the spec has `made`."""
    distinct, others = {name_key(name): name for name in names}, set(map(name_key, made))
    own = (name for key, name in distinct.items() if key not in others)
    return [EventColumn(name, pa.string(), is_read=True, is_member="." in name) for name in own]


def _side(spec: Spec, place: str, path: str, state: EnrichState) -> LogTable:
    """Open a side table. Only the types of an outcome's log are read, so it may be out of reach."""
    try:
        return reading.open_side(spec, place, [path], state.record.reading, state)
    except (DataError, UsageError, OSError):
        if isinstance(side := spec.sides[place], JoinSpec):
            raise
        named = _texts([time := side.time or spec.time, *side.on, *names_in(side.where, heads=False)])
        return LogTable(ColumnSet(side.logs, named), time, spec.format_of(side))


def _rules(engine: Engine, state: EnrichState, spec: Spec, paths: dict[str, str]) -> Rules:
    """Plan the spec over the state's columns, and read the tables of its joins into memory."""
    record, sides = state.record, {at: _side(spec, at, paths[own.logs], state) for at, own in spec.sides.items()}
    made = chain(*(names_made(place, entry, sides) for place, entry in spec.entries.items()))
    named = chain([spec.time], *(names_read(entry, heads=False) for entry in spec.entries.values()))
    columns = state.progress(EVENTS).columns or _texts(named, made)
    columns = [replace(each, is_read=True, decimal=record.reading.decimal) for each in columns]
    events = LogTable(ColumnSet("the events", columns), spec.time, spec.format_of())
    plan, seen = EnrichPlan(spec, events, sides), {at: record.times.get(at, LogTimes()) for at in (EVENTS, *sides)}
    loaded = {at: sides[at].load(engine, record.max_rejected) for at in (join.measure.place for join in plan.joins)}
    plan.settle(loaded, seen, record.rows, NEVER)
    joins = {}
    for step in plan.joins:
        facts = [loaded[step.measure.place].source(step.facts), *state.facts(engine, [step.measure])]
        join = joins[step.measure.place] = lookups.in_place(engine, step.measure, facts, step.queries)
        blank = {"row": np.zeros(1, np.int64), "time": [0]} | {own.slot: pa.nulls(1, own.type) for own in step.inputs}
        join(pa.record_batch(blank))  # which builds its index, so that no request has to
    logs = {
        place: SentLog(table, seen[place]) for place, table in (sides | {EVENTS: events}).items() if place not in joins
    }
    outcomes = {step.columns[0].name: (step, logs[step.measure.place]) for step in plan.outcomes}
    return Rules(plan, logs[EVENTS], outcomes, joins, record)


def _shelf(engine: Engine, state: EnrichState, measure: Measure) -> Shelf:
    """Load the state's facts of one measure."""
    empty, stored = Shelf(measure), state.facts(engine, [measure])
    segments = [*chain(*lookups.gather(engine, "Loading", stored, lambda facts: empty.added(facts, -NEVER).segments))]
    return Shelf(measure, tuple(empty.merged(segments) if segments[1:] else segments))


@dataclass(frozen=True)
class StartFiles:
    """Where a server's features start from."""

    spec: str  # the path of the spec, which names the side tables
    state: str | None  # the folder of `enrich --state`

    @property
    def record(self) -> bytes | None:
        """The content of the state's record, if there is a state."""
        path = self.state and files.join(self.state, states.NAME)
        return files.read_bytes(path) if path and files.exists(path) else None

    def stamp(self) -> object:
        """A value that changes when the spec, the state or the table of a join does."""
        (spec, paths), sides = read_spec(self.spec), Progress()
        for join in spec.joins:
            sides.to_open(find_files([paths[join.logs]], Reading()))
        return spec, sides.marks, self.record

    def load(self) -> LiveFeatures:
        """The features just after the state's logs end; with no state, empty ones."""
        spec, paths = read_spec(self.spec)
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ctrmill-"))
            engine = LocalEngine(stack, scratch, threads=1)  # the other cores are for the requests
            (state := EnrichState(self.state, spec)).check(engine)
            rules = _rules(engine, state, spec, paths)
            measures = [each.measure for each in rules.plan.features] + [each.measure for each in rules.plan.outcomes]
            features = LiveFeatures(
                rules, {own.place: _shelf(engine, state, own) for own in measures}, state.record.rows
            )
        for rows in filter(len, chain(*map(states.read_table, state.progress(EVENTS).held))):
            features = features.holding(rows).tidied().tidied(sealed=True)
        return features
