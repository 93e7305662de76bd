"""One run of `enrich`, from its arguments to the published folders."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, permutations
from typing import Any

from ctrmill.etl.engines.choice import find_session, open_engine
from ctrmill.etl.enrich import blocks, latest, lookups, reading, writing
from ctrmill.etl.enrich import state as states
from ctrmill.etl.enrich.blocks import Blocks
from ctrmill.etl.enrich.clocks import HOUR, NEVER
from ctrmill.etl.enrich.expressions.formula import names_in
from ctrmill.etl.enrich.lookups import EntriesOf, Source
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.plan import EnrichPlan, names_read
from ctrmill.etl.enrich.result import Enriched
from ctrmill.etl.enrich.spec import SideReading, Spec
from ctrmill.etl.enrich.state import EVENTS, NextState
from ctrmill.etl.enrich.steps import DerivedStep, DueRows, EnrichStep, FeatureGroup, JoinStep, OutcomeStep
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import times
from ctrmill.formats.logs.description import Description
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Reading

SMALL_BYTES = 8 << 20  # a side table up to this size is sent whole to each task


@dataclass
class EnrichJob:
    """The arguments of `ctrmill.enrich`, with absolute paths, and with times in microseconds since 1970."""

    spec: Spec
    logs: PathsOrFrame
    earlier: PathsOrFrame
    tables: Mapping[str, PathsOrFrame]  # by the spec's `logs`
    flags: Reading
    out: str
    latest: str | None
    state_folder: str | None
    since: int | None
    until: int | None
    max_rejected: float
    overwrite: bool
    rebuild: bool
    commit: bool

    def __post_init__(self) -> None:
        if not self.logs:
            raise UsageError("No logs were given. Name a file, a folder or a glob.")
        if self.rebuild and not self.state_folder:
            raise UsageError("--rebuild is for a state. Name its folder with --state.")
        folders = {"--out": self.out, "--latest": self.latest, "--state": self.state_folder}
        for (flag, inner), (other, outer) in permutations(folders.items(), 2):
            if inner and outer and other != "--latest" and f"{inner}/".startswith(f"{outer}/"):
                raise UsageError(f"{flag} must be outside {other}, which holds only its own files.")
        flags = self.flags
        self.side_reading = SideReading(quotes=flags.quotes, decimal=flags.decimal, encoding=flags.encoding)

    def run(self, spark: Any, master: str | None) -> Enriched:
        """Enrich the logs and publish the result. All that can be checked without reading rows is checked first."""
        writing.check_free(self.out, self.overwrite)
        spark = spark or find_session([self.logs, self.earlier, *self.tables.values()])
        with ExitStack() as stack:
            self.engine = stack.enter_context(open_engine(spark, master, posixpath.dirname(self.out), "`enrich`"))
            self.state = stack.enter_context(states.opened(self.state_folder, self.spec, self.rebuild, self.commit))
            self._open()
            groups = self.table.scan(self.engine)
            if not groups[-1]:
                terminal.log.warning(f"The state has read all of {self.table.name} already, so no event is new.")
                if files.children(self.out):  # a job that is run twice must keep its first rows
                    return self._result(Counter(held_back=sum(self.table.progress.held.values())))
            rows = self._load(groups)
            for step in self.plan.steps:
                self._apply(step, rows)
            return self._write(stack, rows, sum(log.rows for log in groups[-1]) if groups[-1] else None)

    def _open(self) -> None:
        """Inspect the logs and plan the steps, without reading rows."""
        spec, state = self.spec, self.state
        if state.record.tables and self.earlier:
            raise UsageError("--earlier is for a state's first run. It has the earlier logs after that.")
        state.check(self.engine)
        needed = [name for entry in spec.entries.values() for name in names_read(entry)] + names_in(spec.where)
        groups, progress = [each for each in (self.earlier, self.logs) if each], state.progress(EVENTS)
        self.table = reading.open_table(groups, self.flags, needed, spec.time, spec.format_of(), progress)
        self.sides = {
            place: reading.open_side(spec, place, self.tables[side.logs], self.side_reading, state)
            for place, side in spec.sides.items()
        }
        self.plan = EnrichPlan(spec, self.table, self.sides)
        self.where = self.plan.condition(spec.where)
        self.latest_paths = latest.paths(self.plan.keys, self.latest)
        for path in self.latest_paths:
            writing.check_free(path, self.overwrite)

    def _load(self, groups: reading.Scanned) -> Blocks:
        """Read all the logs, and find out from their times which events are due."""
        engine, plan, record, new = self.engine, self.plan, self.state.record, groups[-1]
        self.loaded = {place: table.load(engine, self.max_rejected) for place, table in self.sides.items()}
        width = sum(log.size for log in new) // max(sum(log.rows for log in new), 1)
        width += sum(self.loaded[join.measure.place].row_bytes for join in plan.joins)
        size = blocks.rows_for(width + sum(measure.width for group in plan.keys for measure in group.measures))
        self.events = self.loaded[EVENTS] = self.table.load(engine, self.max_rejected, groups, size, record.end)
        plan.settle(self.loaded, {place: each.times for place, each in self.loaded.items()}, record.rows, self.until)
        self.end, limits = self.events.times.end, [(label.closed, label.logs) for label in plan.outcomes]
        if self.until is None and limits:
            limits.append((self.end, self.table.name))  # a later row is a stray, and its past is not known yet
        closed, self.held_by = min(limits, default=(NEVER if self.until is None else self.until, ""))
        first, since = (self.events.new_from, -NEVER) if self.since is None else (0, self.since)
        self.due, self.first_order = DueRows(first, since, closed), record.rows
        return Blocks(engine, self.events.saved, self.events.rows, size)

    def _sources(self, rows: Blocks, entries: EntriesOf, measures: Sequence[Measure] = ()) -> list[Source]:
        """The entries that the events give, and the state's facts for these measures."""
        return [Source(rows.saved, rows.count, self.events.bytes, entries), *self.state.facts(self.engine, measures)]

    def _side_facts(self, step: JoinStep | OutcomeStep) -> list[Source]:
        return [self.loaded[step.measure.place].source(step.facts), *self.state.facts(self.engine, [step.measure])]

    def _apply(self, step: EnrichStep, rows: Blocks) -> None:
        """Add a step's columns to the rows. One that looks at other rows runs now, unless its facts are few."""
        if isinstance(step, DerivedStep):
            rows.then(step.apply, step.columns)
        elif isinstance(step, FeatureGroup):
            groups = self.plan.of_kind(FeatureGroup)
            rows.save(c for group in groups if group.round == step.round for own in group.features for c in own.reads)
            # Earlier and held-back rows need features only if later features are made from those.
            asking = self.due if step.round == groups[-1].round else DueRows()
            entries = partial(step.entries, self.first_order, asking, max(self.events.times.lasts, default=0))
            lookups.look_up(rows, step.measures, self._sources(rows, entries, step.measures), step.columns)
        elif isinstance(step, JoinStep | OutcomeStep):
            facts = self._side_facts(step)
            if sum(each.bytes for each in facts) <= SMALL_BYTES:
                rows.then(lookups.in_place(self.engine, step.measure, facts, step.queries), step.columns)
            else:
                rows.save(step.inputs)
                sieve = lookups.sieve_of(self.engine, facts) if isinstance(step, OutcomeStep) else None
                queries = self._sources(rows, partial(lookups.sifted, sieve, step.queries))
                lookups.look_up(rows, [step.measure], [*queries, *facts], step.columns)
            if isinstance(step, OutcomeStep):
                rows.then(step.label)

    def _write(self, stack: ExitStack, rows: Blocks, events: int | None) -> Enriched:
        """Write all that the run gives. The state is committed later, so a rerun after a kill writes the same rows."""
        plan, state, closed = self.plan, self.state, self.due.closed
        following = state.following(min(closed, self.end), self.table.columns)
        if following or self.latest:
            rows.save(column for feature in plan.features for column in feature.reads)
        sums = {join.measure.place: join.measure.slots[-1] for join in plan.joins}
        sums |= {label.measure.place: label.columns[0].slot for label in plan.outcomes}
        folder = writing.OutputFolder(stack, self.out, plan.output)
        write = partial(writing.write_block, folder, following, self.due, self.where, sums, self.events.new_from)
        reports = rows.run("Writing", write)
        counts = sum((report.counts for report in reports), Counter[str]())
        counts["rejected"] = sum(each.rejected for each in self.loaded.values())
        others = [self._write_latest(stack, rows, *each) for each in zip(plan.keys, self.latest_paths, strict=False)]
        following = following if events is not None or counts["rows"] else None
        if following:
            self._save(following, rows, [part for report in reports for part in report.held])
        for other, parts in others:
            other.publish(parts, self.overwrite)
        paths = folder.publish((report.part for report in reports), self.overwrite, columns=self._description())
        self._review(counts)
        return self._result(
            counts,
            files=paths,
            next_since=self._next_since(reports, following.end if following else state.record.end),
            held_by=self.held_by if counts["held_back"] and self.until is None else None,
            state_run=following.run if following else None,
            events=events,
        )

    def _write_latest(
        self, stack: ExitStack, rows: Blocks, group: FeatureGroup, path: str
    ) -> tuple[writing.OutputFolder, list[str | None]]:
        known = max(self.end, min((label.end for label in self.plan.outcomes), default=-NEVER))
        now = max((known if self.until is None else self.until) + 1, self.state.record.end)
        values = latest.LatestValues(group, self.plan.of_kind(DerivedStep), now)
        folder, title = writing.OutputFolder(stack, path, values.columns), f"Writing {posixpath.basename(path)}"
        sources = self._sources(rows, partial(values.entries, self.first_order), group.measures)
        shared = lookups.by_key(self.engine, title, sources)
        return folder, self.engine.run(title, shared, lambda _, batches: folder.write(values.rows(batches)))

    def _save(self, following: NextState, rows: Blocks, parts: states.Parts) -> None:
        """Write the facts of the next state, and its record. `parts` hold the rows that are held back."""
        engine = self.engine
        for group in self.plan.keys:
            sources = self._sources(rows, partial(group.facts, self.first_order, self.due.closed), group.measures)
            parts += following.save_summaries(engine, group.measures, sources)
        for join in (join for join in self.plan.joins if join.measure.time):
            parts += following.save_summaries(engine, [join.measure], self._side_facts(join))
        for label in self.plan.outcomes:
            keep = partial(following.outcomes, label.measure.place, label.clock.at(following.end))
            parts += chain(*lookups.gather(engine, "Saving the state", self._side_facts(label), keep))
        seen, count = {at: own.times for at, own in self.loaded.items()}, max(own.rows for own in self.loaded.values())
        self.state.prepare(following, parts, count, seen, self.side_reading, self.max_rejected)

    def _next_since(self, reports: Sequence[writing.BlockReport], state_end: int) -> str | None:
        # Other logs may reach past these events, and so close the windows of rows that are yet to be given.
        newest = max((report.newest for report in reports), default=-NEVER)
        resumed = max(min(self.due.closed, newest) + 1, self.due.since, state_end + 1)
        if resumed <= 1 - NEVER:  # no row was written, so the next run must take them all
            resumed = min((report.oldest for report in reports), default=NEVER)
        return None if resumed == NEVER else times.isoformat(resumed)

    def _description(self) -> Description:
        spec, spelled = self.spec, {column.name.casefold(): column.name for column in self.plan.output}
        lists = (pair for each in spec.histories for pair in zip(each.names, each.values, strict=False))
        return Description(
            time=spelled.get(spec.time.casefold()),
            time_format=spec.format_of().format,
            zone=spec.zone,
            outcomes=tuple(each.name for each in spec.outcomes),
            after_outcomes=tuple(column.name for column in self.plan.output if column.outcomes),
            counts=tuple(each.name for each in spec.counts if each.kind != "last"),
            histories={name: spelled.get(of.casefold(), of) for name, of in lists},
        )

    def _result(self, counts: Counter[str], **written: Any) -> Enriched:
        plan, rows = self.plan, counts["rows"]
        return Enriched(
            path=self.out,
            columns=[column.name for column in plan.output],
            rows=rows,
            held_back=counts["held_back"],
            rejected=counts["rejected"],
            unmatched={own.measure.place: (rows - counts[own.measure.place]) / max(rows, 1) for own in plan.joins},
            positives={label.columns[0].name: counts[label.measure.place] for label in plan.outcomes},
            labels=[column.name for column in plan.output if column.outcomes],
            latest=self.latest_paths,
            state=self.state_folder,
            **written,
        )

    def _review(self, counts: Counter[str]) -> None:
        """Warn of signs that the spec or the logs are not what the user meant."""
        rows, warn = counts["rows"], terminal.log.warning
        whole = "If the logs are whole up to a later time, give it with --until"
        if counts["passed_over"] and self.earlier:
            warn(f"{counts['passed_over']:,} rows of the new logs are older than --since, and are not written.")
        if not rows:
            fix = whole if counts["held_back"] else "Check the logs" + " and `where`" * bool(self.where)
            warn(f"No row was written, and {counts['held_back']:,} were held back. {fix}.")
        for join in (step.measure for step in self.plan.joins):
            if 2 * counts[join.place] < rows:
                warn(f"{join.place}: {1 - counts[join.place] / rows:.1%} of the rows have no match in {join.table}.")
        for label in self.plan.outcomes if rows else ():
            place, lag = label.measure.place, self.end - label.end
            if not counts[place]:
                warn(f"{place}: '{label.columns[0].name}' is 0 in every row. Check `on`, `within` and the times.")
            if self.until is None and lag > max(HOUR, 2 * label.clock.unit):
                warn(f"{place}: {label.logs} ends {lag / HOUR:,.1f} hours before the events, so rows wait. {whole}.")
