"""One run of `enrich`, from the request to the published folders."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from ctrmill.etl.engines import session, spark_tasks
from ctrmill.etl.engines.spark import SparkEngine, connect
from ctrmill.etl.enrich import latest, plan, reading, timeline, writing
from ctrmill.etl.enrich.reading import Loaded, LogTable
from ctrmill.etl.enrich.request import EnrichRequest
from ctrmill.etl.enrich.result import Result
from ctrmill.etl.enrich.spec import Join, Outcome, Side
from ctrmill.etl.enrich.steps import Context, DerivedStep, JoinStep, OutcomeStep, keyed
from ctrmill.etl.stages.time_split import NEVER
from ctrmill.formats.core import terminal
from ctrmill.formats.core.compute import machine
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs.description import Description
from ctrmill.formats.logs.opening.log import Reading

_LARGE_BYTES = 8 << 20  # of logs, above which compiling Spark's code pays
_SQL_ERROR = re.compile(
    r"(?m)(\[(?:USER_RAISED|INVALID_|CANNOT_PARSE|DUPLICATED_MAP|NULL_MAP|ARITHMETIC|CAST_|ELEMENT_AT|INCONSISTENT_B)"
    r"[\w.]*].*?)(?: SQLSTATE|$)"
)


def run(request: EnrichRequest, spark: SparkSession | None, master: str | None) -> Result:
    """Enrich the logs and publish the result. All that can be checked without reading rows is checked first."""
    since, until = request.instants()
    writing.check_free(request.out, request.overwrite)
    with connect(spark, master, posixpath.dirname(request.out), "`enrich`") as engine, ExitStack() as stack:
        events, sides = _open(request)
        spark = engine.start(_own_settings([events, *sides.values()]))
        semantics = {"spark.sql.ansi.enabled": "false", "spark.sql.session.timeZone": request.spec.zone}
        with session.configured(spark, semantics):
            made = plan.make(spark, request.spec, events, sides)
        latest_paths = latest.paths(made, request.latest)
        for path in latest_paths.values():
            writing.check_free(path, request.overwrite)
        # Callers' frames are read under their own settings.
        scanned = {table: reading.scan_table(engine, table) for table in (events, *sides.values())}
        rows = sum(log.rows for groups in scanned.values() for group in groups for log in group)
        sizes = {
            "spark.sql.shuffle.partitions": str(rows // timeline.SLICE_ROWS + 1),
            "spark.sql.execution.arrow.maxRecordsPerBatch": "4096",  # it shapes the files
            "spark.sql.autoBroadcastJoinThreshold": "-1",  # Spark takes saved rows to be few, as it cannot see them
            "spark.sql.constraintPropagation.enabled": "false",  # it finds nothing here, and takes long to
        }
        stack.enter_context(session.configured(spark, semantics | sizes))
        zone, limit = request.spec.zone, request.max_rejected
        tables = {table: reading.load(engine, table, groups, zone, limit) for table, groups in scanned.items()}
        job = _Job(request, engine, made, Context(tables, tables[events], engine.cache), since, until)
        with _explaining_sql():
            return job.run(stack, latest_paths)


@contextmanager
def _explaining_sql() -> Iterator[None]:
    """Turn an expression's failure on a row into a `DataError`, with Spark's message from deep in the Java trace."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        if found := _SQL_ERROR.search(str(error)) if spark_tasks.MARK not in str(error) else None:
            raise DataError(f"An expression of the spec failed on a row: {found[1]:.500}") from None
        raise


def _open(request: EnrichRequest) -> tuple[LogTable, dict[str, LogTable]]:
    spec, flags = request.spec, request.reading
    needed = [spec.time, *(name for _, entry in spec.entries() for name in plan.names_read(entry))]
    events = reading.open_table(
        [each for each in (request.earlier, request.logs) if each], flags, needed, spec.time, spec.time_format
    )
    sides = {}
    for place, entry in spec.entries():
        if isinstance(entry, Side):
            own = {key: value for key, value in asdict(entry.reading).items() if value is not None}
            time = entry.time or (spec.time if isinstance(entry, Outcome) else None)
            needed = [*entry.on, *([time] if time else []), *((isinstance(entry, Join) and entry.columns) or ())]
            try:
                saved = replace(Reading(quotes=flags.quotes, decimal=flags.decimal, encoding=flags.encoding), **own)
                logs, format = [request.sides[entry.logs]], entry.time_format or spec.time_format
                sides[place] = reading.open_table(logs, saved, needed, time, format, f"{place}.")
            except (DataError, UsageError) as error:
                hint = f"This table's reading flags go in {place}.reading."
                raise type(error)(f"{place}.logs: {error} {hint}") from None
    return events, sides


def _own_settings(tables: Sequence[LogTable]) -> dict[str, str]:
    """Spark's settings, if we start the session. The defaults suit `prepare`, whose JVM only moves blocks."""
    megabytes = min(1024 * (1 + machine.available_cores()), max(machine.available_bytes() >> 21, 768))
    settings = {"spark.driver.memory": f"{megabytes}m"}
    if sum(log.size for table in tables for group in table.logs for log in group) > _LARGE_BYTES:
        settings["spark.driver.extraJavaOptions"] = "-XX:+UseParallelGC -XX:-UsePerfData -XX:+ExitOnOutOfMemoryError"
        settings |= dict.fromkeys(
            ("spark.sql.codegen.wholeStage", "spark.shuffle.compress", "spark.shuffle.spill.compress"), "true"
        )
    return settings


@dataclass
class _Job:
    request: EnrichRequest
    engine: SparkEngine
    plan: plan.EnrichPlan
    context: Context
    since: int | None
    until: int | None

    def _end(self, *logs: Loaded) -> int:
        """The time up to which the events and these logs are whole."""
        lasts = (each.last for each in (self.context.events, *logs) if each.last is not None)
        return max(lasts, default=0) if self.until is None else self.until

    def run(self, stack: ExitStack, latest_paths: Mapping[latest.Key, str]) -> Result:
        events, labels, joins = self.context.events, self.plan.of_kind(OutcomeStep), self.plan.of_kind(JoinStep)
        ends = [(self._end(self.context.tables[label.table]), label.within) for label in labels] or [(self._end(), 0)]
        known, closed = min(end for end, _ in ends), min(end - within for end, within in ends)
        asked = f"row >= {events.starts[-2]}L" if self.since is None else f"time >= {self.since}L"
        wanted = f"{asked} and time <= {closed}L"
        ((held_back, passed_over, newest, first, last),) = events.frame.selectExpr(
            f"count_if({asked} and time > {closed}L)",
            f"count_if(row >= {events.starts[-2]}L and not {asked})",
            f"max(if({asked}, time, null))",
            *(f"{end}(if({wanted}, row, null))" for end in ("min", "max")),
        ).collect()
        if passed_over and self.request.earlier:
            terminal.log.warning(f"{passed_over:,} rows of the new logs are older than --since, and are not written.")

        frame, latest_values = self._apply_steps(wanted, known, latest_paths)
        conditions = {"rows": "true"} | {join.place: f"not {join.matched.sql}" for join in joins}
        for label in labels:
            conditions[label.place] = f"{label.column.sql} = 1"
            stopped = self.context.tables[label.table].last
            conditions[f"{label.place} after"] = f"time > {-NEVER if stopped is None else stopped}L"
        folders = [writing.Folder(stack, self.request.out, self.plan.output)]
        counts = folders[0].write(self.engine, writing.in_log_order(frame, first or 0, last or 0), conditions)
        for by, path in latest_paths.items():
            values = latest_values[by].with_derived(self.plan.of_kind(DerivedStep))
            folders.append(writing.Folder(stack, path, values.columns))
            folders[-1].write(self.engine, writing.in_key_order(values.frame, "latest_key", events.rows), {})
        for folder in folders[1:]:
            folder.publish(self.request.overwrite)
        published = folders[0].publish(self.request.overwrite, columns=self._description())
        self._review(counts, held_back)
        # Other logs may reach past these events, and so close the windows of rows that are yet to be given.
        resumed = self.since if newest is None else max(min(closed, newest) + 1, self.since or -NEVER)
        return Result(
            path=self.request.out,
            files=published,
            columns=[column.name for column in self.plan.output],
            rows=counts["rows"],
            held_back=held_back,
            next_since=None if resumed is None else times.isoformat(resumed),
            rejected=sum(table.rejected for table in self.context.tables.values()),
            unmatched={join.place: counts[join.place] / max(counts["rows"], 1) for join in joins},
            positives={label.column.name: counts[label.place] for label in labels},
            labels=[column.name for column in self.plan.output if column.outcomes],
            latest=list(latest_paths.values()),
        )

    def _description(self) -> Description:
        spec, columns = self.request.spec, self.plan.output
        spelled = {column.name.casefold(): column.name for column in columns}
        return Description(
            time=spelled.get(spec.time.casefold()),
            time_format=None if spec.time_format == "auto" else spec.time_format,
            zone=spec.zone,
            outcomes=tuple(each.name for each in spec.outcomes),
            after_outcomes=tuple(column.name for column in columns if column.outcomes),
            counts=tuple(each.name for each in spec.counts),
            histories={each.name: spelled.get(each.of.casefold(), each.of) for each in spec.histories},
        )

    def _apply_steps(
        self, wanted: str, known: int, keys: Mapping[latest.Key, str]
    ) -> tuple[DataFrame, dict[latest.Key, latest.Values]]:
        """The rows to write; and for each of `keys`, its values just after the time `known`."""
        context, frame, rounds = self.context, self.context.events.frame, self.plan.rounds
        values: dict[latest.Key, latest.Values] = {}
        for step in self.plan.steps:
            if not isinstance(step, list):
                frame = step.apply(frame, context)
                continue
            events = context.cached(frame)
            # Earlier and held-back rows need features only if later features are made from those.
            frame = events.where(wanted) if step is rounds[-1] else events
            for group in step:
                group.check(events)
                slices = context.slices(keyed(events, group.by))
                frame = group.compute(keyed(frame, group.by), events, slices, max(known, self._end()))
                if (by := frozenset(group.by)) in keys:
                    values[by] = latest.Values.of(group, events, slices, known, values.get(by))
        return frame.where(wanted), values

    def _review(self, counts: Counter[str], held_back: int) -> None:
        rows, warn = counts["rows"], terminal.log.warning
        if not rows:
            fix = "If the logs are whole up to a later time, give it with --until" if held_back else "Check the logs"
            warn(f"No row was written, and {held_back:,} were held back. {fix}.")
        for join in self.plan.of_kind(JoinStep):
            if 2 * counts[join.place] > rows:
                warn(f"{join.place}: {counts[join.place] / rows:.1%} of the rows have no match in {join.table.name}.")
        for label in self.plan.of_kind(OutcomeStep) if rows else ():
            after, positives = counts[f"{label.place} after"], counts[label.place]
            if not positives:
                warn(f"{label.place}: '{label.column.name}' is 0 in every row. Check `on`, `within` and the times.")
            elif after and self.until is None and (after == rows or after * positives / (rows - after) > 5):
                warn(
                    f"{label.place}: {after:,} rows come after the last row of {label.table.name}, and are labelled 0. "
                    "If that log lags behind, give the time up to which it is whole with --until."
                )
