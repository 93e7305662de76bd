"""The folder of --state: all that a run needs of the logs that earlier runs have read.

    state.json          a `Record`. Replacing it commits a run
    run-7/*.parquet     the tables that it lists. The folders of other runs are then deleted

The table "events" has the rows that are held back, in their logs' order, with their times in the column `INSTANT`. Each
other table has the facts of one entry of the spec, as `measures` describes them: a summary of those that were known
before the record's `end`, and the later ones as they are. Rows that are held back have given no facts yet.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrmill.etl.engines.base import Batches, Engine, keys
from ctrmill.etl.enrich import blocks, lookups
from ctrmill.etl.enrich.clocks import NEVER, Times
from ctrmill.etl.enrich.columns import Column
from ctrmill.etl.enrich.lookups import Entries, Source
from ctrmill.etl.enrich.measures import Measure
from ctrmill.etl.enrich.request import EnrichRequest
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
class Record(Document):
    layout: int = LAYOUT
    spec: str  # a digest of the spec, less its paths
    run: int = 0
    end: int = -NEVER  # in microseconds since 1970. The state can go on with events from this time on
    rows: int = 0  # above the `order` of every fact
    members: tuple[str, ...] = ()  # the columns of "events" that lie inside others
    reading: SideReading = field(default_factory=SideReading)  # the run's flags that apply to side tables too, and
    max_rejected: float = 0.001  # its limit. A server reads those tables with the same
    times: dict[str, Times] = field(default_factory=dict)  # by table, as are the next two
    read: dict[str, tuple[str, ...]] = field(default_factory=dict)  # `Progress.marks`
    tables: dict[str, tuple[Part, ...]] = field(default_factory=dict)


def read_table(path: str) -> Iterator[pa.RecordBatch]:
    with files.open_input(path, whole=True) as file, parquet.opened(file, path) as stored:
        yield from stored.iter_batches(blocks.BLOCK_ROWS, use_threads=False)


class Progress:
    """What a state has of one table's logs, and what this run adds."""

    def __init__(self, times: Times, read: Sequence[str]) -> None:
        self.times, self._read = times, frozenset(read)
        self.marks = set(read)  # digests that stand for files, and for their content
        self.unread: set[str] = set()  # the paths that `to_open` found to be new or changed
        self.columns: list[Column] = []  # of the held rows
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
class _Saver:
    """Writes the files of the next state, on an executor. Only those that a task reports are ever read."""

    folder: str
    run: str
    end: int

    def table(self, name: str, rows: pa.RecordBatch, always: bool = False) -> Parts:
        if not (len(rows) or always):
            return []
        path = f"{self.run}/{name}-{uuid.uuid4().hex}.parquet"
        with files.atomic_output(files.join(self.folder, path)) as stream:
            pq.write_table(pa.table(rows), stream)
        return [(name, Part.of(self.folder, path, len(rows)))]

    def held(self, columns: Mapping[str, str], closed: int, rows: pa.RecordBatch) -> Parts:
        held = rows.select(list(columns.values())).filter(np.asarray(rows["time"]) > closed)
        return self.table(EVENTS, held.rename_columns(list(columns)))

    def summaries(self, measures: Sequence[Measure], _: int, batches: Batches) -> Parts:
        parts: Parts = []
        lines: Sequence[Timeline] = ()
        for later, lines in lookups.timelines(measures, batches, self.end):  # noqa: B007
            parts += [part for each in measures for part in self.table(each.place, later[each.place][0])]
        for measure, line in zip(measures, lines, strict=False):
            parts += self.table(measure.place, measure.summary(line, self.end))
        return parts

    def outcomes(self, entries: Callable[[pa.RecordBatch], Entries], since: int, _: int, batches: Batches) -> Parts:
        found = (each for _, rows in blocks.receive(batches) for each in entries(rows))
        kept = blocks.by_tag((place, lookups.before(facts, 1 - since)) for place, facts in found)
        return [part for place, facts in kept.items() for part in self.table(place, pa.concat_batches(facts))]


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


def _as_stored(place: str, facts: pa.RecordBatch) -> Entries:
    yield place, facts


class State:
    """A state that is locked for one run. `begin` the next one, save its tables, `prepare` it, and `commit`."""

    def __init__(self, folder: str, spec: Spec, check_lock: Callable[[], None], rebuild: bool = False) -> None:
        self.folder, self._zone, self._check_lock, self.is_waiting = folder, spec.zone, check_lock, False
        own, stored = spec_digest(spec), read_record(folder)
        self.record = stored if stored and not rebuild else Record(spec=own, run=stored.run if stored else 0)
        if self.record.spec != own:
            raise UsageError(f"The spec has changed since the state in {folder} was made. {REBUILD}")
        self._progress: dict[str, Progress] = {}
        self._next = f"run-{self.record.run + 1}"
        self._saver, self._parts = _Saver(folder, self._next, self.record.end), Parts()

    def check(self, engine: Engine) -> None:
        """Raise a `StoredError` if a file is missing or damaged."""
        folder, parts = self.folder, [part for table in self.record.tables.values() for part in table]
        faults = engine.map("Checking the state", lambda part: part.fault(folder), parts, 16)
        for part, fault in zip(parts, faults, strict=True):
            if fault:
                raise StoredError(f"{folder}/{part.path} {fault}. Restore it from a copy. {REBUILD}", folder)

    def progress(self, table: str) -> Progress:
        record = self.record
        found = self._progress[table] = Progress(record.times.get(table, Times()), record.read.get(table, ()))
        if table == EVENTS and record.tables:
            found.held = {files.join(self.folder, part.path): part.rows for part in record.tables[EVENTS]}
            with files.open_input(path := next(iter(found.held))) as file, parquet.opened(file, path) as stored:
                fields = [each for each in stored.schema_arrow if each.name != INSTANT]
            found.columns = [Column(each.name, each.type, is_member=each.name in record.members) for each in fields]
        return found

    def facts(self, engine: Engine, measures: Sequence[Measure]) -> Iterator[Source]:
        """The stored facts of these measures."""
        for measure in measures:
            if parts := self.record.tables.get(measure.place):
                paths, rows = [files.join(self.folder, part.path) for part in parts], sum(part.rows for part in parts)
                read = partial(_read_facts, paths, measure, self._zone)
                dataset = engine.apply(engine.range(len(paths), len(paths)), read)
                yield Source(dataset, rows, rows * (32 + measure.width), partial(_as_stored, measure.place))

    def begin(self, end: int) -> None:
        """Start the next state, which is to answer from the time `end` on, or from this one's if that is later."""
        self._saver = replace(self._saver, end=max(end, self.record.end))

    @property
    def end(self) -> int:
        return self._saver.end

    def save_held(self, events: blocks.Blocks, columns: Mapping[Column, str], closed: int) -> None:
        """Save the events after the time `closed`. The first file has no rows, and is there to give the columns."""
        fields = {name: column.type for column, name in columns.items()} | {INSTANT: pa.int64()}
        self._parts += self._saver.table(EVENTS, pa.RecordBatch.from_pylist([], pa.schema(fields)), always=True)
        slots = {name: column.slot for column, name in columns.items()} | {INSTANT: "time"}
        self._add(events.run("Saving the held rows", partial(self._saver.held, slots, closed)))

    def save_summaries(self, engine: Engine, measures: Sequence[Measure], sources: Sequence[Source]) -> None:
        shared = lookups.by_key(engine, "Sorting for the state", sources)
        self._add(engine.run("Saving the state", shared, partial(self._saver.summaries, measures)))
        engine.release(shared)

    def save_outcomes(self, engine: Engine, sources: Sequence[Source], since: int) -> None:
        """Save the facts of an outcome from the time `since` on."""
        for each in sources:
            self._add(engine.run("Saving the state", each.dataset, partial(self._saver.outcomes, each.entries, since)))

    def _add(self, found: Sequence[Parts]) -> None:
        self._parts += [part for parts in found for part in parts]

    def prepare(self, rows: int, members: Sequence[str], times: Mapping[str, Times], request: EnrichRequest) -> None:
        """Write the next record beside its files, so that `commit` needs no room. This run has numbered `rows`."""
        record = Record(
            spec=self.record.spec,
            run=self.record.run + 1,
            end=self.end,
            rows=self.record.rows + rows,
            members=tuple(members),
            reading=request.side_reading,
            max_rejected=request.max_rejected,
            times={table: times[table].near_end() for table in self._progress},
            read={table: tuple(sorted(progress.marks)) for table, progress in self._progress.items()},
            tables={table: tuple(part for own, part in self._parts if own == table) for table in dict(self._parts)},
        )
        documents.write_json(files.join(self.folder, self._next, NAME), record, checksum=True)

    def commit(self) -> None:
        self._check_lock()
        commit(self.folder, self.record.run + 1)

    def leave_waiting(self) -> None:
        """Keep the next state's files, for the caller to `commit` or not. The next run deletes them otherwise."""
        self.is_waiting = True

    def clear(self) -> None:
        self._check_lock()
        clear(self.folder)


def spec_digest(spec: Spec) -> str:
    """Digest a spec, less its paths."""
    sides = {key: tuple(replace(each, logs="") for each in getattr(spec, key)) for key in ("joins", "outcomes")}
    return digest(canonical(replace(spec, **sides), "spec"))  # type: ignore[arg-type]


def read_record(folder: str) -> Record | None:
    path = files.join(folder, NAME)
    return documents.read_json(Record, path, LAYOUT) if files.exists(path) else None


def commit(folder: str, run: int) -> None:
    """Make the state that this run has prepared the folder's own, unless it is already."""
    if files.exists(prepared := files.join(folder, f"run-{run}", NAME)):
        with files.writing(folder):
            files.move(prepared, files.join(folder, NAME))


def clear(folder: str) -> None:
    """Delete the files of all runs but the one that the folder's record names now."""
    current = (record := read_record(folder)) and f"run-{record.run}"
    for name in (entry.base_name for entry in files.children(folder)):
        if _RUN.fullmatch(name) and name != current:
            files.remove_folder(files.join(folder, name))


@contextmanager
def opened(folder: str, spec: Spec, rebuild: bool = False) -> Iterator[State]:
    """Lock a state, or a new or empty folder for one. Whatever is not committed within the block is deleted."""
    files.check_writable(folder)
    names = [] if files.info(folder).is_file else [entry.base_name for entry in files.children(folder)]
    others = [name for name in names if not (locks.is_lock(name) or name == "run-1")]  # as a killed first run leaves
    if files.info(folder).is_file or (others and NAME not in names):
        raise UsageError(f"{folder} has no {NAME}, and is not empty. Give --state a new folder, or an earlier run's.")
    with locks.lock(folder, f"Another `enrich` is using the state in {folder}. Wait for it to end.") as check:
        state = State(folder, spec, check, rebuild)
        state.clear()
        try:
            yield state
        finally:
            if not state.is_waiting:
                state.clear()
