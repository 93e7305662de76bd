"""One run of `enrich`, from the request to the published folders."""

import posixpath
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ctrmill.etl.engines.base import Engine
from ctrmill.etl.engines.choice import open_engine
from ctrmill.etl.enrich import blocks, latest, lookups, plan, reading, writing
from ctrmill.etl.enrich import state as states
from ctrmill.etl.enrich.blocks import Blocks
from ctrmill.etl.enrich.clocks import HOUR, NEVER, Clock, Times
from ctrmill.etl.enrich.formulas import names_in
from ctrmill.etl.enrich.lookups import Entries, Source
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.plan import EnrichPlan, Round, Step
from ctrmill.etl.enrich.reading import Loaded, LogTable
from ctrmill.etl.enrich.request import EnrichRequest
from ctrmill.etl.enrich.result import Result
from ctrmill.etl.enrich.spec import Join, Outcome, SideReading, Spec, stated
from ctrmill.etl.enrich.state import EVENTS, State
from ctrmill.etl.enrich.steps import DerivedStep, FeatureGroup, JoinStep, OutcomeStep, Written, keyed_queries
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import times
from ctrmill.formats.logs.description import Description
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Reading

SMALL_BYTES = 8 << 20  # a side table up to this size is sent whole to each task


def run(request: EnrichRequest, spark: Any, master: str | None) -> Result:
    """Enrich the logs and publish the result. All that can be checked without reading rows is checked first."""
    since, until = request.instants()
    writing.check_free(request.out, request.overwrite)
    with open_engine(spark, master, posixpath.dirname(request.out), "`enrich`") as engine, ExitStack() as stack:
        state = (
            stack.enter_context(states.opened(request.state, request.spec, request.rebuild)) if request.state else None
        )
        if state and state.record.tables and request.earlier:
            raise UsageError("--earlier is for a state's first run. It has the earlier logs after that.")
        if state:
            state.check(engine)
        events, sides = _open(request, state)
        made = plan.make(request.spec, events, sides)
        for path in latest.paths(made.keys, request.latest):
            writing.check_free(path, request.overwrite)
        groups = reading.scan_table(engine, events)
        if is_repeat := bool(state and not groups[-1]):
            terminal.log.warning(f"The state has read all of {events.name} already, so no event is new.")
            if events.progress and files.children(request.out):  # a job that is run twice must keep its first rows
                return _result(request, made, [], Counter(held_back=sum(events.progress.held.values())))
        limit, first = request.max_rejected, state.record.rows if state else 0
        loaded = {
            place: reading.load(engine, table, reading.scan_table(engine, table), limit, blocks.BLOCK_ROWS)
            for place, table in sides.items()
        }
        made = replace(made, steps=[with_side(step, loaded, request.spec.zone, first) for step in made.steps])
        width = sum(log.size for log in groups[-1]) // max(sum(log.rows for log in groups[-1]), 1)
        width += sum(step.measure.width for step in made.of_kind(JoinStep))
        size = blocks.rows_for(width + sum(measure.width for group in made.keys for measure in group.measures))
        loaded[EVENTS] = reading.load(engine, events, groups, limit, size, state.record.end if state else -NEVER)
        seen = {place: each.times for place, each in loaded.items()}
        made = replace(made, steps=[with_clock(step, seen, request.spec.zone, until) for step in made.steps])
        rows = Blocks(engine, loaded[EVENTS].saved, loaded[EVENTS].rows, size)
        done = _Job(request, engine, made, events, loaded, state, first, since, until).run(stack, rows, is_repeat)
        return done if is_repeat else replace(done, events=sum(log.rows for log in groups[-1]))


def _open(request: EnrichRequest, state: State | None) -> tuple[LogTable, dict[str, LogTable]]:
    spec, flags = request.spec, request.reading
    needed = [spec.time, *(name for _, entry in spec.entries() for name in plan.names_read(entry))]
    groups = [each for each in (request.earlier, request.logs) if each]
    progress = state.progress(EVENTS) if state else None
    events, sides = reading.open_table(groups, flags, needed, spec.time, spec.time_format, spec.zone, progress), {}
    for place, entry in spec.entries():
        if isinstance(entry, Join | Outcome):
            sides[place] = open_side(spec, place, entry, request.sides[entry.logs], request.side_reading, state)
    return events, sides


def open_side(
    spec: Spec, place: str, entry: Join | Outcome, logs: PathsOrFrame, flags: SideReading, state: State | None
) -> LogTable:
    own = {key: value for each in (flags, entry.reading) for key, value in asdict(each).items() if value is not None}
    time = entry.time or (spec.time if isinstance(entry, Outcome) else None)
    others = (entry.columns or ()) if isinstance(entry, Join) else names_in(entry.where)
    needed, format = [*entry.on, *([time] if time else []), *others], entry.time_format or spec.time_format
    progress = state.progress(place) if state and time else None  # a table with no times is read whole in each run
    try:
        return reading.open_table([logs], Reading(**own), needed, time, format, spec.zone, progress, f"{place}.")
    except (DataError, UsageError) as error:
        raise type(error)(f"{place}.logs: {error} This table's reading flags go in {place}.reading.") from None


def with_side(step: Step, loaded: Mapping[str, Loaded], zone: str, first: int) -> Step:
    """Give a join what reading its table has shown."""
    if not isinstance(step, JoinStep):
        return step
    side = loaded[step.measure.place]
    measure = replace(step.measure, first_order=first, row_bytes=side.bytes // max(side.rows, 1))
    return replace(step, measure=measure, clock=Clock(zone, side.times.unit))


def with_clock(step: Step, seen: Mapping[str, Times], zone: str, until: int | None) -> Step:
    """Give an outcome the end of its log; and the coarser unit, if the log's times and the events' differ in that."""
    if not isinstance(step, OutcomeStep):
        return step
    place = step.measure.place
    units = {each.unit for each in (seen[EVENTS], seen[place]) if each.lasts}
    unit = max(units) if len(units) > 1 else 1
    if step.within < unit:
        coarse = "the events" if seen[EVENTS].unit == unit else step.logs
        raise DataError(
            f"{place}: the times of {coarse} go in steps of {unit / times.MICROS:g} s, which is longer than `within`, "
            "so no match can be told to lie inside the window. Give finer times, or a longer `within`."
        )
    return replace(step, clock=Clock(zone, unit), end=seen[place].end if until is None else until)


def _result(request: EnrichRequest, made: EnrichPlan, paths: list[str], counts: Counter[str]) -> Result:
    rows, joins = counts["rows"], [join.measure.place for join in made.of_kind(JoinStep)]
    return Result(
        path=request.out,
        files=paths,
        columns=[column.name for column in made.output],
        rows=rows,
        held_back=counts["held_back"],
        next_since=None,
        rejected=counts["rejected"],
        unmatched={place: (rows - counts[place]) / max(rows, 1) for place in joins},
        positives={label.column.name: counts[label.measure.place] for label in made.of_kind(OutcomeStep)},
        labels=[column.name for column in made.output if column.outcomes],
        latest=latest.paths(made.keys, request.latest),
        held_by=None,
        state=request.state,
        state_run=None,
        events=None,
    )


def _description(spec: Spec, made: EnrichPlan) -> Description:
    spelled = {column.name.casefold(): column.name for column in made.output}
    lists = (pair for each in spec.histories for pair in zip(each.names, each.values, strict=False))
    return Description(
        time=spelled.get(spec.time.casefold()),
        time_format=stated(spec.time_format),
        zone=spec.zone,
        outcomes=tuple(each.name for each in spec.outcomes),
        after_outcomes=tuple(column.name for column in made.output if column.outcomes),
        counts=tuple(each.name for each in spec.counts if each.kind != "last"),
        histories={name: spelled.get(of.casefold(), of) for name, of in lists},
    )


@dataclass
class _Job:
    request: EnrichRequest
    engine: Engine
    plan: EnrichPlan
    table: LogTable  # of the events
    loaded: Mapping[str, Loaded]  # the events, and each side table by its place
    state: State | None
    first: int  # the order of this run's row 0, among the rows of all runs
    since: int | None
    until: int | None

    def __post_init__(self) -> None:
        self.events, self.labels = self.loaded[EVENTS], self.plan.of_kind(OutcomeStep)
        self.end = self.events.times.end
        limits = [(label.closed, label.logs) for label in self.labels]
        if self.until is None and limits:
            limits.append((self.end, self.table.name))  # a later row is a stray, and its past is not known yet
        closed, self.held_by = min(limits, default=(NEVER if self.until is None else self.until, ""))
        first, since = (self.events.new_from, -NEVER) if self.since is None else (0, self.since)
        self.written = Written(first, since, closed)

    def run(self, stack: ExitStack, rows: Blocks, is_repeat: bool) -> Result:
        request, made, state = self.request, self.plan, self.state
        for step in made.steps:
            rows = self._apply(step, rows)
        if state or request.latest:
            rows = rows.having(column for group in made.keys for column in group.reads)
        sums = {join.measure.place: join.matched for join in made.of_kind(JoinStep)}
        sums |= {label.measure.place: label.column.slot for label in self.labels}
        folder = writing.Folder(stack, request.out, made.output)
        reports = rows.run("Writing", partial(writing.write_block, folder, self.written, sums, self.events.new_from))
        counts = sum((report.counts for report in reports), Counter[str]())
        counts["rejected"] = sum(each.rejected for each in self.loaded.values())
        paths = latest.paths(made.keys, request.latest)
        others = [self._write_latest(stack, rows, *each) for each in zip(made.keys, paths, strict=False)]
        if is_repeat and not counts["rows"]:
            state = None
        if state:
            self._save(state, rows)
        for other, parts in others:
            other.publish(parts, request.overwrite)
        description = _description(request.spec, made)
        paths = folder.publish((report.part for report in reports), request.overwrite, columns=description)
        if state:  # last: if the job dies before this, running it again writes the same rows
            state.commit() if request.commit else state.leave_waiting()
        self._review(counts)
        held_by = self.held_by if counts["held_back"] and self.until is None else None
        result = replace(_result(request, made, paths, counts), next_since=self._next_since(reports), held_by=held_by)
        return replace(result, state_run=state.record.run + 1) if state else result

    def _next_since(self, reports: Sequence[writing.Report]) -> str | None:
        # Other logs may reach past these events, and so close the windows of rows that are yet to be given.
        newest = max((report.newest for report in reports), default=-NEVER)
        resumed = max(min(self.written.closed, newest) + 1, self.written.since)
        if self.state and self.state.end > -NEVER:
            resumed = max(resumed, self.state.end + 1)
        if resumed <= 1 - NEVER:  # no row was written, so the next run must take them all
            resumed = min((report.oldest for report in reports), default=NEVER)
        return None if resumed == NEVER else times.isoformat(resumed)

    def _sources(
        self, rows: Blocks, entries: Callable[[pa.RecordBatch], Entries], measures: Sequence[Measure] = ()
    ) -> list[Source]:
        """The entries that the events give, and the state's facts for these measures."""
        return [Source(rows.saved, rows.rows, self.events.bytes, entries), *self._stored(measures)]

    def _stored(self, measures: Sequence[Measure]) -> list[Source]:
        return list(self.state.facts(self.engine, measures)) if self.state else []

    def _side_facts(self, step: JoinStep | OutcomeStep) -> list[Source]:
        side = self.loaded[step.measure.place]
        return [Source(side.saved, side.rows, side.bytes, step.facts), *self._stored([step.measure])]

    def _apply(self, step: Step, rows: Blocks) -> Blocks:
        if isinstance(step, DerivedStep):
            return rows.then(step.apply, [step.column])
        if isinstance(step, list):
            return self._add_features(step, rows)
        facts = self._side_facts(step)
        if sum(each.bytes for each in facts) <= SMALL_BYTES:
            rows = rows.then(lookups.in_place(self.engine, step.measure, facts, step.queries), step.columns)
        else:
            rows = rows.having(step.on)
            queries = partial(keyed_queries, step)
            if isinstance(step, OutcomeStep):
                queries = partial(lookups.Sieve.of(self.engine, facts).sift, queries)
            sources = [*self._sources(rows, queries), *facts]
            rows = rows.joined(*lookups.look_up(self.engine, [step.measure], sources, rows.size), step.columns)
        return rows.then(step.label) if isinstance(step, OutcomeStep) else rows

    def _add_features(self, groups: Round, rows: Blocks) -> Blocks:
        rows = rows.having(column for group in groups for column in group.reads)
        # Earlier and held-back rows need features only if later features are made from those.
        asking = self.written if groups is self.plan.rounds[-1] else Written()
        last = max(self.events.times.lasts, default=0)
        for group in groups:
            sources = self._sources(rows, partial(group.entries, self.first, asking, last), group.measures)
            rows = rows.joined(*lookups.look_up(self.engine, group.measures, sources, rows.size), group.columns)
        return rows

    def _write_latest(
        self, stack: ExitStack, rows: Blocks, group: FeatureGroup, path: str
    ) -> tuple[writing.Folder, list[str | None]]:
        known = max(self.end, min((label.end for label in self.labels), default=-NEVER))
        now = max((known if self.until is None else self.until) + 1, self.state.end if self.state else -NEVER)
        values = latest.Latest.of(group, self.plan.of_kind(DerivedStep), now)
        folder, title = writing.Folder(stack, path, values.columns), f"Writing {posixpath.basename(path)}"
        sources = self._sources(rows, partial(values.entries, self.first), group.measures)
        shared = lookups.by_key(self.engine, title, sources)
        return folder, self.engine.run(title, shared, lambda _, batches: folder.write(values.rows(batches)))

    def _save(self, state: State, rows: Blocks) -> None:
        engine, closed = self.engine, self.written.closed
        state.begin(min(closed, self.end))
        state.save_held(Blocks(engine, rows.saved, rows.rows, rows.size), self.table.stored, closed)
        for group in self.plan.keys:
            sources = self._sources(rows, partial(group.facts, self.first, closed), group.measures)
            state.save_summaries(engine, group.measures, sources)
        for join in self.plan.of_kind(JoinStep):
            if join.measure.time:
                state.save_summaries(engine, [join.measure], self._side_facts(join))
        for label in self.labels:
            state.save_outcomes(engine, self._side_facts(label), int(label.clock.start(np.array([state.end]))[0]))
        members = [name for column, name in self.table.stored.items() if column.is_member]
        seen = {place: each.times for place, each in self.loaded.items()}
        state.prepare(max(each.rows for each in self.loaded.values()), members, seen, self.request)

    def _review(self, counts: Counter[str]) -> None:
        rows, warn = counts["rows"], terminal.log.warning
        whole = "If the logs are whole up to a later time, give it with --until"
        if counts["passed_over"] and self.request.earlier:
            warn(f"{counts['passed_over']:,} rows of the new logs are older than --since, and are not written.")
        if not rows:
            fix = whole if counts["held_back"] else "Check the logs"
            warn(f"No row was written, and {counts['held_back']:,} were held back. {fix}.")
        for join in (step.measure for step in self.plan.of_kind(JoinStep)):
            if 2 * counts[join.place] < rows:
                warn(f"{join.place}: {1 - counts[join.place] / rows:.1%} of the rows have no match in {join.table}.")
        for label in self.labels if rows else ():
            place, lag = label.measure.place, self.end - label.end
            if not counts[place]:
                warn(f"{place}: '{label.column.name}' is 0 in every row. Check `on`, `within` and the times.")
            if self.until is None and lag > max(HOUR, 2 * label.clock.unit):
                warn(f"{place}: {label.logs} ends {lag / HOUR:,.1f} hours before the events, so rows wait. {whole}.")
