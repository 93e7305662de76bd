"""Copies rows from one set of parts into another, in order, on all cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from functools import partial
from itertools import accumulate
from threading import Event
from typing import Any, TypeVar

import pyarrow as pa

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.converting import datafiles
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.records.output import Output

MAX_PARTS = 100_000

R = TypeVar("R")
Rows = Iterator[Any]  # of `Batch`es or of Arrow's
InputPart = tuple[int, Callable[[int, int], Rows]]  # a part's rows, and its reader, given threads and rows to skip


def _cut(batch: Any, start: int, stop: int) -> Any:
    return batch.slice(start, stop) if isinstance(batch, Batch) else batch[start:stop]


class _RowCursor:
    """Reads all input parts as one sequence of rows, from row `start` on."""

    def __init__(self, sources: Sequence[InputPart], start: int, threads: int) -> None:
        def batches(skip: int) -> Rows:
            for rows, read in sources:
                if skip < rows:
                    yield from read(threads, max(skip, 0))
                skip -= rows

        self._batches = batches(start)
        self._held: Any = ()

    def take(self, rows: int, tick: Callable[[int], None]) -> Rows:
        while rows:
            batch = self._held if len(self._held) else next(self._batches, None)
            if batch is None:
                raise DataError("The source lost rows while it was being read. Convert it when nothing is writing it.")
            count = min(rows, len(batch))
            self._held, rows = _cut(batch, count, len(batch)), rows - count
            yield _cut(batch, 0, count)
            tick(count)


def reshard(
    sources: Sequence[InputPart], count: int | None, write: Callable[[int, Rows, int], R], title: str
) -> list[R]:
    """Regroup the rows of `sources`, in order, into `count` even parts, or one for each source.

    `write(index, batches, threads)` writes a part, and its results are returned. Each worker thread writes a
    consecutive range of parts, with an equal share of the cores.
    """
    sizes = [rows for rows, _ in sources]
    total = sum(sizes)
    if count:
        sizes = [total // count + (index < total % count) for index in range(count)]
    starts, workers, stop = [0, *accumulate(sizes)], max(1, min(pa.cpu_count(), len(sizes))), Event()
    threads = pa.cpu_count() // workers

    def tick(rows: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(rows)

    def run(worker: int) -> list[R]:
        own = range(len(sizes) * worker // workers, len(sizes) * (worker + 1) // workers)
        cursor = _RowCursor(sources, starts[own.start], threads)
        return [write(index, cursor.take(sizes[index], tick), threads) for index in own]

    with terminal.progress(title, total) as advance, ThreadPoolExecutor(workers) as pool:
        futures = [pool.submit(run, worker) for worker in range(workers)]
        try:
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return [written for future in futures for written in future.result()]


def warn_of_empty(format: str, rows: int, count: int, path: str) -> None:
    """Warn if `count` parts of OFRecord are too many for the `rows`, so that some are empty."""
    if format == "ofrecord" and 0 < rows < count:
        terminal.log.warning(
            f"{path} has {rows} rows in {count} parts. OneFlow cannot read empty parts: ask for fewer."
        )


def convert_files(
    source: str,
    destination: str,
    format: Format,
    count: int | None,
    compression: str | None,
    schema: pa.Schema | None,
    lossy: bool,
    overwrite: bool,
    reading: Reading,
) -> tuple[int, list[str]]:
    """Convert data files into a folder of parts. Returns the number of rows, and the new parts' paths."""
    # Before the long look at the source.
    Output(destination, pa.schema([]), format, compression, lossy).check(overwrite)
    files.warn_of_leftovers(destination)
    found = datafiles.open_files([source], schema, reading=reading)
    with terminal.progress("Inferring the schema" if schema is None else "Counting rows", None):
        schema, rows = datafiles.survey(found, schema)
    output = Output(destination, schema, format, compression, lossy)
    sources = [(size, partial(file.read, schema, lossy)) for file, size in zip(found, rows, strict=True)]
    with output.staged(overwrite):
        staged = reshard(sources, count, lambda _, rows, threads: output.write(rows, threads), "Converting")
        paths = output.publish(staged, overwrite)
    warn_of_empty(format, sum(rows), len(paths), destination)
    return sum(rows), paths
