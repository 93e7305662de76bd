"""The folder of --state: all that a run needs of the logs that earlier runs have read.

    state.json          a `StateRecord`. Replacing it commits a run
    run-7/*.parquet     the tables that it lists. The folders of other runs are then deleted

The table "events" has the rows that are held back, in their logs' order, with their times in the column `INSTANT`. Each
other table has the facts of one entry of the spec, as `measures` describes them: a summary of those that were known
before the record's `end`, and the later ones as they are. Rows that are held back have given no facts yet.
"""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines.base import Batches, Engine, keys
from ctrmill.etl.enrich import blocks, lookups
from ctrmill.etl.enrich.clocks import NEVER, LogTimes
from ctrmill.etl.enrich.columns import EventColumn
from ctrmill.etl.enrich.lookups import Source
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.spec import SideReading, Spec
from ctrmill.etl.enrich.timeline import Timeline
from ctrmill.formats.core.errors import DataError, StoredError, UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import canonical, digest
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files, locks
from ctrmill.formats.logs.decoding.common_types import conformed
from ctrmill.formats.logs.finding.table_file import TableFile
from ctrmill.formats.logs.source import Inputs
from ctrmill.formats.records.codecs import parquet
from ctrmill.formats.records.parts import Part

LAYOUT = 1
NAME, EVENTS, INSTANT = "state.json", "events", "_ctrmill_instant"
REBUILD = "To rebuild the state, give all the days' logs to one run, with --rebuild."

_RUN = re.compile(r"run-\d+")

Parts = list[tuple[str, Part]]  # each with the name of its table


@dataclass(frozen=True, kw_only=True)
class StateRecord(Document):
    layout: int = LAYOUT
    spec: str  # a digest of the spec, less its paths
    run: int = 0
    end: int = -NEVER  # in microseconds since 1970. The state can go on with events from this time on
    rows: int = 0  # above the `order` of every fact
    members: tuple[str, ...] = ()  # the columns of "events" that lie inside others
    reading: SideReading = field(default_factory=SideReading)  # the run's flags that apply to side tables too, and
    max_rejected: float = 0.001  # its limit. A server reads those tables with the same
    times: dict[str, LogTimes] = field(default_factory=dict)  # by table, as are the next two
    read: dict[str, tuple[str, ...]] = field(default_factory=dict)  # `Progress.marks`
    tables: dict[str, tuple[Part, ...]] = field(default_factory=dict)


def read_table(path: str) -> Iterator[pa.RecordBatch]:
    with files.open_input(path, whole=True) as file, parquet.opened(file, path) as stored:
        yield from stored.iter_batches(blocks.BLOCK_ROWS, use_threads=False)


class Progress:
    """What a state has of one table's logs, and what this run adds."""

    def __init__(self, times: LogTimes | None = None, read: Sequence[str] = ()) -> None:
        self.times, self._read = times or LogTimes(), frozenset(read)
        self.marks = set(read)  # digests that stand for files, and for their content
        self.unread: set[str] = set()  # the paths that `to_open` found to be new or changed
        self.columns: list[EventColumn] = []  # of the held rows
        self.held: dict[str, int] = {}  # their files, each with its number of rows

    def note(self, *words: object) -> bool:
        """Remember something about a log, and tell whether it is new to the state."""
        self.marks.add(mark := digest(words)[:16])
        return mark not in self._read

    def to_open(self, found: Inputs) -> Inputs:
        """Choose the new and changed files; or if there is none, the last, which gives the table its columns."""
        return [each for each in found if self._is_new(each)] or found[-1:]

    def _is_new(self, file: object) -> bool:
        if isinstance(file, TableFile):
            path, is_new = file.path, self.note("table", file.path, file.digest().hex())
        elif isinstance(file, str):
            path, is_new = file, self.note("file", file, (info := files.info(file)).size, info.mtime_ns)
        else:
            return True
        self.unread |= {path} if is_new else set()
        return is_new


@dataclass(frozen=True)
class NextState:
    """Writes the files of the next state, also on executors. Only those that its record lists are ever read."""

    folder: str
    run: int
    end: int  # it is to answer queries from this time on
    columns: Sequence[EventColumn]  # of the events

    def table(self, name: str, rows: pa.RecordBatch, always: bool = False) -> Parts:
        if not (len(rows) or always):
            return []
        path = f"run-{self.run}/{name}-{uuid.uuid4().hex}.parquet"
        with files.atomic_output(files.join(self.folder, path)) as stream:
            pq.write_table(pa.table(rows), stream)
        return [(name, Part.of(self.folder, path, len(rows)))]

    def held(self, rows: pa.RecordBatch, closed: int) -> Parts:
        """Save a block's events from after the time `closed`."""
        own = pa.record_batch({column.read_as: rows[column.slot] for column in self.columns} | {INSTANT: rows["time"]})
        return self.table(EVENTS, own.filter(np.asarray(rows["time"]) > closed))

    def outcomes(self, place: str, since: int, facts: pa.RecordBatch) -> Parts:
        """Save an outcome's facts from the time `since` on. Their times are negated."""
        return self.table(place, lookups.before(facts, 1 - since))

    def save_summaries(self, engine: Engine, measures: Sequence[Measure], sources: Sequence[Source]) -> Parts:
        """Save each key's facts: a summary of those that were known before `end`, and the later ones as they are."""
        shared = lookups.by_key(engine, "Sorting for the state", sources)
        found = engine.run("Saving the state", shared, partial(self._summaries, measures))
        engine.release(shared)
        return list(chain(*found))

    def _summaries(self, measures: Sequence[Measure], _: int, batches: Batches) -> Parts:
        parts: Parts = []
        lines: Sequence[Timeline] = ()
        for later, lines in lookups.timelines(measures, batches, self.end):  # noqa: B007
            parts += [part for each in measures for part in self.table(each.place, later[each.place][0])]
        for measure, line in zip(measures, lines, strict=False):
            parts += self.table(measure.place, measure.summary(line, self.end))
        return parts


def _read_facts(paths: Sequence[str], measure: Measure, zone: str, _: int, batches: Batches) -> Batches:
    """Read stored facts, in the types that their columns have by now."""
    for facts in (each for key in keys(batches) for each in read_table(paths[key])):
        found = dict(zip(facts.schema.names, facts.columns, strict=True))
        if ("sum" in found) != ("sum" in measure.fields):  # small integers are added up in another way
            raise DataError(f"{measure.place}: its column has another type than on the days before. {REBUILD}")
        columns = ((found.get(each.name, pa.nulls(len(facts))), each.type) for each in measure.schema)
        try:
            facts = measure.batch(*(own if own.type == kind else conformed(own, kind, zone) for own, kind in columns))
        except pa.ArrowException as error:
            raise DataError(f"{measure.place}: a column's type has changed: {error}. {REBUILD}") from None
        yield from blocks.send(measure.place, facts, np.zeros(len(facts), np.int64))


def _as_stored(place: str, facts: pa.RecordBatch) -> lookups.Entries:
    yield place, facts


class EnrichState:
    """The state that a run or a server starts from. With no `folder`, or none in it yet, it is empty."""

    def __init__(self, folder: str | None, spec: Spec, rebuild: bool = False) -> None:
        self.folder, self._zone, self._progress = folder or "", spec.zone, dict[str, Progress]()
        own, stored = spec_digest(spec), read_record(folder) if folder else None
        self.record = stored if stored and not rebuild else StateRecord(spec=own, run=stored.run if stored else 0)
        if self.record.spec != own:
            raise UsageError(f"The spec has changed since the state in {folder} was made. {REBUILD}")

    def check(self, engine: Engine) -> None:
        """Raise a `StoredError` if a file is missing or damaged."""
        folder, parts = self.folder, [part for table in self.record.tables.values() for part in table]
        faults = engine.map("Checking the state", lambda part: part.fault(folder), parts, 16)
        for part, fault in zip(parts, faults, strict=True):
            if fault:
                raise StoredError(f"{folder}/{part.path} {fault}. Restore it from a copy. {REBUILD}", folder)

    def progress(self, table: str) -> Progress:
        """What the state has of a table. The next state gets what the run then notes in it."""
        record = self.record
        found = self._progress[table] = Progress(record.times.get(table), record.read.get(table, ()))
        if table == EVENTS and record.tables:
            found.held = {files.join(self.folder, part.path): part.rows for part in record.tables[EVENTS]}
            with files.open_input(path := next(iter(found.held))) as file, parquet.opened(file, path) as stored:
                fields = [each for each in stored.schema_arrow if each.name != INSTANT]
            found.columns = [
                EventColumn(each.name, each.type, is_member=each.name in record.members) for each in fields
            ]
        return found

    def facts(self, engine: Engine, measures: Sequence[Measure]) -> Iterator[Source]:
        """The stored facts of these measures."""
        for measure in measures:
            if parts := self.record.tables.get(measure.place):
                paths, rows = [files.join(self.folder, part.path) for part in parts], sum(part.rows for part in parts)
                read = partial(_read_facts, paths, measure, self._zone)
                dataset = engine.apply(engine.range(len(paths), len(paths)), read)
                yield Source(dataset, rows, rows * (32 + measure.width), partial(_as_stored, measure.place))

    def following(self, end: int, columns: Sequence[EventColumn]) -> NextState | None:
        """Start the next state, if there is a folder for it. It ends at `end`, but never before this one."""
        return NextState(self.folder, self.record.run + 1, max(end, self.record.end), columns) if self.folder else None

    def prepare(
        self, new: NextState, parts: Parts, rows: int, times: Mapping[str, LogTimes], reading: SideReading, limit: float
    ) -> None:
        """Write the next record beside its `parts`, so that `commit` needs no room. This run has numbered `rows`."""
        schema = pa.schema({column.read_as: column.type for column in new.columns} | {INSTANT: pa.int64()})
        parts = new.table(EVENTS, pa.RecordBatch.from_pylist([], schema), always=True) + parts  # it gives the columns
        record = StateRecord(
            spec=self.record.spec,
            run=new.run,
            end=new.end,
            rows=self.record.rows + rows,
            members=tuple(column.read_as for column in new.columns if column.is_member),
            reading=reading,
            max_rejected=limit,
            times={table: times[table].near_end() for table in self._progress},
            read={table: tuple(sorted(progress.marks)) for table, progress in self._progress.items()},
            tables={table: tuple(part for own, part in parts if own == table) for table in dict(parts)},
        )
        documents.write_json(files.join(self.folder, f"run-{new.run}", NAME), record, checksum=True)


def spec_digest(spec: Spec) -> str:
    """Digest a spec, less its paths."""
    sides = {key: tuple(replace(each, logs="") for each in getattr(spec, key)) for key in ("joins", "outcomes")}
    return digest(canonical(replace(spec, **sides), "spec"))  # type: ignore[arg-type]


def read_record(folder: str) -> StateRecord | None:
    path = files.join(folder, NAME)
    return documents.read_json(StateRecord, path, LAYOUT) if files.exists(path) else None


def commit(folder: str, run: int | None) -> None:
    """Make the state that this `run` has prepared the folder's own, if there is one, and delete those of all others."""
    if run and files.exists(prepared := files.join(folder, f"run-{run}", NAME)):
        with files.writing(folder):
            files.move(prepared, files.join(folder, NAME))
    current = (record := read_record(folder)) and f"run-{record.run}"
    for name in (entry.base_name for entry in files.children(folder)):
        if _RUN.fullmatch(name) and name != current:
            files.remove_folder(files.join(folder, name))


@contextmanager
def opened(folder: str | None, spec: Spec, rebuild: bool, commits: bool) -> Iterator[EnrichState]:
    """Lock a state, or a new or empty folder for one. If the block fails, the state that it has prepared is deleted.

    Otherwise that is committed; or unless this `commits`, it waits for the caller's `commit` until the next run.
    """
    if not folder:
        yield EnrichState(None, spec)
        return
    files.check_writable(folder)
    names = [] if files.info(folder).is_file else [entry.base_name for entry in files.children(folder)]
    others = [name for name in names if not (locks.is_lock(name) or name == "run-1")]  # as a killed first run leaves
    if files.info(folder).is_file or (others and NAME not in names):
        raise UsageError(f"{folder} has no {NAME}, and is not empty. Give --state a new folder, or an earlier run's.")
    with locks.lock(folder, f"Another `enrich` is using the state in {folder}. Wait for it to end.") as check:
        state, prepared = EnrichState(folder, spec, rebuild), None
        commit(folder, None)
        try:
            yield state
            prepared = state.record.run + 1
        finally:
            if commits or not prepared:
                check()
                commit(folder, prepared)
