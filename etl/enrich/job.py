"""One run of `enrich`, from the request to the published folders."""

import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession, functions

from ctrmill.etl.engines import session, spark_tasks
from ctrmill.etl.engines.choice import LEAST_SPARK, is_submitted, require
from ctrmill.etl.engines.spark import SparkEngine, connect
from ctrmill.etl.enrich import plan, reading, timeline, writing
from ctrmill.etl.enrich.columns import Column, key_of
from ctrmill.etl.enrich.parsing import read_times
from ctrmill.etl.enrich.reading import Loaded, Table
from ctrmill.etl.enrich.spec import Join, Outcome, Side, Spec
from ctrmill.etl.enrich.steps import Attach, Context, Derive, Label, Past
from ctrmill.formats.core import files, machine, terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import times
from ctrmill.formats.logs import frames
from ctrmill.formats.logs.log import Reading

_LARGE_BYTES = 8 << 20  # of logs, above which compiling Spark's code pays
_NEVER = 2**62
_SQL_ERROR = re.compile(
    r"(?m)(\[(?:USER_RAISED|INVALID_|CANNOT_PARSE|DUPLICATED_MAP|NULL_MAP|ARITHMETIC|CAST_|ELEMENT_AT|INCONSISTENT_B)"
    r"[\w.]*].*?)(?: SQLSTATE|$)"
)


@dataclass(frozen=True)
class Request:
    spec: Spec
    logs: frames.PathsOrFrame
    earlier: frames.PathsOrFrame
    sides: Mapping[str, frames.PathsOrFrame]  # by the spec's `logs`
    reading: Reading
    out: str
    latest: str | None
    since: str | None
    until: str | None
    max_rejected: float
    overwrite: bool


@dataclass(frozen=True)
class Result:
    files: list[str]
    columns: list[str]
    rows: int
    held_back: int
    next_since: str | None
    rejected: int
    unmatched: dict[str, float]
    positives: dict[str, int]
    labels: list[str]
    latest: list[str]


def run(request: Request, spark: SparkSession | None, master: str | None) -> Result:
    """All that can be checked without reading rows is checked first."""
    since, until = (_instant(flag, getattr(request, flag), request.spec) for flag in ("since", "until"))
    writing.check_free(request.out, request.overwrite)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # nothing here uses pandas
        ignored = master if spark or is_submitted() else None
        if is_submitted():  # in cluster mode, YARN fails a driver that has no session after 100 seconds
            spark = spark or stack.enter_context(session.start())
        events, sides = _open(request)
        if spark is None:
            with terminal.progress("Starting Spark", None):
                spark = stack.enter_context(session.start(master, _own_settings([events, *sides.values()])))
        require(spark, LEAST_SPARK, "`enrich`")
        engine = stack.enter_context(connect(spark, ignored, posixpath.dirname(request.out)))
        meaning = {"spark.sql.ansi.enabled": "false", "spark.sql.session.timeZone": request.spec.zone}
        with _settings(spark, meaning):
            made = plan.make(spark, request.spec, events, sides)
        latest = _latest_paths(made, request)
        # Callers' frames are read under their own settings.
        scanned = {table: reading.scan_table(engine, table) for table in (events, *sides.values())}
        rows = sum(log.rows for groups in scanned.values() for group in groups for log in group)
        sizes = {
            "spark.sql.shuffle.partitions": str(rows // timeline.SLICE_ROWS + 1),
            "spark.sql.execution.arrow.maxRecordsPerBatch": "4096",  # it shapes the files
            "spark.sql.constraintPropagation.enabled": "false",  # it finds nothing here, and takes long to
        }
        stack.enter_context(_settings(spark, meaning | sizes))
        zone, limit = request.spec.zone, request.max_rejected
        tables = {table: reading.load(engine, table, groups, zone, limit) for table, groups in scanned.items()}
        job = _Job(request, engine, made, Context(tables, tables[events], engine.cache), since, until)
        with _explaining_sql():
            return job.run(stack, latest)


@contextmanager
def _explaining_sql() -> Iterator[None]:
    """A user's expression may fail on one row's values. Spark's own message then lies deep in a Java trace."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        if found := _SQL_ERROR.search(str(error)) if spark_tasks.MARK not in str(error) else None:
            raise DataError(f"An expression of the spec failed on a row: {found[1]:.500}") from None
        raise


def _instant(flag: str, text: str | None, spec: Spec) -> int | None:
    if text is None:
        return None
    for format in (None if spec.time_format == "auto" else spec.time_format, None):
        if (found := int(read_times(pa.array([text]), format, spec.zone)[0])) > times.UNREADABLE:
            return found
    raise UsageError(f"--{flag} must be a time such as 2024-01-31 or 2024-01-31T09:30:00Z, not {text!r:.40}.")


def _open(request: Request) -> tuple[Table, dict[str, Table]]:
    spec, flags = request.spec, request.reading
    needed = [spec.time, *(name for _, entry in spec.entries() for name in plan.names_read(entry))]
    events = reading.open_table([each for each in (request.earlier, request.logs) if each], flags, needed)
    events.use_time(spec.time, spec.time_format)
    sides = {}
    for place, entry in spec.entries():
        if isinstance(entry, Side):
            own = {key: value for key, value in asdict(entry.reading).items() if value is not None}
            time = entry.time or (spec.time if isinstance(entry, Outcome) else None)
            needed = [*entry.on, *([time] if time else []), *((isinstance(entry, Join) and entry.columns) or ())]
            try:
                saved = replace(Reading(quotes=flags.quotes, decimal=flags.decimal, encoding=flags.encoding), **own)
                sides[place] = table = reading.open_table([request.sides[entry.logs]], saved, needed, f"{place}.")
            except (DataError, UsageError) as error:
                hint = f" For this table, flags go in {place}.reading." if "--" in str(error) else ""
                raise type(error)(f"{place}.logs: {error}{hint}") from None
            if time:
                table.use_time(time, entry.time_format or spec.time_format)
    return events, sides


def _own_settings(tables: Sequence[Table]) -> dict[str, str]:
    """For a session of our own. Its defaults suit `prepare`, whose JVM only moves blocks; here it sorts rows."""
    megabytes = min(1024 * (1 + machine.available_cores()), max(machine.available_bytes() >> 21, 768))
    settings = {"spark.driver.memory": f"{megabytes}m"}
    if sum(log.size for table in tables for group in table.logs for log in group) > _LARGE_BYTES:
        settings["spark.driver.extraJavaOptions"] = "-XX:+UseParallelGC -XX:-UsePerfData -XX:+ExitOnOutOfMemoryError"
        settings |= dict.fromkeys(
            ("spark.sql.codegen.wholeStage", "spark.shuffle.compress", "spark.shuffle.spill.compress"), "true"
        )
    return settings


@contextmanager
def _settings(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """The session may be the caller's, so its own are put back."""
    with ExitStack() as stack:
        for key, value in settings.items():
            stack.callback(spark.conf.set, key, str(spark.conf.get(key)))
            spark.conf.set(key, value)
        yield


def _latest_paths(made: plan.Plan, request: Request) -> dict[frozenset[Column], str]:
    """A folder for each key that features are gathered by."""
    if request.latest is None:
        return {}
    paths: dict[frozenset[Column], str] = {}
    for past in (past for step in made.steps if isinstance(step, list) for past in step):
        name = "-".join(re.sub(r"\W", "_", column.name) for column in past.by) or "all"
        path = files.join(request.latest, f"by-{name}")
        paths.setdefault(frozenset(past.by), f"{path}-{len(paths)}" if path in paths.values() else path)
    if not paths:
        raise UsageError("--latest writes each key's histories and counts, and the spec has none.")
    for path in paths.values():
        writing.check_free(path, request.overwrite)
    return paths


@dataclass
class _Job:
    request: Request
    engine: SparkEngine
    plan: plan.Plan
    context: Context
    since: int | None
    until: int | None

    def _of_kind(self, kind: type[Any]) -> list[Any]:
        return [step for step in self.plan.steps if isinstance(step, kind)]

    def _end(self, *logs: Loaded) -> int:
        """The time up to which the events and these logs are whole."""
        lasts = (each.last for each in (self.context.events, *logs) if each.last is not None)
        return max(lasts, default=0) if self.until is None else self.until

    def run(self, stack: ExitStack, latest_paths: Mapping[frozenset[Column], str]) -> Result:
        events, labels, joins = self.context.events, self._of_kind(Label), self._of_kind(Attach)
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

        frame, latest = self._apply_steps(wanted, known, latest_paths)
        tallies = {"rows": "true"} | {join.place: f"not {join.matched.sql}" for join in joins}
        for label in labels:
            tallies[label.place] = f"{label.column.sql} = 1"
            stopped = self.context.tables[label.table].last
            tallies[f"{label.place} after"] = f"time > {-_NEVER if stopped is None else stopped}L"
        folders = [writing.Folder(stack, self.request.out, self.plan.output)]
        counts = folders[0].write(self.engine, writing.in_log_order(frame, first or 0, last or 0), tallies)
        for by, path in latest_paths.items():
            values, columns = self._with_derived(*latest[by])
            folders.append(writing.Folder(stack, path, columns))
            folders[-1].write(self.engine, writing.in_key_order(values, "latest_key", events.rows), {})
        published = [folder.publish(self.request.overwrite) for folder in reversed(folders)]
        self._review(counts, held_back)
        # Other logs may reach past these events, and so close the windows of rows that are yet to be given.
        resumed = self.since if newest is None else max(min(closed, newest) + 1, self.since or -_NEVER)
        return Result(
            files=published[-1],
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

    def _apply_steps(
        self, wanted: str, known: int, keys: Mapping[frozenset[Column], str]
    ) -> tuple[DataFrame, dict[frozenset[Column], tuple[DataFrame, list[Column]]]]:
        """The rows to write; and for each of `keys`, its values just after the time `known`, and their columns."""
        context, frame, rounds = self.context, self.context.events.frame, self._of_kind(list)
        latest: dict[frozenset[Column], tuple[DataFrame, list[Column]]] = {}
        for step in self.plan.steps:
            if not isinstance(step, list):
                frame = step.apply(frame, context)
                continue
            events = context.held(frame)
            # Earlier and held-back rows need features only if later features are made from those.
            frame = events.where(wanted) if step is rounds[-1] else events
            for past in step:
                past.check(events)
                slices = context.slices(context.keyed(events, past.by))
                frame = past.answer(context.keyed(frame, past.by), events, slices, max(known, self._end()))
                if (by := frozenset(past.by)) in keys:
                    values = past.answer(_each_key(events, past, known), events, slices, known)
                    latest[by] = _joined(latest.get(by), values, past)
        return frame.where(wanted), latest

    def _with_derived(self, frame: DataFrame, columns: list[Column]) -> tuple[DataFrame, list[Column]]:
        """Adds the derived columns that read only a key and its features, such as a click rate."""
        for step in self._of_kind(Derive):
            inputs = step.expression.inputs.values()
            has_inputs = all(column in columns and use == "itself" for column, use in inputs)
            if inputs and has_inputs and step.column not in columns:
                frame, columns = step.apply(frame), [*columns, step.column]
        return frame, columns

    def _review(self, counts: Counter[str], held_back: int) -> None:
        rows, warn = counts["rows"], terminal.log.warning
        if not rows:
            fix = "If the logs are whole up to a later time, give it with --until" if held_back else "Check the logs"
            warn(f"No row was written, and {held_back:,} were held back. {fix}.")
        for join in self._of_kind(Attach):
            if 2 * counts[join.place] > rows:
                warn(f"{join.place}: {counts[join.place] / rows:.1%} of the rows have no match in {join.table.name}.")
        for label in self._of_kind(Label) if rows else ():
            after, positives = counts[f"{label.place} after"], counts[label.place]
            if not positives:
                warn(f"{label.place}: '{label.column.name}' is 0 in every row. Check `on`, `within` and the times.")
            elif after and self.until is None and (after == rows or after * positives / (rows - after) > 5):
                warn(
                    f"{label.place}: {after:,} rows come after the last row of {label.table.name}, and are labelled 0. "
                    "If that log lags behind, give the time up to which it is whole with --until."
                )


def _each_key(events: DataFrame, past: Past, known: int) -> DataFrame:
    """A row for each key that has been seen by the time `known`, which asks just after it."""
    keyed = events.where(f"time <= {known}L").selectExpr("*", f"{key_of(past.by)} as key").where("key is not null")
    values = (functions.min(column.sql).alias(column.sql) for column in past.by)
    found = keyed.groupBy("key").agg(functions.min("row").alias("row"), *values)
    return found.selectExpr(
        "*", f"{known + 1}L as at", f"{key_of(sorted(past.by, key=lambda each: each.name))} as latest_key"
    )


def _joined(
    before: tuple[DataFrame, list[Column]] | None, values: DataFrame, past: Past
) -> tuple[DataFrame, list[Column]]:
    made = [feature.column for feature in past.features]
    if before is None:
        return values, [*past.by, *made]
    return before[0].join(values.select("latest_key", *(each.sql for each in made)), "latest_key"), before[1] + made
